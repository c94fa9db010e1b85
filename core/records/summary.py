"""A group without its tokens: what the driver reads of it, and enough to plan a step."""

from dataclasses import dataclass

from groupwise.records import Group, Scores
from groupwise.records.branches import row_lengths


@dataclass(frozen=True)
class GroupSummary:
    scores: Scores
    prompt: int  # tokens
    hint: int  # how much longer the prompt is for a teacher, whose pass has to fit the budget too
    inputs: tuple[int, ...]  # of each completion, whose last token predicts nothing
    rows: tuple[tuple[int, ...], ...]  # of each completion, the length of a padded row for each of its branches

    @classmethod
    def of(cls, group: Group) -> "GroupSummary":
        asked, completions = group.rollout.request.prompt, group.rollout.completions
        prompt = len(asked.token_ids)
        return cls(
            group.scores,
            prompt,
            0 if asked.hinted_ids is None else max(len(asked.hinted_ids) - prompt, 0),
            tuple(len(completion.token_ids) - 1 for completion in completions),
            tuple(row_lengths(prompt, completion) for completion in completions),
        )
