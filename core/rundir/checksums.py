"""A folder's manifest: the size and checksum of each of its files, by which damage is found before it is loaded."""

import functools
import json
import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypedDict

import xxhash

from groupwise.rundir import migrations
from groupwise.rundir.files import read_start

MANIFEST = "manifest.json"
_READERS = 8


class Checksum(TypedDict):
    """The size and hash of one file."""

    bytes: int
    xxh3_128: str


Manifest = dict[str, Checksum]


@functools.lru_cache(maxsize=4096)
def _read(path: Path, _version: tuple[int, ...]) -> Checksum:
    digest = xxhash.xxh3_128()
    with path.open("rb") as file:
        while chunk := file.read(2**23):
            digest.update(chunk)
        return {"bytes": file.tell(), "xxh3_128": digest.hexdigest()}


def checksum(path: Path) -> Checksum:
    """A file that has not been touched since it was last read is not read again."""
    about = path.stat()
    return _read(path, (about.st_ino, about.st_size, about.st_mtime_ns, about.st_ctime_ns))


def manifest_of(folder: Path, known: Mapping[str, Checksum] | None = None) -> Manifest:
    """`known` has the checksums that were taken as files were written, and so need not be read back."""
    paths = (path for path in sorted(folder.rglob("*")) if path.is_file() and path.name != MANIFEST)
    names = dict.fromkeys([*(known or {}), *(path.relative_to(folder).as_posix() for path in paths)])
    return {name: (known or {}).get(name) or checksum(folder / name) for name in names}


def parse_manifest(content: bytes) -> Manifest | None:
    try:
        files = json.loads(content)["files"]
        manifest: Manifest = {
            name: {"bytes": file["bytes"], "xxh3_128": file["xxh3_128"]} for name, file in files.items()
        }
    except (ValueError, KeyError, TypeError, AttributeError):
        return None
    is_inside = all(not name.startswith("/") and ".." not in name.split("/") for name in manifest)
    return manifest if manifest and is_inside else None


def encode_manifest(manifest: Manifest) -> bytes:
    return json.dumps({"files": manifest}, indent=1, sort_keys=True).encode()


def _difference(path: Path, expected: Checksum) -> str | None:
    try:
        if (size := path.stat().st_size) != expected["bytes"]:
            return f"{path} has {size:,} bytes, and was written with {expected['bytes']:,}"
        return None if checksum(path) == expected else f"{path} is not as it was written: its checksum differs"
    except OSError as error:
        return f"{path} cannot be read: {error.strerror}"


def first_difference(folder: Path, manifest: Manifest) -> str | None:
    with ThreadPoolExecutor(_READERS) as readers:
        found = readers.map(lambda name: _difference(folder / name, manifest[name]), manifest)
        return next(filter(None, found), None)


def checkpoint_damage(folder: Path) -> str | None:
    """What is wrong with it, in words."""
    path = folder / MANIFEST
    if not os.path.exists(path) and migrations.may_lack_manifest(folder):
        return migrations.damage_without_manifest(folder)
    manifest = parse_manifest(read_start(path) or b"")
    return first_difference(folder, manifest) if manifest else f"{path} is missing or torn"
