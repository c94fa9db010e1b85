"""The order of draws where the sources' weights change with the step, so that it depends on how the run has gone."""

from collections.abc import Sequence
from dataclasses import astuple
from typing import Any

from groupwise.config.task import Source
from groupwise.data.order import Draw, Order


class SourceSchedule:
    """Assigns each draw to the source that is furthest behind its weighted share."""

    def __init__(self, sources: Sequence[Source], order: Order, state: dict[str, Any] | None = None) -> None:
        self._sources, self._order = sources, order
        state = state or {"owed": [0.0] * len(sources), "taken": [0] * len(sources), "open": []}
        self._owed: list[float] = list(state["owed"])
        self._taken: list[int] = list(state["taken"])
        self.open = {number: Draw(*draw) for number, *draw in state["open"]}  # the draws that may be asked for again

    def place(self, number: int, step: int) -> Draw:
        weights = [source.weight_at(step) for source in self._sources]
        self._owed = [owed + weight / sum(weights) for owed, weight in zip(self._owed, weights, strict=True)]
        source = max((index for index, weight in enumerate(weights) if weight), key=self._owed.__getitem__)
        self.open[number] = self._order.nth_of(source, self._taken[source], number // self._order.epoch_size)
        self._owed[source] -= 1
        self._taken[source] += 1
        return self.open[number]

    def state(self) -> dict[str, Any]:
        still_open = [[number, *astuple(draw)] for number, draw in self.open.items()]
        return {"owed": list(self._owed), "taken": list(self._taken), "open": still_open}
