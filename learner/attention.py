"""Attention for a packed row in which completions share their prompt.

Each segment attends to its prefix and, causally, to itself. On a GPU that is one call of the variable-length flash
kernel. Elsewhere, short segments of like size are batched into one padded block; a long one is a block of its own.
Either way the cost follows the real sequences, never the square of the row.
"""

import functools
import inspect
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional
from torch.nn.attention.bias import causal_lower_right
from torch.nn.attention.varlen import varlen_attn
from transformers import AttentionInterface

IN_BLOCKS, FUSED = "groupwise_blocks", "groupwise_fused"
_SHARES_KEYS = "enable_gqa" in inspect.signature(varlen_attn).parameters  # older torch lacks it
_ALONE_ABOVE = 2**16  # query-key pairs
_SMALLEST_BLOCK = 32  # tokens; below it a further block costs more than the padding it saves


@dataclass(frozen=True)
class Segment:
    prefix: range
    own: range


def _send(indices: NDArray[Any], device: torch.device) -> Tensor:
    """Without waiting for the work that the GPU still has."""
    return torch.from_numpy(indices).to(device, non_blocking=True)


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
        self.queries = _send(own_start + query, device)  # [n, q]
        self.keys = _send(keys, device)  # [n, k]
        self.real = (np.arange(own.max()) < own).ravel()
        self._positions = _send(prefix + query, device)
        self._biases: dict[tuple[int | None, int, torch.dtype], Tensor] = {}

    def bias(self, window: int | None, repeats: int, dtype: torch.dtype) -> Tensor:
        """An additive mask [n, 1, repeats * q, k], made once for all layers."""
        if (key := (window, repeats, dtype)) not in self._biases:
            distance = self._positions[:, :, None] - torch.arange(self.keys.shape[1], device=self.keys.device)
            hidden = (distance < 0) | (distance >= window) if window else distance < 0
            bias = torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)
            self._biases[key] = bias.repeat(1, repeats, 1)[:, None]
        return self._biases[key]


class _Blocks:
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
        real = _send(np.flatnonzero(np.concatenate([block.real for block in self.blocks])), device)
        self.outputs = real[self.queries[real].argsort()]  # where each token of the row is among the blocks' outputs


class _Ragged:
    """The row's own order as queries, and for each segment its prefix and itself as keys."""

    def __init__(self, segments: Sequence[Segment], device: torch.device) -> None:
        ordered = sorted((each for each in segments if each.own), key=lambda each: each.own.start)
        parts = [np.arange(part.start, part.stop) for each in ordered for part in (each.prefix, each.own)]
        self.keys = _send(np.concatenate(parts), device)
        sizes = np.array([(len(each.own), len(each.prefix) + len(each.own)) for each in ordered]).T
        starts = np.pad(sizes.cumsum(1), ((0, 0), (1, 0)))
        self.query_starts, self.key_starts = (_send(each.astype(np.int32), device) for each in starts)
        self.most_queries, self.most_keys = sizes.max(1).tolist()


@dataclass(frozen=True)
class Layout:
    """A row's segments. Each kernel's indices are made once, for all layers."""

    segments: Sequence[Segment]
    device: torch.device

    @functools.cached_property
    def in_blocks(self) -> _Blocks:
        return _Blocks(self.segments, self.device)

    @functools.cached_property
    def ragged(self) -> _Ragged:
        return _Ragged(self.segments, self.device)


