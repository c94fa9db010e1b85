"""The settings of episodes: the user's agent, environments and MCP servers, and their limits."""

from typing import Any, Self

from pydantic import Field, PositiveFloat, PositiveInt, field_validator, model_validator

from groupwise.config.functions import Function
from groupwise.config.section import Section

EPISODE_REWARD = "episode"  # the built-in reward that is what the episode returned


def _as_list(command: Any) -> Any:
    if isinstance(command, str):
        raise ValueError("give a list of arguments, such as [python, agent.py]; no shell reads it")
    return command or ()


class McpServer(Section):
    url: str | None = Field(default=None, pattern=r"^https?://")
    command: tuple[str, ...] = ()

    _is_list = field_validator("command", mode="before")(_as_list)

    @model_validator(mode="after")
    def _one_way(self) -> Self:
        if bool(self.url) == bool(self.command):
            raise ValueError("give a url or a command")
        return self


class EpisodeConfig(Section):
    function: Function | None = None
    command: tuple[str, ...] = ()
    environment: Function | dict[str, Function] | None = None
    mcp: tuple[McpServer, ...] = ()
    max_turns: PositiveInt = 8
    max_turn_tokens: PositiveInt | None = None
    max_context_tokens: PositiveInt | None = None
    max_observation_tokens: PositiveInt = 1024
    keep_reasoning: bool = True
    timeout: PositiveFloat = 300.0
    tool_timeout: PositiveFloat = 30.0
    processes: PositiveInt = 4
    commands: PositiveInt = 64
    pass_env: tuple[str, ...] = ()
    host: str = "127.0.0.1"

    _is_list = field_validator("command", mode="before")(_as_list)

    @model_validator(mode="after")
    def _one_agent(self) -> Self:
        if self.command and (self.function or self.environment or self.mcp):
            raise ValueError("a command is a whole agent; give it without function, environment and mcp")
        return self

    @property
    def environments(self) -> dict[str, Function]:
        """By the names that rows choose them by. The only one has the empty name."""
        return (
            self.environment
            if isinstance(self.environment, dict)
            else {"": self.environment}
            if self.environment
            else {}
        )

    @property
    def gives_reward(self) -> bool:
        return bool(self.function or self.command or self.environment)
