"""What the trainer asks of a cluster's nodes: what they have, whether they see its files, and which are going away."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import ray
from pydantic import (
    BaseModel,
    ConfigDict,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    TypeAdapter,
    ValidationError,
)
from ray.util.placement_group import PlacementGroup, placement_group_table
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from groupwise.errors import InputError
from groupwise.services.cluster import ray_compat
from groupwise.services.cluster.machine import host_memory, inspect_gpus, own_gpus, smallest_gpu
from groupwise.services.planning.hardware import GIB, MAX_NODES, ROLE_RESOURCES, GpuSetup, Hardware, Node

_PROBE_TIMEOUT = 60.0


def run_on(node_id: str, function: Any, *args: Any) -> Any:
    strategy = NodeAffinitySchedulingStrategy(node_id, soft=False)
    return ray.remote(function).options(num_cpus=0, max_retries=0, scheduling_strategy=strategy).remote(*args)


class _NodeKind(BaseModel):
    model_config = ConfigDict(extra="forbid")

    count: NonNegativeInt
    resources: dict[str, NonNegativeFloat]
    memory_gib: PositiveFloat | None = None


def node_with(resources: Mapping[str, float], count: int, memory: int | None = None) -> Node:
    roles = frozenset(role for role, name in ROLE_RESOURCES.items() if resources.get(name))
    return Node(resources.get("CPU", 0), int(resources.get("GPU", 0)), count, roles, memory=memory)


def declared(text: str) -> list[Node]:
    """What an autoscaler may grow the cluster to. Ray does not tell a driver, so the user has to."""
    try:
        kinds = TypeAdapter(list[_NodeKind]).validate_json(text)
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(
            f"{MAX_NODES}{''.join(f'.{part}' for part in first['loc'])}: {first['msg']}; write JSON such as "
            '[{"count": 4, "resources": {"CPU": 64, "GPU": 8}, "memory_gib": 800}]'
        ) from None
    return [
        node_with(kind.resources, kind.count, int(kind.memory_gib * GIB) if kind.memory_gib else None)
        for kind in kinds
        if kind.count
    ]


def _look_at(node: Node) -> Node:
    """Runs on the node, and adds what Ray does not know of it."""
    node = replace(node, memory=host_memory())
    if not node.gpus:
        return node
    return replace(node, setup=inspect_gpus(), gpu=smallest_gpu())


def _present(count: int) -> list[Node]:
    """A node that does not answer is listed with what Ray knows. Placement asks it again before it gets a worker."""
    alive = {
        each["NodeID"]: replace(
            node_with(each["Resources"], count), name=f"the node {_name(each)}", has_driver=each["NodeID"] == own_id()
        )
        for each in ray.nodes()
        if each["Alive"]
    }
    if alive.keys() == {own_id()} and not (own := alive[own_id()]).gpus and not os.environ.get("RAY_ADDRESS"):
        # Ray is this process's own, so no worker is started to ask. It counts no GPU where the driver is broken.
        return [replace(own, memory=host_memory(), setup=own_gpus())]
    probes = {node_id: run_on(node_id, _look_at, node) for node_id, node in alive.items()}
    ray.wait(list(probes.values()), num_returns=len(probes), timeout=_PROBE_TIMEOUT)
    for node_id, probe in probes.items():
        with contextlib.suppress(ray.exceptions.RayError):
            alive[node_id] = ray.get(probe, timeout=1)
    return list(alive.values())


def with_known_memory(kind: Node, present: Sequence[Node]) -> Node:
    """A kind of node that was declared without its memory has that of the largest such node that is there."""
    alike = (each for each in present if (each.cpus, each.gpus, each.roles) == (kind.cpus, kind.gpus, kind.roles))
    return replace(kind, memory=kind.memory or max((each.memory for each in alike if each.memory), default=None))


def hardware() -> Hardware:
    """The most that the cluster can ever have."""
    limits = declared(os.environ.get(MAX_NODES) or "[]")
    # Nodes that are there are among the declared ones, and then only say what they are like.
    present = _present(count=0 if limits else 1)
    return Hardware((*(with_known_memory(kind, present) for kind in limits), *present))


def gpu_setups(node_ids: set[str], timeout: float) -> dict[str, GpuSetup]:
    """By the nodes' names. Raises `RayError` if a node does not answer."""
    asked = [each for each in ray.nodes() if each["NodeID"] in node_ids]
    answers = ray.get([run_on(each["NodeID"], inspect_gpus) for each in asked], timeout=timeout)
    return {f"{_name(node)} ({node['NodeID'][:6]})": setup for node, setup in zip(asked, answers, strict=True)}


def alive_ids() -> set[str]:
    return {each["NodeID"] for each in ray.nodes() if each["Alive"]}


def own_id() -> str:
    return str(ray.get_runtime_context().get_node_id())


def holding(group: PlacementGroup) -> set[str]:
    """The ids of a group's nodes; none while any part of it is without one."""
    table = placement_group_table(group)
    return set(table["bundles_to_node_id"].values()) if table.get("state") == "CREATED" else set()


def _name(node: dict[str, Any]) -> str:
    return str(node["NodeManagerHostname"])


def first_missing(paths: Sequence[str]) -> str | None:
    return next((path for path in paths if not os.path.exists(path)), None)


def unseen(node_ids: set[str], paths: Sequence[str], timeout: float) -> tuple[str, str] | None:
    """A node's name and a path that it lacks. Raises `RayError` if a node does not answer."""
    asked = [each for each in ray.nodes() if each["NodeID"] in node_ids]
    answers = ray.get([run_on(each["NodeID"], first_missing, paths) for each in asked], timeout=timeout)
    return next(((_name(node), path) for node, path in zip(asked, answers, strict=True) if path), None)


def vital_node_draining(learners: PlacementGroup) -> str | None:
    """Which node that the run cannot do without has been told to shut down, in words."""
    if not (draining := ray_compat.draining_nodes()):
        return None
    vital = dict.fromkeys(holding(learners), "a learner's node") | {own_id(): "the driver's node"}
    for node in ray.nodes():
        owner = "the head node" if "node:__internal_head__" in node["Resources"] else vital.get(node["NodeID"])
        if owner and node["NodeID"] in draining:
            return f"{owner}, {_name(node)},"
    return None
