"""Cutting an update's completions into micro-batches, and laying each one out as tensors."""

import functools
import heapq
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from groupwise.branches import Branches
from groupwise.errors import RunError
from groupwise.learner.kept import KeptMasks
from groupwise.learner.layout import Layout, Segment, indices, send
from groupwise.learner.sequence_parallel import RowSplit
from groupwise.records import Completion, KeptSets, Picture, TokenIds, Visuals


@dataclass(frozen=True)
class Piece:
    """A prompt and those of its completions that go into one micro-batch."""

    prompt: TokenIds
    completions: tuple[Completion, ...]
    advantages: tuple[float, ...]
    visuals: Visuals = field(default_factory=Visuals)
    whole: bool = False  # never split, since its loss is no sum over its completions
    has_mixture: bool = False  # whether it is a pair whose second completion is not the policy's own
    hinted_prompt: TokenIds | None = None

    @property
    def tokens(self) -> int:
        # A completion's last token predicts nothing, so it is no input.
        return len(self.prompt) + sum(len(completion.token_ids) - 1 for completion in self.completions)

    @property
    def hint(self) -> int:
        """How much longer the prompt is for a teacher, whose pass has to fit the budget too."""
        return 0 if self.hinted_prompt is None else max(len(self.hinted_prompt) - len(self.prompt), 0)

    @functools.cached_property
    def branches(self) -> list[Branches]:
        return [Branches(len(self.prompt), completion) for completion in self.completions]

    @functools.cached_property
    def rows(self) -> list[int]:
        """The lengths of its padded rows: one for each completion, or for each of its branches."""
        return [len(path) for each in self.branches for path in each.paths()]

    @property
    def width(self) -> int:
        return max(self.rows) + self.hint

    def one_by_one(self) -> list["Piece"]:
        return [self.select([index]) for index in range(len(self.completions))]

    def select(self, indices: Sequence[int]) -> "Piece":
        completions = tuple(self.completions[index] for index in indices)
        return replace(self, completions=completions, advantages=tuple(self.advantages[index] for index in indices))


def filler() -> Piece:
    """The smallest input there is, for a rank that must keep pace with the others and has nothing to do."""
    token = np.zeros(1, np.int32)
    completion = Completion.written(token)
    return Piece(np.zeros(2, np.int32), (completion,) * 2, (0.0,) * 2, whole=True)


def _split(piece: Piece, budget: int) -> list[Piece]:
    """First fit, longest first. A completion that is over the budget with its prompt goes alone."""
    if piece.whole:
        return [piece]
    parts: list[list[int]] = []
    room: list[int] = []
    costs = [len(completion.token_ids) - 1 for completion in piece.completions]
    for index in sorted(range(len(costs)), key=lambda index: -costs[index]):
        slot = next((slot for slot, left in enumerate(room) if costs[index] <= left), len(parts))
        if slot == len(parts):
            parts.append([])
            room.append(budget - len(piece.prompt) - piece.hint)
        parts[slot].append(index)
        room[slot] -= costs[index]
    return [piece.select(sorted(part)) for part in parts]


def _fill(pieces: list[Piece], budget: int, *, shared: bool) -> list[list[Piece]]:
    """First fit over pieces that come longest first. A padded row costs as much as the first of its batch."""
    batches: list[list[Piece]] = []
    used: list[int] = []
    for piece in pieces:
        rows = 0 if shared else len(piece.rows)
        tokens = piece.tokens + piece.hint if shared else rows * piece.width
        for slot, batch in enumerate(batches):
            cost = tokens if shared else rows * batch[0].width
            if used[slot] + cost <= budget:
                batch.append(piece)
                used[slot] += cost
                break
        else:
            batches.append([piece])
            used.append(tokens)
    return batches


