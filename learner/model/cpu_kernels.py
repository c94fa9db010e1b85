"""Attention and RMS norm for a learner in bfloat16 on a CPU, where torch's own are slow."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

_SCORES_AT_ONCE = 2**19  # what the cache holds

Norm = Callable[[Tensor, Tensor], Tensor]


@contextlib.contextmanager
def _bfloat16_products() -> Iterator[None]:
    """Meanwhile a product of float32 matrices rounds its factors and not its result, as a GPU's flash kernel does."""
    settings = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]  # made at run time
    before, settings.fp32_precision = settings.fp32_precision, "bf16"
    try:
        yield
    finally:
        settings.fp32_precision = before


def _chunks(query: Tensor, key: Tensor) -> list[slice]:
    step = max(_SCORES_AT_ONCE // (query.shape[1:3].numel() * key.shape[2]), 1)
    return [slice(start, start + step) for start in range(0, len(query), step)]


def _probabilities(query: Tensor, key: Tensor, bias: Tensor, scale: float) -> Tensor:
    return (query @ key.mT).mul_(scale).add_(bias).softmax(-1)


class _Attention(torch.autograd.Function):
    """The backward pass computes the scores again."""

    @staticmethod
    def forward(context: Any, query: Tensor, key: Tensor, value: Tensor, bias: Tensor, scale: float) -> Tensor:
        output = torch.empty_like(query)
        with _bfloat16_products():
            for at in _chunks(query, key):
                torch.matmul(_probabilities(query[at], key[at], bias[at], scale), value[at], out=output[at])
        context.save_for_backward(query, key, value, bias, output)
        context.scale = scale
        return output

    @staticmethod
    def backward(context: Any, *slopes: Tensor) -> tuple[Tensor | None, ...]:
        (query, key, value, bias, output), slope = context.saved_tensors, slopes[0].contiguous()
        by_query, by_key, by_value = map(torch.empty_like, (query, key, value))
        with _bfloat16_products():
            for at in _chunks(query, key):
                probabilities = _probabilities(query[at], key[at], bias[at], context.scale)
                expected = (slope[at] * output[at]).sum(-1, keepdim=True)
                by_scores = (slope[at] @ value[at].mT).sub_(expected).mul_(probabilities)
                torch.matmul(by_scores, key[at], out=by_query[at])
                torch.matmul(by_scores.mT, query[at], out=by_key[at])
                torch.matmul(probabilities.mT, slope[at], out=by_value[at])
        return by_query.mul_(context.scale), by_key.mul_(context.scale), by_value, None, None


def is_short(query: Tensor, key: Tensor) -> bool:
    """Whether `attention` may hold one sequence's scores."""
    return query.shape[1:3].numel() * key.shape[2] <= 4 * _SCORES_AT_ONCE


def attention(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, scale: float) -> Tensor:
    """[n, heads, tokens, d] in float32, with values that bfloat16 holds. `bias` is [n, 1, queries, keys]."""
    function: Any = _Attention
    output: Tensor = function.apply(query.contiguous(), key.contiguous(), value.contiguous(), bias, scale)
    return output


class _RmsNorm(torch.autograd.Function):
    """The forward pass is the model's own. The backward pass uses torch's kernel for a layer norm, at a mean of 0."""

    @staticmethod
    def forward(context: Any, states: Tensor, weight: Tensor, own: Norm, epsilon: float, offset: float) -> Tensor:
        context.save_for_backward(states, weight)
        context.epsilon, context.offset = epsilon, offset
        return own(states, weight)

    @staticmethod
    def backward(context: Any, *slopes: Tensor) -> tuple[Tensor | None, ...]:
        (states, weight), slope = context.saved_tensors, slopes[0].contiguous()
        width, gain = len(weight), weight.float() + context.offset
        length = torch.linalg.vector_norm(states, dim=-1, keepdim=True, dtype=torch.float32)
        scale = torch.rsqrt(length.square() / width + context.epsilon)
        by_states, *_ = torch.ops.aten.native_layer_norm_backward(
            slope, states, [width], torch.zeros_like(scale), scale, gain, None, [True, False, False]
        )
        by_mean = (slope @ gain.to(slope.dtype))[..., None] * scale / width  # which that kernel has subtracted
        # That kernel would sum this one over the tokens in bfloat16.
        by_weight = scale.to(slope.dtype).view(1, -1) @ (slope * states).view(-1, width)
        return by_states.add_(by_mean.to(slope.dtype)), by_weight[0].to(weight.dtype), None, None, None


def rms_norm(states: Tensor, weight: Tensor, own: Norm, epsilon: float, offset: float) -> Tensor:
    """`own(states, weight)`, which scales by `weight + offset`."""
    function: Any = _RmsNorm
    output: Tensor = function.apply(states.contiguous(), weight, own, epsilon, offset)
    return output
