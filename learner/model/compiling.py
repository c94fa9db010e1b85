"""Compiles a function once for every number of tokens.

Left to itself, `torch.compile` also specialises on sizes that happen to be equal, on views and on single rows, gives
up after eight compilations of one function, and tunes for the first size that it sees.
"""

import functools
import os
import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

_COMPILES_ON = ("cuda",)
_USUAL_ELEMENTS = 2**26  # of an input, which the kernel is tuned for
_LEAST_USUAL_ROWS = 2048


def compiles_on(device: str) -> bool:
    return device in _COMPILES_ON and "1" not in map(os.getenv, ("TORCHDYNAMO_DISABLE", "TORCH_COMPILE_DISABLE"))


def _call(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    return function(*arguments)


@functools.cache
def _compiled(function: Callable[..., Any], _signature: Hashable) -> Callable[..., Any]:
    """torch counts compilations by code object, so each signature gets one of its own."""
    own = types.FunctionType(_call.__code__.replace(co_name=function.__name__), globals())
    return functools.partial(torch.compile(own, dynamic=False), function)


def run_compiled(function: Callable[..., Any], rows: Sequence[Tensor | None], others: Sequence[Any]) -> Any:
    """`function(*rows, *others)`, with no gradient. The tensors in `rows` have a row for each token."""
    rows = [row if row is None else row.detach().contiguous() for row in rows]
    others = [other.detach() if isinstance(other, Tensor) else other for other in others]
    signature = (
        *(row if row is None else (row.shape[1:], row.dtype) for row in rows),
        *((other.shape, other.dtype) if isinstance(other, Tensor) else other for other in others),
    )
    tensors = [row for row in rows if row is not None]
    usual = max(_USUAL_ELEMENTS // tensors[0].shape[1:].numel(), _LEAST_USUAL_ROWS)
    for tensor in tensors:
        torch._dynamo.decorators.mark_unbacked(tensor, 0, hint_override=usual, shape_id="tokens")
    return _compiled(function, signature)((*rows, *others))
