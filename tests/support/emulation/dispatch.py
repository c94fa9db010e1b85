"""Runs each operator on emulated tensors with its CPU kernel, under CUDA's rules about devices."""

import functools

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.emulation import card, kernels

_CPU = torch.device("cpu")
_COPIES = {"copy_", "_to_copy", "_foreach_copy_"}
_TAKE_HOST_INDICES = {"index", "index_put", "index_put_", "_index_put_impl_"}


def _each(function, value):
    if isinstance(value, list | tuple):
        return type(value)([_each(function, each) for each in value])
    return function(value)


def _tensors(values):
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)


@functools.cache
def _traits(operator):
    """Its name, whether it only makes or changes a view, and whether it is written in terms of others."""
    name = operator.overloadpacket.__name__
    has_kernel = operator.has_kernel_for_dispatch_key if operator.namespace == "aten" else lambda _: False
    composite = has_kernel("CompositeImplicitAutograd") and not has_kernel("CUDA")
    only_view = operator.is_view or (torch.Tag.inplace_view in operator.tags and not name.startswith("resize"))
    return name, only_view or name == "_unsafe_view", composite


def _check_devices(operator, name, tensors):
    if operator.namespace == "c10d":
        if not all(each.is_cuda for each in tensors):
            raise RuntimeError(
                f"No backend type associated with device type cpu: NCCL was given {operator} on the host"
            )
    elif name not in _COPIES:
        checked = [tensors[0], *tensors[-1:] * ("put" in name)] if name in _TAKE_HOST_INDICES else tensors
        if (not tensors[0].is_cuda and name in _TAKE_HOST_INDICES) or any(t.is_cpu and t.dim() for t in checked):
            raise RuntimeError(f"Expected all tensors to be on the same device, but found cuda:0 and cpu in {operator}")


class EmulatedGpu(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        return False  # it is switched off, and guarding each call against it would import it

    def __torch_dispatch__(self, operator, _types, args=(), kwargs=None):
        kwargs = kwargs or {}
        name, only_view, composite = _traits(operator)
        if name in ("record_stream", "_has_compatible_shallow_copy_type"):
            return None if name == "record_stream" else True
        if composite:  # under inference mode these arrive whole
            with self:
                return operator.decompose(*args, **kwargs)
        if name == "set_" and args[0].is_cuda:  # to the whole of a storage
            args[0].data = card.on_card(torch.empty(args[1].nbytes(), dtype=torch.uint8), args[1])
            return args[0]
        if only_view:
            return operator(*args, **kwargs)
        if kwargs.get("pin_memory"):
            kwargs = kwargs | {"pin_memory": False}
        tensors, target = list(_tensors((*args, *kwargs.values()))), kwargs.get("device")
        from_card = any(each.is_cuda for each in tensors)
        to_card = from_card if target is None else target.type == "cuda"
        if (operator.namespace == "c10d" and name != "barrier") or from_card:
            _check_devices(operator, name, tensors)
        if not (from_card or to_card):
            return operator(*args, **kwargs)
        if target is not None and to_card:
            kwargs = kwargs | {"device": _CPU}
        return _on_host(operator, name, args, kwargs, to_card)


def _on_host(operator, name, args, kwargs, to_card):
    originals, storages = {}, {}

    def lower(value):
        if not isinstance(value, torch.Tensor):
            return value
        twin = card.on_host(value) if value.is_cuda else value
        originals[id(twin)] = (value, twin)
        if value.is_cuda:
            storages[id(value.untyped_storage().backing)] = value.untyped_storage()
        return twin

    def labelled(twin):
        backing = twin.untyped_storage()
        if id(backing) not in storages or storages[id(backing)].nbytes() != backing.nbytes():
            storages[id(backing)] = card.allocate(backing)
        return card.on_card(twin, storages[id(backing)])

    def lift(value):
        if not isinstance(value, torch.Tensor):
            return value
        if id(value) not in originals:
            return labelled(value) if to_card else value
        original = originals[id(value)][0]
        if original.shape != value.shape:  # `resize_`, or an `out` argument
            original.data = labelled(value)
        return original

    args, kwargs = _each(lower, args), {key: _each(lower, value) for key, value in kwargs.items()}
    return _each(lift, kernels.ON_THE_CPU.get(name, operator)(*args, **kwargs))
