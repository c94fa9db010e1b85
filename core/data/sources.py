"""From a source's path to its table: a file, a glob, a URL, a saved dataset or a hub id."""

import glob
import io
import os
import re
from pathlib import Path, PurePosixPath
from typing import IO, Any

from groupwise.config.loading import DATA_SUFFIXES
from groupwise.config.secrets import redacted, scrubbed
from groupwise.config.section import is_url
from groupwise.config.task import Source
from groupwise.data.tables import DatasetTable, JoinedTable, Table
from groupwise.data.text_files import TEXT_READERS, in_memory
from groupwise.errors import InputError
from groupwise.runtime.storage import filesystem

_HUB_DATASET = re.compile(r"hf://datasets/([\w.-]+/[\w.-]+)/?")


def _suffix(path: str) -> str:
    return PurePosixPath(path.partition("?")[0] if path.startswith("http") else path).suffix.lower()


def _through_datasets(source: Source, path: str, default_split: str) -> Table:
    import datasets

    datasets.disable_progress_bars()
    name, split = redacted(path), source.split or default_split
    try:
        if _suffix(path) == ".parquet" and not os.path.isdir(path):
            dataset = datasets.load_dataset(
                "parquet", data_files=path if is_url(path) else glob.escape(path), split="train"
            )
        elif hub := _HUB_DATASET.fullmatch(path):
            dataset = datasets.load_dataset(hub[1], source.config, split=split)
        elif is_url(path) or any(Path(path, name).exists() for name in ("state.json", "dataset_dict.json")):
            dataset = datasets.load_from_disk(path)
            if isinstance(dataset, datasets.DatasetDict):
                if split not in dataset:
                    raise ValueError(f"it has no split '{split}'; set split to one of {', '.join(map(str, dataset))}")
                dataset = dataset[split]
        else:
            dataset = datasets.load_dataset(path, source.config, split=split)
    except Exception as error:  # `datasets` has no common base for its errors
        raise InputError(scrubbed(f"cannot load the dataset {name}: {error.__cause__ or error!s:.400}")) from None
    return DatasetTable(name, dataset)


def _open_text(path: str) -> IO[str]:
    if not is_url(path):
        return open(path, encoding="utf-8-sig")
    store, inside = filesystem(path)
    return io.TextIOWrapper(io.BytesIO(store.cat_file(inside)), encoding="utf-8-sig")


def _text_table(path: str) -> Table:
    name = redacted(path)
    try:
        with _open_text(path) as file:
            return TEXT_READERS[_suffix(path)](name, file)
    except UnicodeDecodeError as error:
        raise InputError(
            f"{name} is not UTF-8 (near {error.object[max(error.start - 20, 0) : error.end]!r}); save it as UTF-8"
        ) from None
    except FileNotFoundError:
        raise InputError(f"there is no file {name}") from None
    except InputError:
        raise
    except Exception as error:  # each kind of storage has errors of its own
        raise InputError(scrubbed(f"cannot read {name}: {getattr(error, 'strerror', None) or error}")) from None


def _matches(pattern: str) -> list[str]:
    """The files that match a glob, sorted by name so that a row keeps its number."""
    if not is_url(pattern):
        found = [path for path in glob.glob(pattern, recursive=True) if os.path.isfile(path)]
    else:
        store, inside = filesystem(pattern)
        try:
            listed: dict[str, Any] = store.glob(inside, detail=True)
        except Exception as error:
            raise InputError(f"cannot list {redacted(pattern)}: {error}") from None
        found = [store.unstrip_protocol(name) for name, about in listed.items() if about["type"] == "file"]
    if not found:
        raise InputError(f"no file matches {redacted(pattern)}")
    return sorted(found)


def _open_path(source: Source, path: str, default_split: str) -> Table:
    suffix = _suffix(path)
    if not is_url(path) and not os.path.exists(path) and (os.path.isabs(path) or suffix in DATA_SUFFIXES):
        raise InputError(f"there is no file {path}")
    if os.path.isfile(path) and suffix not in DATA_SUFFIXES:
        raise InputError(f"{path} is of no known kind; save it as one of {', '.join(DATA_SUFFIXES)}")
    if is_url(path):
        filesystem(path)  # says what to install
    return _text_table(path) if suffix in TEXT_READERS else _through_datasets(source, path, default_split)


def open_table(source: Source, default_split: str = "train") -> Table:
    if isinstance(source.rows, dict):
        raise InputError(f"the dataset has several splits; pass one of them, such as dataset['{default_split}']")
    if source.rows is not None:
        name = f"the in-memory {default_split} data"
        return DatasetTable(name, source.rows) if hasattr(source.rows, "column_names") else in_memory(name, source.rows)
    path = source.path
    if not glob.has_magic(path) or os.path.exists(path) or path.startswith(("http://", "https://")):
        return _open_path(source, path, default_split)
    return JoinedTable(redacted(path), [_open_path(source, match, default_split) for match in _matches(path)])
