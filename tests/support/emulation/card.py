"""The emulated card's memory: tensors that say `cuda:0` over host storage, and what they add up to."""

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
    backing = tensor.untyped_storage().backing
    return torch.empty(0, dtype=tensor.dtype).set_(backing, tensor.storage_offset(), tensor.shape, tensor.stride())
