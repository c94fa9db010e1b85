"""A group without its tokens: what the driver reads of it, and enough to plan a step."""

from dataclasses import dataclass

from groupwise.branches import row_lengths
from groupwise.records import Group, Scores


@dataclass(frozen=True)
class Outline:
    scores: Scores
    prompt: int  # tokens
    hint: int  # how much longer the prompt is for a teacher, whose pass has to fit the budget too
    inputs: tuple[int, ...]  # of each completion, whose last token predicts nothing
    rows: tuple[tuple[int, ...], ...]  # of each completion, the length of a padded row for each of its branches

    @classmethod
    def of(cls, group: Group) -> "Outline":
        asked, completions = group.rollout.request.prompt, group.rollout.completions
        prompt = len(asked.token_ids)
        return cls(
            group.scores,
            prompt,
            0 if asked.hinted_ids is None else max(len(asked.hinted_ids) - prompt, 0),
            tuple(len(each.token_ids) - 1 for each in completions),
            tuple(row_lengths(prompt, each) for each in completions),
        )
