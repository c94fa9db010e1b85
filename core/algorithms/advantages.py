"""From rewards to advantages. Values are float64, and `None` stands for a completion without one."""

import itertools
import math
import statistics
from collections.abc import Iterable, Mapping, Sequence

from groupwise.config.objective import Objective
from groupwise.records import Scores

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
    rewards: Mapping[str, Values], weights: Mapping[str, float], objective: Objective
) -> list[float | None]:
    if objective.normalize_rewards:
        rewards = {label: standardise(values) for label, values in rewards.items()}
    return weighted_sum(rewards, weights)


def _preference(first: float | None, second: float | None) -> float:
    """sigmoid(first - second) - 1/2."""
    if first is None or second is None or math.isclose(first, second, rel_tol=1e-14):
        return 0.0
    return math.tanh((first - second) / 2) / 2


def group_advantages(signal: Values, objective: Objective) -> list[float]:
    """For a critic, the scores as they are. For pairs, 1 for the first best and -1 for the first worst.

    With a mixture, neighbours are a pair, and each has its chance of being preferred, less a half.
    """
    if objective.has_critic:
        return [value or 0.0 for value in signal]
    if objective.samples_a_mixture:
        pairs = itertools.zip_longest(signal[::2], signal[1::2])
        return [side * _preference(*pair) for pair in pairs for side in (1, -1)][: len(signal)]
    centred = standardise(signal, scale=objective.advantage_scale == "group")
    if objective.compares_pairs:
        values = [value or 0.0 for value in centred]
        best, worst = values.index(max(values)), values.index(min(values))
        return [float((index == best) - (index == worst)) for index in range(len(values))]
    usable = sum(value is not None for value in signal)
    # R - mean(others) is G / (G - 1) times R - mean(all).
    factor = usable / (usable - 1) if objective.leave_one_out and usable > 1 else 1.0
    return [0.0 if value is None else value * factor for value in centred]


def batch_factor(batch: Iterable[Scores], objective: Objective) -> float:
    """What each advantage of a step is multiplied by."""
    if objective.advantage_scale != "batch":
        return 1.0
    values = [value for scores in batch for value in scores.signal if value is not None]
    return 1 / (statistics.stdev(values) + EPSILON) if len(values) > 1 else 1.0
