"""Which completions of a step's groups are trained on, and with which advantages."""

from collections.abc import Iterator, Sequence

from groupwise.advantages import batch_factor
from groupwise.config.objective import Objective
from groupwise.learner.packing import Piece
from groupwise.records import Group


def pieces_of(groups: Sequence[Group], objective: Objective) -> list[list[Piece]]:
    """For each group, a piece with the completions that count: none if too few do, and with a mixture one a pair."""
    factor = batch_factor((group.scores for group in groups), objective)
    return [list(_pieces(group, factor, objective)) for group in groups]


def _pieces(group: Group, factor: float, objective: Objective) -> Iterator[Piece]:
    rollout, scores, prompt = group.rollout, group.scores, group.rollout.request.prompt
    whole = Piece(
        prompt.token_ids,
        rollout.completions,
        tuple(factor * advantage for advantage in scores.advantages),
        prompt.visuals,
        whole=objective.compares_pairs,
        has_mixture=objective.samples_a_mixture,
        hinted_prompt=prompt.hinted_ids,
    )
    counted = [
        index
        for index, completion in enumerate(rollout.completions)
        if scores.totals[index] is not None
        and completion.loss_mask.any()
        and not (objective.mask_truncated and completion.finish_reason == "length")
    ]
    if objective.samples_a_mixture:
        yield from (whole.select([index, index + 1]) for index in counted if index % 2 == 0 and index + 1 in counted)
    elif objective.compares_pairs:
        if len(pair := [index for index in counted if whole.advantages[index]]) == 2:
            yield whole.select(pair)
    elif counted:
        yield whole.select(counted)
