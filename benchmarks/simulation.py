"""A simulation: the real supervisor, queue, reward workers and Ray, round an engine and a learner that only sleep.

python -m benchmarks.simulation
"""

import argparse
import asyncio
import contextlib
import io
import itertools
import os
import random
import statistics
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import groupwise
from benchmarks.figures import ratio, spread
from groupwise.records import Request, Rollout
from groupwise.rollout.actor import RolloutActor
from groupwise.rundir.directory import RunDirectory
from tests.support.doubles import FakeLearnerActor, FakeSampler
from tests.support.tiny import make_completion, make_model, merged

MEDIAN_TOKENS, SIGMA, CAP = 250, 0.8, 4096  # completions' lengths are log-normal
SAMPLING = 0.0006  # seconds for a completion's next token, however many run at once
LEARNING = 0.000012  # seconds per token
TRANSFER = 0.02  # seconds
ROUNDS = 3
HELD_OUT = 256  # prompts


class SleepingSampler(FakeSampler):
    async def _sample(self, request: Request) -> Rollout:
        version = self._version
        lengths = [min(1 + int(MEDIAN_TOKENS * random.Random(s).lognormvariate(0, SIGMA)), CAP) for s in request.seeds]
        await asyncio.sleep(SAMPLING * max(lengths))
        self._progress += 1
        return Rollout(request, tuple(make_completion(bytearray(length)) for length in lengths), version)

    async def receive(self, version: int) -> None:
        await asyncio.sleep(TRANSFER)
        self._version = version


class SleepingRolloutActor(RolloutActor):
    async def import_engine(self) -> None:
        pass

    def _create_sampler(self) -> SleepingSampler:
        return SleepingSampler(self._config)


class SleepingLearner(FakeLearnerActor):
    per_token = LEARNING

    async def step(self, steps_saved: float) -> dict[str, float]:
        busy = self.per_token * sum(sum(group.scores.lengths) for group in self._groups.values())
        await asyncio.sleep(busy)
        self._steps += 1
        return {"loss": 0.0, "grad_norm": 1.0, "updates_skipped": 0, "busy": busy}


class InstantLearner(SleepingLearner):
    per_token = 0.0


def simulate(folder: Path, sampler: type, learner: type, /, **sections: Any) -> list[dict[str, Any]]:
    """The metrics of the steps in which the queue is full. Actors must be named as their processes can import them."""
    from groupwise.services.workers import learner_group, pools

    os.environ["RAY_OVERRIDE_RESOURCES"] = '{"CPU": 16}'  # workers that sleep need no real share of a core
    cap = sections.setdefault("sampling", {"max_new_tokens": CAP})["max_new_tokens"]
    base = {
        "data": {"train": [{"prompt": f"Row {index}"} for index in range(1000)]},
        "rewards": [{"name": "soft_overlong", "args": {"buffer_tokens": cap}}],
        "rollout": {"engine": "transformers"},
        "checkpoint": {"every": None},
    }
    model = make_model(folder / "model", max_position_embeddings=2 * cap)
    settings = merged(base, sections)
    config = groupwise.Config(output_dir=tempfile.mkdtemp(dir=folder), device="cpu", model={"name": model}, **settings)
    with (
        mock.patch.object(pools, "RolloutActor", sampler),
        mock.patch.object(learner_group, "LearnerActor", learner),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        return RunDirectory(groupwise.train(config).output_dir).metrics()[3 : -config.train.max_staleness or None]


def intervals(rows: list[dict[str, Any]]) -> list[float]:
    """Seconds from each step to the next."""
    return [later["time/unix"] - earlier["time/unix"] for earlier, later in itertools.pairwise(rows)]


def run(
    folder: Path, learner: type, workers: int, evaluation: dict[str, Any] | None = None, **train: int
) -> tuple[list[float], float, float]:
    """The steps' seconds, the learner's busy share of them, and the share that is neither that nor a simulated wait."""
    from benchmarks.simulation import SleepingRolloutActor

    data = {"eval": [{"prompt": f"Test {at}"} for at in range(HELD_OUT)]} if evaluation else {}
    sections = {"data": data, "eval": evaluation or {}, "rollout": {"workers": workers}, "train": train}
    rows = simulate(folder, SleepingRolloutActor, learner, **sections)
    times, busy = intervals(rows), sum(row["busy"] for row in rows[1:])
    waiting = sum(row["time/wait"] + TRANSFER for row in rows[1:])
    return times, busy / sum(times), 1 - (busy + waiting) / sum(times)


def main() -> None:
    from benchmarks.simulation import InstantLearner, SleepingLearner

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["staleness", "evaluation", "control"])
    only = parser.parse_args().only
    with tempfile.TemporaryDirectory() as scratch:
        folder, synchronous = Path(scratch), None
        for staleness in (0, 1, 2, 4) if only in (None, "staleness") else ():
            times, busy, own = run(
                folder, SleepingLearner, 4, steps=25 + staleness, prompts_per_step=32, max_staleness=staleness
            )
            synchronous = synchronous or times
            gain = ratio([statistics.fmean(synchronous)], [statistics.fmean(times)])
            shown = f"learner busy {busy:.0%}, the driver and its calls {own:.1%}"
            print(f"max_staleness {staleness}: {spread(times)} s a step, {gain} in all, {shown}")
        shares: dict[bool, list[float]] = {}
        for blocking in (True, False) * ROUNDS if only in (None, "evaluation") else ():
            evaluation = {"every": 10, "temperature": 1.0, "blocking": blocking}
            _, busy, _ = run(folder, SleepingLearner, 4, evaluation, steps=47, prompts_per_step=32, max_staleness=2)
            shares.setdefault(blocking, []).append(100 * busy)
        for blocking, percent in shares.items():
            print(f"An evaluation every 10 steps, with eval.blocking {blocking}: learner busy {spread(percent)}%")
        if only in (None, "control"):
            times, *_ = run(folder, InstantLearner, 32, steps=25, prompts_per_step=256, max_staleness=4)
            print(f"32 samplers and a learner that takes no time: {256 / statistics.fmean(times):.0f} groups a second")


if __name__ == "__main__":
    main()
