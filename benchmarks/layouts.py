"""A simulation of shared and separate GPUs: the real driver, round workers that only sleep.

    python -m benchmarks.layouts

The rates are assumed, for Qwen3-8B on H100s. Each card has the load of 8 cards with 128 × 8 completions a step.
The workers are in the driver's process, since Ray's overhead would be magnified with the clock.
"""

import argparse
import asyncio
import random
import statistics
import tempfile
import time
from collections import deque
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

from benchmarks.simulation import SleepingRolloutActor, intervals, simulate
from groupwise.config.planned import PlannedConfig
from groupwise.records import Phase, Request, Rollout
from tests.support.doubles import FakeLearnerActor, FakeSampler
from tests.support.scenario import local_cluster
from tests.support.tiny import make_completion

CARDS, PROMPTS, STEPS = 4, 64, 12
MEDIAN_TOKENS, SIGMA = 1000, 0.8  # completions' lengths are log-normal, up to the limit
SPEED_UP = 15  # of the clock; the driver's own work is not sped up, and so counts this many times
# Seconds on a GPU.
ITERATION = 8e-3  # to read the weights, whatever the batch
FORWARD = 2 * 8.2e9 / 400e12  # for each token, also in a prefill
CONTEXT = 147e3 / 2.5e12  # to read one token's keys and values
LEARNING = 4 * FORWARD  # for each token, with recomputation
WEIGHTS, SLEEP_OR_WAKE, OPTIMIZER_COPY = 1.5, 0.5, 0.6
CACHE_TOKENS = 370_000


async def pass_time(seconds: float) -> None:
    await asyncio.sleep(seconds / SPEED_UP)


@dataclass(eq=False)
class Sequence:
    length: int
    ended: asyncio.Future[None]
    sampled: int = 0


class BatchingSampler(FakeSampler):
    """Continuous batching, as far as the cache and `rollout.max_sequences` allow. A sleep drops the cache."""

    def __init__(self, config: PlannedConfig) -> None:
        super().__init__(config)
        self._waiting: deque[Sequence] = deque()
        self._running: list[Sequence] = []
        self._decoding: asyncio.Task[None] | None = None

    async def _sample(self, request: Request) -> Rollout:
        await self.awake.wait()
        version, limit = self._version, self._config.sampling.max_new_tokens
        lengths = [
            min(1 + int(MEDIAN_TOKENS * random.Random(s).lognormvariate(0, SIGMA)), limit) for s in request.seeds
        ]
        sequences = [Sequence(length, asyncio.Future()) for length in lengths]
        self._waiting += sequences
        if self._decoding is None or self._decoding.done():
            self._decoding = asyncio.create_task(self._decode())
        await asyncio.gather(*(sequence.ended for sequence in sequences))
        return Rollout(request, tuple(make_completion(bytearray(length)) for length in lengths), version)

    def _admit(self) -> int:
        """Returns the tokens to prefill."""
        room, tokens = CACHE_TOKENS - sum(sequence.length for sequence in self._running), 0
        while self._waiting and len(self._running) < self._config.rollout.max_sequences:
            if (room := room - self._waiting[0].length) < 0:
                break
            self._running.append(self._waiting.popleft())
            tokens += self._running[-1].sampled
        return tokens

    async def _decode(self) -> None:
        clock = time.monotonic()
        while self._waiting or self._running:
            if not self.awake.is_set():
                self._waiting.extendleft(reversed(self._running))
                self._running = []
                await self.awake.wait()
                clock = time.monotonic()
            seconds = FORWARD * self._admit()
            iterations = min(16, *(sequence.length - sequence.sampled for sequence in self._running))
            seconds += iterations * (ITERATION + sum(FORWARD + CONTEXT * each.sampled for each in self._running))
            clock += seconds / SPEED_UP
            await asyncio.sleep(clock - time.monotonic())
            self._progress += 1
            for sequence in self._running:
                sequence.sampled += iterations
                if sequence.sampled == sequence.length and not sequence.ended.done():
                    sequence.ended.set_result(None)
            self._running = [sequence for sequence in self._running if sequence.sampled < sequence.length]

    async def sleep(self) -> None:
        await super().sleep()
        await pass_time(SLEEP_OR_WAKE)

    async def wake(self) -> None:
        await pass_time(SLEEP_OR_WAKE)
        await super().wake()

    async def receive(self, version: int) -> None:
        await pass_time(WEIGHTS)
        self._version = version


class BatchingRolloutActor(SleepingRolloutActor):
    def _create_sampler(self) -> BatchingSampler:
        return BatchingSampler(self._config)


class OffloadingLearner(FakeLearnerActor):
    async def enter(self, phase: Phase) -> None:
        await pass_time(OPTIMIZER_COPY * (phase != "sampling" and self._config.rollout.colocate))

    async def step(self, steps_saved: float) -> dict[str, float]:
        await self.enter("learning")
        tokens = sum(minibatch.tokens for minibatch in self._work.minibatches)
        await pass_time(LEARNING * tokens / self._config.learner.workers)
        self._steps += 1
        return {"loss": 0.0, "grad_norm": 1.0, "updates_skipped": 0, "tokens": tokens}


def measure(folder: Path, limit: int, staleness: int, *, shared: bool) -> tuple[float, float]:
    """A GPU's seconds for each million tokens that are trained on, and their completions' mean length."""
    workers = CARDS if shared else CARDS // 2
    rows = simulate(
        folder,
        BatchingRolloutActor,
        OffloadingLearner,
        sampling={"max_new_tokens": limit},
        rollout={"colocate": shared, "workers": workers},
        learner={"workers": workers, "skip_equal_groups": False},
        train={"steps": STEPS + staleness, "prompts_per_step": PROMPTS, "max_staleness": staleness},
        logging={"samples": 0},
    )
    seconds = SPEED_UP * sum(intervals(rows)) / (sum(row["tokens"] for row in rows[1:]) / 1e6)
    return seconds, statistics.fmean(row["completions/mean_length"] for row in rows[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--limits", type=int, nargs="+", default=[4096, 16384], help="the longest completions")
    layouts = [(True, 0), (False, 0), (True, 1), (True, 3), (False, 1)]
    with (
        tempfile.TemporaryDirectory() as scratch,
        mock.patch("groupwise.services.cluster.connect.connect", local_cluster),
        mock.patch("groupwise.runtime.actor.send_output_to"),
    ):
        for limit in parser.parse_args().limits:
            print(f"Simulated, with completions of up to {limit:,} tokens")
            first = None
            for shared, staleness in layouts:
                seconds, length = measure(Path(scratch), limit, staleness, shared=shared)
                first, name = first or seconds, f"{'shared' if shared else 'split'}, max_staleness {staleness}"
                shown = f"{seconds:.0f} s for a million tokens, {first / seconds:.2f}× the first's rate"
                print(f"  {name:24} {shown}; the mean length is {length:,.0f}", flush=True)


if __name__ == "__main__":
    main()
