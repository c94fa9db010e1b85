"""Telling a real change in a metric from its noise."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from groupwise.rundir.series import Column

FEWEST_ROWS = 3


def observed(values: Column) -> Column:
    return values.compress(~np.isnan(values))


def mean(values: Column) -> float:
    """The mean of the values that are not NaN, or NaN if there are none."""
    values = observed(values)
    return float(values.mean()) if len(values) else math.nan


def trailing_sum(values: Column | NDArray[np.bool_], window: int) -> Column:
    """A moving sum. It adds term by term, since one huge value would spoil the precision of a running total."""
    total = values.astype(np.float64)
    for lag in range(1, min(window, len(values))):
        total[lag:] += values[:-lag]
    return total


@dataclass(frozen=True)
class Span:
    """A range of rows in which a condition held."""

    first: int  # rows, both included
    last: int
    ongoing: bool

    def of(self, values: Column) -> Column:
        return values[self.first : self.last + 1]

    def __len__(self) -> int:
        return self.last - self.first + 1


def recurring(seen: NDArray[np.bool_], times: int, within: int) -> Span | None:
    """The latest stretch in which something was seen so many times within so many rows.

    A history too short for that counts if it was seen in every row.
    """
    if FEWEST_ROWS <= len(seen) < times and seen.all():
        return Span(0, len(seen) - 1, True)
    rows = np.flatnonzero(seen)
    if len(rows) < times:
        return None
    ends, starts = rows[times - 1 :], rows[: len(rows) - times + 1]
    dense = ends - starts < within
    ends, starts = ends[dense], starts[dense]
    if not len(ends):
        return None
    breaks = np.flatnonzero(starts[1:] - ends[:-1] > within)
    first = starts[breaks[-1] + 1 if len(breaks) else 0]
    return Span(int(first), int(ends[-1]), bool(starts[-1] >= len(seen) - within))


def unlikely_streak(seen: NDArray[np.bool_]) -> Span | None:
    """The streak that the history ends with, if its earlier rows make it too long to be chance.

    With one prompt a step, or a reward that is rarely earned, several empty steps in a row are ordinary.
    """
    others = np.flatnonzero(~seen)
    if not len(others):
        return recurring(seen, 5, 5)
    first = int(others[-1]) + 1
    share = (first - len(others) + 0.5) / (first + 1)
    needed = min(max(math.log(0.005 / len(others)) / math.log(share), FEWEST_ROWS), 50)
    return Span(first, len(seen) - 1, True) if len(seen) - first >= needed else None


def noise(values: Column) -> float:
    """The standard deviation of the values around their trend, estimated from second differences."""
    return float(np.abs(np.diff(values, 2)).mean()) * math.sqrt(math.pi / 12)


@dataclass(frozen=True)
class Fall:
    """A significant drop of a metric from its peak."""

    onset: int  # the first row that is clearly lower
    window: int
    peak: float
    now: float


def fall(values: Column) -> Fall | None:
    """A drop from the best stretch to the latest that is large, and beyond what picking the best would give."""
    count = len(values)
    for window in (2,) if count < 10 else (5, 20, 100):
        if count < 2 * window:
            break
        smooth = np.convolve(values, np.full(window, 1 / window), "valid")
        best = int(smooth.argmax())
        drop = smooth[best] - smooth[-1]
        scale = max(abs(smooth[best]), smooth[best] - smooth.min())
        near = values[max(best - 10, 0) :]
        margin = (2 * math.sqrt(2 * math.log(count)) + 0.5) * (1 + 5 / len(near))
        if drop > max(0.2 * scale, margin * noise(near) / math.sqrt(window)):
            last_high = int(np.flatnonzero(smooth >= smooth[best] - drop / 4)[-1])
            still_high = np.flatnonzero(values[last_high : last_high + window] >= smooth[best] - drop / 2)
            onset = min(last_high + min(int(still_high[-1]), window // 2 + 2) + 1, count - 1)
            return Fall(onset, window, float(smooth[best]), float(smooth[-1]))
    return None


def rise(values: Column) -> tuple[float, float, bool]:
    """The first and the last quarter's means, and whether the last is clearly higher."""
    window = max(len(values) // 4, 1)
    start, now = float(values[:window].mean()), float(values[-window:].mean())
    return start, now, len(values) >= 5 and now - start > 2.5 * noise(values) * math.sqrt(2 / window)
