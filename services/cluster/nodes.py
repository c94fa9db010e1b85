"""The nodes of a Ray cluster, and those that an autoscaler may add."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import ray
from pydantic import BaseModel, NonNegativeFloat, NonNegativeInt, PositiveFloat, TypeAdapter, ValidationError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from groupwise.errors import InputError
from groupwise.services.cluster.machine import host_memory, inspect_gpus, own_gpus, smallest_gpu
from groupwise.services.planning.hardware import GIB, MAX_NODES, ROLE_RESOURCES, Hardware, Node

_PROBE_TIMEOUT = 60.0


def run_on(node_id: str, function: Any, *args: Any) -> Any:
    strategy = NodeAffinitySchedulingStrategy(node_id, soft=False)
    return ray.remote(function).options(num_cpus=0, max_retries=0, scheduling_strategy=strategy).remote(*args)


class _NodeKind(BaseModel, extra="forbid"):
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


def _inspect(node: Node) -> Node:
    """Runs on the node, and adds what Ray does not know of it."""
    node = replace(node, memory=host_memory())
    if not node.gpus:
        return node
    return replace(node, setup=inspect_gpus(), gpu=smallest_gpu())


def _present(count: int) -> list[Node]:
    """A node that does not answer is listed with what Ray knows. Placement asks it again before it gets a worker."""
    known = {
        node_id: replace(
            node_with(node["Resources"], count),
            name=f"the node {node['NodeManagerHostname']}",
            has_driver=node_id == own_id(),
        )
        for node_id, node in alive().items()
    }
    if known.keys() == {own_id()} and not (own := known[own_id()]).gpus and not os.environ.get("RAY_ADDRESS"):
        # Ray is this process's own, so no worker is started to ask. It counts no GPU where the driver is broken.
        return [replace(own, memory=host_memory(), setup=own_gpus())]
    probes = {node_id: run_on(node_id, _inspect, node) for node_id, node in known.items()}
    ray.wait(list(probes.values()), num_returns=len(probes), timeout=_PROBE_TIMEOUT)
    for node_id, probe in probes.items():
        with contextlib.suppress(ray.exceptions.RayError):
            known[node_id] = ray.get(probe, timeout=1)
    return list(known.values())


def with_known_memory(kind: Node, present: Sequence[Node]) -> Node:
    """A kind of node that was declared without its memory has that of the largest such node that is there."""
    alike = (node for node in present if (node.cpus, node.gpus, node.roles) == (kind.cpus, kind.gpus, kind.roles))
    return replace(kind, memory=kind.memory or max((node.memory for node in alike if node.memory), default=None))


def hardware() -> Hardware:
    """The most that the cluster can ever have."""
    limits = declared(os.environ.get(MAX_NODES) or "[]")
    # Nodes that are there are among the declared ones, and then only say what they are like.
    present = _present(count=0 if limits else 1)
    return Hardware((*(with_known_memory(kind, present) for kind in limits), *present))


def alive() -> dict[str, dict[str, Any]]:
    """Ray's record of each living node, by its id."""
    return {node["NodeID"]: node for node in ray.nodes() if node["Alive"]}


def own_id() -> str:
    return str(ray.get_runtime_context().get_node_id())


def full_name(node: Mapping[str, Any]) -> str:
    return f"{node['NodeManagerHostname']} ({node['NodeManagerAddress']}, {node['NodeID'][:6]})"
