"""A group without its tokens: what the driver reads of it, and enough to plan a step."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from groupwise.records import Completion, Group, Scores, TokenIds
from groupwise.records.branches import row_lengths


@dataclass(frozen=True)
class GroupSizes:
    """How many tokens a prompt and its completions take in a micro-batch."""

    prompt: int
    hint: int  # how much longer the prompt is for a teacher, whose pass has to fit the budget too
    inputs: tuple[int, ...]  # of each completion, whose last token predicts nothing
    rows: tuple[tuple[int, ...], ...]  # of each completion, the length of a padded row for each of its branches
    loss_tokens: tuple[int, ...]  # of each completion

    @classmethod
    def of(cls, prompt: TokenIds, hinted_prompt: TokenIds | None, completions: Sequence[Completion]) -> Self:
        return cls(
            len(prompt),
            0 if hinted_prompt is None else max(len(hinted_prompt) - len(prompt), 0),
            tuple(len(completion.token_ids) - 1 for completion in completions),
            tuple(row_lengths(len(prompt), completion) for completion in completions),
            tuple(int(completion.loss_mask.sum()) for completion in completions),
        )


@dataclass(frozen=True)
class GroupSummary:
    """A group's scores and sizes."""

    scores: Scores
    sizes: GroupSizes

    @classmethod
    def of(cls, group: Group) -> Self:
        prompt = group.rollout.request.prompt
        return cls(group.scores, GroupSizes.of(prompt.token_ids, prompt.hinted_ids, group.rollout.completions))
