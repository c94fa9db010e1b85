"""Finding a model's layers of experts, and recording which of them each token goes to."""

import functools
import re
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from groupwise.records import UNKNOWN_EXPERT, Routes


def expert_blocks(model: Any) -> dict[int, Any]:
    """By the number of their layer, the modules that hold a router and its experts."""
    return {
        int(numbered[1]): module
        for path, module in model.get_decoder().named_modules()
        if hasattr(getattr(module, "experts", None), "num_experts") and (numbered := re.search(r"\.(\d+)\b", path))
    }


class RouteRecorder:
    """Records the experts that each token is routed to, with a hook on each layer's experts."""

    def __init__(self, model: Any) -> None:
        self._layers = model.config.get_text_config().num_hidden_layers
        self._chosen: dict[int, Tensor] = {}
        self._hooks = [
            block.experts.register_forward_pre_hook(functools.partial(self._note, layer))
            for layer, block in expert_blocks(model).items()
        ]

    def _note(self, layer: int, _experts: Any, args: tuple[Any, ...]) -> None:
        if len(args) > 1 and args[1].ndim == 2 and not args[1].is_floating_point():
            self._chosen[layer] = args[1]

    def take(self) -> Routes | None:
        """The routes of the last forward pass, row after row. None if it met no experts."""
        chosen, self._chosen = self._chosen, {}
        if not chosen:
            return None
        stacked = torch.stack(list(chosen.values()), dim=1).to(torch.int16).cpu().numpy()
        routes = np.full((len(stacked), self._layers, stacked.shape[2]), UNKNOWN_EXPERT, np.int16)
        routes[:, list(chosen)] = stacked
        return routes

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for hook in self._hooks:
            hook.remove()
