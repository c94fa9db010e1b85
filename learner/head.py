"""Log-probs and entropies from hidden states, without ever holding a micro-batch's logits."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor, nn

# Logits held at once, and how many of them go through the softmax together: on a CPU, what the cache holds.
_CHUNK_LOGITS = {"cpu": 2**25, "cuda": 2**28}
_SOFTMAX_LOGITS = {"cpu": 2**19, "cuda": 2**28}
_FUSED_ON = ("cuda",)


def logprobs_and_entropy(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    logprobs = logits.log_softmax(-1)
    return logprobs.gather(1, targets[:, None])[:, 0], -(logprobs.exp() * logprobs).sum(-1)


@dataclass(frozen=True)
class LogitTransform:
    """What happens between the head and the softmax: the model's own scale and cap, then the temperature."""

    scale: float
    softcap: float | None
    temperature: float

    @classmethod
    def of(cls, architecture: Any, temperature: float) -> "LogitTransform":
        text = architecture.get_text_config()
        scale = (getattr(text, "logit_scale", None) or 1.0) / (getattr(text, "logits_scaling", None) or 1.0)
        return cls(scale, getattr(text, "final_logit_softcapping", None), temperature)

    def apply(self, raw: Tensor) -> Tensor:
        logits = raw.float()
        if self.softcap:
            return (logits * (self.scale / self.softcap)).tanh_().mul_(self.softcap / self.temperature)
        return logits if self.scale == self.temperature else logits * (self.scale / self.temperature)

    def slope(self, transformed: Tensor) -> Tensor | float:
        linear = self.scale / self.temperature
        return linear * (1 - (transformed * (self.temperature / self.softcap)) ** 2) if self.softcap else linear


def tokens_in_a_chunk(vocabulary: int) -> int:
    """On a GPU."""
    return max(_CHUNK_LOGITS["cuda"] // vocabulary, 1)


def _chunks(hidden: Tensor, weight: Tensor, logits: dict[str, int]) -> list[slice]:
    rows = max(logits["cpu" if hidden.is_cpu else "cuda"] // len(weight), 1)
    return [slice(start, start + rows) for start in range(0, len(hidden), rows)]


def _statistics(raw: Tensor, targets: Tensor, transform: LogitTransform) -> tuple[Tensor, Tensor]:
    logprobs = transform.apply(raw).log_softmax(-1)
    return logprobs.gather(1, targets[:, None])[:, 0], -logprobs.exp().mul_(logprobs).sum(-1)


def _gradient(
    raw: Tensor, targets: Tensor, pull: Tensor, entropy: Tensor, entropy_pull: Tensor | None, transform: LogitTransform
) -> Tensor:
    """By the raw logits: d logp_t / d z = onehot(t) - p, and d H / d z = -p (log p + H)."""
    logits = transform.apply(raw)
    factor = pull[:, None]
    if entropy_pull is not None:
        factor = factor + entropy_pull[:, None] * (logits.log_softmax(-1) + entropy[:, None])
    grad = logits.softmax(-1).mul_(-factor)
    if torch.compiler.is_compiling():  # a scatter would end the fused kernel
        grad = grad + pull[:, None] * (torch.arange(raw.shape[1], device=raw.device) == targets[:, None])
    else:
        grad.scatter_add_(1, targets[:, None], pull[:, None])
    slope = transform.slope(logits)
    return (grad.mul_(slope) if isinstance(slope, Tensor) or slope != 1 else grad).to(raw.dtype)


@functools.cache
def _fused(function: Callable[..., Any]) -> Callable[..., Any]:
    """One kernel, so that float32 logits never reach memory. Where it cannot be built, the function runs as it is."""
    compiled = torch.compile(function, dynamic=True)
    return cast(Callable[..., Any], torch._dynamo.config.patch(suppress_errors=True)(compiled))


class _ChunkedLogprobs(torch.autograd.Function):
    """The backward pass computes the logits again, except for the chunk that it starts with."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, transform: LogitTransform
    ) -> tuple[Tensor, Tensor]:
        chosen, entropy = (hidden.new_empty(len(hidden), dtype=torch.float32) for _ in range(2))
        statistics = _fused(_statistics) if hidden.device.type in _FUSED_ON else _statistics
        for chunk in reversed(_chunks(hidden, weight, _CHUNK_LOGITS)):
            raw = nn.functional.linear(hidden[chunk], weight, bias)
            for rows in _chunks(raw, weight, _SOFTMAX_LOGITS):
                chosen[chunk][rows], entropy[chunk][rows] = statistics(raw[rows], targets[chunk][rows], transform)
        ctx.save_for_backward(hidden, weight, bias, targets, entropy)
        ctx.transform, ctx.kept = transform, [raw]
        ctx.set_materialize_grads(False)
        return chosen, entropy

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets, entropy = ctx.saved_tensors
        pull, entropy_pull = torch.zeros_like(entropy) if grads[0] is None else grads[0], grads[1]
        gradient: Any = _fused(_gradient) if hidden.device.type in _FUSED_ON else _gradient
        hidden_grad = torch.empty_like(hidden)
        weight_grad = torch.zeros_like(weight, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        bias_grad = torch.zeros_like(bias, dtype=torch.float32) if ctx.needs_input_grad[2] else None
        for chunk in _chunks(hidden, weight, _CHUNK_LOGITS):
            # The logits, until their gradient replaces them.
            grad = ctx.kept.pop() if ctx.kept else nn.functional.linear(hidden[chunk], weight, bias)
            for rows in _chunks(grad, weight, _SOFTMAX_LOGITS):
                per_row = (
                    each if each is None else each[chunk][rows] for each in (targets, pull, entropy, entropy_pull)
                )
                grad[rows] = gradient(grad[rows], *per_row, ctx.transform)
            hidden_grad[chunk] = grad @ weight
            if weight_grad is not None:
                weight_grad += grad.T @ hidden[chunk]
            if bias_grad is not None:
                bias_grad += grad.sum(0, dtype=torch.float32)
        rounded = (each if each is None else each.to(weight.dtype) for each in (weight_grad, bias_grad))
        return hidden_grad, *rounded, None, None


class ChunkedHead(nn.Module):
    """Shares the model's head. As a module of its own, ZeRO-3 gathers the weight for both of its passes."""

    def __init__(self, head: nn.Linear, transform: LogitTransform) -> None:
        super().__init__()
        self.weight, self.bias = head.weight, head.bias
        self._transform = transform

    def forward(self, hidden: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        function: Any = _ChunkedLogprobs
        chosen, entropy = function.apply(hidden, self.weight, self.bias, targets, self._transform)
        return chosen, entropy
