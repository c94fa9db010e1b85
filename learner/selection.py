"""Which completions of a step's groups are trained on, and with which advantages."""

from collections.abc import Iterator, Sequence

from groupwise.advantages import batch_factor
from groupwise.config.objective import Objective
from groupwise.learner.batching import Part
from groupwise.outline import Outline


def parts_of(outlines: Sequence[Outline], objective: Objective) -> list[list[Part]]:
    """For each group, a part with the completions that count: none if too few do, and with a mixture one a pair."""
    factor = batch_factor((each.scores for each in outlines), objective)
    return [list(_parts(place, each, factor, objective)) for place, each in enumerate(outlines)]


def _parts(place: int, outline: Outline, factor: float, objective: Objective) -> Iterator[Part]:
    scores = outline.scores
    nothing = Part(place, outline, (), factor, whole=objective.compares_pairs)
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
