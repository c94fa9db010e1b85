"""Shared-prompt attention on any device, as padded blocks of queries with their keys.

Short segments of like size are batched into one block, and a long one is a block of its own. Under a sliding window,
a long one is cut into stretches that each take only the keys within reach.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional
from torch.nn.attention.bias import causal_lower_right

from groupwise.learner.batching.layout import Layout, Segment, send

_ALONE_ABOVE = 2**16  # query-key pairs
_SMALLEST_BLOCK = 32  # tokens; below it a further block costs more than the padding it saves
_SHORTEST_STRETCH = 256


@dataclass(frozen=True)
class AttentionVariant:
    """How a layer's attention differs from the plain kind."""

    scale: float
    window: int | None = None
    softcap: float | None = None
    sinks: Tensor | None = None  # [heads] logits that take a share of the softmax, and have no value


@dataclass(frozen=True)
class _Part:
    """Queries and their keys, as indices into the row."""

    queries: range
    keys: NDArray[np.int64]
    before: int  # the keys that precede the first query


def _parts(segment: Segment, window: int | None, sees: NDArray[np.int64]) -> Iterator[_Part]:
    own, keys = segment.own, segment.keys
    stretch = max(window, _SHORTEST_STRETCH) if window else len(own)
    for start in range(0, len(own), stretch):
        queries, first = own[start : start + stretch], len(segment.prefix) + start
        before = min(first, window - 1) if window else first
        yield _Part(queries, keys[first - before : first + sees[queries[-1]] + 1 - queries.start], before)


class _Block:
    def __init__(self, parts: Sequence[_Part], sees: NDArray[np.int64], window: int | None, device: torch.device):
        own, start, before = np.array([(len(p.queries), p.queries.start, p.before) for p in parts]).T[:, :, None]
        # Padding repeats a part's last query, whose output is dropped, and its last key, which lies in the future.
        query, width = np.minimum(np.arange(own.max()), own - 1), max(len(part.keys) for part in parts)
        keys = np.stack([np.pad(part.keys, (0, width - len(part.keys)), "edge") for part in parts])
        self.queries = send(start + query, device)  # [n, q]
        self.keys = send(keys, device)  # [n, k]
        self.real = (np.arange(own.max()) < own).ravel()
        self._window = window if window and window < width else None
        ahead = sees[start + query] - (start + query)
        self.is_causal = len(parts) == 1 and not self._window and not ahead.any()
        self._positions = send(before + query, device)
        self._horizons = send(before + query + ahead, device) if ahead.any() else self._positions
        self._biases: dict[tuple[int, bool, torch.dtype], Tensor] = {}

    def bias(self, repeats: int, sink: bool, dtype: torch.dtype) -> Tensor:
        """An additive mask [n, 1, repeats * q, k], made once for all layers. A sink is a first key that all see."""
        if (key := (repeats, sink, dtype)) not in self._biases:
            keys = torch.arange(self.keys.shape[1], device=self.keys.device)
            hidden = keys > self._horizons[:, :, None]
            if self._window:
                hidden |= keys <= self._positions[:, :, None] - self._window
            bias = torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)
            self._biases[key] = (functional.pad(bias, (1, 0)) if sink else bias).repeat(1, repeats, 1)[:, None]
        return self._biases[key]


class Blocks:
    """A packed row's attention as padded blocks, with the indices that gather their inputs and outputs."""

    def __init__(self, layout: Layout, window: int | None) -> None:
        sees = np.arange(layout.tokens)  # the last token that each may attend to
        for span in layout.two_way:
            sees[span.start : span.stop] = span[-1]
        alike: dict[object, list[_Part]] = defaultdict(list)
        for part in (part for segment in layout.in_order for part in _parts(segment, window, sees)):
            queries, keys = len(part.queries), len(part.keys)
            if queries * keys > _ALONE_ABOVE:
                alike[(queries, keys) if window and window < keys else part.queries].append(part)
            else:
                sizes = (max(size - 1, _SMALLEST_BLOCK - 1).bit_length() for size in (queries, keys))
                alike[(bool(part.before), *sizes)].append(part)
        self.blocks = [_Block(members, sees, window, layout.device) for members in alike.values()]
        self.queries = torch.cat([block.queries.flatten() for block in self.blocks])
        self.keys = torch.cat([block.keys.flatten() for block in self.blocks])
        real = send(np.flatnonzero(np.concatenate([block.real for block in self.blocks])), layout.device)
        self.outputs = real[self.queries[real].argsort()]  # where each token of the row is among the blocks' outputs


