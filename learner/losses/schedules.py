"""The two numbers that change as a run goes on: the learning rate and the KL coefficient."""

import math

from groupwise.config.objective import Objective
from groupwise.config.schema import OptimizerConfig


def learning_rate(done: int, horizon: int, optimizer: OptimizerConfig, ahead: float = 0.0) -> float:
    """The rate of the update that follows `done` others, of `horizon` in all. The first is never 0.

    `ahead` is how many updates will not be made, since their prompts were filtered out.
    """
    warmup = optimizer.warmup_updates or math.ceil(round(optimizer.warmup_ratio * horizon, 9))
    warmed = done if optimizer.warmup_updates else done + ahead
    if warmed < warmup:
        return optimizer.lr * min((warmed + 1) / warmup, 1.0)
    progress = min((done + ahead - warmup) / max(horizon - warmup, 1), 1.0)
    shape = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return optimizer.lr * (1 - (1 - optimizer.min_lr_ratio) * (1 - shape[optimizer.schedule]))


def next_kl_coef(coefficient: float, kl: float | None, objective: Objective) -> float:
    """The proportional controller of Ziegler et al. (2019), once per step."""
    if objective.kl_target is None or kl is None:
        return coefficient
    error = min(max(kl / objective.kl_target - 1, -0.2), 0.2)
    return coefficient * (1 + objective.kl_rate * error)
