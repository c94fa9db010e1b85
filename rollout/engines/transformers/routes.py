"""For the transformers engine: the experts that the tokens of each row of a batch went to."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from groupwise.models.routing import RouteRecorder
from groupwise.records import Routes
from groupwise.rollout.engines.protocol import Query


class RowRoutes:
    """Collects the recorded expert routes of a batch, row by row."""

    def __init__(self, recorder: RouteRecorder | None, queries: Sequence[Query]) -> None:
        self._recorder = recorder if any(query.wants_routes for query in queries) else None
        self._queries = queries
        self._rows: list[list[Routes]] = [[] for _ in queries]

    def _take(self) -> Routes | None:
        return self._recorder.take() if self._recorder else None

    def note_start(self, rows: Sequence[int]) -> None:
        """After a pass over the tokens that these rows all begin with."""
        if (routes := self._take()) is not None:
            for row in rows:
                self._rows[row].append(routes)

    def note_prefill(self, is_real: NDArray[np.bool_], sources: Sequence[int]) -> None:
        """After a padded pass. `sources` has, for each row of the batch, the row of that pass."""
        if (routes := self._take()) is not None:
            own = [row[real] for row, real in zip(np.split(routes, len(is_real)), is_real, strict=True)]
            for row, source in zip(self._rows, sources, strict=True):
                row.append(own[source])

    def note_step(self, _input_ids: Any, scores: Tensor) -> Tensor:
        """A logits processor. The first pass may have been over whole contexts, padded on their left."""
        if (routes := self._take()) is not None:
            for row, query, own in zip(self._rows, self._queries, np.split(routes, len(self._rows)), strict=True):
                row.append(own[-len(query.token_ids) :])
        return scores

    def of(self, row: int) -> Routes | None:
        return np.concatenate(self._rows[row]) if self._rows[row] and self._queries[row].wants_routes else None
