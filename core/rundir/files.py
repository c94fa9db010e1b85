"""Ways of writing that a kill at any moment cannot spoil, and of reading what one left behind."""

import json
import os
import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pydantic_core import to_json


def encode(value: Any) -> bytes:
    """One line of valid JSON: a number that is not finite becomes null."""
    return to_json(value, inf_nan_mode="null", bytes_mode="base64", fallback=_plain) + b"\n"


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def write_whole(path: Path, content: bytes) -> None:
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        draft.write_bytes(content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_rows(path: Path, rows: Iterable[Any]) -> None:
    write_whole(path, b"".join(map(encode, rows)))


def append_row(path: Path, row: Any) -> None:
    with path.open("ab") as file:
        file.write(encode(row))


def read_rows(path: Path) -> list[dict[str, Any]]:
    """Skips a line that a kill or a full disk tore."""
    rows = []
    for line in path.read_bytes().splitlines() if path.exists() else ():
        try:
            row = json.loads(line)
        except ValueError:
            continue
        if isinstance(row, dict):
            rows.append(row)
    return rows


def flush_to_disk(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
