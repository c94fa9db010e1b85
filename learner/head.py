"""Log-probs and entropies from hidden states, without ever holding a micro-batch's logits."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

# Logits held at once. CPUs want a chunk near the cache; GPUs want few, large products.
_CHUNK_LOGITS = {"cpu": 2**24, "cuda": 2**27}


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

    def apply_(self, logits: Tensor) -> Tensor:
        if self.softcap:
            return logits.mul_(self.scale / self.softcap).tanh_().mul_(self.softcap / self.temperature)
        return logits if self.scale == self.temperature else logits.mul_(self.scale / self.temperature)

    def slope(self, transformed: Tensor) -> Tensor | float:
        linear = self.scale / self.temperature
        return linear * (1 - (transformed * (self.temperature / self.softcap)) ** 2) if self.softcap else linear


def _chunks(hidden: Tensor, weight: Tensor) -> list[slice]:
    rows = max(_CHUNK_LOGITS[hidden.device.type] // len(weight), 1)
    return [slice(start, start + rows) for start in range(0, len(hidden), rows)]


class _ChunkedLogprobs(torch.autograd.Function):
    """The backward pass computes each chunk's logits again in place of keeping them."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, transform: LogitTransform
    ) -> tuple[Tensor, Tensor]:
        chosen, entropy = (hidden.new_empty(len(hidden), dtype=torch.float32) for _ in range(2))
        for rows in _chunks(hidden, weight):
            logprobs = transform.apply_(nn.functional.linear(hidden[rows], weight, bias).float()).log_softmax(-1)
            chosen[rows] = logprobs.gather(1, targets[rows, None])[:, 0]
            entropy[rows] = -logprobs.exp().mul_(logprobs).sum(-1)
        ctx.save_for_backward(hidden, weight, bias, targets, entropy)
        ctx.transform = transform
        ctx.set_materialize_grads(False)
        return chosen, entropy

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets, entropy = ctx.saved_tensors
        chosen_grad, entropy_grad = grads
        if chosen_grad is None:
            chosen_grad = torch.zeros_like(entropy)
        hidden_grad = torch.empty_like(hidden)
        weight_grad = torch.zeros_like(weight, dtype=torch.float32)
        bias_grad = None if bias is None else torch.zeros_like(bias, dtype=torch.float32)
        for rows in _chunks(hidden, weight):
            logits = ctx.transform.apply_(nn.functional.linear(hidden[rows], weight, bias).float())
            # d logp_t / d z = onehot(t) - p, and d H / d z = -p (log p + H).
            factor = chosen_grad[rows, None]
            if entropy_grad is not None:
                factor = factor + entropy_grad[rows, None] * (logits.log_softmax(-1) + entropy[rows, None])
            grad = logits.softmax(-1).mul_(-factor).scatter_add_(1, targets[rows, None], chosen_grad[rows, None])
            slope = ctx.transform.slope(logits)
            if isinstance(slope, Tensor) or slope != 1:
                grad.mul_(slope)
            if bias_grad is not None:
                bias_grad += grad.sum(0)
            grad = grad.to(weight.dtype)
            hidden_grad[rows] = grad @ weight
            weight_grad += grad.T @ hidden[rows]
        bias_grad = None if bias_grad is None else bias_grad.to(bias.dtype)
        return hidden_grad, weight_grad.to(weight.dtype), bias_grad, None, None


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
