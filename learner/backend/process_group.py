"""`torch.distributed` for one learner rank."""

import os
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from groupwise.config.parallel_dims import ParallelDims
from groupwise.config.planned import PlannedLearnerConfig

T = TypeVar("T")
_PATIENCE = timedelta(days=1)  # the supervisor's deadlines come first, and know about progress


def join_ranks(device: str, store: Any, rank: int, size: int, timeout: timedelta = _PATIENCE) -> None:
    """Sets up the default process group, before DeepSpeed can."""
    # Ray shows each actor only its own GPU, so that is device 0 on every rank.
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), LOCAL_RANK="0", DS_ACCELERATOR=device)
    # DeepSpeed's groups take torch's default, after which NCCL's watchdog would end a rank that waits for the others.
    for default in ("default_pg_timeout", "default_pg_nccl_timeout"):
        setattr(dist.distributed_c10d, default, timeout)
    # Without `device_id`: with it, as in DeepSpeed's own set-up, a second NCCL group hangs.
    backend = "nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
    # NCCL connects in its first operation, under the store's deadline. Later, rank 0 may be busy loading for longer.
    dist.all_reduce(torch.zeros(1, device=device))


def current_dims(settings: PlannedLearnerConfig) -> ParallelDims:
    """The layout of the process group that this rank has joined."""
    return settings.parallel_dims(dist.get_world_size(), dist.get_rank())


def all_gather(value: T) -> list[T]:
    """Every rank's value. Every rank must call this."""
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values
