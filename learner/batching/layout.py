"""Where prompts and completions lie in a packed row."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from groupwise.learner.backend.sequence_parallel import RowSplit

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Segment:
    """A prompt, or a stretch of a completion with the tokens that lead to it as the prefix."""

    prefix: range | NDArray[np.int64]
    own: range
    prompt: NDArray[np.int64] | None = None  # if the prefix starts with all of it; one object for all its completions

    @property
    def keys(self) -> NDArray[np.int64]:
        """The prefix, and then its own."""
        return np.concatenate([indices(self.prefix), indices(self.own)])


def indices(tokens: range | NDArray[np.int64]) -> NDArray[np.int64]:
    return np.arange(tokens.start, tokens.stop) if isinstance(tokens, range) else tokens


@dataclass(frozen=True)
class Layout:
    """The segments of a packed row, from which attention builds its indices."""

    segments: Sequence[Segment]
    device: torch.device
    two_way: Sequence[range] = ()  # pictures whose tokens all see each other
    split: RowSplit | None = None
    _made: dict[object, Any] = field(init=False, default_factory=dict, compare=False)

    @functools.cached_property
    def in_order(self) -> list[Segment]:
        """Those that have tokens, which together are the row."""
        return sorted((segment for segment in self.segments if segment.own), key=lambda segment: segment.own.start)

    @property
    def tokens(self) -> int:
        return self.in_order[-1].own.stop

    @functools.cached_property
    def longest(self) -> int:
        return max(len(segment.prefix) + len(segment.own) for segment in self.segments)

    def once(self, make: Callable[..., T], *args: Any) -> T:
        """`make(layout, *args)`. A kernel's indices are made once, for all layers."""
        if (make, args) not in self._made:
            self._made[make, args] = make(self, *args)
        made: T = self._made[make, args]
        return made


def send(array: NDArray[Any], device: torch.device) -> Tensor:
    """Without waiting for the work that the GPU still has."""
    return torch.from_numpy(array).to(device, non_blocking=True)
