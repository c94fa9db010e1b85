"""The objectives: each is a per-token term, and a normaliser turns the terms into a loss.

Tensors are flat over the T loss tokens of a micro-batch, so there is no padding to mask.
`docs/objectives.md` gives the formulas.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor, nn

from groupwise.config.objective import Objective, ObjectiveType
from groupwise.learner.critic import Targets
from groupwise.tally import Tally

MAX_LOG_RATIO = 20.0
KL_LINEAR_FROM = 10.0


@dataclass(frozen=True)
class Tokens:
    logprobs: Tensor  # [T] the policy's, with gradient
    old_logprobs: Tensor  # [T] the policy's at the start of the step
    sampler_logprobs: Tensor  # [T]
    reference_logprobs: Tensor | None  # [T]
    entropy: Tensor  # [T]
    owners: Tensor  # [T] which completion the token is in
    completion_advantages: Tensor  # [S]
    values: Tensor | None = None  # [T] the critic's, with gradient
    targets: Targets | None = None

    def sums(self, values: Tensor) -> Tensor:
        """[S] the sum over each completion."""
        return torch.zeros_like(self.completion_advantages).index_add(0, self.owners, values)

    def completion_sum(self, values: Tensor) -> Tensor:
        """For each token, the sum over its completion."""
        return self.sums(values)[self.owners]

    @cached_property
    def lengths(self) -> Tensor:
        return self.completion_sum(torch.ones_like(self.old_logprobs))

    @cached_property
    def advantages(self) -> Tensor:
        return self.targets.advantages if self.targets else self.completion_advantages[self.owners]

    @cached_property
    def log_ratio(self) -> Tensor:
        return (self.logprobs - self.old_logprobs).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)


@dataclass(frozen=True)
class Term:
    loss: Tensor  # [T]
    clipped_low: Tensor | None = None  # [T] bool; None for an objective that does not clip
    clipped_high: Tensor | None = None
    observed: dict[str, Tensor] = field(default_factory=dict)  # metrics of its own, each a mean of these values


def _clipped(ratio: Tensor, advantages: Tensor, weight: Tensor, objective: Objective) -> Term:
    low, high = 1 - objective.clip_low, 1 + objective.clip_high
    ceiling = objective.dual_clip or math.inf
    # min(r·A, clip(r)·A), written by the sign of A.
    bounded = torch.where(advantages >= 0, ratio.clamp(max=high), ratio.clamp(low, ceiling))
    above = ((ratio > high) & (advantages > 0)) | ((ratio > ceiling) & (advantages < 0))
    return Term(-weight * bounded * advantages, (ratio < low) & (advantages < 0), above)


def token_clip(tokens: Tokens, weight: Tensor, objective: Objective) -> Term:
    return _clipped(tokens.log_ratio.exp(), tokens.advantages, weight, objective)


def gspo(tokens: Tokens, weight: Tensor, objective: Objective) -> Term:
    ratio = (tokens.completion_sum(tokens.log_ratio) / tokens.lengths).exp()
    return _clipped(ratio, tokens.advantages, weight, objective)


def gspo_token(tokens: Tokens, weight: Tensor, objective: Objective) -> Term:
    """The sequence's ratio in value, with a gradient that reaches each token through its own term alone."""
    sequence = (tokens.completion_sum(tokens.log_ratio) / tokens.lengths).detach()
    ratio = (sequence + (tokens.logprobs - tokens.logprobs.detach())).exp()
    return _clipped(ratio, tokens.advantages, weight, objective)


def cispo(tokens: Tokens, weight: Tensor, objective: Objective) -> Term:
    ratio = tokens.log_ratio.detach().exp()
    low, high = 1 - objective.clip_low, 1 + objective.clip_high
    loss = -weight * ratio.clamp(low, high) * tokens.advantages * tokens.logprobs
    acts = tokens.advantages != 0
    return Term(loss, (ratio < low) & acts, (ratio > high) & acts)


