"""A micro-batch's loss: its objective's per-token term, with the correction, the KL term and the normaliser."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from groupwise.algorithms.base import Algorithm
from groupwise.algorithms.tokens import TokenLoss, Tokens
from groupwise.config.objective import Objective
from groupwise.config.section import repeated
from groupwise.errors import InputError, RunError
from groupwise.learner.backend.out_of_memory import is_out_of_memory
from groupwise.records.tally import Tally
from groupwise.runtime.usercode import keywords_of, load_function, user_traceback

KL_LINEAR_FROM = 10.0
_OWN_METRICS = {"loss", "policy_loss", "kl_loss", "entropy_loss", "aux_loss", "kl", "entropy", "grad_norm"}


def load_loss(objective: Objective) -> tuple[Callable[..., Any], dict[str, Any]]:
    """The algorithm's loss or the user's function, and its arguments."""
    if not objective.is_loss_function:
        return objective.algorithm.loss, {}
    function = load_function(objective.type, objective.term, "objective.type")
    if isinstance(function, type) and issubclass(function, Algorithm):
        raise InputError(
            f"objective.type: {function.__name__} is an Algorithm, whose defaults are needed to read the config; "
            "pass the class itself from Python, in groupwise.Config(objective={'type': ...})"
        )
    return function, keywords_of(function, objective.args)


def token_loss(tokens: Tokens, objective: Objective) -> TokenLoss:
    function, arguments = load_loss(objective)
    where = f"objective.type: {objective.type.rpartition(':')[2]}"
    try:
        result = function(tokens, **arguments)
    except Exception as error:
        if objective.is_builtin or is_out_of_memory(error):
            raise
        hint = (
            "" if tokens.reference_logprobs is not None else "\n(reference_logprobs is None unless kl_coef is above 0)"
        )
        raise RunError(f"{where} failed:\n{user_traceback()}{hint if 'NoneType' in str(error) else ''}") from None
    term = result if isinstance(result, TokenLoss) else TokenLoss(result)
    for loss in (term.loss, *term.extra_losses.values()):
        if not isinstance(loss, Tensor) or loss.shape != tokens.logprobs.shape:
            got = f"the shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise RunError(
                f"{where} returned {got} for {len(tokens.logprobs)} tokens; it should return a tensor with one value "
                "for each, and leave sums and means to objective.normalizer"
            )
    if taken := repeated([*_OWN_METRICS, *term.metrics, *term.extra_losses]):
        raise RunError(f"{where} returned a metric or loss called {taken}, which is taken; give it another name")
    for name, values in term.metrics.items():
        if not isinstance(values, Tensor) or values.ndim != 1:
            raise RunError(f"{where}: the metric {name} should be a flat tensor, of which the learner takes the mean")
    return term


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


def token_weights(tokens: Tokens, totals: Totals, objective: Objective) -> Tensor | float:
    """Each token's weight in the loss."""
    if objective.normalizer == "completion":
        return 1 / (tokens.lengths * totals.completions)
    return 1 / (totals.tokens if objective.normalizer == "token" else totals.completions * totals.max_new_tokens)


@dataclass(frozen=True)
class Sums:
    """A micro-batch's part of the metrics, still on the device: reading it would make the host wait for the GPU."""

    losses: list[str]  # the parts of the loss, each already a share of the whole
    counts: dict[str, int]  # of the metrics that are means
    values: Tensor  # a sum for each of those, and then the widest gap to the sampler


def tally_of(sums: Sequence[Sums]) -> Tally:
    """In one transfer from the device."""
    tally = Tally()
    rows = torch.stack([own.values for own in sums]).tolist() if sums else []
    for own, (*values, widest_gap) in zip(sums, rows, strict=True):
        for name, value in zip(own.losses, values, strict=False):
            tally.accumulate(name, value)
            tally.accumulate("loss", value)
        for (name, count), value in zip(own.counts.items(), values[len(own.losses) :], strict=True):
            tally.add(name, value, count)
        tally.peak("sampling/sampling_logp_difference/max", widest_gap)
    return tally


def micro_batch_loss(
    tokens: Tokens,
    balance: Tensor | None,
    totals: Totals,
    objective: Objective,
    kl_coef: float,
    own_tokens: Tensor | None = None,
) -> tuple[Tensor, Sums]:
    """This micro-batch's part of the update's loss, and of its metrics. Entropy and KL are of any `own_tokens`."""
    share = token_weights(tokens, totals, objective)
    weight, capped = sampler_weight(tokens, objective)
    term = token_loss(replace(tokens, correction=weight), objective)
    gap = (tokens.old_logprobs - tokens.sampler_logprobs).abs()
    parts = {"policy_loss": (share * (term.loss if term.corrected else weight * term.loss)).sum()}
    averaged = {"entropy": tokens.entropy, "sampling/sampling_logp_difference/mean": gap} | term.metrics

    if tokens.reference_logprobs is not None:
        kl = k3(tokens.reference_logprobs - tokens.logprobs)
        averaged["kl"] = kl * tokens.log_ratio.exp() if objective.kl_ratio else kl
        if objective.algorithm.kl_in_loss:
            parts["kl_loss"] = kl_coef * (share * averaged["kl"]).sum()
    if tokens.teacher_gap is not None:
        averaged["teacher/kl"] = -tokens.teacher_gap
    parts |= {name: (share * loss).sum() for name, loss in term.extra_losses.items()}
    if objective.entropy_coef:
        parts["entropy_loss"] = -objective.entropy_coef * tokens.entropy.sum() / totals.tokens
    if balance is not None:
        parts["aux_loss"] = objective.aux_coef * balance.sum() / totals.completions
    if objective.correction != "none":
        averaged["sampling/frac_capped"] = capped
        averaged["sampling/importance_sampling_ratio/mean"] = weight
    if own_tokens is not None:
        averaged |= {name: averaged[name][own_tokens] for name in ("entropy", "kl")}

    sums = torch.stack([value.detach().double().sum() for value in (*parts.values(), *averaged.values(), gap.max())])
    counts = {name: len(values) for name, values in averaged.items()}
    return torch.stack(list(parts.values())).sum(), Sums(list(parts), counts, sums)
