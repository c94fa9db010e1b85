"""One episode's side in the host process: its state, its environment, and the user's code that works on them."""

import inspect
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Any

import cloudpickle

from groupwise.chat.messages import message_text
from groupwise.chat.tools import load_tools
from groupwise.chat.toolsets.mcp_servers import McpServers
from groupwise.config.child_environment import child_environment
from groupwise.config.episode import EpisodeConfig
from groupwise.config.schema import Config
from groupwise.errors import InputError
from groupwise.records import Messages
from groupwise.rollout.episodes.environments import EnvironmentInstance, EnvironmentPool
from groupwise.rollout.episodes.episode import EndpointAccess, Episode
from groupwise.rollout.episodes.results import EpisodeResult, ToolResult, as_text
from groupwise.runtime.usercode import load_function


def load_episode_function(settings: EpisodeConfig) -> Callable[[Episode], Awaitable[Any]] | None:
    if (setting := settings.function) is None:
        return None
    function = load_function(setting.name, setting.function, "episode.function")
    try:
        inspect.signature(function).bind(None)
    except TypeError:
        raise InputError(f"episode.function: {setting.label} should take one argument, the episode") from None
    if not any(map(inspect.iscoroutinefunction, (function, type(function).__call__))):
        raise InputError(f"episode.function: {setting.label} has to wait for turns; write it with `async def`")
    return function


class UserCode:
    """The user's episode function, tools, environments and MCP servers, which a host's episodes share."""

    def __init__(self, config: Config) -> None:
        self.function = load_episode_function(config.episode)
        self.tools = load_tools(config.tools)
        self.environments = EnvironmentPool(config.episode)
        self.servers = McpServers(config.episode.mcp, child_environment(config))


class HostedEpisode:
    """One episode's state in the host. The rollout worker calls these methods by name."""

    def __init__(self, code: UserCode, call_worker: Callable[..., Future[Any]]) -> None:
        self._code, self._call_worker = code, call_worker
        self._state: dict[str, Any] = {}
        self._environment: EnvironmentInstance | None = None

    async def play(self, seed: int, row: dict[str, Any], messages: Messages, access: EndpointAccess) -> EpisodeResult:
        assert self._code.function is not None
        episode = Episode(self._call_worker, seed, row, messages, self._state, access)
        return EpisodeResult.of(await self._code.function(episode))

    async def call_async_tool(self, name: str, keywords: dict[str, Any]) -> ToolResult:
        tool = self._code.tools[name]
        supplied = {"episode_state": self._state} if "episode_state" in tool.supplied else {}
        return ToolResult(as_text(await tool.function(**keywords | supplied)))

    async def call_other_tool(self, name: str, arguments: dict[str, Any]) -> ToolResult:
        """A method of its environment, or a tool of an MCP server."""
        if self._environment and name in self._environment.tools:
            return await self._environment.call_tool(name, arguments)
        text, failed = await self._code.servers.call(name, arguments)
        return ToolResult.failure(text) if failed else ToolResult(text)

    async def read_state(self) -> bytes:
        return bytes(cloudpickle.dumps(self._state))

    async def write_state(self, pickled: bytes) -> None:
        state = cloudpickle.loads(pickled)
        self._state.clear()
        self._state.update(state)

    async def reset(self, environment: str, row: dict[str, Any]) -> tuple[str, list[str]]:
        """Returns the first observation, and the names of the environment's tools."""
        self._environment = await self._code.environments.take(environment)
        observation = await self._environment.call("reset", row)
        if isinstance(observation, list) and any(part.get("type") != "text" for part in observation):
            raise TypeError("reset returned an image; an environment's observations can only be text")
        text = message_text({"content": observation if isinstance(observation, list | None) else as_text(observation)})
        return text, list(self._environment.tools)

    async def finish(self, with_snapshot: bool) -> tuple[EpisodeResult, bytes | None]:
        """The environment's own reward, and a copy of it for the other rewards."""
        assert self._environment is not None
        environment = self._environment
        outcome = EpisodeResult.of(await environment.call("get_reward", {}) if environment.has_reward else None)
        snapshot = environment.snapshot() if with_snapshot else None
        self._code.environments.put_back(environment)
        return outcome, snapshot
