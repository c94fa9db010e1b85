"""How workers are mapped onto bundles and nodes."""

import itertools
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor

import pytest

from groupwise import Config, InputError
from groupwise.services.planning.defaults import settle
from groupwise.services.planning.device_pool import DevicePool, Slot, learner_pool
from groupwise.services.planning.hardware import Hardware, Node
from groupwise.services.planning.resources import check_fits
from tests.support import nodes

JUDGE = {"name": "reward_model", "args": {"model": "m", "gpus": 0.25}}


def layout(ranks=1, row=1, device="cuda", rewards=("accuracy",), **rollout):
    learner, rollout = {"workers": ranks, "sequence_parallel": row}, {"engine": "vllm"} | rollout
    model = {"name": "m", "dtype": "float32"}
    return settle(Config(model=model, data={}, rewards=rewards, device=device, learner=learner, rollout=rollout))


def with_gpus(*counts):
    return Hardware(tuple(Node(8, count) for count in counts))


def test_ranks_on_a_node_are_consecutive_wherever_ray_puts_the_bundles():
    pool = learner_pool(layout(ranks=6), with_gpus(3, 2, 1))
    for placed in set(itertools.permutations("aaabbc")):
        pool.order_by_node(placed)
        bundles = [pool.slot("learner", rank).bundle for rank in range(6)]
        assert ("".join(placed[bundle] for bundle in bundles), sorted(bundles)) == ("aaabbc", list(range(6)))


@pytest.mark.parametrize(
    ("gpus", "config", "bundles"),
    [
        ((8, 8), layout(8, 4), [4, 4]),
        ((7, 7), layout(8, 4), [4, 4]),
        ((8, 8, 8), layout(16, 16), [8, 8]),
        ((3, 3, 3), layout(8, 2), [1] * 8),
        ((3, 3), layout(4, 2, tensor_parallel=2), [1] * 4),
    ],
    ids=["even", "odd", "row over two nodes", "no room for pairs", "pairs would leave the sampler no node"],
)
def test_ranks_that_split_a_row_share_a_bundle_if_the_run_then_still_fits(gpus, config, bundles):
    pool = learner_pool(config, with_gpus(*gpus))
    assert [bundle["GPU"] for bundle in pool.bundles] == bundles
    slots = [pool.slot("learner", rank) for rank in range(config.learner.workers)]
    assert [(slot.bundle, slot.gpus) for slot in slots] == [(at, 1) for at, n in enumerate(bundles) for _ in range(n)]


def test_only_the_nodes_that_are_open_to_learners_size_their_bundles():
    hardware = Hardware((Node(0.5, 0, 2, frozenset({"learner"})), Node(64, 0)))
    assert learner_pool(layout(4, 4, "cpu"), hardware).bundles == [{"CPU": 0.5, "groupwise_learner": 0.001}] * 2


def test_colocated_sampler_is_in_the_learners_bundle_and_leaves_a_reward_model_its_share():
    pool = learner_pool(layout(colocate=True, rewards=[JUDGE]), with_gpus(1))
    assert pool.bundles == [{"CPU": 0.5, "GPU": 0.75}]
    assert (pool.slot("rollout", 0), pool.slot("learner", 0)) == (Slot(0, 0), Slot(0, 0.75))
    assert learner_pool(layout(), with_gpus(2)).roles == {"learner"}


