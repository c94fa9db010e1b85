"""What `torch.cuda` would ask NVIDIA's driver, and getting every thread to use the emulation."""

import concurrent.futures.thread
import contextlib
import ctypes
import functools
import threading
from pathlib import Path
from types import SimpleNamespace

import torch

from tests.support.emulation import CARD_BYTES, card, visible_gpus
from tests.support.emulation.card import counters
from tests.support.emulation.dispatch import EmulatedGpu

_this_thread = threading.local()


class _Finished:
    """A stream or an event. Work is done as soon as it is issued."""

    def __init__(self, *_, **__):
        pass

    def query(self):
        return True

    synchronize = record = wait = wait_stream = wait_event = record_event = __init__


def _reset_peak(*_):
    counters.peak_bytes = counters.live_bytes


def _patch_torch_cuda():
    stream = _Finished()
    properties = {"name": "Emulated GPU", "major": 9, "minor": 0, "multi_processor_count": 132}
    answers = {
        "is_available": lambda: bool(visible_gpus()),
        "device_count": lambda: len(visible_gpus()),
        "current_device": lambda: 0,
        "get_device_properties": lambda: SimpleNamespace(total_memory=CARD_BYTES, uuid=visible_gpus()[0], **properties),
        "is_bf16_supported": lambda: True,
        "is_current_stream_capturing": lambda: False,
        "current_stream": lambda: stream,
        "default_stream": lambda: stream,
        "synchronize": stream.synchronize,
        "memory_stats": dict,
        "mem_get_info": lambda: (CARD_BYTES - counters.live_bytes, CARD_BYTES),
        "reset_peak_memory_stats": _reset_peak,
        "get_rng_state": torch.get_rng_state,
        **dict.fromkeys(("memory_allocated", "memory_reserved"), lambda: counters.live_bytes),
        **dict.fromkeys(("max_memory_allocated", "max_memory_reserved"), lambda: counters.peak_bytes),
        **dict.fromkeys(("stream", "device"), contextlib.nullcontext),
        **dict.fromkeys(("_lazy_init", "set_device", "empty_cache", "set_rng_state"), lambda: None),
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda *_, _answer=answer, **__: _answer())
    torch.cuda.Stream = torch.cuda.Event = _Finished
    torch.cuda.nvtx.range_push = torch.cuda.nvtx.range_pop = lambda *_: None
    torch.accelerator.current_stream = lambda *_: SimpleNamespace(is_capturing=lambda: False)
    torch.Tensor.pin_memory = lambda tensor, *_: tensor.clone()
    torch.Tensor.record_stream = lambda *_: None


def _patch_storages():
    kind = torch.UntypedStorage
    resize, resizable = kind.resize_, kind.resizable
    kind.resize_ = lambda storage, size: (card.resize if storage.is_cuda else resize)(storage, size)
    kind.resizable = lambda storage: storage.is_cuda or resizable(storage)
    kind._share_cuda_, kind._new_shared_cuda = card.export, staticmethod(card.open_exported)


def _deny_a_cuda_context():
    """Autograd asks `CUDAHooks::hasPrimaryContext`, which needs the driver. Its virtual table gets a copy that says no.

    The slot is that of torch 2.13; should it move, the first backward pass crashes.
    """
    slots, header, has_primary_context = 64, 2, 4
    library = ctypes.CDLL(str(Path(torch.__file__).with_name("lib") / "libtorch_cpu.so"))
    get_hooks = library._ZN2at6detail12getCUDAHooksEv
    get_hooks.restype = ctypes.POINTER(ctypes.c_void_p)
    hooks, table_type = get_hooks(), ctypes.c_void_p * (header + slots)
    offset = header * ctypes.sizeof(ctypes.c_void_p)
    table = table_type.from_buffer_copy(table_type.from_address(hooks[0] - offset))
    table[header + has_primary_context] = ctypes.cast(ctypes.CDLL(None).sched_yield, ctypes.c_void_p)  # it returns 0
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(table))  # torch reads it until the process is gone
    hooks[0] = ctypes.addressof(table) + offset


def _enter_on_this_thread():
    """torch keeps all of these for each thread."""
    if not hasattr(_this_thread, "entered"):
        _this_thread.entered = True
        torch._C._set_only_lift_cpu_tensors(True)
        torch.autograd.set_multithreading_enabled(False)
        torch._C._push_on_torch_dispatch_stack(EmulatedGpu())


def _entering(run):
    @functools.wraps(run)
    def entered(*args):
        _enter_on_this_thread()
        return run(*args)

    return entered


def install():
    torch._C._ensureCUDADeviceGuardSet()
    _deny_a_cuda_context()
    _patch_torch_cuda()
    _patch_storages()
    # New threads, and those of pools that were there before torch was imported.
    for kind in (threading.Thread, concurrent.futures.thread._WorkItem):
        kind.run = _entering(kind.run)
    _enter_on_this_thread()
