"""NCCL, as gloo over the emulated tensors' host memory."""

import os
from types import SimpleNamespace

import torch
import torch.distributed as dist

from tests.support.emulation import card, visible_gpus

_aborted = []


class ProcessGroupNccl:
    """The part of it that the weight broadcast uses."""

    Options = SimpleNamespace

    def __init__(self, store, rank, size, options):
        self.settings = {name: value for name, value in os.environ.items() if name.startswith("TORCH_NCCL_")}
        self._place, self._timeout = (store, rank, size), options._timeout
        self._gloo = None

    def _connect(self):
        """NCCL's members meet in their first operation."""
        _refuse_a_shared_gpu(*self._place)
        return dist.ProcessGroupGloo(*self._place, self._timeout)

    def broadcast(self, tensors, options):
        if not all(each.is_cuda for each in tensors):
            raise ValueError("Tensors must be CUDA and dense")
        self._gloo = self._gloo or self._connect()
        with torch._C._DisableTorchDispatch():
            return self._gloo.broadcast([card.on_host(each) for each in tensors], options)

    def abort(self):
        """gloo cannot abandon an operation, and its destructor would wait for one."""
        _aborted.append(self._gloo)


def _refuse_a_shared_gpu(store, rank, size):
    """Between processes that were given their GPUs. Threads of one process stand for as many GPUs."""
    given = visible_gpus()[0] if "CUDA_VISIBLE_DEVICES" in os.environ else f"of process {os.getpid()}"
    store.set(f"emulated-gpu/{rank}", f"{os.getpid()}:{given}")
    members = {store.get(f"emulated-gpu/{member}").decode() for member in range(size)}
    if len({member.partition(":")[2] for member in members}) < len(members):
        raise dist.DistBackendError(f"NCCL error: Duplicate GPU detected among the processes {sorted(members)}")


def install():
    initialise, backend_of = dist.init_process_group, dist.get_backend

    def init_process_group(backend, *, store, rank, world_size, **options):
        assert "device_id" not in options, "with it, a second NCCL group hangs"
        _refuse_a_shared_gpu(store, rank, world_size)
        initialise({"nccl": "gloo"}.get(backend, backend), store=store, rank=rank, world_size=world_size, **options)

    dist.init_process_group = init_process_group
    dist.get_backend = lambda *group: backend_of(*group) and "nccl"
    dist.distributed_c10d._get_object_coll_device = lambda *_: "cuda"
    dist.ProcessGroupNCCL = ProcessGroupNccl