def sapo(tokens: Tokens, weight: Tensor, objective: Objective) -> Term:
    tau = torch.where(tokens.advantages > 0, objective.sapo_tau_pos, objective.sapo_tau_neg)
    gate = torch.sigmoid(tau * (tokens.log_ratio.exp() - 1)) * 4 / tau
    return Term(-weight * gate * tokens.advantages)


def vespo(tokens: Tokens, weight: Tensor, objective: Objective) -> Term:
    """The sampler's weight goes inside the kernel, as part of the sequence's ratio."""
    kept = weight > 0
    log_weight = weight.log() / (tokens.lengths if objective.correction_level == "sequence" else 1)
    log_ratio = tokens.completion_sum(torch.where(kept, tokens.log_ratio.detach() + log_weight, 0.0))
    log_ratio = log_ratio.clamp(math.log(1e-8), MAX_LOG_RATIO)
    positive = tokens.advantages >= 0
    power = torch.where(positive, objective.vespo_k_pos, objective.vespo_k_neg)
    decay = torch.where(positive, objective.vespo_lambda_pos, objective.vespo_lambda_neg)
    kernel = (power * log_ratio + decay * (1 - log_ratio.exp())).exp()
    return Term(-(kernel * kept) * tokens.advantages * tokens.logprobs)


