"""Every private name of DeepSpeed that groupwise uses. `tests/test_private_names.py` fails when one goes."""

import math
from typing import Any

import deepspeed
import torch
from torch import Tensor, nn


def skip_compiling_shared_memory_op() -> None:
    """Otherwise DeepSpeed compiles a shared-memory all-reduce at its first start on a CPU.

    It reads no other entry of this table, and filling the table would run a compiler for each of its operators.
    """
    deepspeed.ops.__compatible_ops__ = {"deepspeed_shm_comm": False}


class GuardedAdamW(torch.optim.AdamW):
    """Clips, reports the norm and skips a non-finite update, none of which DeepSpeed does at stage 0.

    DeepSpeed reads `overflow` and `_global_grad_norm` from whatever optimizer it has.
    """

    max_norm = math.inf
    overflow = False
    _global_grad_norm: Tensor | None = None

    def step(self, closure: Any = None) -> Any:
        parameters = [parameter for group in self.param_groups for parameter in group["params"]]
        self._global_grad_norm = nn.utils.clip_grad_norm_(parameters, self.max_norm)
        self.overflow = not bool(self._global_grad_norm.isfinite())
        return None if self.overflow else super().step(closure)


def shard_parameter(sharding: Any, parameter: nn.Parameter) -> None:
    """`sharding` is a `deepspeed.zero.Init`, which by itself shards only whole modules."""
    sharding._convert_to_zero_parameters([parameter])


def link_moments(optimizer: Any) -> None:
    """After a first update at stage 1 or 2. DeepSpeed links them to their weights when only the first group has any."""
    optimizer._relink_hp_params_optimizer_state()


def gradient_buffers(optimizer: Any) -> list[Tensor]:
    """Those that outlast a step, at stage 3 and at stage 1 in bfloat16. After an update, zeros may replace them."""
    sharded = getattr(optimizer, "grad_partitions_flat_buffers", {})
    return [*sharded.values(), *getattr(optimizer, "fp32_groups_gradients_flat", ())]


def full_shape(parameter: Tensor) -> tuple[int, ...]:
    return tuple(getattr(parameter, "ds_shape", parameter.shape))


def own_shard(parameter: Tensor) -> Tensor:
    """This rank's part of a ZeRO-3 parameter, or else the whole."""
    return getattr(parameter, "ds_tensor", parameter)


def drop_gathered_copy(parameter: Any) -> None:
    """ZeRO-3 keeps small weights gathered between passes, so a change to the shard would not show."""
    if parameter.numel() and hasattr(parameter, "ds_id"):
        parameter.partition()
