"""Splitting a packed row over ranks, as in DeepSpeed's Ulysses.

Each rank computes a stretch of the row's tokens. Round attention they exchange, so that each has all tokens for some of
the heads, and prompts stay shared. The loss tokens' results are then summed over the ranks, each of which computes the
whole loss and passes back the gradient of its own tokens alone.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor

from groupwise.config.parallel_dims import ParallelDims


class _Exchange(torch.autograd.Function):
    """Part i of the first axis goes to rank i. It is its own inverse."""

    @staticmethod
    def forward(ctx: Any, parts: Tensor, group: Any) -> Tensor:
        ctx.group, parts = group, parts.contiguous()
        received = torch.empty_like(parts)
        if not parts.is_meta:  # as when memory is planned
            dist.all_to_all_single(received, parts, group=group)
        return received

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor, None]:
        return _exchange(grads[0], ctx.group), None


_exchange: Callable[[Tensor, Any], Tensor] = _Exchange.apply


@dataclass(frozen=True)
class RowSplit:
    """The ranks that share their rows, and this one's place among them."""

    size: int
    rank: int = 0
    group: Any = None

    @classmethod
    def among_ranks(cls, dims: ParallelDims) -> Self | None:
        """Every rank must call this. Neighbouring ranks share, since they are on one node."""
        if (size := dims.sequence_parallel) == 1:
            return None
        groups = [dist.new_group(list(range(start, start + size))) for start in range(0, dims.world_size, size)]
        return cls(size, dims.rank % size, groups[dims.data_rank])

    def stretch(self, tokens: int) -> range:
        """This rank's part of a row. All are equally long, so the last may reach into padding."""
        width = -(-tokens // self.size)
        return range(self.rank * width, (self.rank + 1) * width)

    def own(self, row: Tensor) -> Tensor:
        """Of something whose last axis is the row's."""
        stretch = self.stretch(row.shape[-1])
        return torch.nn.functional.pad(row, (0, len(stretch) * self.size - row.shape[-1]))[
            ..., stretch.start : stretch.stop
        ]

    def by_heads(self, states: Tensor, tokens: int) -> Tensor:
        """From [stretch, heads, d] to [tokens, this rank's heads, d]. Too few key heads are repeated."""
        if (repeats := self.size // math.gcd(self.size, states.shape[1])) > 1:
            states = states.repeat_interleave(repeats, 1)
        return _exchange(states.unflatten(1, (self.size, -1)).transpose(0, 1), self.group).flatten(0, 1)[:tokens]

    def by_tokens(self, states: Tensor) -> Tensor:
        """The way back."""
        if padding := -len(states) % self.size:
            states = torch.nn.functional.pad(states, (0, 0, 0, 0, 0, padding))
        return _exchange(states.unflatten(0, (self.size, -1)), self.group).transpose(0, 1).flatten(1, 2)

    def joined(self, own: Tensor, places: Tensor, total: int) -> Tensor:
        """All ranks' rows, each at its places. The gradient reaches this rank's alone."""
        placed = own.new_zeros(total, *own.shape[1:]).index_copy(0, places, own)
        others = placed.detach().clone()
        if not own.is_meta:
            dist.all_reduce(others, group=self.group)
        return placed + others.index_fill_(0, places, 0)