def preference(tokens: Tokens, _weight: Tensor, objective: Objective) -> Term:
    """Completions come in pairs, with an advantage of 1 and of -1. Every token of a pair has the pair's loss."""
    assert tokens.reference_logprobs is not None
    beta = objective.kl_coef
    logprobs, gains = tokens.sums(tokens.logprobs), tokens.sums(tokens.logprobs - tokens.reference_logprobs)
    margin = (gains * tokens.completion_advantages).view(-1, 2).sum(1)
    loss = (margin - 1 / (2 * beta)) ** 2 if objective.dpo_loss == "ipo" else -nn.functional.logsigmoid(beta * margin)
    observed = {"rewards/margins": beta * margin, "rewards/accuracies": margin > 0}
    ranking = tokens.completion_advantages.view(-1, 2).argsort(descending=True)  # a mask would need the host
    for side, members in (("chosen", ranking[:, :1]), ("rejected", ranking[:, 1:])):
        logprob, gain = (each.view(-1, 2).gather(1, members)[:, 0] for each in (logprobs, gains))
        observed |= {f"logps/{side}": logprob, f"rewards/{side}": beta * gain}
    return Term(loss[tokens.owners // 2], observed=observed)


def value_term(values: Tensor, targets: Targets, objective: Objective) -> tuple[Tensor, Tensor]:
    """Half the squared error, or that of the clipped value if it is larger; and where it is."""
    reach = objective.value_clip or math.inf
    bounded = values.clamp(targets.old_values - reach, targets.old_values + reach)
    plain, clipped = ((each - targets.returns) ** 2 for each in (values, bounded))
    return torch.maximum(plain, clipped) / 2, clipped > plain


TERMS: dict[ObjectiveType, Callable[[Tokens, Tensor, Objective], Term]] = {
    "grpo": token_clip,
    "dapo": token_clip,
    "dr_grpo": token_clip,
    "gspo": gspo,
    "gspo_token": gspo_token,
    "cispo": cispo,
    "sapo": sapo,
    "vespo": vespo,
    "ppo": token_clip,
    "online_dpo": preference,
}


def sampler_weight(tokens: Tokens, objective: Objective) -> tuple[Tensor, Tensor]:
    """The correction for having sampled from other probabilities than the learner's, and where it met its cap."""
    gap = tokens.old_logprobs - tokens.sampler_logprobs
    if objective.correction == "none":
        return torch.ones_like(gap), torch.zeros_like(gap, dtype=torch.bool)
    ratio = (tokens.completion_sum(gap) if objective.correction_level == "sequence" else gap).exp()
    capped = ratio > objective.correction_cap
    return ratio.masked_fill(capped, objective.correction_cap if objective.correction == "truncate" else 0.0), capped


def k3(log_ratio: Tensor) -> Tensor:
    """exp(d) - d - 1, continued along its tangent for large d: finite, and still pulling the policy back."""
    bounded = log_ratio.clamp(max=KL_LINEAR_FROM)
    return bounded.expm1() - bounded + math.expm1(KL_LINEAR_FROM) * (log_ratio - KL_LINEAR_FROM).relu()


@dataclass(frozen=True)
class Totals:
    """The size of a whole update, on all ranks and with skipped groups: the denominators."""

    completions: int
    tokens: int
    max_new_tokens: int


def shares(tokens: Tokens, totals: Totals, objective: Objective) -> Tensor | float:
    """Each token's weight in the loss."""
    if objective.normalizer == "completion":
        return 1 / (tokens.lengths * totals.completions)
    return 1 / (totals.tokens if objective.normalizer == "token" else totals.completions * totals.max_new_tokens)


@dataclass(frozen=True)
class Sums:
    """A micro-batch's part of the metrics, still on the device: reading it would make the host wait for the GPU."""

    counts: dict[str, int]  # 0 for a part of the loss, which is already a share of the whole
    values: Tensor  # a sum for each of those, and then the widest gap to the sampler


def tally_of(sums: Sequence[Sums]) -> Tally:
    """In one transfer from the device."""
    tally = Tally()
    rows = torch.stack([each.values for each in sums]).tolist() if sums else []
    for each, (*values, widest_gap) in zip(sums, rows, strict=True):
        for (name, count), value in zip(each.counts.items(), values, strict=True):
            tally.add(name, value, count)
        tally.peak("sampling/sampling_logp_difference/max", widest_gap)
    return tally


def micro_batch_loss(
    tokens: Tokens, balance: Tensor | None, totals: Totals, objective: Objective, kl_coef: float
) -> tuple[Tensor, Sums]:
    """This micro-batch's part of the update's loss, and of its metrics."""
    share = shares(tokens, totals, objective)
    weight, capped = sampler_weight(tokens, objective)
    term = TERMS[objective.type](tokens, weight, objective)
    gap = (tokens.old_logprobs - tokens.sampler_logprobs).abs()
    parts = {"policy_loss": (share * term.loss).sum()}
    averaged = {"entropy": tokens.entropy, "sampling/sampling_logp_difference/mean": gap} | term.observed

    if tokens.reference_logprobs is not None:
        kl = k3(tokens.reference_logprobs - tokens.logprobs)
        averaged["kl"] = kl * tokens.log_ratio.exp() if objective.kl_ratio else kl
        if objective.kl_in_loss:
            parts["kl_loss"] = kl_coef * (share * averaged["kl"]).sum()
    if tokens.values is not None and tokens.targets:
        errors, averaged["value/clip_ratio"] = value_term(tokens.values, tokens.targets, objective)
        parts["value_loss"] = objective.value_coef * (share * errors).sum()
    if objective.entropy_coef:
        parts["entropy_loss"] = -objective.entropy_coef * tokens.entropy.sum() / totals.tokens
    if balance is not None:
        parts["aux_loss"] = objective.aux_coef * balance.sum() / totals.completions
    if term.clipped_low is not None and term.clipped_high is not None:
        averaged["clip_ratio/low_mean"] = term.clipped_low
        averaged["clip_ratio/high_mean"] = term.clipped_high
        averaged["clip_ratio/region_mean"] = term.clipped_low | term.clipped_high
    if objective.correction != "none":
        averaged["sampling/frac_capped"] = capped

    sums = torch.stack([value.detach().double().sum() for value in (*parts.values(), *averaged.values(), gap.max())])
    counts = dict.fromkeys(parts, 0) | {name: len(values) for name, values in averaged.items()}
    return torch.stack(list(parts.values())).sum(), Sums(counts, sums)


def loss_parts(objective: Objective) -> list[str]:
    """The metrics that add up to `loss`."""
    in_use = {
        "kl_loss": objective.kl_coef and objective.kl_in_loss,
        "value_loss": objective.has_critic,
        "entropy_loss": objective.entropy_coef,
        "aux_loss": objective.aux_coef,
    }
    return ["policy_loss", *(name for name, coefficient in in_use.items() if coefficient)]