@pytest.mark.parametrize(
    ("gpus", "row", "parallel", "together"),
    [((8, 8), 1, 1, 1), ((8, 8), 1, 4, 4), ((8, 8), 4, 2, 4), ((8, 8), 16, 2, 8), ((6, 6, 4), 8, 2, 2)],
)
def test_colocated_samplers_divide_their_bundles_gpus(gpus, row, parallel, together):
    config = layout(16, row, colocate=True, tensor_parallel=parallel, workers=16 // parallel)
    pool = learner_pool(config, with_gpus(*gpus))
    assert [bundle["GPU"] for bundle in pool.bundles] == [together] * (16 // together)
    slots = [pool.slot("rollout", index) for index in range(16 // parallel)]
    places = itertools.product(range(16 // together), range(together // parallel))
    assert slots == [Slot(bundle, 0, place) for bundle, place in places]


def test_sampler_stays_in_its_bundle_when_the_ranks_are_ordered_again():
    pool = DevicePool([("learner", 1), ("learner", 1), ("rollout", 0)], with_gpus(4, 4), size=3)
    pool.order_by_node("abb")
    assert [pool.slot("learner", rank).bundle for rank in range(6)] == [1, 1, 2, 2, 0, 0]
    assert [pool.slot("rollout", index).bundle for index in range(3)] == [0, 1, 2]


def test_colocating_roles_that_are_kept_to_different_nodes_is_refused():
    apart = [Node(8, 1, roles=frozenset({role})) for role in ("learner", "rollout")]
    with pytest.raises(InputError, match="no node is open to both"):
        check_fits(layout(colocate=True), Hardware(tuple(apart)))
    check_fits(layout(colocate=True), Hardware((apart[0], Node(8, 1))))


def test_run_starts_its_ranks_in_the_order_of_their_nodes(scenario, monkeypatch):
    from tests.support.local_cluster import LocalCluster  # it imports Ray, which `place_on_ray` must do itself

    bundles, start_actor = [], LocalCluster.start_actor

    def note(cluster, kind, args, reservation, slot, env):
        bundles.extend([slot.bundle] * (kind.__name__ == "LearnerActor"))
        return start_actor(cluster, kind, args, reservation, slot, env)

    async def nothing_missing(*_):
        return {}

    monkeypatch.setattr(LocalCluster, "start_actor", note)
    monkeypatch.setattr(LocalCluster, "nodes_of", lambda _, reservation: list("abab")[: len(reservation.pool.bundles)])
    monkeypatch.setattr(LocalCluster, "ask", nothing_missing, raising=False)
    scenario.train(learner={"workers": 4}, train={"steps": 1})
    assert bundles == [0, 2, 1, 3]


def place_on_ray():
    """In a process of its own, which joins the cluster. The GPUs are only declared to Ray."""

    class Worker:
        async def where(self):  # with no async method, Ray would start a thread for each of `max_concurrency`
            return os.environ["TEST_NODE"], os.environ.get("CUDA_VISIBLE_DEVICES")

    def start(reservation, *workers):
        reservation.pool.order_by_node(nodes.until(lambda: cluster.nodes_of(reservation), "the bundles"))
        actors = [cluster.start_actor(Worker, (), reservation, reservation.pool.slot(*who), {}) for who in workers]
        places = ray.get([actor.call("where", (), {}, 1)[0] for actor in actors], timeout=120)
        for actor in actors:
            actor.kill()
        return places

    hardware, ranks, found = with_gpus(3, 3, 3), [("learner", rank) for rank in range(4)], {}
    with nodes.Cluster() as machines:
        machines.env |= {"RAY_health_check_period_ms": "300"}
        for name in ("head", "b", "c"):
            machines.start(name, {"num-cpus": 1, "num-gpus": 3}, {"TEST_NODE": name})
        assert "ray" not in sys.modules, "Ray reads at import whether to keep to loopback"
        os.environ.update(machines.env, RAY_ADDRESS=f"127.0.0.1:{machines.port}")
        import ray

        from groupwise.services.cluster.connect import connect

        with connect() as cluster:
            with cluster.reserve(learner_pool(layout(colocate=True, rewards=[JUDGE]), hardware)) as shared:
                found["colocated"] = start(shared, ("learner", 0), ("rollout", 0))
            with cluster.reserve(learner_pool(layout(4, 2), hardware)) as learners:
                found["ranks"] = start(learners, *ranks)
                with cluster.reserve(DevicePool([("rollout", 2)], hardware)) as sampler:
                    [found["sampler"]] = start(sampler, ("rollout", 5))
                before = cluster.nodes_of(learners)
                found["dead"] = min(node for node, _ in found["ranks"])  # not the head
                machines.kill(found["dead"])
                nodes.until(lambda: cluster.nodes_of(learners) not in ([], before), "a node in place of the dead one")
                found["replaced"] = start(learners, *ranks)
    return found


@pytest.mark.slow
def test_on_ray_neighbouring_ranks_share_a_node_even_after_one_dies():
    """Three nodes of three GPUs, where single bundles would be packed three and one."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        found = process.submit(place_on_ray).result()
    for ranks in (found["ranks"], found["replaced"]):
        names = [node for node, _ in ranks]
        assert (names[0] == names[1] != names[2] == names[3], len(set(ranks))) == (True, 4), ranks
    assert found["dead"] not in dict(found["replaced"])
    assert (found["sampler"][0] in dict(found["ranks"]), found["sampler"][1].count(",")) == (False, 1)
    assert found["colocated"][0][0] == found["colocated"][1][0]
