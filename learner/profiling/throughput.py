"""Timing the phases of a step, and the learner's tokens a second and MFU."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch.profiler import record_function

from groupwise.config.parallel_dims import ParallelDims
from groupwise.learner.batching.packing import MicroBatch
from groupwise.learner.profiling.flops import ModelFlops, input_tokens
from groupwise.learner.profiling.peak_rates import peak_rate
from groupwise.records import Metrics

TOKENS_PER_SECOND, MFU = "learner/tokens_per_second", "learner/mfu"
_REPORTED = ("old_and_reference", "forward_backward", "optimizer")
_UPDATING = ("layout", "forward_backward", "optimizer")


@dataclass(frozen=True)
class RankThroughput:
    """What one rank's updates computed in a step, and how long they took."""

    tokens: int
    flops: int | None  # None if the model cannot be counted
    seconds: float
    peak_rate: float | None  # FLOP/s; None if it is not known


class StepMeter:
    """Measures one rank's step."""

    def __init__(self, flops: ModelFlops | None, device: torch.device, dtype: str) -> None:
        self._model, self._device = flops, device
        self._peak_rate = peak_rate(torch.cuda.get_device_name(device), dtype) if device.type == "cuda" else None
        self.reset()

    def reset(self) -> None:
        self._seconds: dict[str, float] = defaultdict(float)
        self._tokens = self._flops = 0

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Names a part of the step in a profile, and times it until the GPU has finished what it was given."""
        started = time.perf_counter()
        with record_function(name):
            yield
            if self._device.type == "cuda":
                torch.cuda.synchronize(self._device)
        self._seconds[name] += time.perf_counter() - started

    def count(self, batch: MicroBatch) -> None:
        """Notes a forward and a backward pass."""
        self._tokens += input_tokens(batch)
        self._flops += self._model.count(batch) if self._model else 0

    def timings(self) -> Metrics:
        return {f"time/{name}": self._seconds[name] for name in _REPORTED}

    def work(self) -> RankThroughput:
        seconds = sum(self._seconds[name] for name in _UPDATING)
        return RankThroughput(self._tokens, self._flops if self._model else None, seconds, self._peak_rate)


def throughput(ranks: Sequence[RankThroughput], dims: ParallelDims) -> Metrics:
    """Over the slowest rank's time. Ranks that split their rows have each counted the whole of them."""
    distinct, seconds = dims.per_data_rank(ranks), max(rank.seconds for rank in ranks)
    metrics: Metrics = {TOKENS_PER_SECOND: None, MFU: None}
    if tokens := sum(rank.tokens for rank in distinct):
        metrics[TOKENS_PER_SECOND] = tokens / seconds
        if all(rank.peak_rate and rank.flops is not None for rank in ranks):
            possible = seconds * sum(rank.peak_rate or 0 for rank in ranks)
            metrics[MFU] = sum(rank.flops or 0 for rank in distinct) / possible
    return metrics
