"""How often a worker may be replaced before the run gives up."""

from collections import defaultdict

from groupwise.errors import RunError
from groupwise.services.workers.handle import UnplacedError, WorkerLostError


class RestartBudget:
    def __init__(self, max_restarts: int) -> None:
        self.restarts = 0  # of all workers, in this start of the run
        self._max_restarts = max_restarts
        self._losses: dict[str, list[WorkerLostError]] = defaultdict(list)
        self._furthest_step = 0

    def note_step(self, step: int) -> None:
        """Only a step that the run has never reached before refills the budget."""
        if step > self._furthest_step:
            self._furthest_step = step
            self._losses.clear()

    def charge(self, name: str, loss: WorkerLostError) -> None:
        """Counts a restart of one place, or fails the run with the error that began its trouble."""
        if isinstance(loss, UnplacedError):  # timeouts.capacity bounds these
            return
        losses = self._losses[name]
        losses.append(loss)
        if len(losses) > self._max_restarts:
            first = next((each for each in losses if each.raised), losses[0])
            raise RunError(
                f"{first}; gave up after {len(losses) - 1} restarts without a new step (recovery.max_restarts)"
            )
        self.restarts += 1
