"""Placing prompts and completions in a micro-batch's rows."""

import numpy as np

from groupwise.learner.batching.layout import Segment, indices
from groupwise.records import UNKNOWN_EXPERT, Completion, Picture, Routes, TokenIds, Visuals
from groupwise.records.branches import Numbers, common_length
from groupwise.records.datum import Datum

# A common start is shared if it has this many tokens, and this share of them all. Less does not pay for the cut.
_LEAST_TOKENS, _LEAST_SHARE = 4, 1 / 8
_NEIGHBOURS = 8  # the earlier sequences among which it is sought
_NOTHING: Numbers = np.zeros(0, np.int64)

Placed = list[tuple[TokenIds, Numbers]]


def filler() -> Datum:
    """The smallest input there is, for a rank that must keep pace with the others and has nothing to do."""
    token = np.zeros(1, np.int32)
    completion = Completion.written(token)
    return Datum(np.zeros(2, np.int32), (completion,) * 2, (0.0,) * 2)


def _part_of(routes: Routes | None, which: slice | Numbers) -> Routes | None:
    return None if routes is None else routes[which]


class Inputs:
    """Builds a micro-batch's rows, one datum after another."""

    def __init__(self, rows: int, width: int) -> None:
        self.shape = rows, width
        self.ids, self.positions = np.zeros(rows * width, np.int64), np.tile(np.arange(width), (3, rows))
        self.routes: Routes | None = None
        self.pictures: list[tuple[Picture, int]] = []
        self.segments: list[Segment] = []
        self.sequences: list[Numbers] = []  # for each completion, where each of its numbered tokens is
        self._prompts: Placed = []
        self._end = 0

    def _place(self, ids: TokenIds, depth: int, visuals: Visuals, routes: Routes | None) -> range:
        own = range(self._end, self._end + len(ids))
        self.ids[own.start : own.stop] = ids
        self.positions[:, own.start : own.stop] = visuals.positions(depth + len(ids))[:, depth:]
        if routes is not None:
            if self.routes is None:
                self.routes = np.full((len(self.ids), *routes.shape[1:]), UNKNOWN_EXPERT, np.int16)
            self.routes[own.start : own.stop] = routes
        self._end = own.stop
        return own

    def _extend(
        self,
        before: Numbers,
        ids: TokenIds,
        visuals: Visuals,
        routes: Routes | None,
        alike: Placed,
        prompt: Numbers | None = None,
    ) -> Numbers:
        """Where these tokens are, which follow `before`. They may share a start with one of `alike`, and join them."""
        alike = alike if routes is None else []  # the same tokens may have taken other routes
        starts = (places[: common_length(ids, other)] for other, places in alike[-_NEIGHBOURS:])
        known = max(starts, key=len, default=_NOTHING)
        if len(known) < max(_LEAST_TOKENS, _LEAST_SHARE * len(ids)):
            known = _NOTHING
        prefix = np.concatenate([before, known])
        own = self._place(ids[len(known) :], len(prefix), visuals, routes)
        follows_prompt = prompt is not None and np.array_equal(before[: len(prompt)], prompt)
        self.segments.append(Segment(prefix, own, prompt if follows_prompt else None))
        alike.append((ids, places := np.concatenate([known, indices(own)])))
        return places

    def add_shared(self, datum: Datum) -> None:
        visuals, start = datum.visuals, len(datum.prompt)
        self.pictures += [(picture, self._end) for picture in visuals.pictures]
        prompt = self._extend(
            _NOTHING, datum.prompt, visuals, datum.prompt_routes, [] if visuals.pictures else self._prompts
        )
        straight: Placed = []
        for completion, branches in zip(datum.completions, datum.branches, strict=True):
            places = np.pad(prompt, (0, len(completion.token_ids) - 1))
            for own, before in branches.stretches[1:]:
                stretch = slice(own.start - start, own.stop - start)
                ids, routes = completion.token_ids[stretch], _part_of(completion.routes, stretch)
                alike = [] if completion.forks else straight
                places[own.start : own.stop] = self._extend(places[before], ids, visuals, routes, alike, prompt)
            self.sequences.append(places)

    def trim(self) -> None:
        """Drops the end of the one row, which shared starts have left empty."""
        self.shape = 1, self._end
        self.ids, self.positions = self.ids[: self._end], self.positions[:, : self._end]
        self.routes = _part_of(self.routes, slice(self._end))

    def add_padded(self, datum: Datum) -> None:
        """A token that is on several paths counts on the last of them."""
        for completion, branches in zip(datum.completions, datum.branches, strict=True):
            ids, routes = np.concatenate([datum.prompt, completion.token_ids[:-1]]), None
            if datum.prompt_routes is not None and completion.routes is not None:
                routes = np.concatenate([datum.prompt_routes, completion.routes])
            places = np.zeros(len(ids), np.int64)
            for path in branches.paths():
                self.pictures += [(picture, self._end) for picture in datum.visuals.pictures]
                places[path] = indices(row := self._place(ids[path], 0, datum.visuals, _part_of(routes, path)))
                self._end = row.start + self.shape[1]
            self.sequences.append(places)
