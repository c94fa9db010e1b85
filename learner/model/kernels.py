"""Elementwise work, compiled into one kernel for the forward pass and one for the backward pass.

A kernel takes tensors with a row for each token, then any weights, and then constants.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from groupwise.learner.model import compiling

Tensors = tuple[Tensor, ...]
Kernel = Callable[..., Tensors]


def rms_norm(states: Tensor, weight: Tensor, epsilon: float, offset: float) -> Tensors:
    wide = states.float()
    normed = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + epsilon)
    return ((normed * (weight.float() + offset)).to(states.dtype),)


def gated(gate: Tensor, up: Tensor, activation: Callable[[Tensor], Tensor]) -> Tensors:
    return (activation(gate) * up,)


def rotary(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, turn: Kernel) -> Tensors:
    """[tokens, heads, d], and angles [tokens, d]. To `turn`, the model's own function, each token is a sequence."""
    return tuple(states[:, :, 0] for states in turn(query[:, :, None], key[:, :, None], cos[:, None], sin[:, None]))


@functools.cache
def _backward_of(kernel: Kernel, outputs: int, wanted: tuple[bool, ...]) -> Callable[..., Any]:
    """It takes the outputs' gradients and then the kernel's arguments, and returns the gradients that are wanted."""

    def backward(*arguments: Any) -> Any:
        grad_outputs, arguments = arguments[:outputs], arguments[outputs:]
        inputs, constants = arguments[: len(wanted)], arguments[len(wanted) :]
        gradients = torch.func.vjp(lambda *variables: kernel(*variables, *constants), *inputs)[1](grad_outputs)
        return tuple(gradient if is_wanted else None for gradient, is_wanted in zip(gradients, wanted, strict=True))

    backward.__name__ = f"{kernel.__name__}_backward"
    return backward


class _Fused(torch.autograd.Function):
    """Keeps only its inputs. What torch.compile would keep may differ between a pass and its recomputation."""

    @staticmethod
    def forward(ctx: Any, kernel: Kernel, constants: tuple[Any, ...], rows: int, *inputs: Tensor) -> Any:
        ctx.kernel, ctx.constants, ctx.rows = kernel, constants, rows
        ctx.save_for_backward(*inputs)
        return compiling.run_compiled(kernel, inputs[:rows], (*inputs[rows:], *constants))

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        inputs, backward = ctx.saved_tensors, _backward_of(ctx.kernel, len(grad_outputs), ctx.needs_input_grad[3:])
        rows, others = (*grad_outputs, *inputs[: ctx.rows]), (*inputs[ctx.rows :], *ctx.constants)
        return None, None, None, *compiling.run_compiled(backward, rows, others)


def fused(kernel: Kernel, rows: Tensors, weights: Tensors = (), constants: tuple[Any, ...] = ()) -> Tensors:
    """`kernel(*rows, *weights, *constants)`, with a gradient by the tensors."""
    outputs: Tensors = _Fused.apply(kernel, constants, len(rows), *rows, *weights)  # type: ignore[no-untyped-call]
    return outputs
