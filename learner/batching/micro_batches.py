"""Cutting an update's completions into micro-batches and dealing them to ranks, from their sizes alone."""

import functools
import heapq
from collections.abc import Sequence
from dataclasses import dataclass, replace

from groupwise.records.summary import GroupSummary


@dataclass(frozen=True)
class Part:
    """Those of a group's completions that go into one micro-batch."""

    group: int  # its place in the step
    summary: GroupSummary
    members: tuple[int, ...]
    factor: float = 1.0  # on the group's advantages
    whole: bool = False  # never split, since its loss is no sum over its completions

    @property
    def advantages(self) -> tuple[float, ...]:
        return tuple(self.factor * self.summary.scores.advantages[index] for index in self.members)

    @functools.cached_property
    def tokens(self) -> int:
        return self.summary.prompt + sum(self.summary.inputs[index] for index in self.members)

    @functools.cached_property
    def rows(self) -> list[int]:
        """The lengths of its padded rows."""
        return [row for index in self.members for row in self.summary.rows[index]]

    @property
    def width(self) -> int:
        return max(self.rows) + self.summary.hint

    def select(self, members: Sequence[int]) -> "Part":
        return replace(self, members=tuple(members))


def _split(part: Part, budget: int) -> list[Part]:
    """First fit, longest first. A completion that is over the budget with its prompt goes alone."""
    if part.whole:
        return [part]
    slots: list[list[int]] = []
    room: list[int] = []
    costs = part.summary.inputs
    for index in sorted(part.members, key=lambda index: -costs[index]):
        slot = next((slot for slot, left in enumerate(room) if costs[index] <= left), len(slots))
        if slot == len(slots):
            slots.append([])
            room.append(budget - part.summary.prompt - part.summary.hint)
        slots[slot].append(index)
        room[slot] -= costs[index]
    return [part.select(sorted(members)) for members in slots]


def _one_by_one(part: Part) -> list[Part]:
    return [part] if part.whole else [part.select([index]) for index in part.members]


def _fill(parts: list[Part], budget: int, *, shared: bool) -> list[list[Part]]:
    """First fit over parts that come longest first. A padded row costs as much as the first of its batch."""
    batches: list[list[Part]] = []
    used: list[int] = []
    for part in parts:
        rows = 0 if shared else len(part.rows)
        tokens = part.tokens + part.summary.hint if shared else rows * part.width
        for slot, batch in enumerate(batches):
            cost = tokens if shared else rows * batch[0].width
            if used[slot] + cost <= budget:
                batch.append(part)
                used[slot] += cost
                break
        else:
            batches.append([part])
            used.append(tokens)
    return batches


def plan(groups: Sequence[Part], budget: int, ranks: int, *, shared: bool) -> list[list[list[Part]]]:
    """For each rank, its micro-batches. Ranks are balanced by tokens."""
    if shared:
        if len(groups) < ranks:  # split groups rather than leave ranks idle
            share = -(-sum(group.tokens for group in groups) // ranks)
            limits = [min(budget, share + group.summary.prompt + group.summary.hint) for group in groups]
        else:
            limits = [budget] * len(groups)
        parts = [part for group, limit in zip(groups, limits, strict=True) for part in _split(group, limit)]
    else:
        parts = [part for group in groups for part in _one_by_one(group)]

    shares: list[list[Part]] = [[] for _ in range(ranks)]
    loads = [(0, rank) for rank in range(ranks)]
    for part in sorted(parts, key=lambda part: -(part.tokens if shared else part.width)):
        load, rank = heapq.heappop(loads)
        shares[rank].append(part)
        heapq.heappush(loads, (load + part.tokens, rank))
    return [_fill(share, budget, shared=shared) for share in shares]