def widened(states: Tensor, size: int) -> Tensor:
    return states if states.shape[-1] == size else functional.pad(states, (0, size - states.shape[-1]))


def _with_sink(query: Tensor, key: Tensor, value: Tensor, sinks: Tensor, scale: float) -> tuple[Tensor, Tensor, Tensor]:
    """A further key, first and with the value 0, that meets each head's sink in a further dimension of its queries."""
    size = query.shape[-1]
    room = size + 8 - size % 8  # the kernels take multiples of 8
    query = torch.cat([query, sinks.to(query.dtype)[:, None, None].expand(*query.shape[:-1], 1)], -1)
    sink = torch.zeros_like(widened(key[:, :, :1], room))
    sink[..., size] = 1 / scale
    return widened(query, room), torch.cat([sink, widened(key, room)], 2), functional.pad(value, (0, 0, 1, 0))


def _attend(block: _Block, query: Tensor, key: Tensor, value: Tensor, variant: AttentionVariant) -> Tensor:
    """[n, heads, q, d] queries against [n, kv_heads, k, d] keys and values."""
    scale, size = variant.scale, value.shape[-1]
    if variant.sinks is not None:
        query, key, value = _with_sink(query, key, value, variant.sinks, scale)
    # With values of another size than the keys, the kernels that hold no scores would not be taken.
    value = widened(value, max(size, key.shape[-1]))
    count, heads, queries, _ = query.shape
    _, kv_heads, keys, _ = key.shape
    if block.is_causal and not variant.softcap and (not query.is_cpu or keys <= 2 * queries):
        if heads != kv_heads:
            key, value = (states.repeat_interleave(heads // kv_heads, dim=1) for states in (key, value))
        if query.is_cpu:  # its kernel lines up first queries with first keys only, and a mask is quadratic
            query = functional.pad(query, (0, 0, keys - queries, 0)) if keys > queries else query
        mask: Any = None if query.shape[2] == keys else causal_lower_right(queries, keys)
        output = functional.scaled_dot_product_attention(query, key, value, mask, is_causal=mask is None, scale=scale)
        return output[:, :, -queries:, :size]

    # Heads that share their keys are folded into the query axis, which every kernel accepts with a mask.
    folded = query.reshape(count, kv_heads, -1, query.shape[-1])
    bias = block.bias(heads // kv_heads, variant.sinks is not None, query.dtype)
    if softcap := variant.softcap:
        scores = torch.tanh(folded @ key.mT * (scale / softcap)) * softcap + bias
        output = scores.softmax(-1, dtype=torch.float32).to(query.dtype) @ value
    else:
        output = functional.scaled_dot_product_attention(folded, key, value, bias, scale=scale)
    return output.reshape(count, heads, queries, -1)[..., :size]


def attend(layout: Layout, query: Tensor, key: Tensor, value: Tensor, variant: AttentionVariant) -> Tensor:
    """[tokens, heads, d] in and out."""
    cut = layout.once(Blocks, variant.window if variant.window and variant.window < layout.longest else None)
    blocks, dtype = cut.blocks, query.dtype
    if query.is_cpu:  # the CPU kernel's backward pass is several times slower in bfloat16
        query, key, value = query.float(), key.float(), value.float()

    def gather(states: Tensor, index: Tensor, shapes: list[torch.Size]) -> list[Tensor]:
        # One gather and a split: slicing per block would allocate a whole row's gradient for each.
        parts = states.index_select(0, index).split([shape.numel() for shape in shapes])
        return [part.unflatten(0, shape).transpose(1, 2) for part, shape in zip(parts, shapes, strict=True)]

    queries = gather(query, cut.queries, [block.queries.shape for block in blocks])
    keys, values = (gather(states, cut.keys, [block.keys.shape for block in blocks]) for states in (key, value))
    outputs = [
        _attend(*inputs, variant).transpose(1, 2).flatten(0, 1)
        for inputs in zip(blocks, queries, keys, values, strict=True)
    ]
    return torch.cat(outputs).index_select(0, cut.outputs).to(dtype)
