"""Writes safetensors files on a thread of their own, so that training waits only for the copy to the host."""

import json
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import psutil
import torch
from torch import Tensor

from groupwise.rundir.checksums import Checksum, Digest, Manifest

_DTYPES = {torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16"}
_CHUNK_BYTES = 2**23
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def spare_host_memory(ranks: int) -> int:
    """The bytes that one of a node's ranks may fill with copies: its share of half of what is free."""
    free = psutil.virtual_memory().available
    for path in filter(Path.is_file, map(Path, _CGROUP_LIMITS)):
        if (limit := path.read_text().strip()).isdecimal():
            free = min(free, int(limit) - ranks * psutil.Process().memory_info().rss)
    return max(free // 2 // ranks, 0)


def write_file(path: Path, tensors: dict[str, Tensor], on_progress: Callable[[], None]) -> Checksum:
    """The library's own writer would keep Python's lock, and so stop training, until the file is on disk."""
    header, offset = {}, 0
    tensors = dict(sorted(tensors.items(), key=lambda item: -item[1].element_size()))  # keeps each one aligned
    for name, each in tensors.items():
        header[name] = {
            "dtype": _DTYPES[each.dtype],
            "shape": each.shape,
            "data_offsets": [offset, offset + each.nbytes],
        }
        offset += each.nbytes
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    parts = [memoryview(len(text).to_bytes(8, "little") + text)]
    parts += [tensor.reshape(-1).view(torch.uint8).numpy().data for tensor in tensors.values()]
    digest = Digest()
    with path.open("wb") as file:
        for chunk in (
            part[start : start + _CHUNK_BYTES] for part in parts for start in range(0, len(part), _CHUNK_BYTES)
        ):
            digest.add(chunk)
            file.write(chunk)
            on_progress()
        file.flush()
        os.fsync(file.fileno())
    return digest.result()


class BackgroundWriter:
    """Holds at most `budget` bytes beside the file being written; past that, `add` waits for the disk."""

    def __init__(self, folder: Path, budget: int, on_progress: Callable[[], None]) -> None:
        self._folder, self._budget, self._on_progress = folder, budget, on_progress
        self._thread = ThreadPoolExecutor(1)
        self._files: dict[str, Future[Checksum]] = {}
        self._held, self._room = 0, threading.Condition()

    def add(self, name: str, tensors: dict[str, Tensor]) -> None:
        """Takes the tensors over."""
        size = sum(tensor.nbytes for tensor in tensors.values())

        def write() -> Checksum:
            try:
                return write_file(self._folder / name, tensors, self._on_progress)
            finally:
                tensors.clear()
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
