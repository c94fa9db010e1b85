"""A run's copy in object storage. A folder there counts only once its manifest does, which is written last."""

import contextlib
import posixpath
import time
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from groupwise.config.secrets import redacted, scrubbed
from groupwise.errors import GroupwiseError, RunError
from groupwise.rundir.checksums import MANIFEST, Manifest, encode_manifest, parse_manifest
from groupwise.storage import filesystem

SET_ASIDE = "previous"
_OWNER = "owner"  # names the trainer that started last; any other stops writing
_AT_ONCE = 4  # files


class StorageError(RunError):
    """The storage failed or did not answer. It may work later."""


class RemoteRun:
    """Names are relative to the run, as in its directory."""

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
            problem = scrubbed(f"{type(error).__name__}: {error!s:.300}", {})
            raise StorageError(f"checkpoint.remote: {self.url} cannot be used ({problem})") from error

    def _writable(self, name: str) -> str:
        if not self._store.async_impl:  # object storage has no folders, and would take this as leave to make a bucket
            self._store.makedirs(posixpath.dirname(self._path(name)), exist_ok=True)
        return self._path(name)

    def sizes(self, folder: str = "") -> dict[str, int]:
        """Of every file in a folder, by its name in the run; not of what has been set aside."""
        with self._reporting():
            found = self._store.find(self._path(folder).rstrip("/"), detail=True)
        names = {path.removeprefix(f"{self._root}/"): about["size"] for path, about in found.items()}
        return {name: size for name, size in names.items() if name.split("/")[0] not in (SET_ASIDE, _OWNER)}

    def read(self, name: str) -> bytes | None:
        with self._reporting(), contextlib.suppress(FileNotFoundError):
            return bytes(self._store.cat_file(self._path(name)))
        return None

    def write(self, name: str, content: bytes) -> None:
        self.check_claim()
        with self._reporting():
            if self._store.async_impl:  # where an object appears whole or not at all
                self._store.pipe_file(self._path(name), content)
            else:
                self._store.pipe_file(self._writable(f"{name}.partial"), content)
                self._store.mv(self._path(f"{name}.partial"), self._path(name))

    def manifest(self, folder: str) -> Manifest | None:
        return parse_manifest(self.read(f"{folder}/{MANIFEST}") or b"")

    def steps(self) -> list[int]:
        """Of the checkpoints that have a manifest, oldest first."""
        parts = (name.split("/") for name in self.sizes("checkpoints"))
        return sorted(int(each[1][5:]) for each in parts if each[2:] == [MANIFEST] and each[1][5:].isdecimal())

    def upload(self, source: Path, folder: str, manifest: Manifest) -> None:
        self.remove(folder)
        with self._reporting(), ThreadPoolExecutor(_AT_ONCE) as threads:
            list(
                threads.map(
                    lambda name: self._store.put_file(str(source / name), self._writable(f"{folder}/{name}")), manifest
                )
            )
        sizes = self.sizes(folder)
        if short := [name for name, each in manifest.items() if sizes.get(f"{folder}/{name}") != each["bytes"]]:
            raise StorageError(f"checkpoint.remote: {self.url}/{folder}/{short[0]} did not arrive whole")
        self.write(f"{folder}/{MANIFEST}", encode_manifest(manifest))

    def download(self, names: list[str], folder: str, target: Path) -> None:
        """Leaves out a file that is not there."""

        def fetch(name: str) -> None:
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(FileNotFoundError):
                self._store.get_file(self._path(posixpath.join(folder, name)), str(target / name))

        with self._reporting(), ThreadPoolExecutor(_AT_ONCE) as threads:
            list(threads.map(fetch, names))

    def _manifests_first(self, folder: str) -> list[str]:
        return sorted(self.sizes(folder), key=lambda name: not name.endswith(MANIFEST))

    def remove(self, folder: str) -> None:
        self.check_claim()
        for name in self._manifests_first(folder):
            with self._reporting():
                self._store.rm_file(self._path(name))

    def set_aside(self, folders: list[str]) -> str:
        """Moves them, or with "" the whole run, under `previous/`. Returns where that is."""
        target = f"{SET_ASIDE}/{time.strftime('%Y%m%d-%H%M%S')}"
        for folder in folders:
            for name in self._manifests_first(folder):
                with self._reporting():
                    self._store.mv(self._path(name), self._writable(f"{target}/{name}"))
        return f"{self.url}/{target}"
