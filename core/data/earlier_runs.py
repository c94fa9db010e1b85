"""Lets a run resume that began when quoted CSV cells were stripped, and every prompt got its tokenizer's BOS.

Its identity has the hash of the stripped cells, and the rows that were within the limit as they were tokenised then.
"""

import copy
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from groupwise.config.task import Source
from groupwise.data.sources import open_table
from groupwise.data.tables import Row
from groupwise.data.task import Part, Task, read_examples
from groupwise.errors import InputError

_IN_A_CSV = re.compile(r"\.[ct]sv(\?.*)? line \d+\Z", re.IGNORECASE)


class _StrippedTable:
    """A source's table with no white space at the ends of any CSV cell."""

    def __init__(self, source: Source, default_split: str) -> None:
        self._table = table = open_table(source, default_split)
        self.name, self.may_have_decimal_commas = table.name, table.may_have_decimal_commas

    def _stripped(self, index: int, row: Row) -> Row:
        return {name: cell.strip() for name, cell in row.items()} if _IN_A_CSV.search(self.where(index)) else row

    def __len__(self) -> int:
        return len(self._table)

    def row(self, index: int) -> Row:
        return self._stripped(index, self._table.row(index))

    def scan(self, wanted: Sequence[str]) -> Iterator[Row]:
        return (self._stripped(index, row) for index, row in enumerate(self._table.scan(wanted)))

    def where(self, index: int) -> str:
        return self._table.where(index)

    def folder(self, index: int) -> Path:
        return self._table.folder(index)


def _is_recorded(task: Task, recorded: dict[str, str]) -> bool:
    return task.identity().items() <= recorded.items()


def keep_recorded_rows(task: Task, recorded: dict[str, str]) -> None:
    """If the `recorded` identity is that of the same data as it was read then, the task keeps that run's rows.

    So every draw is the row that it was. The rows themselves are read and tokenised as in any other run.
    """
    if _is_recorded(task, recorded):
        return
    prompter = copy.copy(task.prompter)
    prompter.adds_bos = prompter.tokenizer_adds_bos
    with suppress(InputError):  # then no run was made from this data
        earlier = Task(task.config, *read_examples(task.config, needs_answer=False, opener=_StrippedTable), prompter)
        if not _is_recorded(earlier, recorded):
            return
        for parts, earlier_parts in ((task.train, earlier.train), (task.evaluation, earlier.evaluation)):
            for place, (part, then) in enumerate(zip(parts, earlier_parts, strict=True)):
                part.examples.fingerprint = then.examples.fingerprint
                parts[place] = Part(part.examples, then.rows)
        task.order = earlier.order
