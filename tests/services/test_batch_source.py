"""The real loop on a source that is a list, with no sampler and no reward worker."""

import asyncio
import contextlib
import io

import pytest

from benchmarks.harness import write_task
from groupwise import load_config
from groupwise.rewards.inputs import TrainerState
from groupwise.rundir.writer import RunWriter
from groupwise.services.orchestrator.batch_source import SourceSnapshot, StepBatch
from groupwise.services.orchestrator.checkpointer import Checkpointer
from groupwise.services.orchestrator.circuit_breakers import CircuitBreakers
from groupwise.services.orchestrator.control import Control, Signals
from groupwise.services.orchestrator.evaluator import Evaluator
from groupwise.services.orchestrator.health import HealthMonitor
from groupwise.services.orchestrator.loop import Loop
from groupwise.services.orchestrator.progress import BestModel, RunProgress
from groupwise.services.orchestrator.step_report import StepReporter
from groupwise.services.orchestrator.weight_sync import WeightSync
from groupwise.services.planning import preflight
from groupwise.services.planning.planner import make_plan
from groupwise.services.reporting.console import Display
from groupwise.services.reporting.run_logger import RunLogger
from groupwise.services.workers.run_workers import RunWorkers
from tests.support.doubles import FakeLearnerActor
from tests.support.scenario import local_cluster
from tests.support.tiny import make_batch


class ListSource:
    def __init__(self, batches):
        self._batches, self.step = batches, 0

    @property
    def done(self):
        return self.step == len(self._batches)

    def take(self):
        self.step += 1
        return StepBatch(self.step, self._batches[self.step - 1])

    def peek(self):
        return [] if self.done else self._batches[self.step]

    def give_back(self, lost):
        self.step -= 1

    def metrics(self):
        return {"epoch": self.step / len(self._batches)}

    def check(self):
        pass

    def ledger(self):
        return {"trained": sum(map(len, self._batches[: self.step]))}

    def trainer_state(self, step):
        return TrainerState(step, len(self._batches))

    def snapshot(self):
        return SourceSnapshot({"next_batch": self.step})


async def train_on(batches, config, task, cluster, directory):
    run_logger = RunLogger(directory, Display(io.StringIO()))
    workers = RunWorkers(config, cluster, cluster.hardware(), directory, run_logger, lambda: 0)
    producers, changes = workers.producers, workers.changes
    breakers = CircuitBreakers(config.scoring, config.objective, run_logger, 1)
    with workers.reserve_for_learners() as reservation:
        learners = workers.new_learners(reservation)
        await learners.start(len(batches), None)
        weight_sync = WeightSync(config.rollout, config.timeouts, learners, workers.pools.samplers, run_logger, changes)
        loop = Loop(
            ListSource([[producers.restore(group) for group in batch] for batch in batches]),
            learners,
            weight_sync,
            Evaluator(task, producers, weight_sync, breakers, run_logger, changes, evaluated=set()),
            Checkpointer(config, directory, learners, run_logger, saved_step=0),
            BestModel(config.eval, RunProgress(len(batches))),
            HealthMonitor(config.doctor, config.objective, directory, run_logger, 0),
            Control(directory, run_logger, changes, Signals(), pytest.fail),
            StepReporter(config, None, task, directory, run_logger),
            run_logger,
            changes,
        )
        try:
            return await asyncio.wait_for(loop.run(), 30)
        finally:
            learners.remove()


def test_loop_trains_records_and_saves_from_a_list_with_no_samplers(scenario):
    sections = {"data": {"eval": None}, "checkpoint": {"every": 2}}
    task = preflight.prepare(load_config(write_task(scenario.folder, scenario.model, **sections)))
    (scenario.folder / "faults").mkdir()
    (scenario.folder / "faults" / "vanish-1").write_text("1")  # so that a batch is given back
    with local_cluster() as cluster, contextlib.closing(RunWriter(scenario.run.path)) as directory:
        config = make_plan(task.config, cluster.hardware()).config
        directory.begin(config, {})
        batches = [make_batch(config, seed=seed) for seed in range(3)]
        assert asyncio.run(train_on(batches, config, task, cluster, directory))
    run = scenario.run
    assert [type(actor.instance) for actor in cluster.actors] == [FakeLearnerActor]
    assert [(row["steps_taken"], row["epoch"]) for row in run.metrics()] == [(1, 1 / 3), (2, 2 / 3), (3, 1)]
    assert len(scenario.messages("groups_lost")) == 1
    for step, batch in enumerate(batches, 1):
        given = [completion.token_ids.tolist() for group in batch for completion in group.rollout.completions]
        assert [row["token_ids"] for row in run.samples(step)] == given
    assert [checkpoint.state()["next_batch"] for checkpoint in run.checkpoints()] == [2, 3]
