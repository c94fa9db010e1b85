"""The critic's head."""

import torch
from torch import Tensor, nn


class ValueHead(nn.Linear):
    """The critic's linear head on the last hidden state. It starts at 0, so it needs no seed and adds no noise."""

    def __init__(self, hidden_size: int, dtype: torch.dtype) -> None:
        super().__init__(hidden_size, 1, dtype=dtype)
        for parameter in self.parameters():
            nn.init.zeros_(parameter)

    def forward(self, input: Tensor) -> Tensor:
        return nn.functional.linear(input.float(), self.weight.float(), self.bias.float())[:, 0]
