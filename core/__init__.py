"""GRPO for language models on Ray, vLLM and DeepSpeed.

The names in `__all__` are the whole Python API; every submodule is internal.
"""

from typing import TYPE_CHECKING, Any

from groupwise.config.loading import load_config
from groupwise.config.schema import Config
from groupwise.errors import GroupwiseError, InputError, RunError, TryLater
from groupwise.records import RunResult

if TYPE_CHECKING:
    from groupwise.learner.losses.terms import Tokens
    from groupwise.rollout.episodes.episode import Episode, Turn
    from groupwise.services.train import train

__all__ = [
    "Config",
    "Episode",
    "GroupwiseError",
    "InputError",
    "RunError",
    "RunResult",
    "Tokens",
    "TryLater",
    "Turn",
    "load_config",
    "train",
]


def __getattr__(name: str) -> Any:
    if name == "train":
        from groupwise.services.train import train

        return train
    if name == "Tokens":
        from groupwise.learner.losses.terms import Tokens

        return Tokens
    if name in ("Episode", "Turn"):
        from groupwise.rollout.episodes import episode

        return getattr(episode, name)
    raise AttributeError(f"module 'groupwise' has no attribute {name!r}")
