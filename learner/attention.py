"""Attention for a packed row in which completions share their prompt.

Each segment attends to its prefix and, causally, to itself. Short segments of like size are
batched into one padded block; a long one is a block of its own and needs no mask. The cost so
follows the real sequences, never the square of the row.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

NAME = "groupwise_shared_prompt"
_ALONE_ABOVE = 2**16  # query-key pairs
_SMALLEST_BLOCK = 32  # tokens; below it a further block costs more than the padding it saves


@dataclass(frozen=True)
class Segment:
    prefix: range
    own: range


class _Block:
    """Segments side by side, as indices into the row. Keys are the prefix, then the segment's own tokens."""

    def __init__(self, segments: Sequence[Segment], device: torch.device) -> None:
        own = np.array([len(segment.own) for segment in segments])[:, None]
        prefix = np.array([len(segment.prefix) for segment in segments])[:, None]
        own_start = np.array([segment.own.start for segment in segments])[:, None]
        prefix_start = np.array([segment.prefix.start for segment in segments])[:, None]
        # Padding repeats a segment's last query, whose output is dropped, and its last key, which lies in the future.
        query = np.minimum(np.arange(own.max()), own - 1)
        key = np.minimum(np.arange((prefix + own).max()), prefix + own - 1)
        keys = np.where(key < prefix, prefix_start + key, own_start + key - prefix)
        self.queries = torch.from_numpy(own_start + query).to(device)  # [n, q]
        self.keys = torch.from_numpy(keys).to(device)  # [n, k]
        self.real = (np.arange(own.max()) < own).ravel()
        self._positions = torch.from_numpy(prefix + query).to(device)
        self._biases: dict[tuple[int | None, int, torch.dtype], Tensor] = {}

    def bias(self, window: int | None, repeats: int, dtype: torch.dtype) -> Tensor:
        """An additive mask [n, 1, repeats * q, k], made once for all layers."""
        if (key := (window, repeats, dtype)) not in self._biases:
            distance = self._positions[:, :, None] - torch.arange(self.keys.shape[1], device=self.keys.device)
            hidden = (distance < 0) | (distance >= window) if window else distance < 0
            bias = torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)
            self._biases[key] = bias.repeat(1, repeats, 1)[:, None]
        return self._biases[key]


class Layout:
    def __init__(self, segments: Sequence[Segment], device: torch.device) -> None:
        alike: dict[object, list[Segment]] = defaultdict(list)
        for segment in segments:
            queries, keys = len(segment.own), len(segment.prefix) + len(segment.own)
            if queries * keys > _ALONE_ABOVE:
                alike[segment].append(segment)
            elif queries:
                sizes = (max(size - 1, _SMALLEST_BLOCK - 1).bit_length() for size in (queries, keys))
                alike[(bool(segment.prefix), *sizes)].append(segment)
        self.blocks = [_Block(members, device) for members in alike.values()]
        self.queries = torch.cat([block.queries.flatten() for block in self.blocks])
        self.keys = torch.cat([block.keys.flatten() for block in self.blocks])
        real = torch.from_numpy(np.flatnonzero(np.concatenate([block.real for block in self.blocks]))).to(device)
        self.outputs = real[self.queries[real].argsort()]  # where each token of the row is among the blocks' outputs


def _attend(
    block: _Block, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None, softcap: float | None
) -> Tensor:
    """[n, heads, q, d] queries against [n, kv_heads, k, d] keys and values."""
    count, heads, queries, _ = query.shape
    _, kv_heads, keys, _ = key.shape
    window = window if window and window < keys else None
    if count == 1 and not window and not softcap and (query.is_cuda or queries == keys):
        if heads != kv_heads:
            key, value = (each.repeat_interleave(heads // kv_heads, dim=1) for each in (key, value))
        return scaled_dot_product_attention(query, key, value, causal_lower_right(queries, keys), scale=scale)

    # Heads that share their keys are folded into the query axis, which every kernel accepts with a mask.
    folded = query.reshape(count, kv_heads, -1, query.shape[-1])
    bias = block.bias(window, heads // kv_heads, query.dtype)
    if softcap:
        scores = torch.tanh(folded @ key.mT * (scale / softcap)) * softcap + bias
        output = scores.softmax(-1, dtype=torch.float32).to(query.dtype) @ value
    else:
        output = scaled_dot_product_attention(folded, key, value, bias, scale=scale)
    return output.reshape(count, heads, queries, -1)


def _window(module: Any, kwargs: dict[str, Any]) -> int | None:
    """Some models pass their sliding window to the attention function; others leave it to the mask we replace."""
    window: int | None = kwargs.get("sliding_window", getattr(module.config, "sliding_window", None))
    kinds = getattr(module.config, "layer_types", None)
    return None if kinds and kinds[module.layer_idx] != "sliding_attention" else window


def shared_prompt_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, _mask: None, *, shared_layout: Layout, **kwargs: Any
) -> tuple[Tensor, None]:
    """Takes [1, heads, tokens, d] and returns [1, tokens, heads, d], as transformers expects."""
    blocks, dtype = shared_layout.blocks, query.dtype
    if not query.is_cuda:  # the CPU kernel's backward pass is several times slower in bfloat16
        query, key, value = query.float(), key.float(), value.float()

    def gather(states: Tensor, index: Tensor, shapes: list[torch.Size]) -> list[Tensor]:
        # One gather and a split: slicing per block would allocate a whole row's gradient for each.
        parts = states[0].transpose(0, 1).index_select(0, index).split([shape.numel() for shape in shapes])
        return [part.unflatten(0, shape).transpose(1, 2) for part, shape in zip(parts, shapes, strict=True)]

    queries = gather(query, shared_layout.queries, [block.queries.shape for block in blocks])
    keys = gather(key, shared_layout.keys, [block.keys.shape for block in blocks])
    values = gather(value, shared_layout.keys, [block.keys.shape for block in blocks])
    settings = (kwargs.get("scaling") or query.shape[-1] ** -0.5, _window(module, kwargs), kwargs.get("softcap"))
    outputs = [
        _attend(*inputs, *settings).transpose(1, 2).flatten(0, 1)
        for inputs in zip(blocks, queries, keys, values, strict=True)
    ]
    return torch.cat(outputs).index_select(0, shared_layout.outputs)[None].to(dtype), None


AttentionInterface.register(NAME, shared_prompt_attention)
