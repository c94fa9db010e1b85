"""A table's rows as examples: a question, an answer, and the other columns."""

import contextlib
import hashlib
import re
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from groupwise.config.section import suggest
from groupwise.config.task import Data, Source
from groupwise.data import images
from groupwise.data.tables import MAX_ROW_CHARACTERS, Row, Table, column_key
from groupwise.errors import InputError
from groupwise.records import Messages

# `{question}` is a column. `{{x}}` stands for `{x}`, and the arguments of LaTeX such as `\frac{a}{b}` are text.
_FIELD = re.compile(r"\{(?P<escaped>\{[^{}]*\})\}|\\[a-zA-Z]+(?:\{[^{}]*\})+|\{(?P<column>[^\W\d][\w ]*)\}")
_OPENED_ROWS = 2000  # of each source, have their images looked at before the first step


@dataclass(frozen=True)
class Example:
    question: str | Messages
    answer: Any
    columns: dict[str, Any]
    images: list[images.Origin]


class Examples:
    """Checks every row once, when it is made, and keeps only arrays about them."""

    def __init__(
        self, table: Table, source: Source, data: Data, *, needs_answer: bool, needs_prompt: bool = True
    ) -> None:
        self.table = table
        self.label = source.label
        self.weight = source.weight
        self._prompt = source.prompt_column or data.prompt_column
        self._answer = source.answer_column or data.answer_column
        self._answer_name = data.answer_column
        self._template = source.prompt_template or data.prompt_template
        self._inputs = (
            [name for _, name in _FIELD.findall(self._template) if name] if self._template else [self._prompt]
        )
        self._image = data.image_column if needs_prompt else None
        self._folder = Path(source.path).parent
        self._spelling = {column_key(name): name for name in (*self._inputs, self._answer, self._image) if name}
        self._names: dict[str, str] = {}
        if not len(table):
            raise InputError(f"{table.name} has no rows")
        if not self._inputs:
            raise InputError("data.prompt_template names no column; write one in braces, such as {question}")
        if not needs_prompt and not self._renamed(table.row(0), 0).keys() >= set(self._inputs):
            self._inputs = []
        self._check_columns(0, self._inputs)

        digest = hashlib.blake2b(digest_size=8)
        sizes, turns, hashes, empty = array("q"), array("q"), array("q"), array("q")
        kinds: set[type] = set()
        has_answer = False
        self.column_names = set(self._renamed(table.row(0), 0))
        for index, raw in enumerate(table.scan(list(self._spelling))):
            row = self._renamed(raw, index)
            question, answer = self._question(row, index), row.get(self._answer)
            text = question if isinstance(question, str) else "".join(f"{m['role']}{m['content']}" for m in question)
            if len(text) > MAX_ROW_CHARACTERS:
                raise InputError(
                    f"{table.where(index)} is over the limit of {MAX_ROW_CHARACTERS:,} characters for a row"
                )
            try:
                encoded = text.encode()
            except UnicodeEncodeError:
                raise InputError(f"{table.where(index)} holds half of a Unicode surrogate pair; remove it") from None
            digest.update(encoded + f"\0{answer}\0".encode(errors="replace"))
            shown = self._origins(row, index)
            for origin in shown:
                digest.update(origin if isinstance(origin, bytes) else origin.encode(errors="replace"))
            if index < _OPENED_ROWS:
                self.read_images(shown, index)
            last = text if isinstance(question, str) else str(question[-1]["content"])
            hashes.append(hash((*last.casefold().split(), *shown)))
            sizes.append(len(encoded))
            turns.append(1 if isinstance(question, str) else len(question))
            kinds.add(type(answer))
            has_answer = has_answer or self._answer in row
            self.column_names.update(row)
            if answer is None or answer != answer or (isinstance(answer, str) and not answer.strip()):
                empty.append(index)
        if needs_answer and not has_answer:
            self._check_columns(0, [self._answer])
        if needs_answer and len(empty) == len(table):
            raise InputError(f"{table.name}: the column '{self._answer}' is empty in every row")

        self.prompt_bytes = np.array(sizes)
        self.prompt_hashes = np.array(hashes)  # of the last message, whatever its case and spacing; for this process
        self.turns = np.array(turns)
        self.without_answer = np.array(empty if needs_answer else [], np.int64)
        self.fingerprint = digest.hexdigest()
        self._answers_as_text = str in kinds  # so that a reward sees one type in a column of 72 and "1/2"

    @contextlib.contextmanager
    def naming(self, index: int) -> Iterator[None]:
        """Adds the row's place to an error about it."""
        try:
            yield
        except InputError as error:
            raise InputError(f"{self.table.where(index)}: {error}") from None

    def _origins(self, row: Row, index: int) -> list[images.Origin]:
        if not self._image:
            return []
        with self.naming(index):
            return images.origins(row.get(self._image))

    def read_images(self, origins: list[images.Origin], index: int) -> tuple[bytes, ...]:
        """A path is relative to the file that names it."""
        with self.naming(index):
            return tuple(images.read(origin, self._folder) for origin in origins)

    def _renamed(self, raw: Row, index: int) -> Row:
        for name in raw.keys() - self._names.keys():
            self._names[name] = self._spelling.get(column_key(name), name.strip())
        row = {self._names[name]: value for name, value in raw.items()}
        if len(row) < len(raw):
            alike = [name for name in raw if [self._names[other] for other in raw].count(self._names[name]) > 1]
            raise InputError(
                f"{self.table.where(index)}: the columns {alike} differ only in case or spacing; rename one"
            )
        return row

    def _check_columns(self, index: int, names: list[str]) -> None:
        present = list(self._renamed(self.table.row(index), index))
        for name in names:
            if name not in present:
                key = (
                    "answer_column"
                    if names == [self._answer]
                    else "prompt_template"
                    if self._template
                    else "prompt_column"
                )
                raise InputError(
                    f"{self.table.where(index)} has no column '{name}' (data.{key}); {suggest(name, present[:30])}"
                )

    def _question(self, row: Row, index: int) -> str | Messages:
        if not self._inputs:
            return ""
        for name in self._inputs:
            if row.get(name) is None:
                self._check_columns(index, self._inputs)
                raise InputError(f"{self.table.where(index)}: '{name}' is empty; fill it in or remove the row")
        value = _filled(self._template, row) if self._template else row[self._prompt]
        if isinstance(value, str | int | float) and not isinstance(value, bool):
            if not str(value).strip():
                raise InputError(f"{self.table.where(index)}: the prompt is empty; fill it in or remove the row")
            return str(value)
        if value and isinstance(value, list) and all(_is_message(message) for message in value):
            # Parquet fills the keys that only some messages have with nulls.
            return list(map(_without_nulls, value))
        raise InputError(
            f"{self.table.where(index)}: a prompt is text, or a list of messages that each have a role and "
            f"text content, not {value!r:.80}"
        )

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, index: int) -> Example:
        row = self._renamed(self.table.row(index), index)
        question, answer = self._question(row, index), row.get(self._answer)
        if self._answers_as_text and isinstance(answer, int | float) and answer == answer:
            answer = str(answer)
        columns = dict.fromkeys(sorted(self.column_names)) | row
        if self._answer in columns:
            columns |= {self._answer: answer, self._answer_name: answer}
        shown = self._origins(row, index)
        if any(isinstance(origin, bytes) for origin in shown):  # or they would travel to every reward's process
            columns[self._image or ""] = None
        elif shown and self._image:
            paths = [str(images.locate(str(origin), self._folder)) for origin in shown]
            columns[self._image] = paths if isinstance(row[self._image], list) else paths[0]
        return Example(question, answer, columns, shown)


def _filled(template: str, row: Row) -> str:
    return _FIELD.sub(
        lambda field: str(row[field["column"]]) if field["column"] else field["escaped"] or field[0], template
    )


def _without_nulls(value: dict[str, Any]) -> dict[str, Any]:
    kept = {key: item for key, item in value.items() if item is not None}
    return (
        kept | {"content": list(map(_without_nulls, kept["content"]))}
        if isinstance(kept.get("content"), list)
        else kept
    )


def _is_part(part: Any) -> bool:
    return isinstance(part, dict) and (
        part.get("type") == "image" or (part.get("type") == "text" and isinstance(part.get("text"), str))
    )


def _is_message(message: Any) -> bool:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        return False
    content = message.get("content")
    return isinstance(content, str) or (isinstance(content, list) and bool(content) and all(map(_is_part, content)))
