"""Gated delta-rule layers (Qwen3.5, Qwen3-Next) for a packed row in which completions share their prompt.

Such a layer mixes tokens in two places only, a short convolution and a recurrence, and these are replaced. Everything
else of it runs once on the whole row, so every rank calls the same modules, as ZeRO-3 needs.
"""

import bisect
import inspect
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from groupwise.learner.batching.layout import Layout, send
from groupwise.models.transformers_compat import wrap_delta_rule

_CHUNK = 64  # tokens; the kernels pad to this anyway
_MOST_PADDING = 1.25  # the longest segment of a block over its shortest


class _Contexts:
    """A longer row in which each segment follows the tokens that its convolution looks back on."""

    def __init__(self, layout: Layout, width: int) -> None:
        parts, own = [], []
        for segment in layout.in_order:
            nothing = np.full(width, layout.tokens)  # a column of zeros
            parts += [np.concatenate([nothing, segment.prefix[-width:]])[-width:], np.array(segment.own)]
            own += [np.zeros(width, np.bool_), np.ones(len(segment.own), np.bool_)]
        self.inputs = send(np.concatenate(parts).astype(np.int64), layout.device)
        self.outputs = send(np.flatnonzero(np.concatenate(own)), layout.device)


class _Block:
    """Stretches of like length side by side, padded at their ends."""

    def __init__(self, stretches: Sequence[range], device: torch.device) -> None:
        self.stretches = stretches
        lengths, starts = np.array([(len(stretch), stretch.start) for stretch in stretches]).T[:, :, None]
        steps = np.arange(lengths.max())
        self.real = steps < lengths
        self.rows = starts + np.minimum(steps, lengths - 1)
        self.moves = send(self.real[:, :, None], device)


def _stretches(layout: Layout) -> Iterator[tuple[range, int | None]]:
    """The segments, cut wherever another one goes on from them. Each with the token that it follows, if any."""
    cuts = sorted({int(segment.prefix[-1]) + 1 for segment in layout.in_order if len(segment.prefix)})
    for segment in layout.in_order:
        own, follows = segment.own, int(segment.prefix[-1]) if len(segment.prefix) else None
        inside = cuts[bisect.bisect_right(cuts, own.start) : bisect.bisect_left(cuts, own.stop)]
        for start, stop in itertools.pairwise([own.start, *inside, own.stop]):
            yield range(start, stop), follows
            follows = stop - 1


class _Scan:
    """The order of a recurrence: the prompts, and then each stretch from the last state of the one that it follows."""

    def __init__(self, layout: Layout) -> None:
        follows = dict(_stretches(layout))
        needed, depths = set(follows.values()), dict[int | None, int]({None: -1})
        alike: dict[tuple[int, int], list[range]] = defaultdict(list)
        for own, last in follows.items():
            depths[own[-1]] = depths[last] + 1
            alike[depths[own[-1]], math.ceil(math.log(math.ceil(len(own) / _CHUNK), _MOST_PADDING))].append(own)
        self.blocks = [_Block(members, layout.device) for _, members in sorted(alike.items())]
        self.keeps_states = [any(own[-1] in needed for own in block.stretches) for block in self.blocks]
        kept = (own for block in itertools.compress(self.blocks, self.keeps_states) for own in block.stretches)
        places: dict[int | None, int] = {own[-1]: place for place, own in enumerate(kept)}
        self.origins = [
            None
            if follows[block.stretches[0]] is None
            else send(np.array([places[follows[own]] for own in block.stretches]), layout.device)
            for block in self.blocks
        ]
        rows, real = (np.concatenate([getattr(b, name).ravel() for b in self.blocks]) for name in ("rows", "real"))
        self.inputs = send(rows, layout.device)
        self.outputs = send(np.flatnonzero(real)[rows[real].argsort()], layout.device)


def _for_device(kernel: Callable[..., Any], tensor: Tensor) -> Callable[..., Any]:
    """transformers takes the GPU kernels of `fla` wherever they are installed. What they stand for runs anywhere."""
    return kernel if tensor.is_cuda else inspect.unwrap(kernel)


def _convolve(kernel: Callable[..., Any], states: Tensor, weight: Tensor, *args: Any, **options: Any) -> Tensor:
    """[1, channels, tokens] in and out."""
    run: Callable[..., Tensor] = _for_device(kernel, states)
    if (layout := options.pop("shared_layout", None)) is None:
        return run(states, weight, *args, **options)
    contexts = layout.once(_Contexts, weight.shape[-1] - 1)
    longer = torch.nn.functional.pad(states.mT, (0, 0, 0, 1)).index_select(1, contexts.inputs)
    return run(longer.mT, weight, *args, **options).mT.index_select(1, contexts.outputs).mT


def _delta_rule(
    kernel: Callable[..., Any], query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, **options: Any
) -> tuple[Tensor, Tensor | None]:
    """[1, tokens, heads, d] in and out. `g` is the log of the state's decay, and `beta` how much is written to it."""
    run: Callable[..., tuple[Tensor, Tensor]] = _for_device(kernel, query)
    if (layout := options.pop("shared_layout", None)) is None:
        return run(query, key, value, g=g, beta=beta, **options)
    scan = layout.once(_Scan)
    sizes = [block.rows.size for block in scan.blocks]
    # One gather and a split: slicing per block would allocate a whole row's gradient for each.
    parts = [states[0].index_select(0, scan.inputs).split(sizes) for states in (query, key, value, g, beta)]
    outputs: list[Tensor] = []
    states: list[Tensor] = []
    for block, origins, keeps_state, *inputs in zip(scan.blocks, scan.origins, scan.keeps_states, *parts, strict=True):
        query, key, value, g, beta = (states.unflatten(0, block.rows.shape) for states in inputs)
        start = None if origins is None else torch.cat(states).index_select(0, origins)
        options |= {"initial_state": start, "output_final_state": keeps_state}
        # Padding neither decays the state nor writes to it.
        output, state = run(query, key, value, g=g * block.moves, beta=beta * block.moves, **options)
        outputs.append(output.flatten(0, 1))
        states += [state] if keeps_state else []
    return torch.cat(outputs).index_select(0, scan.outputs)[None], None


def install(model: Any) -> bool:
    """Whether the model has such layers. They go on working as before in a pass that has no shared layout."""
    return wrap_delta_rule(model, _convolve, _delta_rule)
