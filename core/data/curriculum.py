"""Decides which source each draw comes from, and from the prompt's own results whether it is sampled."""

import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import astuple
from typing import Any, NamedTuple

from groupwise.algorithms.advantages import standardise
from groupwise.config.task import Source
from groupwise.data.order import Draw, Order, chance_drawn
from groupwise.data.task import OverlongPromptError, Task
from groupwise.errors import InputError, RunError
from groupwise.records import Metrics, Request, Scores, as_reward
from groupwise.runtime.usercode import keywords_of, load_function, user_traceback

NO_MEASURE = (
    "The prompts come from a curriculum or in a fixed order, so the training reward is no measure of progress, and may "
    "fall while the model improves. Watch the held-out score."
)
_SETTING = "curriculum.function"

Place = tuple[int, int]  # a source, and an index among its usable rows


class Record(NamedTuple):
    """A prompt's results so far. A user's curriculum function gets these fields by name."""

    visits: int = 0
    mean_reward: float | None = None  # of its latest group
    equal_streak: int = 0  # how many of its latest groups had equal rewards
    last_step: int | None = None


class SourceSchedule:
    """Assigns each draw to the source that is furthest behind its share, where the weights change with the step."""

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


class Curriculum:
    """Decides which drawn prompts are sampled, from their earlier rewards and the sources' weights."""

    def __init__(self, task: Task, report: Callable[[str], None], state: dict[str, Any] | None = None) -> None:
        config, state = task.config, state or {}
        self._task, self._settings, self._report = task, config.curriculum, report
        rule = config.curriculum.function
        self._rule = load_function(rule.name, rule.function, _SETTING) if rule else None
        self._wants_columns = bool(self._rule and keywords_of(self._rule, {"columns": None}))
        self._records = {(source, index): Record(*rest) for source, index, *rest in state.get("records", ())}
        self._unusable = {(source, index) for source, index in state.get("unusable", ())}  # and reported once
        self._retired = sum(map(self._is_retired, self._records.values()))
        self._skipped_in_a_row: int = state.get("skipped_in_a_row", 0)
        is_scheduled = any(isinstance(source.weight, dict) for source in config.data.train)
        self._schedule = SourceSchedule(config.data.train, task.order, state.get("schedule")) if is_scheduled else None
        self._before_last_step: list[tuple[int, Draw, Record]] = []

    def _draw(self, number: int) -> Draw:
        return self._schedule.open[number] if self._schedule else self._task.order[number]

    def request(self, number: int) -> Request:
        draw = self._draw(number)
        try:
            return self._task.request(number, draw)
        except (OverlongPromptError, InputError):
            self._unusable.add((draw.source, draw.index))
            raise

    def where(self, number: int) -> str:
        return self._task.where(number, self._draw(number))

    def wants(self, number: int, step: int) -> bool:
        """Whether to sample a draw. Call it once for each, in order. After an epoch of skips, any chance is enough."""
        draw = self._schedule.place(number, step) if self._schedule else self._task.order[number]
        place = draw.source, draw.index
        chance = self.chance(place, self._records.get(place, Record()), step)
        is_overdue = self._skipped_in_a_row >= self._task.order.epoch_size
        is_wanted = chance > 0 and (is_overdue or chance_drawn(self._task.config.seed, number) < chance)
        self._skipped_in_a_row = 0 if is_wanted else self._skipped_in_a_row + 1
        if self._schedule and not is_wanted:
            del self._schedule.open[number]
        return is_wanted

    def is_exhausted(self, step: int) -> bool:
        """Whether no prompt has any chance at this step. It looks only after each whole epoch of skips."""
        if not self._skipped_in_a_row or self._skipped_in_a_row % self._task.order.epoch_size:
            return False
        parts = {source: part for source, part in enumerate(self._task.train) if part.examples.source.weight_at(step)}
        places = ((source, index) for source, part in parts.items() for index in range(len(part.rows)))
        if any(self.chance(place, self._records.get(place, Record()), step) for place in places):
            return False
        self._report("The curriculum has no prompt left to sample. Unless that changes, the run finishes early.")
        return True

    def _is_retired(self, record: Record) -> bool:
        threshold = self._settings.retire_above
        return threshold is not None and record.mean_reward is not None and record.mean_reward >= threshold

    def chance(self, place: Place, record: Record, step: int) -> float:
        if self._is_retired(record) or place in self._unusable:
            return 0.0
        is_idle = self._settings.skip_equal and record.equal_streak
        chance = self._settings.return_chance / record.equal_streak if is_idle else 1.0
        return chance * self._by_rule(place, record, step)

    def _by_rule(self, place: Place, record: Record, step: int) -> float:
        if self._rule is None:
            return 1.0
        part = self._task.train[place[0]]
        examples, row = part.examples, int(part.rows[place[1]])
        offered = record._asdict() | {"step": step, "source": examples.source_of(row), "row": row}
        offered |= {"columns": examples[row].columns} if self._wants_columns else {}
        try:
            returned = self._rule(**keywords_of(self._rule, offered))
        except Exception:
            raise RunError(f"{_SETTING} failed on {examples.table.where(row)}:\n{user_traceback()}") from None
        if (chance := as_reward(returned)) is None or not 0 <= chance <= 1:
            raise RunError(
                f"{_SETTING} returned {returned!r:.60} for {examples.table.where(row)}; it should return True, False "
                "or a chance from 0 to 1"
            )
        return chance

    def observe(self, step: int, groups: Iterable[tuple[int, Scores]]) -> None:
        """Records the rewards of a step's groups, each given with the number of its draw."""
        self._before_last_step = []
        for number, scores in groups:
            draw = self._schedule.open.pop(number) if self._schedule else self._task.order[number]
            record = self._records.get((draw.source, draw.index), Record())
            self._before_last_step.append((number, draw, record))
            own = self._task.config.objective.algorithm.policy_scores(scores)
            rewards = [total for total in own.totals if total is not None]
            if self._settings.selects and rewards and not self._is_retired(record):
                is_equal = sum(total is not None for total in scores.totals) > 1 and not any(standardise(scores.totals))
                streak = record.equal_streak + 1 if is_equal else 0
                self._note(draw, Record(record.visits + 1, statistics.fmean(rewards), streak, step))

    def undo(self) -> None:
        """Forgets the last `observe`, for a batch that was not trained on."""
        for number, draw, record in reversed(self._before_last_step):
            self._note(draw, record)
            if self._schedule:
                self._schedule.open[number] = draw

    def _note(self, draw: Draw, record: Record) -> None:
        place = draw.source, draw.index
        self._retired += self._is_retired(record) - self._is_retired(self._records.get(place, Record()))
        self._records[place] = record

    def metrics(self, skipped: int) -> Metrics:
        return {"curriculum/retired": self._retired, "curriculum/skipped": skipped}

    def state(self) -> dict[str, Any]:
        """The state to save in a checkpoint, as JSON values."""
        return {
            "records": [[*place, *record] for place, record in self._records.items()],
            "unusable": sorted(map(list, self._unusable)),
            "skipped_in_a_row": self._skipped_in_a_row,
            "schedule": self._schedule and self._schedule.state(),
        }
