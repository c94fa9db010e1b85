"""Instances of the user's environments, in the host process. Each is made once and reset for many episodes."""

import asyncio
import contextlib
import functools
import inspect
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import cloudpickle

from groupwise.chat.tools import Tool
from groupwise.chat.toolsets.environment import load_factories, tools_of
from groupwise.config.episode import EpisodeConfig
from groupwise.rollout.episodes.results import ToolResult, as_text
from groupwise.runtime.usercode import keywords_of


class EnvironmentInstance:
    """One environment object. Its plain methods run on the thread that made it, so that they may block."""

    def __init__(self, name: str, environment: Any, thread: ThreadPoolExecutor) -> None:
        self.name, self._environment, self._thread = name, environment, thread
        kind: Any = type(environment)
        self.tools: dict[str, Tool] = tools_of(kind)
        self.has_reward = hasattr(environment, "get_reward")
        self.is_reusable = True  # false once a call has been abandoned, which may still be running

    async def call(self, method: str, keywords: dict[str, Any]) -> Any:
        function = getattr(self._environment, method)
        call = functools.partial(function, **keywords_of(function, keywords))
        try:
            if inspect.iscoroutinefunction(function):
                return await call()
            return await asyncio.wrap_future(self._thread.submit(call))
        except asyncio.CancelledError:
            self.is_reusable = False
            raise

    async def call_tool(self, name: str, arguments: dict[str, Any]) -> ToolResult:
        try:
            keywords = self.tools[name].keywords(arguments)
        except ValueError as error:
            return ToolResult.failure(f"wrong arguments for {name}. {error}")
        return ToolResult(as_text(await self.call(name, keywords)))

    def snapshot(self) -> bytes:
        """A copy without the attributes that cannot be pickled, such as connections."""
        with contextlib.suppress(Exception):
            return bytes(cloudpickle.dumps(self._environment))
        copy = object.__new__(type(self._environment))
        for name, value in vars(self._environment).items():
            with contextlib.suppress(Exception):
                cloudpickle.dumps(value)
                vars(copy)[name] = value
        return bytes(cloudpickle.dumps(copy))


class EnvironmentPool:
    """Makes instances of the user's environments, and keeps idle ones for later episodes."""

    def __init__(self, settings: EpisodeConfig) -> None:
        self._factories = load_factories(settings)
        self._idle: dict[str, list[EnvironmentInstance]] = defaultdict(list)

    async def take(self, name: str) -> EnvironmentInstance:
        if self._idle[name]:
            return self._idle[name].pop()
        thread = ThreadPoolExecutor(1)
        return EnvironmentInstance(name, await asyncio.wrap_future(thread.submit(self._factories[name])), thread)

    def put_back(self, instance: EnvironmentInstance) -> None:
        if instance.is_reusable:
            self._idle[instance.name].append(instance)
