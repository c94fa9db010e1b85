"""The emulated card's memory: tensors that say `cuda:0` over host storage, and what they add up to."""

import weakref
from dataclasses import dataclass

import torch

from tests.support.emulation import card_bytes, visible_gpus

DEVICE = torch.device("cuda", 0)


@dataclass
class Counters:
    live_bytes: int = 0
    peak_bytes: int = 0
    host_syncs: int = 0  # times that the host would have waited for the GPU
    collective_bytes: int = 0
    flash_calls: int = 0
    generation: int = 0


counters = Counters()


def start_afresh():
    """What is on the card now no longer counts."""
    counters.live_bytes = counters.peak_bytes = 0
    counters.generation += 1


def _release(size, generation):
    if generation == counters.generation:
        counters.live_bytes -= size


def allocate(host_storage):
    """A CUDA storage at the address of a host storage, which it keeps alive."""
    size = host_storage.nbytes()
    if not counters.peak_bytes and not visible_gpus():
        raise RuntimeError("No CUDA GPUs are available")
    if counters.live_bytes + size > counters.peak_bytes:
        if counters.live_bytes + size > card_bytes():
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size / 2**20:.2f} MiB (emulated)")
        counters.peak_bytes = counters.live_bytes + size
    counters.live_bytes += size
    storage = torch._C._construct_storage_from_data_pointer(host_storage.data_ptr(), DEVICE, size)
    storage.backing = host_storage
    weakref.finalize(storage, _release, size, counters.generation).atexit = False
    return storage


def on_card(tensor, storage):
    """The host tensor's shape over a CUDA storage."""
    layout = {"size": tuple(tensor.shape), "stride": tensor.stride(), "storage_offset": tensor.storage_offset()}
    return torch._C._construct_CUDA_Tensor_From_Storage_And_Metadata(layout | {"dtype": tensor.dtype}, storage)


def on_host(tensor):
    """The same memory as a CUDA tensor, for a CPU kernel."""
    backing = tensor.untyped_storage().backing
    return torch.empty(0, dtype=tensor.dtype).set_(backing, tensor.storage_offset(), tensor.shape, tensor.stride())
