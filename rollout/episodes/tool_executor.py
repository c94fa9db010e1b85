"""Runs tool calls. An outage is waited out, and whatever else goes wrong with one becomes its result."""

import asyncio
import inspect
import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import cloudpickle

from groupwise.chat.calls import ToolCall
from groupwise.chat.tools import Tool, load_tools
from groupwise.config.functions import Function
from groupwise.config.schema import Config
from groupwise.errors import RunError
from groupwise.rollout.episodes.handle import EpisodeHandle, OutOfTimeError
from groupwise.rollout.episodes.host import HostLostError
from groupwise.rollout.episodes.results import ToolResult, as_text
from groupwise.runtime.outages import Outage
from groupwise.runtime.pool import ProcessEndedError, ProcessPool
from groupwise.runtime.retrying import Attempt, Retrier
from groupwise.runtime.rpc import Server
from groupwise.runtime.usercode import Raised


class ToolServer(Server):
    """The tools that are plain functions, in a process of the pool."""

    def __init__(self, settings: Sequence[Function]) -> None:
        self._tools = load_tools(settings)

    def call(self, name: str, keywords: dict[str, Any], state: bytes | None) -> tuple[str, bytes]:
        """The result's text, and the episode's state as the tool left it."""
        keywords |= {"episode_state": cloudpickle.loads(state)} if state else {}
        returned = self._tools[name].function(**keywords)
        returned = asyncio.run(returned) if inspect.iscoroutine(returned) else returned
        return as_text(returned), cloudpickle.dumps(keywords.get("episode_state"))


def _outage_of(call: ToolCall, outage: Outage | None) -> Outage | None:
    """A host that the model chose, as for a tool that fetches pages, is no service of the run's."""
    if outage is None or outage.is_named_in(arguments := str(call.arguments)):
        return None
    # By a redirect, or where the error does not say which host it was.
    may_be_chosen = "://" in arguments if outage.hosts else outage.kind == "down"
    return replace(outage, kind="doubtful") if may_be_chosen else outage


class ToolExecutor:
    """Runs tool calls: plain functions in a pool of processes, and all others in the episode's host."""

    def __init__(self, config: Config) -> None:
        self._tools = load_tools(config.tools)
        self._timeout = config.episode.tool_timeout
        self._pool = ProcessPool(config.episode.processes, ToolServer, config.tools)
        self._patience = 60 * config.recovery.outage_minutes
        self.retriers: dict[str, Retrier] = {}

    @property
    def needs_host(self) -> bool:
        return any(tool.is_async or "episode_state" in tool.supplied for tool in self._tools.values())

    def has_state(self, name: str, methods: Sequence[str]) -> bool:
        """Whether the tool may change its episode's state. `methods` are those of the episode's environment."""
        return name in methods or (name in self._tools and "episode_state" in self._tools[name].supplied)

    async def run(
        self, call: ToolCall, offered: Sequence[str], methods: Sequence[str], row: dict[str, Any], handle: EpisodeHandle
    ) -> ToolResult:
        """Only a tool with state returns an outage, since its whole episode has to be played again."""
        if call.problem:
            return ToolResult.failure(call.problem)
        if call.name not in offered:
            return ToolResult.failure(f"there is no tool {call.name}; choose from {', '.join(offered)}")
        if self.has_state(call.name, methods):
            return await self._try(call, row, handle)
        tries = itertools.count()

        async def send(request: tuple[ToolCall, dict[str, Any]]) -> Attempt[ToolResult]:
            handle.is_in_outage = next(tries) > 0
            result = await self._try(*request, handle)
            handle.is_in_outage = True
            return Attempt(replace(result, outage=None), result.outage, result.failed)

        if call.name not in self.retriers:
            self.retriers[call.name] = Retrier(f"tool {call.name}", self._patience)
        handle.is_in_outage = True
        try:
            return await self.retriers[call.name].call(send, (call, row))
        finally:
            handle.is_in_outage = False

    async def _try(self, call: ToolCall, row: dict[str, Any], handle: EpisodeHandle) -> ToolResult:
        try:
            outcome = await self._run(call, row, handle)
        except (TimeoutError, OutOfTimeError):
            return ToolResult.failure(f"{call.name} gave no answer within {self._timeout:g} s")
        except ProcessEndedError as error:
            return ToolResult.failure(f"{call.name} {error}")
        except (HostLostError, RunError):
            raise
        except Exception as error:  # a tool that no longer loads, or arguments that cannot be pickled
            return ToolResult.failure(f"{call.name} could not be run: {type(error).__name__}: {error}")
        if isinstance(outcome, Raised):
            return ToolResult.failure(outcome.summary, _outage_of(call, outcome.outage))
        return outcome

    async def _run(self, call: ToolCall, row: dict[str, Any], handle: EpisodeHandle) -> ToolResult | Raised:
        if (tool := self._tools.get(call.name)) is None:
            return await self._in_host(handle, "call_other_tool", call.name, call.arguments)
        try:
            keywords = tool.keywords(call.arguments) | ({"episode_row": row} if "episode_row" in tool.supplied else {})
        except ValueError as error:
            return ToolResult.failure(f"wrong arguments for {tool.name}. {error}")
        if not tool.is_async:
            return await self._in_process(tool, keywords, handle)
        return await self._in_host(handle, "call_async_tool", tool.name, keywords)

    async def _in_host(self, handle: EpisodeHandle, *call: Any) -> ToolResult | Raised:
        outcome: ToolResult | Raised = await handle.within(self._timeout, handle.call(*call))
        return outcome

    async def _in_process(self, tool: Tool, keywords: dict[str, Any], handle: EpisodeHandle) -> ToolResult | Raised:
        state = await handle.call("read_state") if "episode_state" in tool.supplied else None
        if isinstance(state, Raised):
            return state
        call = (ToolServer.call, tool.name, keywords, state)
        outcome = await self._pool.call(*call, timeout=self._timeout, while_queued=handle.off_the_clock)
        if isinstance(outcome, Raised):
            return outcome
        if state:
            await handle.call("write_state", outcome[1])
        return ToolResult(outcome[0])

    def close(self) -> None:
        self._pool.close()
