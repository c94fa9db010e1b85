"""Running on torch's meta device as on a GPU, and counting the bytes that would be live."""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from groupwise.learner.memory.workspaces import workspace_bytes
from groupwise.learner.model import compiling

_aten = torch.ops.aten
_FLASH_HEAD_SIZE = 256
_BLOCK = 512  # bytes; the allocator rounds every size up to a multiple
_REDUCTION_BYTES = 2**23  # for the partial sums of a compiled kernel


class LiveBytes(TorchDispatchMode):
    """Counts the storages that operators make while it is entered, as long as they last, and kernels' buffers."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.now = self.peak = 0
        self._results: dict[Any, Any] = {}
        self._in_kernel = False

    def _release(self, size: int) -> None:
        self.now -= size

    def _count(self, result: Any, workspace: int = 0) -> None:
        for storage in (
            tensor.untyped_storage() for tensor in tree_leaves(result) if getattr(tensor, "is_meta", False)
        ):
            size = -(-storage.nbytes() // _BLOCK) * _BLOCK
            self.now += size
            weakref.finalize(storage, self._release, size)
        self.peak = max(self.peak, self.now + workspace)

    def run_compiled(self, function: Callable[..., Any], rows: Sequence[Tensor | None], others: Sequence[Any]) -> Any:
        """A compiled kernel keeps what lies between its inputs and its results in registers."""
        rows = [row if row is None else row.contiguous() for row in rows]
        self._in_kernel = True
        try:
            result = tree_map_only(Tensor, lambda tensor: tensor.new_empty(tensor.shape), function(*rows, *others))
        finally:
            self._in_kernel = False
        self._count(result, _REDUCTION_BYTES)
        return result

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is _aten._local_scalar_dense.default and args[0].is_meta:
            return True  # models ask whether nothing is padded and nothing packed
        in_place = func.is_view or func._schema.is_mutable or func is _aten._unsafe_view.default
        result = func(*args, **kwargs or {}) if in_place else self._run(func, args, kwargs or {})
        if not self._in_kernel:
            self._count(() if in_place else result, workspace_bytes(func, args))
        return result

    def _run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Most meta kernels are slow Python, and a recurrent layer repeats the same few thousands of times."""
        inputs = tree_leaves((args, kwargs))
        if not any(getattr(tensor, "is_meta", False) for tensor in inputs):
            return func(*args, **kwargs)
        key = (func, *((t.shape, t.stride(), t.dtype) if isinstance(t, Tensor) else t for t in inputs))
        if key not in self._results:
            self._results[key] = func(*args, **kwargs)
        return tree_map_only(
            Tensor, lambda tensor: tensor.new_empty_strided(tensor.shape, tensor.stride()), self._results[key]
        )


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """On the meta device torch takes the kernel that holds every score. This takes the one that a GPU would."""
    mask = attn_mask
    if mask is None and query.dtype == torch.bfloat16 and query.shape[-1] == value.shape[-1] <= _FLASH_HEAD_SIZE:
        return _aten._scaled_dot_product_flash_attention(query, key, value)[0]
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.zeros_like(mask, dtype=query.dtype).masked_fill(~mask, -torch.inf)
    if query.shape[1] != key.shape[1]:
        return _aten._scaled_dot_product_attention_math(query, key, value, mask, 0.0, is_causal, enable_gqa=True)[0]
    return _aten._scaled_dot_product_efficient_attention(query, key, value, mask, True)[0]


@contextlib.contextmanager
def as_on_a_gpu() -> Iterator[LiveBytes]:
    with (
        mock.patch("torch.nn.functional.scaled_dot_product_attention", _attention),
        mock.patch(
            "groupwise.learner.model.attention_blocks.causal_lower_right", return_value=None
        ),  # the kernels need no mask
        LiveBytes() as live,
        mock.patch.object(compiling, "run_compiled", live.run_compiled),
    ):
        yield live
