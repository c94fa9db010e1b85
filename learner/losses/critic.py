"""PPO's critic: a value head, and the advantages and returns of a step's tokens."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from groupwise.config.objective import Objective
from groupwise.learner.batching.packing import MicroBatch
from groupwise.records import Metrics
from groupwise.records.tally import Tally


@dataclass(frozen=True)
class Targets:
    """For the T loss tokens of a micro-batch; fixed for a whole step."""

    old_values: Tensor
    advantages: Tensor
    returns: Tensor


@dataclass(frozen=True)
class Seen:
    """A micro-batch, whose `advantages` are its completions' scores, as the learner saw it before any update."""

    batch: MicroBatch
    values: Tensor  # [T]
    log_ratio: Tensor  # [T] of the policy to the reference
    real: bool


def generalised_advantages(
    rewards: list[float], values: list[float], last: list[bool], gamma: float, decay: float
) -> list[float]:
    """Schulman et al. (2016), from one loss token to the next: an observation between them takes no time."""
    advantages, running, following = [0.0] * len(rewards), 0.0, 0.0
    for token in reversed(range(len(rewards))):
        if last[token]:
            running = following = 0.0
        surprise = rewards[token] + gamma * following - values[token]
        advantages[token] = running = surprise + gamma * decay * running
        following = values[token]
    return advantages


def assess(
    seen: Sequence[Seen], objective: Objective, kl_coef: float, over_all_ranks: Callable[[Tally], Tally]
) -> tuple[list[Targets], Metrics]:
    """Every rank must call this. Whitening and the statistics are over the loss tokens of the whole step."""
    targets, tally = [], Tally()
    for each in seen:
        owners, scores = each.batch.owners.cpu().numpy(), each.batch.advantages.double().cpu().numpy()
        values, penalties = each.values.double().cpu().numpy(), kl_coef * each.log_ratio.double().cpu().numpy()
        last, rewards = np.append(owners[1:] != owners[:-1], True), -penalties
        rewards[last] += scores
        # With a decay below 1 a return is mostly the critic's own guess, so the critic is judged on what was earned.
        advantages, misses = (
            np.array(generalised_advantages(rewards.tolist(), values.tolist(), last.tolist(), objective.gamma, decay))
            for decay in (objective.gae_lambda, 1.0)
        )
        returns = advantages + values
        targets.append(Targets(each.values, *(each.values.new_tensor(array) for array in (advantages, returns))))
        if each.real:
            tally.add("kl_penalty", penalties.sum(), len(scores))
            tally.add("reward_after_kl", rewards.sum(), len(scores))
            for name, array in (
                ("value", values),
                ("advantage", advantages),
                ("miss", misses),
                ("return", misses + values),
            ):
                tally.add(name, array.sum(), len(array))
                tally.add(f"{name} squared", np.square(array).sum(), len(array))

    means = {name: float(value or 0.0) for name, value in over_all_ranks(tally).values().items()}
    variance, error, spread = (
        max(means[f"{name} squared"] - means[name] ** 2, 0.0) for name in ("advantage", "miss", "return")
    )
    if objective.whiten:
        scale = 1 / math.sqrt(variance + 1e-8)
        targets = [replace(target, advantages=(target.advantages - means["advantage"]) * scale) for target in targets]
    return targets, {
        "kl_penalty": means["kl_penalty"],
        "reward_after_kl": means["reward_after_kl"],
        "value/mean": means["value"],
        "value/return_mean": means["return"],
        "value/explained_variance": 1 - error / spread if spread > 1e-12 else None,
    }
