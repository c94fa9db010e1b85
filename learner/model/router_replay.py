"""Router replay: each token goes to the experts that the sampler chose, weighted by the learner's own router.

Routers differ from family to family, and all end in one `topk` over the experts. That call is answered with the
recorded choice.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from groupwise.models.routing import expert_blocks
from groupwise.records import UNKNOWN_EXPERT, Routes


class _ForcedTopK(TorchFunctionMode):
    def __init__(self, choice: Tensor, experts: int) -> None:
        super().__init__()
        self._choice, self._experts = choice, experts

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func not in (torch.topk, Tensor.topk) or args[0].shape != (len(self._choice), self._experts):
            return result
        if result.indices.shape != self._choice.shape:
            return result
        choice = torch.where(self._choice == UNKNOWN_EXPERT, result.indices, self._choice.long())
        return type(result)((args[0].gather(1, choice), choice))


class RouterReplay:
    """Makes a model's routers choose the experts that the sampler recorded."""

    def __init__(self, model: Any) -> None:
        self._routes: Tensor | None = None
        self.blocks = expert_blocks(model)
        for layer, block in self.blocks.items():
            block.forward = functools.partial(self._forward, block.forward, layer, block.experts.num_experts)
        self.is_on = True

    def use(self, routes: Routes | None, device: torch.device) -> None:
        """Sets the routes until the next call, so they also hold for layers that the backward pass recomputes."""
        self._routes = torch.from_numpy(routes).to(device) if self.is_on and routes is not None else None

    def _forward(self, forward: Callable[..., Any], layer: int, experts: int, *args: Any, **options: Any) -> Any:
        if self._routes is None:
            return forward(*args, **options)
        with _ForcedTopK(self._routes[:, layer], experts):
            return forward(*args, **options)
