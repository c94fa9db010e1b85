"""The arithmetic that advantages are made with. Values are float64; `None` stands for an unusable completion."""

import math
import statistics
from collections.abc import Mapping, Sequence

EPSILON = 1e-4

Values = Sequence[float | None]


def weighted_sum(rewards: Mapping[str, Values], weights: Mapping[str, float]) -> list[float | None]:
    """Per completion, the sum over the rewards that apply to it."""
    totals: list[float | None] = []
    for values in zip(*rewards.values(), strict=True):
        terms = [weights[label] * value for label, value in zip(rewards, values, strict=True) if value is not None]
        totals.append(math.fsum(terms) if terms else None)
    return totals


def standardise(values: Values, *, scale: bool = True) -> list[float | None]:
    """Subtracts the mean and, with `scale`, divides by the deviation. Equal values give exactly 0."""
    present = [value for value in values if value is not None]
    # The tolerance absorbs rounding in a weighted sum, where 0.1 + 0.2 is not 0.3.
    if len(present) < 2 or math.isclose(min(present), max(present), rel_tol=1e-14):
        return [None if value is None else 0.0 for value in values]
    mean = statistics.fmean(present)
    divisor = statistics.stdev(present) + EPSILON if scale else 1.0
    return [None if value is None else (value - mean) / divisor for value in values]


def learning_signal(
    rewards: Mapping[str, Values], weights: Mapping[str, float], *, normalize: bool
) -> list[float | None]:
    if normalize:
        rewards = {label: standardise(values) for label, values in rewards.items()}
    return weighted_sum(rewards, weights)
