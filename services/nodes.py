"""What the trainer asks of a cluster's nodes: what they have, whether they see its files, and which are going away."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from typing import Any

import ray
from ray._private.state import state
from ray.util.placement_group import PlacementGroup, placement_group_table
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from groupwise.services.layout import ROLE_RESOURCES, Hardware, Node


def _on(node_id: str, function: Any, *args: Any) -> Any:
    strategy = NodeAffinitySchedulingStrategy(node_id, soft=False)
    return ray.remote(function).options(num_cpus=0, max_retries=0, scheduling_strategy=strategy).remote(*args)


def gpu_memory() -> int:
    """Bytes on this machine's smallest GPU."""
    from ray._private.thirdparty import pynvml

    pynvml.nvmlInit()
    handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
    return min(int(pynvml.nvmlDeviceGetMemoryInfo(handle).total) for handle in handles)


def node_with(resources: Mapping[str, float], count: int) -> Node:
    roles = frozenset(role for role, name in ROLE_RESOURCES.items() if resources.get(name))
    return Node(resources.get("CPU", 0), int(resources.get("GPU", 0)), count, roles)


def hardware() -> Hardware:
    """The most that the cluster can ever have: with an autoscaler, what it may grow to."""
    alive = [each for each in ray.nodes() if each["Alive"]]
    nodes = [node_with(each["Resources"], 1) for each in alive]
    scaling = state.get_cluster_config()
    if scaling is not None and scaling.node_group_configs:
        nodes = [
            node_with(group.resources, group.max_count if group.max_count >= 0 else 10**6)
            for group in scaling.node_group_configs
            if group.max_count
        ]
    probes = [_on(each["NodeID"], gpu_memory) for each in alive if each["Resources"].get("GPU")]
    memory = None
    with contextlib.suppress(ray.exceptions.RayError):  # it only guides `auto`
        memory = min(ray.get(probes, timeout=60), default=None)
    return Hardware(tuple(nodes), memory)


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
    answers = ray.get([_on(each["NodeID"], first_missing, paths) for each in asked], timeout=timeout)
    return next(((_name(node), path) for node, path in zip(asked, answers, strict=True) if path), None)


def vital_node_draining(learners: PlacementGroup) -> str | None:
    """Which node that the run cannot do without has been told to shut down, in words."""
    if not (draining := state.get_draining_nodes()):
        return None
    vital = dict.fromkeys(holding(learners), "a learner's node") | {own_id(): "the driver's node"}
    for node in ray.nodes():
        owner = "the head node" if "node:__internal_head__" in node["Resources"] else vital.get(node["NodeID"])
        if owner and node["NodeID"] in draining:
            return f"{owner}, {_name(node)},"
    return None
