"""Maps a run's workers onto bundles of resources. Ray puts each bundle on one node, and chooses the node."""

from collections.abc import Sequence
from dataclasses import dataclass

from groupwise.config.planned import PlannedConfig
from groupwise.rundir.directory import Role
from groupwise.services.planning.hardware import CPU_SHARE, ROLE_RESOURCES, Hardware
from groupwise.services.planning.resources import gpus_each

_MARK = 0.001  # of a role's resource, so that a node which declares 1 has room for any number of bundles


@dataclass(frozen=True)
class Slot:
    """The bundle that one worker runs in, and what the worker takes of it."""

    bundle: int
    gpus: float
    cpus: float = CPU_SHARE


class DevicePool:
    """`size` equal bundles that are reserved together. `workers` has the role and GPUs of each worker in a bundle."""

    def __init__(self, workers: Sequence[tuple[Role, float]], hardware: Hardware, size: int = 1) -> None:
        self._workers, self._by_node = workers, list(range(size))
        self.roles = {role for role, _ in workers}
        gpus = sum(gpus for _, gpus in workers)
        bundle = {"CPU": CPU_SHARE * len(workers)} | ({"GPU": gpus} if gpus else {})
        bundle |= {ROLE_RESOURCES[role]: _MARK for role in self.roles if hardware.reserves_for(role)}
        self.bundles = [bundle] * size

    def order_by_node(self, nodes: Sequence[str]) -> None:
        """`nodes` has the node of each bundle. The node with the most bundles comes first."""
        self._by_node.sort(key=lambda bundle: (-nodes.count(nodes[bundle]), nodes.index(nodes[bundle]), bundle))

    def slot(self, role: Role, index: int) -> Slot:
        """Learner ranks follow the nodes' order. Other workers outlive a restart of the ranks, so they do not."""
        gpus = [gpus for own_role, gpus in self._workers if own_role == role]
        position = index // len(gpus) % len(self.bundles)
        return Slot(self._by_node[position] if role == "learner" else position, gpus[0])


def learner_pool(config: PlannedConfig, hardware: Hardware) -> DevicePool:
    """Ranks that split a row share a bundle, as far as the nodes allow. A colocated sampler is in it too."""
    ranks, row, gpus = config.learner.workers, config.learner.sequence_parallel, gpus_each(config, "learner")
    nodes = hardware.open_to("learner").nodes

    def fits(together: int) -> bool:
        room = sum(node.room(gpus) // together * node.count for node in nodes)
        strands_gpus = any(node.gpus % together % config.rollout.tensor_parallel for node in nodes)
        return row % together == 0 and room * together >= ranks and not strands_gpus

    together = max(filter(fits, range(1, row + 1)), default=1)
    workers: list[tuple[Role, float]] = [("learner", gpus)] * together
    if config.rollout.colocate:
        workers.append(("rollout", gpus_each(config, "rollout")))
    return DevicePool(workers, hardware, ranks // together)
