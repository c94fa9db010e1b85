"""Reading rows: text files as they were typed, everything else through `datasets`.

Text files bypass `datasets` because its type inference turns the answer `007` into 7, fails on a
column of numbers and strings, and cannot say which line is at fault.
"""

import csv
import json
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any, Protocol

import numpy as np
import pyarrow as pa

from groupwise.config.loading import DATA_SUFFIXES
from groupwise.config.task import Source
from groupwise.errors import InputError

MAX_ROW_CHARACTERS = 2**20
MAX_JSON_BYTES = 2**28  # a JSON array is parsed at once; JSONL has no limit
_CHUNK_ROWS = 2**14

Row = dict[str, Any]


class Table(Protocol):
    name: str

    def __len__(self) -> int: ...

    def row(self, index: int) -> Row: ...

    def scan(self, wanted: Sequence[str]) -> Iterator[Row]:
        """Every row, with at least those of its columns whose `column_key` is wanted."""

    def where(self, index: int) -> str:
        """A row's place, as its author would look for it."""


def column_key(name: str) -> str:
    """Headers match whatever their letter case and spacing."""
    return "_".join(name.casefold().replace("_", " ").split())


class _TextTable:
    """Rows as JSON text in Arrow arrays, parsed when they are used."""

    def __init__(self, name: str, unit: str, rows: Iterable[tuple[int, str]]) -> None:
        self.name = name
        self._unit = unit
        texts, places = [pa.array([], pa.large_string())], [np.zeros(0, np.int64)]
        remaining = iter(rows)
        while chunk := list(islice(remaining, _CHUNK_ROWS)):
            places.append(np.array([place for place, _ in chunk]))
            texts.append(pa.array([text for _, text in chunk], pa.large_string()))
        self._texts = pa.chunked_array(texts)
        self._places = np.concatenate(places)

    def __len__(self) -> int:
        return len(self._places)

    def where(self, index: int) -> str:
        return f"{self.name} {self._unit} {self._places[index]}"

    def _parse(self, index: int, text: str) -> Row:
        if len(text) > MAX_ROW_CHARACTERS:
            raise InputError(f"{self.where(index)} is over the limit of {MAX_ROW_CHARACTERS:,} characters for a row")
        try:
            row = json.loads(text)
        except (ValueError, RecursionError) as error:
            problem = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
            raise InputError(
                f"{self.where(index)} is not valid JSON ({problem}); put one whole object on each line"
            ) from None
        if not isinstance(row, dict):
            raise InputError(
                f"{self.where(index)} should be an object with a key for each column, not {text.strip():.40}"
            )
        return row

    def row(self, index: int) -> Row:
        return self._parse(index, self._texts[index].as_py())

    def scan(self, wanted: Sequence[str]) -> Iterator[Row]:
        for index, text in enumerate(chain.from_iterable(chunk.to_pylist() for chunk in self._texts.chunks)):
            yield self._parse(index, text)


class _DatasetTable:
    def __init__(self, name: str, dataset: Any) -> None:
        self.name = name
        self._dataset = dataset.with_format("arrow")  # which decodes nothing: images stay files

    def __len__(self) -> int:
        return len(self._dataset)

    def where(self, index: int) -> str:
        return f"{self.name} row {index}"

    def row(self, index: int) -> Row:
        return dict(self._dataset[index].to_pylist()[0])

    def scan(self, wanted: Sequence[str]) -> Iterator[Row]:
        columns = [name for name in self._dataset.column_names if column_key(name) in wanted]
        for batch in self._dataset.select_columns(columns).iter(_CHUNK_ROWS):
            for start in range(0, len(batch), 256):  # rows may hold images
                yield from batch.slice(start, 256).to_pylist()


def _lines(path: Path, file: IO[str]) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise InputError(f"{path} line {number} is over the limit of {MAX_ROW_CHARACTERS:,} characters for a row")
        yield line


def _json_lines(path: Path, file: IO[str]) -> Table:
    return _TextTable(str(path), "line", ((n, line) for n, line in enumerate(_lines(path, file), 1) if line.strip()))


def _json(path: Path, file: IO[str]) -> Table:
    is_array = file.read(4096).lstrip().startswith("[")
    file.seek(0)
    if not is_array:  # `datasets` and pandas write JSON lines under this suffix
        return _json_lines(path, file)
    if path.stat().st_size > MAX_JSON_BYTES:
        raise InputError(f"{path} is over the limit of 256 MiB for a JSON array; save it as JSONL or Parquet")
    try:
        return _in_memory(str(path), json.load(file))
    except json.JSONDecodeError as error:
        raise InputError(f"{path} line {error.lineno} is not valid JSON: {error.msg}") from None


