"""The buffers that CUDA kernels take beside their results. The meta device does not show them.

`tests/cuda/test_memory_plan.py` compares each formula with what torch's allocator hands out on an H100's settings.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from groupwise.learner.model.flash_calls import SEQUENCE_PADDING

_PARTIAL_SUMS = 134 * 2**20  # the most that a sum over many rows takes, with as many blocks as fill the card
_SORTING = 64  # bytes for each index that is sorted


def _rounded(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def _copies(*tensors: Tensor) -> int:
    """Of those that the kernel needs contiguous."""
    return sum(tensor.nbytes for tensor in tensors if not tensor.is_contiguous())


def _query_gradient(query: Tensor, rows: int) -> int:
    """It is summed in float32. `rows` counts the queries of all heads, with their padding."""
    return 4 * rows * (_rounded(query.shape[-1], 32) + 2)


def _key_gradients(query: Tensor, key: Tensor) -> int:
    """Keys and values that heads share get a gradient for each head, and then their sum. Axis 1 is the heads'."""
    repeats = query.shape[1] // key.shape[1]
    return 2 * repeats * key.nbytes if repeats > 1 else 0


def _ragged_flash_backward(grad: Tensor, query: Tensor, key: Tensor, _value: Tensor, output: Tensor, *rest: Any) -> int:
    rows = (len(query) + SEQUENCE_PADDING * (len(rest[1]) - 1)) * query.shape[1]
    return _query_gradient(query, rows) + _key_gradients(query, key) + _copies(grad, query, output)


def _dense_attention_backward(grad: Tensor, query: Tensor, key: Tensor, *_: Any) -> int:
    batch, heads, queries, size = query.shape
    rows, key_rows = (batch * heads * _rounded(length, SEQUENCE_PADDING) for length in (queries, key.shape[2]))
    spilled = 2 * _query_gradient(key, key_rows) if size > 128 else 0  # the sums for large heads leave the registers
    return _query_gradient(query, rows) + _key_gradients(query, key) + spilled + _copies(grad.transpose(1, 2))


def _sum(values: Tensor, axes: Sequence[int] | None = None, *_: Any) -> int:
    across_rows = axes and not {-1, values.ndim - 1} & {*axes}
    return min(8 * values.numel(), _PARTIAL_SUMS) if across_rows else 0


def _embedding_backward(grad: Tensor, ids: Tensor, *_: Any) -> int:
    """A float32 row for each distinct token, and one more for every ten tokens."""
    return 44 * grad.numel() // 10 + _SORTING * ids.numel()


def _index_put(_target: Tensor, indices: Sequence[Tensor | None], *_: Any) -> int:
    return _SORTING * max(index.numel() for index in indices if index is not None)


_WORKSPACES: dict[str, Callable[..., int]] = {
    "_flash_attention_backward": _ragged_flash_backward,
    "_scaled_dot_product_flash_attention_backward": _dense_attention_backward,
    "_scaled_dot_product_efficient_attention_backward": _dense_attention_backward,
    "_softmax_backward_data": lambda grad, *_: grad.nbytes,
    "convolution": lambda states, *_: _copies(states),
    "convolution_backward": lambda grad, states, *_: _copies(grad, states),
    "embedding_dense_backward": _embedding_backward,
    "index_put": _index_put,
    "sort": lambda values, *_: _SORTING * values.numel(),
    "sum": _sum,
}


def workspace_bytes(operator: Any, arguments: Sequence[Any]) -> int:
    formula = _WORKSPACES.get(operator.overloadpacket.__name__)
    return formula(*arguments) if formula else 0
