"""Runs tool calls. An outage is waited out, and whatever else goes wrong with one becomes its result."""

import asyncio
import functools
import inspect
import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import cloudpickle
from pebble import ProcessExpired, ProcessPool

from groupwise.chat.calls import ToolCall
from groupwise.chat.tools import Tool, load_tools
from groupwise.config.functions import Function
from groupwise.config.schema import Config
from groupwise.errors import RunError
from groupwise.rollout.episodes.clock import OutOfTimeError
from groupwise.rollout.episodes.host import HostLostError
from groupwise.rollout.episodes.results import Result, as_text
from groupwise.rollout.episodes.stay import Stay
from groupwise.runtime.outages import Outage
from groupwise.runtime.retrying import Attempt, Retrier
from groupwise.runtime.usercode import Raised, killable_pool

_loaded: dict[str, Tool] = {}  # in each process of the pool


def _load(settings: Sequence[Function]) -> None:
    _loaded.update(load_tools(settings))


def _call_in_process(name: str, pickled: bytes, state: bytes | None) -> tuple[str, bytes] | Raised:
    """The text, and the episode's state as the tool left it."""
    try:
        keywords = cloudpickle.loads(pickled) | ({"episode_state": cloudpickle.loads(state)} if state else {})
        returned = _loaded[name].function(**keywords)
        returned = asyncio.run(returned) if inspect.iscoroutine(returned) else returned
        return as_text(returned), cloudpickle.dumps(keywords.get("episode_state"))
    except BaseException:
        return Raised.now()


def _outage_of(call: ToolCall, outage: Outage | None) -> Outage | None:
    """A host that the model chose, as for a tool that fetches pages, is no service of the run's."""
    if outage is None or outage.is_named_in(arguments := str(call.arguments)):
        return None
    # By a redirect, or where the error does not say which host it was.
    may_be_chosen = "://" in arguments if outage.hosts else outage.kind == "down"
    return replace(outage, kind="doubtful") if may_be_chosen else outage


class Toolbox:
    """Plain functions run in a pool of processes that can be killed, and all else in the episode's host."""

    def __init__(self, config: Config) -> None:
        self._tools = load_tools(config.tools)
        self._timeout = config.episode.tool_timeout
        self._slots = asyncio.Semaphore(config.episode.processes)
        self._new_pool = functools.partial(
            killable_pool, config.episode.processes, functools.partial(_load, config.tools)
        )
        self._pool: ProcessPool | None = None
        self._patience = 60 * config.recovery.outage_minutes
        self.retriers: dict[str, Retrier] = {}

    @property
    def needs_host(self) -> bool:
        return any(tool.is_async or "episode_state" in tool.supplied for tool in self._tools.values())

    def has_state(self, name: str, methods: Sequence[str]) -> bool:
        """Whether the tool may change its episode's state. `methods` are those of the episode's environment."""
        return name in methods or (name in self._tools and "episode_state" in self._tools[name].supplied)

    async def run(
        self, call: ToolCall, offered: Sequence[str], methods: Sequence[str], row: dict[str, Any], stay: Stay
    ) -> Result:
        """Only a tool with state returns an outage, since its whole episode has to be played again."""
        if call.problem:
            return Result.failure(call.problem)
        if call.name not in offered:
            return Result.failure(f"there is no tool {call.name}; choose from {', '.join(offered)}")
        if self.has_state(call.name, methods):
            return await self._try(call, row, stay)
        tries = itertools.count()

        async def send(request: tuple[ToolCall, dict[str, Any]]) -> Attempt[Result]:
            stay.is_held = next(tries) > 0
            result = await self._try(*request, stay)
            stay.is_held = True
            return Attempt(replace(result, outage=None), result.outage, result.failed)

        if call.name not in self.retriers:
            self.retriers[call.name] = Retrier(f"tool {call.name}", self._patience)
        stay.is_held = True
        try:
            return await self.retriers[call.name].call(send, (call, row))
        finally:
            stay.is_held = False

    async def _try(self, call: ToolCall, row: dict[str, Any], stay: Stay) -> Result:
        try:
            outcome = await self._run(call, row, stay)
        except (TimeoutError, OutOfTimeError):
            return Result.failure(f"{call.name} gave no answer within {self._timeout:g} s")
        except ProcessExpired as error:
            return Result.failure(f"{call.name} ended its process (exit code {error.exitcode})")
        except (HostLostError, RunError):
            raise
        except Exception as error:  # a broken pool, or arguments that cannot be pickled
            return Result.failure(f"{call.name} could not be run: {type(error).__name__}: {error}")
        if isinstance(outcome, Raised):
            return Result.failure(outcome.summary, _outage_of(call, outcome.outage))
        return outcome

    async def _run(self, call: ToolCall, row: dict[str, Any], stay: Stay) -> Result | Raised:
        if (tool := self._tools.get(call.name)) is None:
            return await self._in_host(stay, "call_other_tool", call.name, call.arguments)
        try:
            keywords = tool.keywords(call.arguments) | ({"episode_row": row} if "episode_row" in tool.supplied else {})
        except ValueError as error:
            return Result.failure(f"wrong arguments for {tool.name}. {error}")
        if not tool.is_async:
            return await self._in_process(tool, keywords, stay)
        return await self._in_host(stay, "call_async_tool", tool.name, keywords)

    async def _in_host(self, stay: Stay, *call: Any) -> Result | Raised:
        outcome: Result | Raised = await stay.within(self._timeout, stay.call(*call))
        return outcome

    async def _in_process(self, tool: Tool, keywords: dict[str, Any], stay: Stay) -> Result | Raised:
        state = await stay.call("read_state") if "episode_state" in tool.supplied else None
        if isinstance(state, Raised):
            return state
        with stay.off_the_clock():
            await self._slots.acquire()
        try:
            if self._pool is None or not self._pool.active:  # pebble gives a pool up when an idle process is killed
                self._pool = self._new_pool()
            arguments = [tool.name, cloudpickle.dumps(keywords), state]
            outcome = await asyncio.wrap_future(self._pool.schedule(_call_in_process, arguments, timeout=self._timeout))
        finally:
            self._slots.release()
        if isinstance(outcome, Raised):
            return outcome
        if state:
            await stay.call("write_state", outcome[1])
        return Result(outcome[0])

    def close(self) -> None:
        if self._pool:
            self._pool.stop()
            self._pool.join()
