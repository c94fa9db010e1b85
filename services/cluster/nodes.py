"""What the trainer asks of a cluster's nodes: what they have, whether they see its files, and which are going away."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from typing import Any

import ray
from pydantic import BaseModel, ConfigDict, NonNegativeFloat, NonNegativeInt, TypeAdapter, ValidationError
from ray.util.placement_group import PlacementGroup, placement_group_table
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from groupwise.errors import InputError
from groupwise.services.cluster import ray_compat
from groupwise.services.planning.hardware import MAX_NODES, ROLE_RESOURCES, Gpu, Hardware, Node


def run_on(node_id: str, function: Any, *args: Any) -> Any:
    strategy = NodeAffinitySchedulingStrategy(node_id, soft=False)
    return ray.remote(function).options(num_cpus=0, max_retries=0, scheduling_strategy=strategy).remote(*args)


class _NodeKind(BaseModel):
    model_config = ConfigDict(extra="forbid")

    count: NonNegativeInt
    resources: dict[str, NonNegativeFloat]


def smallest_gpu() -> Gpu | None:
    """Of those that this machine shows to Ray."""
    pynvml = ray_compat.nvml()
    pynvml.nvmlInit()
    handles = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    gpus = (
        Gpu(int(pynvml.nvmlDeviceGetMemoryInfo(each).total), pynvml.nvmlDeviceGetCudaComputeCapability(each)[0] >= 8)
        for each in [each for index, each in enumerate(handles) if str(index) in visible] or handles
    )
    return min(gpus, default=None)


def node_with(resources: Mapping[str, float], count: int, gpu: Gpu | None = None) -> Node:
    roles = frozenset(role for role, name in ROLE_RESOURCES.items() if resources.get(name))
    return Node(resources.get("CPU", 0), int(resources.get("GPU", 0)), count, roles, gpu)


def declared(text: str) -> list[Node]:
    """What an autoscaler may grow the cluster to. Ray does not tell a driver, so the user has to."""
    try:
        kinds = TypeAdapter(list[_NodeKind]).validate_json(text)
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(
            f"{MAX_NODES}{''.join(f'.{part}' for part in first['loc'])}: {first['msg']}; write JSON such as "
            '[{"count": 4, "resources": {"CPU": 64, "GPU": 8}}]'
        ) from None
    return [node_with(each.resources, each.count) for each in kinds if each.count]


def hardware() -> Hardware:
    """The most that the cluster can ever have."""
    limits = declared(os.environ.get(MAX_NODES) or "[]")
    alive = {each["NodeID"]: each["Resources"] for each in ray.nodes() if each["Alive"]}
    probes = {name: run_on(name, smallest_gpu) for name, resources in alive.items() if resources.get("GPU")}
    gpus = {}
    with contextlib.suppress(ray.exceptions.RayError):  # it only guides `auto`
        gpus = dict(zip(probes, ray.get(list(probes.values()), timeout=60), strict=True))
    # Nodes that are there are among the declared ones, and then only say what their GPUs are.
    present = [node_with(resources, 0 if limits else 1, gpus.get(name)) for name, resources in alive.items()]
    return Hardware((*limits, *present))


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
