"""Writes safetensors files on a thread of their own, so that training waits only for the copy to the host."""

import errno
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import psutil
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from groupwise.rundir.checksums import Checksum, Manifest, checksum
from groupwise.rundir.files import flush_to_disk

_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def spare_host_memory(ranks: int) -> int:
    """The bytes that one of a node's ranks may fill with copies: its share of half of what is free."""
    free = psutil.virtual_memory().available
    for path in filter(Path.is_file, map(Path, _CGROUP_LIMITS)):
        if (limit := path.read_text().strip()).isdecimal():
            free = min(free, int(limit) - ranks * psutil.Process().memory_info().rss)
    return max(free // 2 // ranks, 0)


def inherit_permissions(path: Path) -> None:
    """safetensors lets only the owner read a file, whatever the umask. Whoever may read the folder may read this."""
    path.chmod(path.parent.stat().st_mode & 0o666)


def write_file(path: Path, tensors: dict[str, Tensor]) -> Checksum:
    """Since 0.8, safetensors writes straight from the tensors' memory and releases the GIL meanwhile."""
    try:
        save_file(tensors, path)
    except SafetensorError as error:  # such as a full disk
        raise OSError(errno.EIO, str(error)) from error
    inherit_permissions(path)
    flush_to_disk(path)
    return checksum(path)


class BackgroundWriter:
    """Writes tensor files on a thread. While more than `budget` bytes are unwritten, `add` waits for the disk."""

    def __init__(self, folder: Path, budget: int, on_progress: Callable[[], None]) -> None:
        self._folder, self._budget, self._on_progress = folder, budget, on_progress
        self._thread = ThreadPoolExecutor(1)
        self._files: dict[str, Future[Checksum]] = {}
        self._held, self._room = 0, threading.Condition()

    def add(self, name: str, tensors: dict[str, Tensor]) -> None:
        """Empties `tensors` once they are written."""
        size = sum(tensor.nbytes for tensor in tensors.values())

        def write() -> Checksum:
            try:
                return write_file(self._folder / name, tensors)
            finally:
                tensors.clear()
                self._on_progress()
                with self._room:
                    self._held -= size
                    self._room.notify()

        with self._room:
            self._held += size
            self._files[name] = self._thread.submit(write)
            self._room.wait_for(lambda: self._held <= self._budget)

    def finish(self) -> Manifest:
        """Waits until all is on disk, or raises the first error."""
        self._thread.shutdown()
        return {name: written.result() for name, written in self._files.items()}
