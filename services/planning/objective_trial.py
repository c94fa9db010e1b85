"""Tries the user's own loss and advantage estimator on made-up values, before a run depends on them."""

from typing import TYPE_CHECKING

from groupwise.algorithms.tokens import CriticTargets, Tokens
from groupwise.config.objective import Objective
from groupwise.errors import InputError, RunError
from groupwise.rewards.estimator import advantages_of, load_estimator
from groupwise.runtime.usercode import keywords_of

if TYPE_CHECKING:
    from torch import Tensor

# Groups that every run meets: mixed, all wrong, all right, and one with a single usable completion.
_GROUPS = ([1.0, 0.0, 0.0, 1.0], [0.0] * 4, [1.0] * 4, [None, 1.0, None, None])
_LENGTHS, _ADVANTAGES = (3, 5, 2, 4), (1.0, -0.5, 0.0, 2.0)


def try_objective(objective: Objective) -> None:
    """Raises `InputError`, naming the function."""
    taken = set(objective.algorithm.args)
    try:
        if objective.advantage:
            taken |= keywords_of(load_estimator(objective), objective.args).keys()
        for rewards in _GROUPS:
            advantages_of(objective, rewards, _LENGTHS)
        if not objective.is_builtin:
            from groupwise.learner.losses.objectives import load_loss  # slow to import

            taken |= load_loss(objective)[1].keys()
            _try_loss(objective)
    except RunError as error:
        raise InputError(str(error)) from None
    if unused := sorted(objective.args.keys() - taken):
        raise InputError(f"objective.args.{unused[0]} is no argument of your loss or advantage estimator")


def _try_loss(objective: Objective) -> None:
    import torch

    from groupwise.learner.losses.objectives import token_loss

    generator = torch.Generator().manual_seed(0)
    owners = torch.arange(len(_LENGTHS)).repeat_interleave(torch.tensor(_LENGTHS))
    algorithm, unit = objective.algorithm, objective.algorithm.unit_size or 1
    values = torch.rand(5, len(owners), generator=generator).requires_grad_()

    def loss(completions: slice) -> "Tensor":
        chosen = (owners >= completions.start) & (owners < completions.stop)
        logprobs, old, sampler, reference = -1 - 0.3 * values[:4, chosen]
        tokens = Tokens(
            logprobs,
            old.detach(),
            sampler.detach(),
            reference.detach() if objective.kl_coef else None,
            values[4, chosen],
            owners[chosen] - completions.start,
            torch.tensor(_ADVANTAGES[completions]),
            values[4, chosen] if algorithm.has_value_head else None,
            CriticTargets(*values[:3, chosen].detach()) if algorithm.has_value_head else None,
            correction=torch.ones_like(logprobs),
        )
        term = token_loss(tokens, objective)
        return sum(term.extra_losses.values(), term.loss)

    where, together = f"objective.type: {objective.type.rpartition(':')[2]}", loss(slice(0, len(_LENGTHS)))
    if not together.requires_grad or not together.isfinite().all():
        problem = "is not finite" if together.requires_grad else "has no gradient; it should depend on tokens.logprobs"
        raise InputError(f"{where} returned a loss that {problem}")
    apart = torch.cat([loss(slice(index, index + unit)) for index in range(0, len(_LENGTHS), unit)])
    if not torch.allclose(together, apart, atol=1e-6):
        raise InputError(
            f"{where} gives a completion another loss beside other completions than alone, so training would depend on "
            "the micro-batches; take no mean or sum over all tokens (tokens.completion_sum sums within a completion)"
        )
