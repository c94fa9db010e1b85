"""Running on torch's meta device as on a GPU, and counting the bytes that would be live."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

_aten = torch.ops.aten
_FLASH_HEAD_SIZE = 256


class LiveBytes(TorchDispatchMode):
    """Counts the storages that operators make while it is entered, for as long as they last."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.now = self.peak = 0
        self._results: dict[Any, Any] = {}

    def _release(self, size: int) -> None:
        self.now -= size

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is _aten._local_scalar_dense.default and args[0].is_meta:
            return True  # models ask whether nothing is padded and nothing packed
        if func.is_view or func._schema.is_mutable or func is _aten._unsafe_view.default:
            return func(*args, **kwargs or {})
        result = self._run(func, args, kwargs or {})
        for storage in (each.untyped_storage() for each in tree_leaves(result) if getattr(each, "is_meta", False)):
            self.now += storage.nbytes()
            weakref.finalize(storage, self._release, storage.nbytes())
        self.peak = max(self.peak, self.now)
        return result

    def _run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Most meta kernels are slow Python, and a recurrent layer repeats the same few thousands of times."""
        inputs = tree_leaves((args, kwargs))
        if not any(getattr(each, "is_meta", False) for each in inputs):
            return func(*args, **kwargs)
        key = (func, *((t.shape, t.stride(), t.dtype) if isinstance(t, Tensor) else t for t in inputs))
        if key not in self._results:
            self._results[key] = func(*args, **kwargs)
        return tree_map_only(Tensor, lambda each: each.new_empty_strided(each.shape, each.stride()), self._results[key])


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
            "groupwise.learner.attention_blocks.causal_lower_right", return_value=None
        ),  # the kernels need no mask
        LiveBytes() as live,
    ):
        yield live
