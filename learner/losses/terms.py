"""The per-token terms of the built-in objectives. `docs/objectives.md` gives the formulas.

Each is written as a user's loss is: it takes the tokens, and by name the settings that it needs.
"""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor, nn

from groupwise.learner.losses.critic import Targets

MAX_LOG_RATIO = 20.0


@dataclass(frozen=True)
class Tokens:
    """What a loss is given: the T loss tokens of a micro-batch's S completions, flat and with no padding."""

    logprobs: Tensor  # [T] the policy's, with gradient
    old_logprobs: Tensor  # [T] the policy's at the start of the step
    sampler_logprobs: Tensor  # [T]
    reference_logprobs: Tensor | None  # [T]
    entropy: Tensor  # [T]
    owners: Tensor  # [T] which completion the token is in
    completion_advantages: Tensor  # [S]
    values: Tensor | None = None  # [T] the critic's, with gradient
    targets: Targets | None = None
    correction: Tensor | None = None  # [T] the importance weight for the sampler's probabilities
    teacher_gap: Tensor | None = None  # [T] the teacher's log-probs less the policy's at the start of the step
    teacher_weight: float = 1.0

    def sums(self, values: Tensor) -> Tensor:
        """[S] the sum over each completion."""
        return torch.zeros_like(self.completion_advantages).index_add(0, self.owners, values)

    def completion_sum(self, values: Tensor) -> Tensor:
        """For each token, the sum over its completion."""
        return self.sums(values)[self.owners]

    @cached_property
    def lengths(self) -> Tensor:
        """For each token, the length of its completion."""
        return self.completion_sum(torch.ones_like(self.old_logprobs))

    @cached_property
    def advantages(self) -> Tensor:
        of_task = self.targets.advantages if self.targets else self.completion_advantages[self.owners]
        return of_task if self.teacher_gap is None else of_task + self.teacher_weight * self.teacher_gap

    @cached_property
    def log_ratio(self) -> Tensor:
        return (self.logprobs - self.old_logprobs).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)


@dataclass(frozen=True)
class Term:
    """A loss for each token, with what a built-in objective reports beside it."""

    loss: Tensor  # [T]
    clipped_low: Tensor | None = None  # [T] bool; None for an objective that does not clip
    clipped_high: Tensor | None = None
    observed: dict[str, Tensor] = field(default_factory=dict)  # metrics of its own, each a mean of these values
    corrected: bool = False  # whether the loss has `Tokens.correction` in it already


def _clipped(ratio: Tensor, advantages: Tensor, clip_low: float, clip_high: float, dual_clip: float | None) -> Term:
    low, high, ceiling = 1 - clip_low, 1 + clip_high, dual_clip or math.inf
    # min(r·A, clip(r)·A), written by the sign of A.
    bounded = torch.where(advantages >= 0, ratio.clamp(max=high), ratio.clamp(low, ceiling))
    above = ((ratio > high) & (advantages > 0)) | ((ratio > ceiling) & (advantages < 0))
    return Term(-bounded * advantages, (ratio < low) & (advantages < 0), above)


def token_clip(tokens: Tokens, clip_low: float, clip_high: float, dual_clip: float | None) -> Term:
    return _clipped(tokens.log_ratio.exp(), tokens.advantages, clip_low, clip_high, dual_clip)


def gspo(tokens: Tokens, clip_low: float, clip_high: float, dual_clip: float | None) -> Term:
    ratio = (tokens.completion_sum(tokens.log_ratio) / tokens.lengths).exp()
    return _clipped(ratio, tokens.advantages, clip_low, clip_high, dual_clip)


def gspo_token(tokens: Tokens, clip_low: float, clip_high: float, dual_clip: float | None) -> Term:
    """The sequence's ratio in value, with a gradient that reaches each token through its own term alone."""
    sequence = (tokens.completion_sum(tokens.log_ratio) / tokens.lengths).detach()
    ratio = (sequence + (tokens.logprobs - tokens.logprobs.detach())).exp()
    return _clipped(ratio, tokens.advantages, clip_low, clip_high, dual_clip)


