"""A folder's manifest: the size and checksum of each of its files, by which damage is found before it is loaded."""

import functools
import json
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypedDict

import xxhash
from safetensors import SafetensorError, safe_open

MANIFEST = "manifest.json"
_READERS = 8


class Checksum(TypedDict):
    bytes: int
    xxh3_128: str


Manifest = dict[str, Checksum]


class Digest:
    """The checksum of bytes as they pass."""

    def __init__(self) -> None:
        self._hash, self._bytes = xxhash.xxh3_128(), 0

    def add(self, chunk: bytes | memoryview) -> None:
        self._hash.update(chunk)  # type: ignore[arg-type,unused-ignore]
        self._bytes += len(chunk)

    def result(self) -> Checksum:
        return {"bytes": self._bytes, "xxh3_128": self._hash.hexdigest()}


@functools.lru_cache(maxsize=4096)
def _read(path: Path, _version: tuple[int, ...]) -> Checksum:
    digest = Digest()
    with path.open("rb") as file:
        while chunk := file.read(2**23):
            digest.add(chunk)
    return digest.result()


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


def _malformed(path: Path) -> str | None:
    try:
        if path.suffix == ".safetensors":
            with safe_open(path, "numpy"):
                return None
        content = path.read_bytes()
        for part in content.splitlines() if path.suffix == ".jsonl" else [content]:
            json.loads(part)
    except OSError as error:
        return f"{path} cannot be read: {error.strerror}"
    except (ValueError, SafetensorError):
        return f"{path} is empty or torn"
    return None


def checkpoint_damage(folder: Path) -> str | None:
    """What is wrong with it, in words. One of the first release has no manifest, so only its form can be checked."""
    if problem := _malformed(folder / "state.json"):
        return problem
    if (folder / MANIFEST).exists() or b'"has_manifest"' in (folder / "state.json").read_bytes():
        manifest = parse_manifest((folder / MANIFEST).read_bytes()) if (folder / MANIFEST).is_file() else None
        return first_difference(folder, manifest) if manifest else f"{folder / MANIFEST} is missing or torn"
    needed = (folder / name for name in ("learner.json", "queue.jsonl", "weights-00000.safetensors"))
    return next(filter(None, map(_malformed, [*needed, *sorted(folder.glob("*.safetensors"))])), None)
