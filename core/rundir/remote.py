"""A run's copy in object storage. A folder there counts only once its manifest does, which is written last."""

import contextlib
import posixpath
import re
import time
import uuid
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from groupwise.config.secrets import redacted, scrubbed
from groupwise.errors import GroupwiseError, RunError
from groupwise.rundir import files, ownership
from groupwise.rundir.checksums import MANIFEST, Manifest, encode_manifest, parse_manifest
from groupwise.rundir.directory import RunDirectory
from groupwise.rundir.ownership import SET_ASIDE, UNFINISHED, InTheWayError
from groupwise.runtime.storage import filesystem

_OWNER = "owner"  # names the trainer that started last; any other stops writing
_AT_ONCE = 4  # files
_PARTIAL = ".partial"
_RECORDS = [path.name for path in RunDirectory(Path()).records]
_IDENTITY, _CONFIG = _RECORDS[:2]
_IN_FOLDER = re.compile(rf"({'|'.join(ownership.MODELS)}|(?:checkpoints|profiles)/{ownership.STEP.pattern})/.+")


class StorageError(RunError):
    """The storage failed or did not answer. It may work later."""


class RemoteRun:
    """A run's copy in `checkpoint.remote`. It deletes, moves and replaces only files that the run wrote.

    Names are relative to the run, as in its directory.
    """

    def __init__(self, url: str) -> None:
        self.url = redacted(url)
        self._store, root = filesystem(url)
        self._root = root.rstrip("/")
        self._claim: bytes | None = None

    def claim(self) -> None:
        """From now on, each write raises `RunError` if another trainer has claimed the remote since."""
        if self._claim is None:
            self.write(_OWNER, name := uuid.uuid4().hex.encode())
            self._claim = name

    def check_claim(self) -> None:
        if self._claim and self.read(_OWNER) not in (self._claim, None):
            raise RunError(f"checkpoint.remote: another trainer has taken over {self.url}")

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}"

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            self._store.invalidate_cache()
            yield
        except GroupwiseError:
            raise
        except Exception as error:  # each kind of storage has errors of its own
            problem = scrubbed(f"{type(error).__name__}: {error!s:.300}")
            raise StorageError(f"checkpoint.remote: {self.url} cannot be used ({problem})") from error

    def _writable(self, name: str) -> str:
        if not self._store.async_impl:  # object storage has no folders, and would take this as leave to make a bucket
            self._store.makedirs(posixpath.dirname(self._path(name)), exist_ok=True)
        return self._path(name)

    def _list(self, folder: str) -> dict[str, int]:
        """The size of every file in a folder, by its name in the run. An object store may list a folder as `NAME/`."""
        with self._reporting():
            found = self._store.find(self._path(folder).rstrip("/"), detail=True)
        named = ((path.removeprefix(f"{self._root}/"), about) for path, about in found.items())
        return {name: about["size"] for name, about in named if name and not name.endswith("/")}

    def _own(self, names: Collection[str]) -> set[str]:
        own: set[str] = set()
        folders: dict[str, set[str]] = {}
        for name in names:
            whole = name.removesuffix(_PARTIAL)
            if inside := _IN_FOLDER.fullmatch(whole):
                folders.setdefault(inside[1], set()).add(name.removeprefix(f"{inside[1]}/"))
            is_listing = inside and whole.removeprefix(f"{inside[1]}/") in (MANIFEST, UNFINISHED)
            is_trace = inside and whole.startswith("profiles/") and whole.endswith(".json.gz")
            is_record = whole in _RECORDS and (_IDENTITY in names or name != whole)
            if is_record or _is_samples(whole) or (name != whole and (is_listing or is_trace)):
                own.add(name)
        for folder, inner in folders.items():
            own |= self._own_in_folder(folder, inner)
        return own

    def _own_in_folder(self, folder: str, names: set[str]) -> set[str]:
        own = ownership.own_in_folder(posixpath.basename(folder), names, lambda name: self.read(f"{folder}/{name}"))
        return {f"{folder}/{name}" for name in own}

    def sizes(self, folder: str = "") -> dict[str, int]:
        """Of the run's files in a folder, by their names in the run; not of what has been set aside."""
        found = self._list(folder)
        return {name: found[name] for name in sorted(self._own(found))}

    def _is_claimed(self) -> bool:
        return bool(re.fullmatch(rb"[0-9a-f]{32}", self.read(_OWNER) or b""))

    def holds_a_run(self) -> bool:
        return self._is_claimed() or files.has_fields(self.read(_IDENTITY), "run_id", "model", "seed")

    def foreign(self) -> list[str]:
        """The names of the files that no run wrote."""

        def look() -> set[str]:
            names = self._list("").keys() - {_OWNER + _PARTIAL}
            if not names or not self.holds_a_run():
                return names
            others = names - self._own(names) - ({_OWNER} if self._is_claimed() else set())
            if (config := self.read(_CONFIG)) and not re.search(rb"(?m)^output_dir:", config):
                others.add(_CONFIG)  # someone has put theirs in its place
            return {name for name in others if not name.startswith(f"{SET_ASIDE}/")}

        # A trainer that is still running may remove a folder between the listing and the reading of its manifest.
        return sorted(found & look()) if (found := look()) else []

    def unused_folder(self, name: str) -> str:
        """The URL of an empty folder in this one or, if this is a file, beside it."""
        if self._root in self._list(""):
            return f"{self.url}-{name}"
        while self._list(name):
            name += "-run"
        return f"{self.url.rstrip('/')}/{name}"

    def read(self, name: str) -> bytes | None:
        with self._reporting(), contextlib.suppress(FileNotFoundError, IsADirectoryError, NotADirectoryError):
            return bytes(self._store.cat_file(self._path(name)))
        return None

    def write(self, name: str, content: bytes) -> None:
        self.check_claim()
        if self._is_foreign_samples(name):
            raise InTheWayError(f"{self.url}/{name}")
        with self._reporting():
            if self._store.async_impl:  # where an object appears whole or not at all
                self._store.pipe_file(self._path(name), content)
            else:
                self._store.pipe_file(self._writable(name + _PARTIAL), content)
                self._store.mv(self._path(name + _PARTIAL), self._path(name))

    def _is_foreign_samples(self, name: str) -> bool:
        """Listings go by the name alone, since a run has thousands of these files."""
        return _is_samples(name) and not ownership.are_samples(self.read(name) or b"")

    def manifest(self, folder: str) -> Manifest | None:
        return parse_manifest(self.read(f"{folder}/{MANIFEST}") or b"")

    def steps(self) -> list[int]:
        """Of the checkpoints that have a manifest, oldest first."""
        parts = (name.split("/") for name in self.sizes("checkpoints"))
        return sorted(int(part[1][5:]) for part in parts if part[2:] == [MANIFEST] and part[1][5:].isdecimal())

    def upload(self, source: Path, folder: str, manifest: Manifest) -> None:
        def send(name: str) -> None:
            self._store.put_file(str(source / name), self._writable(f"{folder}/{name}"))

        own = self.sizes(folder)
        needed = {folder, *(f"{folder}/{name}" for name in (*manifest, MANIFEST, UNFINISHED))}
        if in_the_way := needed & (self._list(folder).keys() - own):
            raise InTheWayError(f"{self.url}/{min(in_the_way)}")
        self.remove(folder)
        self.write(f"{folder}/{UNFINISHED}", encode_manifest(manifest))
        with self._reporting(), ThreadPoolExecutor(_AT_ONCE) as threads:
            list(threads.map(send, manifest))
        sizes = self.sizes(folder)
        if short := [name for name, file in manifest.items() if sizes.get(f"{folder}/{name}") != file["bytes"]]:
            raise StorageError(f"checkpoint.remote: {self.url}/{folder}/{short[0]} did not arrive whole")
        self.write(f"{folder}/{MANIFEST}", encode_manifest(manifest))
        self._delete(f"{folder}/{UNFINISHED}")

    def download(self, names: list[str], folder: str, target: Path) -> None:
        """Leaves out a file that is not there."""

        def fetch(name: str) -> None:
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(FileNotFoundError):
                self._store.get_file(self._path(posixpath.join(folder, name)), str(target / name))

        with self._reporting(), ThreadPoolExecutor(_AT_ONCE) as threads:
            list(threads.map(fetch, names))

    def _delete(self, name: str) -> None:
        with self._reporting():
            self._store.rm_file(self._path(name))

    def _take_apart(self, folder: str) -> Iterator[str]:
        """Yields the run's files to be taken away, in an order that leaves those that remain known as its own."""
        self.check_claim()
        names = {name for name in self.sizes(folder) if not self._is_foreign_samples(name)}
        manifests = {name for name in names if posixpath.basename(name) == MANIFEST}
        for parent in map(posixpath.dirname, manifests):
            if manifest := self.manifest(parent):
                self.write(f"{parent}/{UNFINISHED}", encode_manifest(manifest))
                names = (names - {f"{parent}/{UNFINISHED}{_PARTIAL}"}) | {f"{parent}/{UNFINISHED}"}
        listings = {name for name in names if posixpath.basename(name) == UNFINISHED}
        yield from sorted(names - listings, key=lambda name: (name not in manifests, name == _IDENTITY, name))
        for name in listings:
            self._delete(name)

    def remove(self, folder: str) -> None:
        for name in self._take_apart(folder):
            self._delete(name)
        if not self._store.async_impl:  # a file system keeps the emptied folders
            for path, _, _ in reversed(list(self._store.walk(self._path(folder)))):
                with contextlib.suppress(OSError):  # it holds someone else's file
                    self._store.rmdir(path)

    def set_aside(self, folders: list[str]) -> str:
        """Moves them, or with "" the whole run, under `previous/`. Returns where that is."""
        target = f"{SET_ASIDE}/{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:8]}"
        for folder in folders:
            for name in self._take_apart(folder):
                with self._reporting():
                    self._store.mv(self._path(name), self._writable(f"{target}/{name}"))
        return f"{self.url}/{target}"


def _is_samples(name: str) -> bool:
    folder, _, file = name.partition("/")
    return folder == "samples" and bool(ownership.SAMPLES.fullmatch(file))
