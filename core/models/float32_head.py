"""A head whose logits are not rounded to bfloat16, which is much of the gap between a sampler and the learner."""

from typing import Any

import torch
from torch import Tensor, nn

from groupwise.errors import InputError


def float32_logits(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if hidden.is_cuda and weight.dtype != torch.float32 and not torch.is_grad_enabled():
        # At the speed of bfloat16, and with no copy of the weight. It has no gradient, nor a CPU kernel.
        logits = torch.mm(hidden.flatten(0, -2), weight.T, out_dtype=torch.float32).view(*hidden.shape[:-1], -1)
    else:
        logits = nn.functional.linear(hidden.float(), weight.float())
    return logits if bias is None else logits + bias


class Float32Head(nn.Linear):
    """A language-model head that returns float32 logits."""

    def forward(self, input: Tensor) -> Tensor:
        return float32_logits(input, self.weight, self.bias)


def install(model: Any, name: str) -> None:
    if type(head := model.get_output_embeddings()) is not nn.Linear:
        raise InputError(f"model.float32_head: the head of {name} is no plain linear layer; remove it")
    head.__class__ = Float32Head
