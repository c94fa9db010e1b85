"""The order in which prompts are drawn, as a pure function of the seed and the number of the draw."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

# Keep the random streams for different purposes apart.
_EPOCH, _LAP, _TRAINING, _EVALUATION, _HOLD_OUT, _TURN, _CHANCE = range(7)


@dataclass(frozen=True)
class Draw:
    """The row that one draw selects."""

    epoch: int
    source: int
    index: int  # among the source's usable rows
    lap: int  # how often the source has been gone through; the epoch, unless sources are weighted


@lru_cache(maxsize=64)
def _permutation(size: int, *key: int) -> NDArray[np.int64]:
    return np.random.default_rng(key).permutation(size)


def _seeds(count: int, *key: int) -> tuple[int, ...]:
    return tuple((np.random.SeedSequence(key).generate_state(count, np.uint64) >> np.uint64(1)).tolist())


def training_seeds(seed: int, draw: Draw, row: int, count: int) -> tuple[int, ...]:
    return _seeds(count, _TRAINING, draw.epoch, draw.source, row, draw.lap, seed)


def evaluation_seeds(seed: int, source: int, row: int, count: int) -> tuple[int, ...]:
    """The same seeds at every evaluation, so that two evaluations differ only in the weights."""
    return _seeds(count, _EVALUATION, source, row, seed)


def turn_seed(seed: int, turn: int) -> int:
    return _seeds(1, _TURN, turn, seed)[0] if turn else seed


def held_out(seed: int, source: int, size: int, fraction: float) -> NDArray[np.int64]:
    return np.random.default_rng((_HOLD_OUT, source, seed)).permutation(size)[: max(round(size * fraction), 1)]


def chance_drawn(seed: int, number: int) -> float:
    """A uniform random number in [0, 1) that depends only on the seed and the draw."""
    return _seeds(1, _CHANCE, number, seed)[0] / 2**63


class Order:
    """Maps a draw's number to its row. An epoch has as many draws as rows, which weights divide among the sources."""

    def __init__(
        self, seed: int, sizes: Sequence[int], weights: Sequence[float] | None = None, *, shuffle: bool = True
    ) -> None:
        self._seed, self._sizes, self._shuffle = seed, sizes, shuffle
        self._quotas = [max(round(sum(sizes) * w / sum(weights)), 1) for w in weights] if weights else list(sizes)
        self._ends = np.cumsum(self._quotas)
        self.epoch_size = int(self._ends[-1])
        if not shuffle:  # sources follow one another, or with weights are spread evenly
            shares = np.concatenate([(np.arange(quota) + 0.5) / quota for quota in self._quotas])
            self._fixed = np.argsort(shares, kind="stable") if weights else np.arange(self.epoch_size)

    def __getitem__(self, number: int) -> Draw:
        epoch, position = divmod(number, self.epoch_size)
        slots = _permutation(self.epoch_size, _EPOCH, epoch, self._seed) if self._shuffle else self._fixed
        slot = int(slots[position])
        source = int(np.searchsorted(self._ends, slot, side="right"))
        quota = self._quotas[source]
        # A source goes through all its rows before it repeats one, across epochs too.
        count = epoch * quota + slot - (int(self._ends[source]) - quota)
        if quota == self._sizes[source]:  # the slots are shuffled already
            return Draw(epoch, source, count % quota, count // quota)
        return self.nth_of(source, count, epoch)

    def nth_of(self, source: int, count: int, epoch: int) -> Draw:
        """The next draw from a source that has been drawn from `count` times."""
        lap, turn = divmod(count, size := self._sizes[source])
        index = int(_permutation(size, _LAP, source, lap, self._seed)[turn]) if self._shuffle else turn
        return Draw(epoch, source, index, lap)
