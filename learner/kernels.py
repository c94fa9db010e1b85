"""Elementwise work, compiled into one kernel for the forward pass and one for the backward pass."""

import functools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Tensors = tuple[Tensor, ...]
Kernel = Callable[..., Tensors]


def rms_norm(states: Tensor, weight: Tensor, epsilon: float, offset: float) -> Tensors:
    wide = states.float()
    normed = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + epsilon)
    return ((normed * (weight.float() + offset)).to(states.dtype),)


def gated(gate: Tensor, up: Tensor, activation: Callable[[Tensor], Tensor]) -> Tensors:
    return (activation(gate) * up,)


def _gradients(kernel: Kernel, inputs: Tensors, constants: tuple[Any, ...], slopes: Tensors) -> Any:
    return torch.func.vjp(lambda *variables: kernel(*variables, *constants), *inputs)[1](slopes)


@functools.cache
def _backward_of(kernel: Kernel) -> Kernel:
    """A copy of `_gradients` for each kernel, since torch.compile gives up on code that it has compiled eight times."""
    return types.FunctionType(_gradients.__code__.replace(co_name=f"{kernel.__name__}_backward"), globals())


@functools.cache
def _compiled(function: Kernel) -> Kernel:
    return torch.compile(function, dynamic=True)


class _Fused(torch.autograd.Function):
    """Keeps only its inputs. What torch.compile would keep may differ between a pass and its recomputation."""

    @staticmethod
    def forward(context: Any, kernel: Kernel, constants: tuple[Any, ...], *inputs: Tensor) -> Tensors:
        context.kernel, context.constants = kernel, constants
        context.save_for_backward(*inputs)
        return _compiled(kernel)(*(each.detach() for each in inputs), *constants)

    @staticmethod
    def backward(context: Any, *slopes: Tensor) -> tuple[Tensor | None, ...]:
        inputs = tuple(each.detach() for each in context.saved_tensors)
        return None, None, *_compiled(_backward_of(context.kernel))(context.kernel, inputs, context.constants, slopes)


def fused(kernel: Kernel, inputs: Tensors, constants: tuple[Any, ...]) -> Tensors:
    """`kernel(*inputs, *constants)`, with a gradient by the inputs."""
    outputs: Tensors = _Fused.apply(kernel, constants, *inputs)  # type: ignore[no-untyped-call]
    return outputs
