"""Cutting an update's completions into micro-batches and dealing them to ranks, from their sizes alone."""

import functools
import heapq
from collections.abc import Sequence
from dataclasses import dataclass, replace

from groupwise.records.summary import GroupSizes


@dataclass(frozen=True)
class GroupSlice:
    """Some of a group's completions, by index and size, that go into one micro-batch."""

    group: int  # its place in the step
    sizes: GroupSizes
    members: tuple[int, ...]
    whole: bool = False  # never split, since its loss is no sum over its completions

    @functools.cached_property
    def tokens(self) -> int:
        return self.sizes.prompt + sum(self.sizes.inputs[index] for index in self.members)

    @functools.cached_property
    def rows(self) -> list[int]:
        """The lengths of its padded rows."""
        return [row for index in self.members for row in self.sizes.rows[index]]

    @property
    def width(self) -> int:
        return max(self.rows) + self.sizes.hint

    def select(self, members: Sequence[int]) -> "GroupSlice":
        return replace(self, members=tuple(members))


def _split(part: GroupSlice, budget: int) -> list[GroupSlice]:
    """First fit, longest first. A completion that is over the budget with its prompt goes alone."""
    if part.whole:
        return [part]
    slots: list[list[int]] = []
    room: list[int] = []
    costs = part.sizes.inputs
    for index in sorted(part.members, key=lambda index: -costs[index]):
        slot = next((slot for slot, left in enumerate(room) if costs[index] <= left), len(slots))
        if slot == len(slots):
            slots.append([])
            room.append(budget - part.sizes.prompt - part.sizes.hint)
        slots[slot].append(index)
        room[slot] -= costs[index]
    return [part.select(sorted(members)) for members in slots]


def _one_by_one(part: GroupSlice) -> list[GroupSlice]:
    return [part] if part.whole else [part.select([index]) for index in part.members]


def _fill(parts: list[GroupSlice], budget: int, *, shared: bool) -> list[list[GroupSlice]]:
    """First fit over parts that come longest first. A padded row costs as much as the first of its batch."""
    batches: list[list[GroupSlice]] = []
    used: list[int] = []
    for part in parts:
        rows = 0 if shared else len(part.rows)
        tokens = part.tokens + part.sizes.hint if shared else rows * part.width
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


def plan(groups: Sequence[GroupSlice], budget: int, ranks: int, *, shared: bool) -> list[list[list[GroupSlice]]]:
    """For each rank, its micro-batches. Ranks are balanced by tokens."""
    if shared:
        if len(groups) < ranks:  # split groups rather than leave ranks idle
            share = -(-sum(group.tokens for group in groups) // ranks)
            limits = [min(budget, share + group.sizes.prompt + group.sizes.hint) for group in groups]
        else:
            limits = [budget] * len(groups)
        parts = [part for group, limit in zip(groups, limits, strict=True) for part in _split(group, limit)]
    else:
        parts = [part for group in groups for part in _one_by_one(group)]

    shares: list[list[GroupSlice]] = [[] for _ in range(ranks)]
    loads = [(0, rank) for rank in range(ranks)]
    for part in sorted(parts, key=lambda part: -(part.tokens if shared else part.width)):
        load, rank = heapq.heappop(loads)
        shares[rank].append(part)
        heapq.heappush(loads, (load + part.tokens, rank))
    return [_fill(share, budget, shared=shared) for share in shares]
