"""Divides a packed row's attention into calls of the variable-length flash kernel.

Every token is in one causal call. Where copies of a prompt's keys would outnumber its completions' tokens, the causal
call leaves the prompt out, and a second call has all of those completions attend to it together.

The kernel's backward pass takes memory for every key and every sequence, so a call has only so many of them.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from groupwise.learner.batching.layout import Layout, indices, send
from groupwise.records.branches import Numbers

Rows = slice | Tensor  # some of the row's tokens

SEQUENCE_PADDING = 128  # the queries that the kernel's backward pass adds to each sequence; one costs as much as a key
_KEYS_PER_TOKEN = 2  # the most in one call, for each token of the row


@dataclass(frozen=True)
class _Sequence:
    queries: range
    keys: Numbers


@dataclass(frozen=True)
class FlashCall:
    """The tokens of one call, and where its sequences start among them."""

    queries: Rows
    keys: Rows
    extents: tuple[Tensor, Tensor, int, int]  # the starts of queries and keys, and the most of each in a sequence
    reach: tuple[int, int]  # how many keys a query sees before and after its own; -1 is all

    @property
    def is_causal(self) -> bool:
        """To the kernel, one with a window is not."""
        return self.reach == (-1, 0)


def _rows(numbers: Numbers, device: torch.device) -> Rows:
    """A slice where that will do, since it needs no copy."""
    return slice(int(numbers[0]), int(numbers[-1]) + 1) if (np.diff(numbers) == 1).all() else send(numbers, device)


def _call(sequences: Sequence[_Sequence], reach: tuple[int, int], device: torch.device) -> FlashCall:
    sizes = np.array([(len(sequence.queries), len(sequence.keys)) for sequence in sequences], np.int32).T
    query_starts, key_starts = (send(np.pad(size.cumsum(dtype=np.int32), (1, 0)), device) for size in sizes)
    most_queries, most_keys = sizes.max(1).tolist()
    return FlashCall(
        _rows(np.concatenate([indices(sequence.queries) for sequence in sequences]), device),
        _rows(np.concatenate([sequence.keys for sequence in sequences]), device),
        # Told of single queries, the kernel takes a path for decoding, which no backward pass is meant to follow.
        (query_starts, key_starts, max(most_queries, 2), most_keys),
        reach,
    )


def _calls(sequences: Sequence[_Sequence], reach: tuple[int, int], layout: Layout) -> Iterator[FlashCall]:
    first = used = 0
    for index, sequence in enumerate(sequences):
        cost = len(sequence.keys) + SEQUENCE_PADDING
        if used and used + cost > _KEYS_PER_TOKEN * layout.tokens:
            yield _call(sequences[first:index], reach, layout.device)
            first, used = index, 0
        used += cost
    if used:
        yield _call(sequences[first:], reach, layout.device)


class FlashCalls:
    """A row's flash kernel calls. `causal` covers each token once, and `to_prompts` adds the keys that it omits."""

    def __init__(self, layout: Layout, window: int | None) -> None:
        causal, to_prompts = [], []
        for _, neighbours in itertools.groupby(layout.in_order, lambda segment: id(segment.prompt)):
            segments = list(neighbours)
            prompt, queries = segments[0].prompt, range(segments[0].own.start, segments[-1].own.stop)
            left_out = 0
            # Under a window, each completion sees another part of the prompt.
            if prompt is not None and not window and (len(segments) - 1) * len(prompt) > len(queries):
                to_prompts.append(_Sequence(queries, prompt))
                left_out = len(prompt)
            for segment in segments:
                out_of_reach = max(len(segment.prefix) - window + 1, 0) if window else 0
                causal.append(_Sequence(segment.own, segment.keys[left_out + out_of_reach :]))
        self.causal = list(_calls(causal, ((window or 0) - 1, 0), layout))
        self.to_prompts = list(_calls(to_prompts, (-1, -1), layout))
