"""Where prompts and completions lie in a packed row."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from numpy.typing import NDArray
from torch import Tensor

T = TypeVar("T")


@dataclass(frozen=True)
class Segment:
    """A prompt, or a completion with its prompt as the prefix."""

    prefix: range
    own: range


@dataclass(frozen=True)
class Layout:
    segments: Sequence[Segment]
    device: torch.device
    two_way: Sequence[range] = ()  # pictures whose tokens all see each other
    _made: dict[object, Any] = field(init=False, default_factory=dict, compare=False)

    @functools.cached_property
    def in_order(self) -> list[Segment]:
        """Those that have tokens, which together are the row."""
        return sorted((each for each in self.segments if each.own), key=lambda each: each.own.start)

    @property
    def tokens(self) -> int:
        return self.in_order[-1].own.stop

    @functools.cached_property
    def longest(self) -> int:
        return max(len(each.prefix) + len(each.own) for each in self.segments)

    def once(self, make: Callable[..., T], *args: Any) -> T:
        """`make(layout, *args)`. A kernel's indices are made once, for all layers."""
        if (make, args) not in self._made:
            self._made[make, args] = make(self, *args)
        made: T = self._made[make, args]
        return made


def send(indices: NDArray[Any], device: torch.device) -> Tensor:
    """Without waiting for the work that the GPU still has."""
    return torch.from_numpy(indices).to(device, non_blocking=True)
