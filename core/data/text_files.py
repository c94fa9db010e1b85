"""JSON, JSONL and CSV files, read as they were typed.

They bypass `datasets` because its type inference turns the answer `007` into 7, fails on a column of numbers and
strings, and cannot say which line is at fault.
"""

import csv
import itertools
import json
import os
from collections.abc import Iterable, Iterator
from typing import IO, Any

from groupwise.data.tables import MAX_ROW_CHARACTERS, Table, TextTable, over_a_limit
from groupwise.errors import InputError

MAX_JSON_BYTES = 2**28  # a JSON array is parsed at once; JSONL has no limit
_SNIFFED_CHARACTERS = 4096  # the sniffer's time grows with the square of the length


def _lines(path: str, file: IO[str]) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise InputError(f"{path} line {number} is over the limit of {MAX_ROW_CHARACTERS:,} characters for a row")
        yield line


def _json_lines(path: str, file: IO[str]) -> Table:
    return TextTable(path, "line", ((n, line) for n, line in enumerate(_lines(path, file), 1) if line.strip()))


def _json(path: str, file: IO[str]) -> Table:
    is_array = file.read(4096).lstrip().startswith("[")
    file.seek(0)
    if not is_array:  # `datasets` and pandas write JSON lines under this suffix
        return _json_lines(path, file)
    if file.seek(0, os.SEEK_END) > MAX_JSON_BYTES:
        raise InputError(f"{path} is over the limit of 256 MiB for a JSON array; save it as JSONL or Parquet")
    file.seek(0)
    text = file.read()
    try:
        return in_memory(path, json.loads(text))
    except json.JSONDecodeError as error:
        raise InputError(f"{path} line {error.lineno} is not valid JSON: {error.msg}") from None
    except (ValueError, RecursionError) as error:
        raise over_a_limit(path, error) from None


def in_memory(name: str, rows: Iterable[Any]) -> Table:
    def encoded() -> Iterator[tuple[int, str]]:
        for index, row in enumerate(rows):
            try:
                yield index, json.dumps(row, default=lambda value: value.tolist())
            except RecursionError as error:
                raise over_a_limit(f"{name} row {index}", error) from None
            except (AttributeError, TypeError, ValueError):
                raise InputError(
                    f"{name} row {index} holds a value that JSON cannot; pass a datasets.Dataset"
                ) from None

    return TextTable(name, "row", encoded())


def _trimmed(cells: list[str], record: str) -> list[str]:
    """Strips the cells that have no quotes in the record's text. Python's reader does not say which those are."""
    trimmed, start = [], 0
    for cell in cells:
        while record.startswith(" ", start):
            start += 1
        is_quoted = record.startswith('"', start)
        trimmed.append(cell if is_quoted else cell.strip())
        start += len(cell) + (cell.count('"') + 2 if is_quoted else 0) + 1
    return trimmed


def _delimiter(header: str, *, is_tsv: bool) -> str:
    """Taken from the header alone, since the punctuation of prompts would mislead the sniffer."""
    sniffer = csv.Sniffer()
    sniffer.preferred = ["\t"] if is_tsv else []  # with no preference, it takes the most frequent
    sample = header[:_SNIFFED_CHARACTERS].replace('""', "")  # it would take an escaped quote for the end of a name
    try:
        return sniffer.sniff(sample, ",;\t").delimiter
    except csv.Error:  # the file has one column
        return "\t" if is_tsv else ","


def _delimited(path: str, file: IO[str]) -> Table:
    first = next((line for line in _lines(path, file) if line.strip()), "")
    declared = first.lower().startswith("sep=")  # as Excel reads it
    delimiter = first[4] if declared else _delimiter(first, is_tsv=path.lower().endswith(".tsv"))
    file.seek(0)
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    lines, same_lines = itertools.tee(_lines(path, file))
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)

    def rows() -> Iterator[tuple[int, str]]:
        header: list[str] = []
        line = 1
        try:
            for cells in reader:
                record = "".join(itertools.islice(same_lines, reader.line_num + 1 - line))
                if not any(cell.strip() for cell in cells) or (declared and line == 1):
                    pass
                elif not header:
                    header = [cell.strip() for cell in cells]
                    if twice := next((name for name in header if name and header.count(name) > 1), None):
                        raise InputError(f"{path} line {line} names the column '{twice}' twice")
                elif any(cell.strip() for cell in cells[len(header) :]) or any(header[len(cells) :]):
                    raise InputError(
                        f"{path} line {line} has {len(cells)} fields, and the header ({delimiter.join(header):.80}) "
                        f"has {len(header)}; start with the header, and put quotes round a value that contains "
                        f"{delimiter!r}. If that is not the delimiter, name the right one in a first line such as sep=;"
                    )
                else:
                    named = zip(header, _trimmed(cells, record), strict=False)
                    yield line, json.dumps({name: cell for name, cell in named if name})
                line = reader.line_num + 1
        except csv.Error as error:
            raise InputError(f'{path} line {line}: {error}; write a quote inside a quoted value as ""') from None

    return TextTable(path, "line", rows(), semicolons=delimiter == ";")


TEXT_READERS = {".jsonl": _json_lines, ".ndjson": _json_lines, ".json": _json, ".csv": _delimited, ".tsv": _delimited}
