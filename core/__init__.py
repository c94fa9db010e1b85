"""GRPO for language models on Ray, vLLM and DeepSpeed.

The names in `__all__` are the whole Python API; every submodule is internal.
"""

import importlib
from typing import TYPE_CHECKING, Any

from groupwise.algorithms.base import Algorithm
from groupwise.algorithms.grpo import GRPO
from groupwise.algorithms.tokens import TokenLoss, Tokens
from groupwise.config.loading import load_config
from groupwise.config.schema import Config
from groupwise.errors import GroupwiseError, InputError, RunError, TryLater
from groupwise.records import RunResult
from groupwise.records.datum import Datum

if TYPE_CHECKING:
    from groupwise.rollout.episodes.episode import Episode, Turn
    from groupwise.services.standalone import create_learner, save_model
    from groupwise.services.train import train

__all__ = [
    "GRPO",
    "Algorithm",
    "Config",
    "Datum",
    "Episode",
    "GroupwiseError",
    "InputError",
    "RunError",
    "RunResult",
    "TokenLoss",
    "Tokens",
    "TryLater",
    "Turn",
    "create_learner",
    "load_config",
    "save_model",
    "train",
]

# These take seconds to import.
_LAZY = {
    "Episode": "rollout.episodes.episode",
    "Turn": "rollout.episodes.episode",
    "create_learner": "services.standalone",
    "save_model": "services.standalone",
    "train": "services.train",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'groupwise' has no attribute {name!r}")
    return getattr(importlib.import_module(f"groupwise.{_LAZY[name]}"), name)
