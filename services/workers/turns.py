"""Says when the learner and the samplers may use their devices: always, or in turns if they share them.

    sampling -> the samplers sleep -> learning -> hand-over of the weights -> the samplers wake -> sampling

A worker that starts needs its card quiet, so the learner's start is a turn, and none begins while a sampler starts.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Protocol

from groupwise.records import Phase
from groupwise.rollout.actor import RolloutActor
from groupwise.services.planning.device_pool import Slot
from groupwise.services.waiting import Changes, together
from groupwise.services.workers.handle import LearnerLostError, WorkerHandle, WorkerLostError
from groupwise.services.workers.pool import WorkerPool

Sampler = WorkerHandle[RolloutActor]
Turn = AbstractAsyncContextManager[None]

_TIME_TO_EXIT = 5.0  # seconds for a killed sampler's processes to give up their memory


class Learners(Protocol):
    """What taking turns needs of the learner's ranks."""

    @property
    def states(self) -> set[str]: ...

    async def enter(self, phase: Phase) -> None: ...

    async def gpus(self, bundle: int) -> list[str]: ...


class SeparateDevices:
    """Each role has devices of its own, and waits for nobody."""

    def add_learners(self, learners: Learners) -> None:
        """They replace any earlier ones."""

    async def sampler_environment(self, slot: Slot) -> dict[str, str]:
        """The variables that a sampler's process needs in its slot."""
        return {}

    def sampler_start(self, worker: Sampler) -> Turn:
        return contextlib.nullcontext()

    def learner_start(self) -> Turn:
        return contextlib.nullcontext()

    def learning(self) -> Turn:
        """For work that needs all of the learner's state."""
        return contextlib.nullcontext()

    def handover(self) -> Turn:
        """For sending weights. Afterwards, each sampler that has a version samples."""
        return contextlib.nullcontext()

    async def prepare_to_stop(self) -> None:
        """Runs until cancelled. From now on, no turn waits for a sampler to start."""
        await asyncio.Future()


class Colocation(SeparateDevices):
    """Each of a sampler's devices is also a learner rank's."""

    def __init__(self, samplers: WorkerPool[RolloutActor], gpus_per_sampler: int, changes: Changes) -> None:
        self._samplers, self._gpus_per_sampler, self._changes = samplers, gpus_per_sampler, changes
        self._learners: Learners | None = None
        self._is_learners_turn = self._is_clearing = False
        self._starting = 0  # samplers
        self._asleep: set[Sampler] = set()  # known to hold no weights and no cache

    def add_learners(self, learners: Learners) -> None:
        self._learners = learners
        self._changes.announce()

    async def _learners_when(self, condition: Callable[[set[str]], bool]) -> Learners:
        return await self._changes.until(
            lambda: self._learners if self._learners and condition(self._learners.states) else None
        )

    async def sampler_environment(self, slot: Slot) -> dict[str, str]:
        """Ray gives a bundle's GPUs to its ranks. A restart may permute them, so the samplers divide them by id."""
        while count := self._gpus_per_sampler:
            learners = await self._learners_when(lambda states: "dead" not in states)
            with contextlib.suppress(LearnerLostError):
                ids = sorted(await learners.gpus(slot.bundle), key=lambda name: (len(name), name))
                return {
                    "CUDA_VISIBLE_DEVICES": ",".join(ids[slot.place * count :][:count]),
                    "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1",
                    "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:False",  # or the learner cannot map its buffer
                }
        return {}

    @contextlib.asynccontextmanager
    async def sampler_start(self, worker: Sampler) -> AsyncIterator[None]:
        """It starts beside an idle learner, and then sleeps. Other samplers go on sampling, or start too."""
        await worker.wait(worker.send(RolloutActor.import_engine), "its start", "startup")
        while True:
            learners = await self._learners_when(lambda states: states == {"ready"} and not self._is_learners_turn)
            self._starting += 1
            try:
                try:
                    await learners.enter("sampling")
                except LearnerLostError:
                    continue
                yield
                await self._sleep(worker)
                return
            finally:
                self._starting -= 1
                self._changes.announce()

    async def _sleep(self, worker: Sampler) -> None:
        worker.paused = True
        await worker.wait(worker.send(RolloutActor.sleep), "its sleep", "rollout")
        self._asleep.add(worker)

    async def _wake(self, worker: Sampler) -> None:
        await worker.wait(worker.send(RolloutActor.wake), "its waking", "rollout")
        worker.paused = False

    @staticmethod
    async def _on_each(call: Callable[[Sampler], Awaitable[None]], workers: Sequence[Sampler]) -> None:
        async def unless_lost(worker: Sampler) -> None:
            with contextlib.suppress(WorkerLostError):  # its pool replaces it
                await call(worker)

        await together(map(unless_lost, workers))

    @contextlib.asynccontextmanager
    async def _learners_turn(self, may_begin: Callable[[], bool], *, measure: bool = False) -> AsyncIterator[None]:
        while True:
            await self._changes.until(lambda: not (self._is_learners_turn or self._starting) and may_begin())
            self._is_learners_turn = True
            try:
                self._asleep &= set(self._samplers.started())
                awake = [worker for worker in self._samplers.started() if worker not in self._asleep]
                if awake and measure and self._learners:
                    await self._learners.enter("sampling")  # once more, for the card's use before they sleep
                await self._on_each(self._sleep, awake)
                if may_begin():
                    yield
                    return
            finally:
                self._is_learners_turn = False
                self._changes.announce()

    def learner_start(self) -> Turn:
        """Samplers that are to be replaced wait for this, so it cannot wait for them."""
        return self._learners_turn(lambda: True)

    def learning(self) -> Turn:
        """A lost sampler's processes may still hold its memory. When its replacement has started, they do not."""

        def is_clear() -> bool:
            return not (self._samplers.is_replacing() or self._is_clearing)

        return self._learners_turn(is_clear, measure=bool(self._gpus_per_sampler))

    async def prepare_to_stop(self) -> None:
        while True:
            await self._changes.until(self._samplers.is_replacing)
            self._is_clearing = True
            self._samplers.scale(len(self._samplers.ready()))
            await asyncio.sleep(_TIME_TO_EXIT)
            self._is_clearing = False
            self._changes.announce()

    @contextlib.asynccontextmanager
    async def handover(self) -> AsyncIterator[None]:
        """The samplers' caches come last, when the learner has given back all that it can."""
        async with self.learning():
            assert self._learners is not None
            await self._learners.enter("handover")
            self._asleep.clear()
            yield
            await self._learners.enter("sampling")
            await self._on_each(self._wake, [w for w in self._samplers.started() if w.version is not None])