def plan(groups: Sequence[Piece], budget: int, ranks: int, *, shared: bool) -> list[list[list[Piece]]]:
    """For each rank, its micro-batches. Ranks are balanced by tokens, and every rank works out the same plan."""
    if shared:
        if len(groups) < ranks:  # split groups rather than leave ranks idle
            share = -(-sum(group.tokens for group in groups) // ranks)
            limits = [min(budget, share + len(group.prompt) + group.hint) for group in groups]
        else:
            limits = [budget] * len(groups)
        pieces = [part for group, limit in zip(groups, limits, strict=True) for part in _split(group, limit)]
    else:
        pieces = [part for group in groups for part in ([group] if group.whole else group.one_by_one())]

    shares: list[list[Piece]] = [[] for _ in range(ranks)]
    loads = [(0, rank) for rank in range(ranks)]
    for piece in sorted(pieces, key=lambda piece: -(piece.tokens if shared else piece.width)):
        load, rank = heapq.heappop(loads)
        shares[rank].append(piece)
        heapq.heappush(loads, (load + piece.tokens, rank))
    return [_fill(share, budget, shared=shared) for share in shares]


@dataclass(frozen=True)
class MicroBatch:
    """Inputs, and for each of the T loss tokens of its S completions what the objective needs.

    Shared packing is one row without padding; plain packing is a right-padded row per completion, or per branch of one.
    Indices into the inputs count through the rows. Where a row is split over ranks, the inputs, `predictors`, `targets`
    and `kept` are those of this rank's stretch.
    """

    input_ids: Tensor  # [rows, width]
    position_ids: Tensor  # [rows, width], or [3, rows, width] if a prompt has positions on three axes
    pictures: tuple[tuple[Picture, int], ...]  # each with the index of its prompt's start
    layout: Layout | None  # None for plain packing
    sequences: tuple[NDArray[np.int64], ...]  # [S] where each completion's prompt and own inputs lie
    predictors: Tensor  # [T] the input whose output predicts the token
    targets: Tensor  # [T]
    sampler_logprobs: Tensor  # [T]
    owners: Tensor  # [T] which completion the token is in
    advantages: Tensor  # [S]
    pieces: tuple[Piece, ...]
    kept: KeptMasks | None  # with top-p or top-k
    own_tokens: Tensor | None  # if some tokens are a mixture's, the indices of the others
    places: Tensor | None = None  # in a split row, which of the T loss tokens this rank predicts

    @property
    def split(self) -> RowSplit | None:
        return self.layout.split if self.layout else None


class _Inputs:
    """A micro-batch's inputs, as they are placed."""

    def __init__(self, rows: int, width: int) -> None:
        self.shape = rows, width
        self.ids, self.positions = np.zeros(rows * width, np.int64), np.tile(np.arange(width), (3, rows))
        self.pictures: list[tuple[Picture, int]] = []
        self.segments: list[Segment] = []
        self.sequences: list[NDArray[np.int64]] = []  # for each completion, where each of its numbered tokens is
        self._end = 0

    def _place(self, ids: TokenIds, depth: int, visuals: Visuals) -> range:
        own = range(self._end, self._end + len(ids))
        self.ids[own.start : own.stop] = ids
        self.positions[:, own.start : own.stop] = visuals.positions(depth + len(ids))[:, depth:]
        self._end = own.stop
        return own

    def add_shared(self, piece: Piece) -> None:
        prompt = self._place(piece.prompt, 0, piece.visuals)
        self.segments.append(Segment(range(0), prompt))
        self.pictures += [(picture, prompt.start) for picture in piece.visuals.pictures]
        for completion, branches in zip(piece.completions, piece.branches, strict=True):
            places = np.concatenate([indices(prompt), self._end + np.arange(len(completion.token_ids) - 1)])
            for own, before in branches.stretches[1:]:
                ids = completion.token_ids[own.start - len(prompt) : own.stop - len(prompt)]
                self.segments.append(Segment(places[before], self._place(ids, len(before), piece.visuals)))
            self.sequences.append(places)

    def add_padded(self, piece: Piece) -> None:
        """A token that is on several paths counts on the last of them."""
        for completion, branches in zip(piece.completions, piece.branches, strict=True):
            ids = np.concatenate([piece.prompt, completion.token_ids[:-1]])
            places = np.zeros(len(ids), np.int64)
            for path in branches.paths():
                self.pictures += [(picture, self._end) for picture in piece.visuals.pictures]
                places[path] = indices(row := self._place(ids[path], 0, piece.visuals))
                self._end = row.start + self.shape[1]
            self.sequences.append(places)


def lay_out(
    pieces: Sequence[Piece], device: torch.device, *, shared: bool, split: RowSplit | None = None
) -> MicroBatch:
    rows = [sum(piece.tokens for piece in pieces)] if shared else [row for piece in pieces for row in piece.rows]
    inputs = _Inputs(len(rows), max(rows))
    for piece in pieces:
        (inputs.add_shared if shared else inputs.add_padded)(piece)
    trees = (branches for piece in pieces for branches in piece.branches)
    predictors = [places[branches.predictors] for places, branches in zip(inputs.sequences, trees, strict=True)]

    def joined(arrays: Sequence[NDArray[np.generic]], dtype: torch.dtype) -> Tensor:
        return torch.from_numpy(np.concatenate(arrays)).to(device, dtype)

    completions = [completion for piece in pieces for completion in piece.completions]
    axes = joined([inputs.positions], torch.long).view(3, *inputs.shape)
    owners = np.concatenate([np.full(len(rows), index) for index, rows in enumerate(predictors)])
    kept = KeptSets.joined(each.kept for each in completions)
    if kept and len(kept.sizes) != len(owners):
        raise RunError(f"the sampler recorded {len(kept.sizes)} kept sets for {len(owners)} tokens")
    has_mixture = any(piece.has_mixture for piece in pieces)
    targets = np.concatenate([each.token_ids[each.loss_mask] for each in completions])
    batch = MicroBatch(
        input_ids=joined([inputs.ids], torch.long).view(inputs.shape),
        position_ids=axes if any(piece.visuals.rotary is not None for piece in pieces) else axes[0],
        pictures=tuple(inputs.pictures),
        layout=Layout(inputs.segments, device, split=split) if shared else None,
        sequences=tuple(inputs.sequences),
        predictors=joined(predictors, torch.long),
        targets=joined([targets], torch.long),
        sampler_logprobs=joined([each.logprobs[each.loss_mask] for each in completions], torch.float32),
        owners=joined([owners], torch.long),
        advantages=joined([np.array(piece.advantages) for piece in pieces], torch.float32),
        pieces=tuple(pieces),
        kept=KeptMasks(kept) if kept else None,
        own_tokens=joined([np.flatnonzero(owners % 2 == 0)], torch.long) if has_mixture else None,
    )
    return _own_stretch(batch, split, np.concatenate(predictors), targets, kept) if split else batch


def _own_stretch(
    batch: MicroBatch, split: RowSplit, predictors: NDArray[np.int64], targets: TokenIds, kept: KeptSets | None
) -> MicroBatch:
    """It predicts one token more, which is dropped, so that the head has work and a gradient on every rank."""
    stretch, device = split.stretch(batch.input_ids.shape[1]), batch.input_ids.device
    is_own = (predictors >= stretch.start) & (predictors < stretch.stop)
    if kept:
        kept = KeptSets(np.append(kept.sizes[is_own], 1), np.append(kept.ids[is_own.repeat(kept.sizes)], 0))
    return replace(
        batch,
        input_ids=split.own(batch.input_ids),
        position_ids=split.own(batch.position_ids),
        predictors=send(np.append(predictors[is_own] - stretch.start, 0), device),
        targets=send(np.append(targets[is_own], 0).astype(np.int64), device),
        kept=KeptMasks(kept) if kept else None,
        places=send(np.flatnonzero(is_own), device),
    )
