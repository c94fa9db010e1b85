"""The learner's ranks as one: they start, work and are lost together."""

import asyncio
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ray.util.placement_group import PlacementGroup

from groupwise.errors import GroupwiseError
from groupwise.learner.actor import LearnerActor
from groupwise.records import PEAK_MEMORY, Metrics
from groupwise.services.planning.hardware import GIB
from groupwise.services.planning.learner_memory import LearnerMemory
from groupwise.services.waiting import together
from groupwise.services.workers.handle import InputLostError, WorkerHandle, WorkerLostError
from groupwise.services.workers.placement import Placement
from groupwise.services.workers.producers import for_actors


class LearnerLostError(GroupwiseError):
    """The run has to go back to its last checkpoint."""

    def __init__(self, loss: WorkerLostError) -> None:
        super().__init__(str(loss))
        self.loss = loss


class LearnerGroup:
    def __init__(self, placement: Placement, group: PlacementGroup, planned: LearnerMemory | None = None) -> None:
        config = for_actors(placement.config)
        self.ranks: list[WorkerHandle] = [
            placement.start_actor("learner", f"learner-{rank}", LearnerActor, (config, rank), group, rank)
            for rank in range(int(config.learner.workers))
        ]
        for rank in self.ranks:
            rank.team = self.ranks
        self._colocation, self._downloads, self._run_logger = (
            placement.colocation,
            placement.downloads,
            placement.run_logger,
        )
        self._planned = planned
        self._reported_gib = 0.0
        # Held for every collective, and from a step until its weights are published under their version.
        self.lock = asyncio.Lock()

    async def watch(self) -> None:
        """Raises as soon as any rank is lost."""
        done, _ = await asyncio.wait([rank.loss for rank in self.ranks], return_when=asyncio.FIRST_COMPLETED)
        raise LearnerLostError(done.pop().result())

    async def call(self, rank: WorkerHandle, method: str, *args: Any, what: str, timeout: str = "learner") -> Any:
        try:
            return await rank.wait(getattr(rank.actor, method).remote(*args), what, timeout)
        except WorkerLostError as loss:
            raise LearnerLostError(loss) from None
        except InputLostError as error:
            raise LearnerLostError(WorkerLostError(str(error))) from None

    async def _all(self, method: str, *args: Any, what: str, timeout: str = "learner") -> list[Any]:
        return await together(self.call(rank, method, *args, what=what, timeout=timeout) for rank in self.ranks)

    async def start(self, horizon: int, checkpoint: Path | None) -> Sequence[str]:
        try:
            await together(map(self._downloads.before_start, self.ranks))
        except WorkerLostError as loss:
            raise LearnerLostError(loss) from None
        rendezvous = await self.call(self.ranks[0], "open_rendezvous", what="its start", timeout="startup")
        async with self._colocation.alone():
            said = await self._all("start", rendezvous, horizon, checkpoint, what="its start", timeout="startup")
        for rank in self.ranks:
            rank.mark_ready()
        notices: Sequence[str] = said[0]
        return notices

    async def step(self, groups: list[Any]) -> Metrics:
        async with self._colocation.alone():
            by_rank: list[Metrics] = await self._all("step", groups, what="a training step")
        peak = max(each.get(PEAK_MEMORY) or 0.0 for each in by_rank)
        self._report_peak(peak)
        return by_rank[0] | {PEAK_MEMORY: peak}

    def _report_peak(self, peak: float) -> None:
        """Beside the plan's estimate: at the first step, when it has grown by a fifth, and when it passes the plan."""
        if (planned := self._planned) is None:
            return
        too_low = not planned.holds(peak * GIB)
        if peak > 1.2 * self._reported_gib or (too_low and planned.holds(self._reported_gib * GIB)):
            self._reported_gib, estimate = peak, planned.tensors / GIB
            message = f"The learner's tensors peaked at {peak:.2f} GiB on a GPU; the plan's estimate is {estimate:.2f}"
            ending = ", so the plan is too low for this model." if too_low else " at the longest sequence."
            self._run_logger.event("memory", message + ending, peak_gib=peak, planned_gib=estimate)

    async def save(self, folder: Path) -> None:
        await self._all("save", folder, what="a checkpoint")

    async def export(self, checkpoint: Path, target: Path) -> None:
        await self.call(self.ranks[0], "export", checkpoint, target, what="the exported model")

    def remove(self) -> None:
        for rank in self.ranks:
            rank.remove()
