"""Which completions of a step's groups are trained on, and with which advantages."""

from collections.abc import Iterator, Sequence

from groupwise.algorithms.advantages import batch_factor
from groupwise.config.objective import Objective
from groupwise.learner.batching.micro_batches import Part
from groupwise.records.summary import GroupSummary


def parts_of(summaries: Sequence[GroupSummary], objective: Objective) -> list[list[Part]]:
    """For each group, a part with the completions that count: none if too few do, and with a mixture one a pair."""
    factor = batch_factor((summary.scores for summary in summaries), objective)
    return [list(_parts(place, summary, factor, objective)) for place, summary in enumerate(summaries)]


def _parts(place: int, summary: GroupSummary, factor: float, objective: Objective) -> Iterator[Part]:
    scores = summary.scores
    nothing = Part(place, summary, (), factor, whole=objective.compares_pairs)
    counted = [
        index
        for index, total in enumerate(scores.totals)
        if total is not None and scores.lengths[index] and not (objective.mask_truncated and scores.truncated[index])
    ]
    if objective.samples_a_mixture:
        yield from (nothing.select([index, index + 1]) for index in counted if index % 2 == 0 and index + 1 in counted)
    elif objective.compares_pairs:
        if len(pair := [index for index in counted if scores.advantages[index]]) == 2:
            yield nothing.select(pair)
    elif counted:
        yield nothing.select(counted)