def cispo(tokens: Tokens, clip_low: float, clip_high: float) -> Term:
    ratio = tokens.log_ratio.detach().exp()
    low, high = 1 - clip_low, 1 + clip_high
    acts = tokens.advantages != 0
    return Term(
        -ratio.clamp(low, high) * tokens.advantages * tokens.logprobs, (ratio < low) & acts, (ratio > high) & acts
    )


def sapo(tokens: Tokens, sapo_tau_pos: float, sapo_tau_neg: float) -> Tensor:
    tau = torch.where(tokens.advantages > 0, sapo_tau_pos, sapo_tau_neg)
    return -torch.sigmoid(tau * (tokens.log_ratio.exp() - 1)) * 4 / tau * tokens.advantages


def vespo(
    tokens: Tokens,
    vespo_k_pos: float,
    vespo_k_neg: float,
    vespo_lambda_pos: float,
    vespo_lambda_neg: float,
    correction_level: str,
) -> Term:
    """The sampler's weight goes inside the kernel, as part of the sequence's ratio."""
    assert tokens.correction is not None
    kept = tokens.correction > 0
    log_weight = tokens.correction.log() / (tokens.lengths if correction_level == "sequence" else 1)
    log_ratio = tokens.completion_sum(torch.where(kept, tokens.log_ratio.detach() + log_weight, 0.0))
    log_ratio = log_ratio.clamp(math.log(1e-8), MAX_LOG_RATIO)
    positive = tokens.advantages >= 0
    power = torch.where(positive, vespo_k_pos, vespo_k_neg)
    decay = torch.where(positive, vespo_lambda_pos, vespo_lambda_neg)
    kernel = (power * log_ratio + decay * (1 - log_ratio.exp())).exp()
    return Term(-(kernel * kept) * tokens.advantages * tokens.logprobs, corrected=True)


def _compare_pairs(tokens: Tokens, beta: float) -> tuple[Tensor, dict[str, Tensor]]:
    """[S/2] how much more the better of each pair has gained on the reference than the worse; 0 for a tie."""
    assert tokens.reference_logprobs is not None
    logprobs, gains = tokens.sums(tokens.logprobs), tokens.sums(tokens.logprobs - tokens.reference_logprobs)
    margin = (gains * tokens.completion_advantages.sign()).view(-1, 2).sum(1)
    observed = {"rewards/margins": beta * margin, "rewards/accuracies": margin > 0}
    ranking = tokens.completion_advantages.view(-1, 2).argsort(descending=True, stable=True)  # a mask needs the host
    for side, members in (("chosen", ranking[:, :1]), ("rejected", ranking[:, 1:])):
        logprob, gain = (each.view(-1, 2).gather(1, members)[:, 0] for each in (logprobs, gains))
        observed |= {f"logps/{side}": logprob, f"rewards/{side}": beta * gain}
    return margin, observed


def preference(tokens: Tokens, kl_coef: float, dpo_loss: str) -> Term:
    """Completions come in pairs, with opposite advantages. Every token of a pair has the pair's loss."""
    beta = kl_coef
    margin, observed = _compare_pairs(tokens, beta)
    loss = (margin - 1 / (2 * beta)) ** 2 if dpo_loss == "ipo" else -nn.functional.logsigmoid(beta * margin)
    return Term(loss[tokens.owners // 2], observed=observed)


def xpo(tokens: Tokens, kl_coef: float, dpo_loss: str, xpo_alpha: float) -> Term:
    """The second of each pair is the mixture's. Making it less likely is the bonus for exploring."""
    term = preference(tokens, kl_coef, dpo_loss)
    return replace(term, loss=term.loss + xpo_alpha * tokens.sums(tokens.logprobs)[1::2][tokens.owners // 2])


def nash_md(tokens: Tokens, kl_coef: float) -> Term:
    """Only the first of each pair, the policy's own, has a gradient. Its advantage is P - 1/2."""
    assert tokens.reference_logprobs is not None
    drift = (tokens.logprobs - tokens.reference_logprobs).detach()
    loss = tokens.sums((kl_coef * drift - tokens.advantages) * tokens.logprobs)[::2]
    return Term(loss[tokens.owners // 2], observed=_compare_pairs(tokens, kl_coef)[1])
