"""Broadcasts from member 0, over NCCL and over gloo.

The groups are unknown to `torch.distributed`, so they disturb neither DeepSpeed's nor vLLM's, and can be dropped and
rebuilt when their members change.
"""

import contextlib
import os
import threading
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from groupwise.weight_sync.protocol import BroadcastSpec

# When a member dies, torch's watchdog would sleep for a minute, which the group's destructor waits out, and then end
# the process. torch reads these as each group is constructed, so DeepSpeed's and vLLM's groups keep their watchdogs.
_NO_WATCHDOG = {
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "0",
}
_ENVIRONMENT_LOCK = threading.Lock()


@contextlib.contextmanager
def _without_watchdog() -> Iterator[None]:
    with _ENVIRONMENT_LOCK:
        before = {name: os.environ[name] for name in _NO_WATCHDOG if name in os.environ}
        os.environ.update(_NO_WATCHDOG)
        try:
            yield
        finally:
            for name in _NO_WATCHDOG:
                del os.environ[name]
            os.environ.update(before)


class _GroupLink:
    def __init__(self, group: Any, device: torch.device) -> None:
        self._group, self.device = group, device
        self.start(torch.zeros(1, device=device)).wait()  # NCCL connects in a group's first operation

    def start(self, bucket: torch.Tensor) -> Any:
        options = dist.BroadcastOptions()
        options.rootRank = 0
        return self._group.broadcast([bucket], options)


class NcclLink(_GroupLink):
    """A NCCL broadcast between GPUs."""

    def __init__(self, spec: BroadcastSpec, store: Any, rank: int, device: torch.device) -> None:
        torch.cuda.set_device(device)
        options = dist.ProcessGroupNCCL.Options()
        options._timeout = timedelta(seconds=2 * spec.timeout)
        with _without_watchdog():
            group = dist.ProcessGroupNCCL(store, rank, spec.size, options)
        super().__init__(group, device)

    def abort(self, pending: Any = None) -> None:
        self._group.abort()


class GlooLink(_GroupLink):
    """A gloo broadcast through host memory."""

    def __init__(self, spec: BroadcastSpec, store: Any, rank: int) -> None:
        group = dist.ProcessGroupGloo(store, rank, spec.size, timedelta(seconds=spec.timeout + 1))
        super().__init__(group, torch.device("cpu"))

    def abort(self, pending: Any = None) -> None:
        """gloo cannot abandon an operation, and its destructor waits for one, so a thread keeps the group alive."""
        if pending is not None:
            threading.Thread(target=self._outlast, args=(pending,), daemon=True).start()

    def _outlast(self, pending: Any) -> None:
        with contextlib.suppress(RuntimeError):
            pending.wait()
