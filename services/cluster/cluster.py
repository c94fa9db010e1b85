"""All that a run asks of Ray. Tests replace this class to run the driver's logic in one process."""

import contextlib
from collections.abc import Generator, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, Protocol, TypeVar, cast

import ray
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from groupwise.services.cluster import nodes
from groupwise.services.planning.hardware import Hardware

T = TypeVar("T")

Reservation = PlacementGroup  # room for some actors, one bundle of resources for each


class Reference(Protocol[T]):
    """A value in Ray's object store, or the result of a call that will put one there."""

    def future(self) -> Future[T]: ...

    def __await__(self) -> Generator[Any, None, T]: ...


def by_reference(reference: Reference[T]) -> T:
    """For an argument of a call: Ray gives the actor the value, once there is one."""
    return cast(T, reference)


class RemoteActor:
    """An actor in another process."""

    def __init__(self, handle: Any) -> None:
        self._handle = handle

    def call(self, method: str, args: Sequence[Any], kwargs: Mapping[str, Any], returns: int) -> list[Reference[Any]]:
        remote = getattr(self._handle, method)
        if returns == 1:
            return [remote.remote(*args, **kwargs)]
        return list(remote.options(num_returns=returns).remote(*args, **kwargs))

    def kill(self) -> None:
        ray.kill(self._handle)


class Cluster:
    """The Ray cluster that this process has joined."""

    def __init__(self, actor_env: Mapping[str, str] | None = None) -> None:
        """`actor_env` has the environment variables that every actor on this cluster needs."""
        self._actor_env = dict(actor_env or {})

    def hardware(self) -> Hardware:
        return nodes.hardware()

    @contextlib.contextmanager
    def reserve(self, bundles: list[dict[str, float]]) -> Iterator[Reservation]:
        group = placement_group(bundles, strategy="PACK")
        try:
            yield group
        finally:
            remove_placement_group(group)

    def start_actor(
        self, kind: type, args: Sequence[Any], reservation: Reservation, bundle: int, env: Mapping[str, str]
    ) -> RemoteActor:
        resources = reservation.bundle_specs[bundle]
        options: Any = ray.remote(kind).options(
            num_cpus=resources["CPU"],
            num_gpus=resources.get("GPU", 0),
            scheduling_strategy=PlacementGroupSchedulingStrategy(reservation, bundle),
            runtime_env={"env_vars": self._actor_env | dict(env)},
            max_concurrency=2**20,  # a call waits for each group in flight, and must not crowd out the heartbeat
            enable_task_events=False,  # or Ray's head keeps a record of every heartbeat and group
        )
        return RemoteActor(options.remote(*args))

    def put(self, value: T) -> Reference[T]:
        return cast(Reference[T], ray.put(value))

    def driver_node(self) -> str:
        return nodes.own_id()

    def nodes_of(self, reservation: Reservation) -> set[str]:
        return nodes.holding(reservation)

    def unseen(self, node_ids: set[str], paths: Sequence[str], timeout: float) -> tuple[str, str] | None:
        return nodes.unseen(node_ids, paths, timeout)

    def vital_node_draining(self, learners: Reservation) -> str | None:
        return nodes.vital_node_draining(learners)
