"""Finds groups among a run's saved completions."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from groupwise.masking import masked
from groupwise.rundir import files
from groupwise.rundir.directory import RunDirectory
from groupwise.services.api.models import Filters, MatchingGroup, Row, SearchResults

_HEAD = 1024  # bytes of a row that hold its ids
_MATCHES_A_PAGE = 8
_BYTES_A_PAGE = 64 * 2**20


def _ids(line: bytes) -> tuple[Any, Any, Any] | None:
    """A row's source, prompt id and group id, without parsing its tokens, which are most of it."""
    try:
        head = from_json(line[:_HEAD].decode(errors="ignore"), allow_partial=True)
    except ValueError:
        return None
    return (head.get("source"), head.get("prompt_id"), head.get("group_id")) if isinstance(head, dict) else None


def _ending(row: Row) -> str:
    """How a completion ended, in the same words for an episode as for a single turn."""
    ending = str(row.get("ending") or row.get("finish_reason"))
    return {"tokens": "length", "done": "stop"}.get(ending, ending)


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        parts = (
            value if isinstance(value, list) else (item for key, item in value.items() if key not in ("role", "type"))
        )
        yield from itertools.chain.from_iterable(map(_texts, parts))


def _passes(row: Row, filters: Filters) -> bool:
    low, high, reward = filters.min_reward, filters.max_reward, row.get("reward")
    if (low, high) != (None, None) and not isinstance(reward, int | float):
        return False
    if (low is not None and row["reward"] < low) or (high is not None and row["reward"] > high):
        return False
    if filters.ending and _ending(row) != filters.ending:
        return False
    texts = _texts([row.get(key) for key in ("prompt", "completion", "messages")])
    return not filters.text or any(filters.text.casefold() in text.casefold() for text in texts)


@dataclass(frozen=True)
class CompletionSearch:
    """Searches a run's saved completions for groups that match the filters."""

    directory: RunDirectory
    filters: Filters
    secrets: list[str]

    def steps(self) -> list[int]:
        """The steps that have saved completions."""
        prefix = "eval-" if self.filters.evaluation else "step-"
        names = (path.stem.removeprefix(prefix) for path in self.directory.samples_dir.glob(f"{prefix}*.jsonl"))
        return sorted(int(name) for name in names if name.isdecimal())

    def _file(self, step: int) -> Path:
        directory = self.directory
        return directory.evaluation_samples_file(step) if self.filters.evaluation else directory.samples_file(step)

    def _rows(self, lines: list[bytes]) -> list[Row]:
        return [masked(row, self.secrets) for row in files.parse_rows(lines)]

    def _groups(self, step: int) -> Iterator[list[bytes]]:
        """The lines of each group that has a match, less those that do not match."""
        filters = self.filters
        with files.opened(self._file(step)) as file:
            for ids, members in itertools.groupby(file, _ids):
                if ids is None or filters.source not in (None, ids[0]) or filters.prompt_id not in (None, ids[1]):
                    continue
                lines = list(members)
                if filters.text or filters.ending or (filters.min_reward, filters.max_reward) != (None, None):
                    lines = [line for line in lines if any(_passes(row, filters) for row in self._rows([line]))]
                if lines:
                    yield lines

    def group(self, step: int, index: int) -> MatchingGroup:
        rows, total = list[Row](), 0
        for total, lines in enumerate(self._groups(step), 1):
            if total == index + 1:
                rows = self._rows(lines)
        return MatchingGroup(step=step, total=total, rows=rows)

    def search(self, before: int) -> SearchResults:
        """The first matching group of each step, the latest first."""
        items, read = list[MatchingGroup](), 0
        for step in reversed([saved for saved in self.steps() if saved < before]):
            if len(items) == _MATCHES_A_PAGE or read > _BYTES_A_PAGE:
                return SearchResults(items=items, next=step + 1)
            read += self._file(step).stat().st_size
            if (found := self.group(step, 0)).total:
                items.append(found)
        return SearchResults(items=items, next=None)