def _attend(
    block: _Block, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None, softcap: float | None
) -> Tensor:
    """[n, heads, q, d] queries against [n, kv_heads, k, d] keys and values."""
    count, heads, queries, _ = query.shape
    _, kv_heads, keys, _ = key.shape
    window = window if window and window < keys else None
    if count == 1 and not window and not softcap and (not query.is_cpu or queries == keys):
        if heads != kv_heads:
            key, value = (each.repeat_interleave(heads // kv_heads, dim=1) for each in (key, value))
        mask = None if queries == keys else causal_lower_right(queries, keys)
        return functional.scaled_dot_product_attention(query, key, value, mask, is_causal=mask is None, scale=scale)

    # Heads that share their keys are folded into the query axis, which every kernel accepts with a mask.
    folded = query.reshape(count, kv_heads, -1, query.shape[-1])
    bias = block.bias(window, heads // kv_heads, query.dtype)
    if softcap:
        scores = torch.tanh(folded @ key.mT * (scale / softcap)) * softcap + bias
        output = scores.softmax(-1, dtype=torch.float32).to(query.dtype) @ value
    else:
        output = functional.scaled_dot_product_attention(folded, key, value, bias, scale=scale)
    return output.reshape(count, heads, queries, -1)


def _window(module: Any, kwargs: dict[str, Any]) -> int | None:
    """Some models pass their sliding window to the attention function; others leave it to the mask we replace."""
    window: int | None = kwargs.get("sliding_window", getattr(module.config, "sliding_window", None))
    kinds = getattr(module.config, "layer_types", None)
    return None if kinds and kinds[module.layer_idx] != "sliding_attention" else window


def attention_in_blocks(
    module: Any, query: Tensor, key: Tensor, value: Tensor, _mask: None, *, shared_layout: Layout, **kwargs: Any
) -> tuple[Tensor, None]:
    """Takes [1, heads, tokens, d] and returns [1, tokens, heads, d], as transformers expects."""
    layout = shared_layout.in_blocks
    blocks, dtype = layout.blocks, query.dtype
    if query.is_cpu:  # the CPU kernel's backward pass is several times slower in bfloat16
        query, key, value = query.float(), key.float(), value.float()

    def gather(states: Tensor, index: Tensor, shapes: list[torch.Size]) -> list[Tensor]:
        # One gather and a split: slicing per block would allocate a whole row's gradient for each.
        parts = states[0].transpose(0, 1).index_select(0, index).split([shape.numel() for shape in shapes])
        return [part.unflatten(0, shape).transpose(1, 2) for part, shape in zip(parts, shapes, strict=True)]

    queries = gather(query, layout.queries, [block.queries.shape for block in blocks])
    keys = gather(key, layout.keys, [block.keys.shape for block in blocks])
    values = gather(value, layout.keys, [block.keys.shape for block in blocks])
    settings = (kwargs.get("scaling") or query.shape[-1] ** -0.5, _window(module, kwargs), kwargs.get("softcap"))
    outputs = [
        _attend(*inputs, *settings).transpose(1, 2).flatten(0, 1)
        for inputs in zip(blocks, queries, keys, values, strict=True)
    ]
    return torch.cat(outputs).index_select(0, layout.outputs)[None].to(dtype), None


def fused_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, _mask: None, *, shared_layout: Layout, **kwargs: Any
) -> tuple[Tensor, None]:
    """The same, with no mask or padding. The kernel lines a segment's last query up with its last key."""
    layout, home = shared_layout.ragged, query.device
    # In the self-check, a model that has yet to be sharded is still on the CPU.
    query, key, value = (each[0].transpose(0, 1).to(shared_layout.device) for each in (query, key, value))
    key, value = (each.index_select(0, layout.keys) for each in (key, value))
    options: dict[str, Any] = {"enable_gqa": True} if _SHARES_KEYS else {}
    if not _SHARES_KEYS:
        key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], dim=1) for each in (key, value))
    options |= {"scale": kwargs.get("scaling"), "window_size": ((_window(module, kwargs) or 0) - 1, 0)}
    output: Any = varlen_attn(
        query, key, value, layout.query_starts, layout.key_starts, layout.most_queries, layout.most_keys, **options
    )
    return output[None].to(home), None


def can_fuse(model: Any, device: torch.device) -> bool:
    """The flash kernel needs a GPU and half precision, and has no soft cap."""
    capped = getattr(model.config.get_text_config(), "attn_logit_softcapping", None)
    return bool(device.type == "cuda" and model.dtype == torch.bfloat16 and not capped)


AttentionInterface.register(IN_BLOCKS, attention_in_blocks)
AttentionInterface.register(FUSED, fused_attention)
