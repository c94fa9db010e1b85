"""The real supervisor, queue and reward workers in one process, with doubles for the samplers and learners."""

import asyncio
import contextlib

import groupwise
from benchmarks.harness import write_task
from groupwise.learner.actor import LearnerActor
from groupwise.rewards.actor import RewardActor
from groupwise.rollout.actor import RolloutActor
from groupwise.rundir.directory import RunDirectory
from tests.support.doubles import FakeLearnerActor, FakeRolloutActor
from tests.support.local_cluster import LocalCluster

REWARDS = """
def token(completion_ids, **kwargs):
    return [ids[0] for ids in completion_ids]

def odd_rows(completion_ids, prompts, **kwargs):
    return [ids[0] if int(prompts[0][0]["content"].split()[1]) % 2 else 1000 for ids in completion_ids]

def peaks_at_4(completions, **kwargs):
    return [-abs(int(completion[0]["content"].split()[1]) - 4) for completion in completions]

def constant(completions, **kwargs):
    return [1.0] * len(completions)

def dies_at_9(completion_ids, trainer_state, **kwargs):
    return [ids[0] * (trainer_state.global_step < 8) for ids in completion_ids]

def half_a_pair(completion_ids, log_extra, log_metric, prompts, **kwargs):
    log_extra("said\\ud800", ["\\ud800"] * len(prompts))
    log_metric("odd\\ud800", 1)
    if "Row 3 " in prompts[0][0]["content"]:
        raise ValueError("\\ud83d")
    return token(completion_ids)

def broken(**kwargs):
    return {}["missing"]
"""


DOUBLES = {RolloutActor: FakeRolloutActor, LearnerActor: FakeLearnerActor}


@contextlib.contextmanager
def local_cluster():
    cluster = LocalCluster(DOUBLES)
    try:
        yield cluster
    finally:
        for actor in cluster.actors:
            if isinstance(actor.instance, RewardActor) and hasattr(actor.instance, "_scorer"):
                asyncio.run(actor.instance._scorer.close())  # its processes would have ended with its own


class Scenario:
    def __init__(self, folder, model):
        self.folder, self.model, self.run = folder, model, RunDirectory(folder / "run")

    def train(self, faults=None, reward="token", options=None, **sections):
        sections = {"rewards": [f"doubled.py:{reward}"], "scoring": {"processes": 1}} | sections
        config = write_task(self.folder, self.model, **sections)
        (self.folder / "doubled.py").write_text(REWARDS)
        (self.folder / "faults").mkdir(exist_ok=True)
        for name, times in (faults or {}).items():
            (self.folder / "faults" / name).write_text(str(times))
        return groupwise.train(config, **options or {})

    def messages(self, kind):
        return [event["message"] for event in self.run.events() if event["kind"] == kind]

    def kept(self):
        return [checkpoint.step for checkpoint in self.run.checkpoints()]
