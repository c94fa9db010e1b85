"""Steps of full-size models without their memory or their arithmetic, for counting bytes. Values mean nothing.

Large tensors are address space that is never touched, and an operator on one only works out its results' shapes.
"""

import mmap

import torch
from torch.utils._pytree import tree_map_only

_LARGE = 2**12  # elements
_MAP_NORESERVE = 0x4000
_NEEDS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}

enabled = False
_shapes = {}


def _leaves(values):
    return [leaf for each in values for leaf in (_leaves(each) if isinstance(each, list | tuple) else [each])]


def _is_large(tensor):
    """Token ids and indices stay real, since the host reads them."""
    return tensor.numel() > (_LARGE if tensor.is_floating_point() else 2**18)


def _untouched(like):
    size = max(like.untyped_storage().nbytes(), 1)
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)
    storage = torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()
    return torch.empty(0, dtype=like.dtype).set_(storage, like.storage_offset(), like.shape, like.stride())


def _meta(tensor):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _results_on_meta(operator, args, kwargs, leaves):
    key = (
        operator,
        torch.get_default_dtype(),
        *((t.shape, t.stride(), t.dtype) if isinstance(t, torch.Tensor) else t for t in leaves),
        *kwargs,
    )
    if key not in _shapes:
        args, kwargs = tree_map_only(torch.Tensor, _meta, (args, kwargs))
        _shapes[key] = operator(*args, **kwargs | ({"device": "meta"} if "device" in kwargs else {}))
    return _shapes[key]


def run(operator, args, kwargs, kernel=None):
    leaves = _leaves((*args, *kwargs.values()))
    tensors = [each for each in leaves if isinstance(each, torch.Tensor)]
    large = any(map(_is_large, tensors))
    if any(each.is_meta for each in tensors) or str(kwargs.get("device")) == "meta":
        return operator(*args, **kwargs)
    if operator.namespace == "c10d":
        return operator(*tree_map_only(torch.Tensor, lambda each: each.new_empty(0) if large else each, args), **kwargs)
    if operator._schema.is_mutable:
        if not large:
            return operator(*args, **kwargs)
        return kwargs.get("out", args[0]) if operator._schema.returns else None
    if not large and (operator.namespace != "aten" or {*operator.tags} & _NEEDS_VALUES):
        return (kernel or operator)(*args, **kwargs)
    results = _results_on_meta(operator, args, kwargs, leaves)
    if large or any(_is_large(each) for each in _leaves([results]) if isinstance(each, torch.Tensor)):
        return _untouched(results) if torch.is_tensor(results) else tree_map_only(torch.Tensor, _untouched, results)
    return (kernel or operator)(*args, **kwargs)
