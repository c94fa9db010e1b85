"""The emulated card's memory: tensors that say `cuda:0` over host storage, and what they add up to."""

import mmap
import os
import tempfile
import weakref
from dataclasses import dataclass

import torch

from tests.support.emulation import visible_gpus

DEVICE = torch.device("cuda", 0)


@dataclass
class Counters:
    live_bytes: int = 0
    peak_bytes: int = 0


counters = Counters()


def _release(size):
    counters.live_bytes -= size


def allocate(host_storage):
    """A CUDA storage at the address of a host storage, which it keeps alive."""
    size = host_storage.nbytes()
    if not counters.peak_bytes and not visible_gpus():
        raise RuntimeError("No CUDA GPUs are available")
    counters.live_bytes += size
    counters.peak_bytes = max(counters.peak_bytes, counters.live_bytes)
    storage = torch._C._construct_storage_from_data_pointer(host_storage.data_ptr(), DEVICE, size)
    storage.backing = host_storage
    weakref.finalize(storage, _release, size).atexit = False
    return storage


def on_card(tensor, storage):
    """The host tensor's shape over a CUDA storage."""
    layout = {"size": tuple(tensor.shape), "stride": tensor.stride(), "storage_offset": tensor.storage_offset()}
    return torch._C._construct_CUDA_Tensor_From_Storage_And_Metadata(layout | {"dtype": tensor.dtype}, storage)


def on_host(tensor):
    """The same memory as a CUDA tensor, for a CPU kernel."""
    if (backing := tensor.untyped_storage().backing) is None:
        raise RuntimeError("CUDA error: an illegal memory access was encountered, in a storage that has been freed")
    return torch.empty(0, dtype=tensor.dtype).set_(backing, tensor.storage_offset(), tensor.shape, tensor.stride())


def resize(storage, size):
    """Only to nothing, and back to its size. What it held is then lost."""
    assert size == (storage.nbytes() if storage.backing is None else 0)
    counters.live_bytes += size or -storage.nbytes()
    counters.peak_bytes = max(counters.peak_bytes, counters.live_bytes)
    storage.backing = torch.full((size,), 255, dtype=torch.uint8).untyped_storage() if size else None


def _mapped(file, size):
    return torch.frombuffer(mmap.mmap(file, size), dtype=torch.uint8).untyped_storage()


def export(storage):
    """As for CUDA IPC, but what it held is lost."""
    if not hasattr(storage, "file"):
        storage.file = tempfile.TemporaryFile()  # noqa: SIM115 (it lasts as long as the storage)
        storage.file.truncate(storage.nbytes())
        storage.backing = _mapped(storage.file.fileno(), storage.nbytes())
    return 0, f"/proc/{os.getpid()}/fd/{storage.file.fileno()}", storage.nbytes(), visible_gpus()[0]


def open_exported(_device, path, size, gpu):
    if gpu != visible_gpus()[0]:
        raise RuntimeError(f"CUDA error: invalid device context: this memory is on GPU {gpu}")
    with open(path, "r+b") as file:
        return allocate(_mapped(file.fileno(), size))