def _in_memory(name: str, rows: Iterable[Any]) -> Table:
    def encoded() -> Iterator[tuple[int, str]]:
        for index, row in enumerate(rows):
            try:
                yield index, json.dumps(row, default=lambda value: value.tolist())
            except (AttributeError, TypeError, ValueError):
                raise InputError(
                    f"{name} row {index} holds a value that JSON cannot; pass a datasets.Dataset"
                ) from None

    return _TextTable(name, "row", encoded())


def _delimited(path: Path, file: IO[str]) -> Table:
    first = next((line for line in _lines(path, file) if line.strip()), "")
    declared = first.lower().startswith("sep=")  # Excel's
    delimiter = first[4] if declared else max("\t,;" if path.suffix.lower() == ".tsv" else ",;\t", key=first.count)
    file.seek(0)
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    reader = csv.reader(_lines(path, file), delimiter=delimiter, skipinitialspace=True, strict=True)

    def rows() -> Iterator[tuple[int, str]]:
        header: list[str] = []
        line = 1
        try:
            for cells in reader:
                if not any(cell.strip() for cell in cells) or (declared and line == 1):
                    pass
                elif not header:
                    header = [cell.strip() for cell in cells]
                    if twice := next((name for name in header if name and header.count(name) > 1), None):
                        raise InputError(f"{path} line {line} names the column '{twice}' twice")
                elif any(cell.strip() for cell in cells[len(header) :]) or any(header[len(cells) :]):
                    raise InputError(
                        f"{path} line {line} has {len(cells)} fields, "
                        f"and the header ({delimiter.join(header):.80}) has "
                        f"{len(header)}; start with the header, "
                        f"and put quotes round a value that contains {delimiter!r}"
                    )
                else:
                    yield (
                        line,
                        json.dumps({name: cell.strip() for name, cell in zip(header, cells, strict=False) if name}),
                    )
                line = reader.line_num + 1
        except csv.Error as error:
            raise InputError(f'{path} line {line}: {error}; write a quote inside a quoted value as ""') from None

    return _TextTable(str(path), "line", rows())


_TEXT_READERS = {".jsonl": _json_lines, ".ndjson": _json_lines, ".json": _json, ".csv": _delimited, ".tsv": _delimited}


def _through_datasets(source: Source, default_split: str) -> Table:
    import datasets

    datasets.disable_progress_bars()
    path, split = Path(source.path), source.split or default_split
    try:
        if path.is_file():
            dataset = datasets.load_dataset("parquet", data_files=str(path), split="train")
        elif (path / "state.json").exists() or (path / "dataset_dict.json").exists():
            dataset = datasets.load_from_disk(str(path))
            if isinstance(dataset, datasets.DatasetDict):
                if split not in dataset:
                    raise ValueError(f"it has no split '{split}'; set split to one of {', '.join(map(str, dataset))}")
                dataset = dataset[split]
        else:
            dataset = datasets.load_dataset(source.path, source.config, split=split)
    except Exception as error:  # `datasets` has no common base for its errors
        raise InputError(f"cannot load the dataset {source.path}: {error.__cause__ or error!s:.400}") from None
    return _DatasetTable(source.path, dataset)


def open_table(source: Source, default_split: str = "train") -> Table:
    if isinstance(source.rows, dict):
        raise InputError(f"the dataset has several splits; pass one of them, such as dataset['{default_split}']")
    if source.rows is not None:
        name = f"the in-memory {default_split} data"
        return (
            _DatasetTable(name, source.rows) if hasattr(source.rows, "column_names") else _in_memory(name, source.rows)
        )
    path = Path(source.path)
    suffix = path.suffix.lower()
    if not path.exists() and (path.is_absolute() or suffix in DATA_SUFFIXES):
        raise InputError(f"there is no file {path}")
    if path.is_file() and suffix not in DATA_SUFFIXES:
        raise InputError(f"{path} is of no known kind; save it as one of {', '.join(DATA_SUFFIXES)}")
    if suffix not in _TEXT_READERS:
        return _through_datasets(source, default_split)
    try:
        with path.open(encoding="utf-8-sig") as file:
            return _TEXT_READERS[suffix](path, file)
    except UnicodeDecodeError as error:
        raise InputError(
            f"{path} is not UTF-8 (near {error.object[max(error.start - 20, 0) : error.end]!r}); save it as UTF-8"
        ) from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
