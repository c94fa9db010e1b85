"""What a cluster has, or may grow to."""

from dataclasses import dataclass
from typing import get_args

from groupwise.rundir.directory import Role

GIB = 2**30
CPU_SHARE = 0.25  # what any worker reserves; small, so that a whole run fits on two cores
# Once any node has a role's resource, that role runs only on such nodes.
ROLE_RESOURCES = {role: f"groupwise_{role}" for role in get_args(Role)}
MAX_NODES = "GROUPWISE_MAX_NODES"
IF_AUTOSCALING = f"If it autoscales, give its limits in {MAX_NODES}"
_ASSUMED_GPU_MEMORY = 40 * GIB  # while an autoscaling cluster has no GPU node to ask


@dataclass(frozen=True, order=True)
class Gpu:
    """One card: its memory in bytes, and whether it computes in bfloat16."""

    memory: int
    bfloat16: bool = True


@dataclass(frozen=True)
class GpuSetup:
    """A node's cards and what is wrong with its software. A problem's text follows the node's name in a message."""

    cards: tuple[str, ...] = ()
    driver_problem: str | None = None
    compiler_problem: str | None = None
    compiles: bool = True  # whether the node's environment leaves torch.compile on
    has_fla: bool = False


@dataclass(frozen=True)
class Node:
    """One node, or `count` that are alike."""

    cpus: float
    gpus: int
    count: int = 1
    roles: frozenset[str] = frozenset()
    gpu: Gpu | None = None  # its smallest, if it is known
    memory: int | None = None  # bytes of host memory, if they are known
    setup: GpuSetup | None = None  # if it is there to be asked, and has GPUs
    name: str = "a node"  # for messages
    has_driver: bool = False  # whether `groupwise train` itself runs on it

    def room(self, gpus: float, workers: int = 0, gpus_taken: float = 0) -> int:
        """How many workers with so many GPUs each it can hold, beside `workers` that it has."""
        by_cpus = int(self.cpus / CPU_SHARE) - workers
        return min(by_cpus, int((self.gpus - gpus_taken) / gpus + 1e-6)) if gpus else by_cpus


@dataclass(frozen=True)
class Hardware:
    """The nodes that a run is planned for."""

    nodes: tuple[Node, ...]

    @property
    def gpu_memory(self) -> int:
        return min((node.gpu.memory for node in self.nodes if node.gpu), default=_ASSUMED_GPU_MEMORY)

    @property
    def knows_gpu_memory(self) -> bool:
        return any(node.gpu for node in self.nodes)

    @property
    def gpus_per_node(self) -> int:
        """On the largest."""
        return max((node.gpus for node in self.nodes if node.count), default=0)

    @property
    def cpus(self) -> float:
        return sum(node.cpus * node.count for node in self.nodes)

    @property
    def gpus(self) -> int:
        return sum(node.gpus * node.count for node in self.nodes)

    def reserves_for(self, role: str) -> bool:
        return any(role in node.roles for node in self.nodes)

    def allows(self, node: Node, role: str) -> bool:
        return role in node.roles or not self.reserves_for(role)

    def open_to(self, *roles: str) -> "Hardware":
        """The nodes on which any of these roles may run."""
        return Hardware(tuple(node for node in self.nodes if any(self.allows(node, role) for role in roles)))

    def open_to_all(self, *roles: str) -> "Hardware":
        """The nodes on which each of these roles may run."""
        return Hardware(tuple(node for node in self.nodes if all(self.allows(node, role) for role in roles)))

    def places(self, gpus: int) -> int:
        """How many workers fit, if each needs so many GPUs on one node."""
        return sum(node.gpus // gpus * node.count for node in self.nodes)
