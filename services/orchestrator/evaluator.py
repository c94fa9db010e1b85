"""Evaluation on the workers of a run."""

import functools
import time

from groupwise.config.schema import Config
from groupwise.data.task import Task
from groupwise.records import Group, Metrics, Request, Scores
from groupwise.rewards.inputs import TrainerState
from groupwise.rundir.groups import evaluation_rows
from groupwise.services.orchestrator.circuit_breakers import CircuitBreakers
from groupwise.services.orchestrator.dispatcher import Dispatcher, Draws
from groupwise.services.orchestrator.evaluation import evaluate
from groupwise.services.orchestrator.replay_queue import Limits, ReplayQueue
from groupwise.services.reporting.run_logger import RunLogger
from groupwise.services.waiting import Changes
from groupwise.services.workers.producers import Producers, fetch


class Evaluator:
    """The learner waits during an evaluation, so a request that is made again still meets the same version."""

    def __init__(
        self,
        config: Config,
        task: Task,
        producers: Producers,
        breakers: CircuitBreakers,
        run_logger: RunLogger,
        changes: Changes,
    ) -> None:
        self._settings, self._task, self._run_logger = config.eval, task, run_logger
        self._patience = config.timeouts.rollout
        self._producers, self._breakers, self._changes = producers, breakers, changes
        self._evaluated = {row["step"] for row in run_logger.directory.evals()}

    def due(self, step: int, *, last: bool) -> bool:
        every = self._settings.every
        wanted = step == 0 or last or bool(every and step % every == 0)
        return wanted and bool(self._task.evaluation) and step not in self._evaluated

    async def run(self, state: TrainerState) -> Metrics:
        self._run_logger.display.activity(f"step {state.global_step}: evaluating")
        started, groups = time.monotonic(), list[Group]()
        score = functools.partial(self._score, state, groups)
        metrics = await evaluate(self._task, self._settings, score, self._run_logger.notice)
        rows = (row for group in groups for row in evaluation_rows(group, state.global_step))
        self._run_logger.directory.add_evaluation_samples(state.global_step, rows)
        self._evaluated.add(state.global_step)
        return metrics | {"time/evaluation": time.monotonic() - started}

    async def _score(self, state: TrainerState, kept: list[Group], requests: list[Request]) -> list[Scores]:
        def where(draw: int) -> str:
            return f"evaluation row {requests[draw].prompt.row} of {requests[draw].prompt.source}"

        queue = ReplayQueue(Limits(batch_size=len(requests), max_staleness=0, max_draws=len(requests)))
        draws = Draws(requests.__getitem__, where, lambda _: state)
        dispatcher = Dispatcher(queue, draws, self._producers, self._breakers, self._changes)
        scored = await dispatcher.score_all()
        kept += await fetch([each.reference for each in scored], self._patience)
        return [each.scores for each in scored]
