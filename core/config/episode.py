"""The settings of episodes: the user's tools and episode function, and their limits."""

from collections.abc import Callable
from typing import Any

from pydantic import Field, PositiveFloat, PositiveInt, model_serializer, model_validator

from groupwise.config.section import Section
from groupwise.config.task import name_in_memory

EPISODE_REWARD = "episode"  # the built-in reward that is what the episode function returned


class Function(Section):
    """Written `file.py:name` or `module:name`, or from Python a callable."""

    name: str
    function: Callable[..., Any] | None = Field(default=None, exclude=True, repr=False)

    @model_validator(mode="before")
    @classmethod
    def _expand(cls, value: Any) -> Any:
        if callable(value):
            return {"name": name_in_memory(value), "function": value}
        origin, _, name = value.rpartition(":") if isinstance(value, str) else ("", "", "")
        if not origin or not name:
            raise ValueError(f"write a function as file.py:name or module:name, not {value!r:.60}")
        return {"name": value}

    @model_serializer
    def _as_written(self) -> str:
        return self.name

    @property
    def label(self) -> str:
        return self.name.rpartition(":")[2]


class EpisodeSettings(Section):
    function: Function | None = None
    max_turns: PositiveInt = 8
    max_turn_tokens: PositiveInt | None = None
    max_observation_tokens: PositiveInt = 1024
    timeout: PositiveFloat = 300.0
    tool_timeout: PositiveFloat = 30.0
    processes: PositiveInt = 4
