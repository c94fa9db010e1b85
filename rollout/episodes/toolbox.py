"""Runs tool calls. Whatever goes wrong with one becomes its result."""

import asyncio
import contextlib
import functools
import inspect
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass
from typing import Any

import cloudpickle
from pebble import ProcessExpired, ProcessPool
from pydantic_core import to_json

from groupwise.config.functions import Function
from groupwise.config.schema import Config
from groupwise.conversation.calls import ToolCall
from groupwise.conversation.tools import Tool, load_tools
from groupwise.rollout.episodes.user_loop import Raised, UserLoop
from groupwise.usercode import killable_pool, user_traceback

_loaded: dict[str, Tool] = {}  # in each process of the pool


@dataclass(frozen=True)
class Result:
    text: str
    failed: bool = False


def _failure(problem: str) -> Result:
    return Result(f"Error: {problem}", failed=True)


def _text(returned: Any) -> str:
    return returned if isinstance(returned, str) else to_json(returned, fallback=str, bytes_mode="base64").decode()


def _load(settings: Sequence[Function]) -> None:
    _loaded.update(load_tools(settings))


def _call_in_process(name: str, pickled: bytes) -> tuple[str, bytes] | Raised:
    """The text, and the episode's state as the tool left it."""
    try:
        keywords = cloudpickle.loads(pickled)
        returned = _loaded[name].function(**keywords)
        returned = asyncio.run(returned) if inspect.iscoroutine(returned) else returned
        return _text(returned), cloudpickle.dumps(keywords.get("episode_state"))
    except BaseException:
        return Raised(user_traceback())


class Toolbox:
    """Plain functions run in processes that can be killed, and coroutines on a loop apart from the episodes'."""

    def __init__(self, config: Config) -> None:
        self._tools = load_tools(config.tools)
        self._timeout, self._user_loop = config.episode.tool_timeout, UserLoop()
        self._slots = asyncio.Semaphore(config.episode.processes)
        self._new_pool = functools.partial(
            killable_pool, config.episode.processes, functools.partial(_load, config.tools)
        )
        self._pool: ProcessPool | None = None

    async def run(
        self, call: ToolCall, supplied: dict[str, Any], queueing: Callable[[], contextlib.AbstractContextManager[None]]
    ) -> Result:
        """`queueing` is entered for the wait for a process, which counts against no time limit."""
        if call.problem:
            return _failure(call.problem)
        if (tool := self._tools.get(call.name)) is None:
            return _failure(f"there is no tool {call.name}; choose from {', '.join(self._tools)}")
        try:
            keywords = tool.keywords(call.arguments) | {name: supplied[name] for name in tool.supplied}
        except ValueError as error:
            return _failure(f"wrong arguments for {tool.name}. {error}")
        try:
            if tool.is_async:
                outcome = await self._on_loop(tool, keywords)
            else:
                async with self._process(queueing):
                    outcome = await self._in_process(tool, keywords)
        except TimeoutError:
            return _failure(f"{tool.name} gave no answer within {self._timeout:g} s")
        except ProcessExpired as error:
            return _failure(f"{tool.name} ended its process (exit code {error.exitcode})")
        except Exception as error:  # a broken pool, or a state that cannot be pickled
            return _failure(f"{tool.name} could not be run: {type(error).__name__}: {error}")
        return _failure(outcome.summary) if isinstance(outcome, Raised) else Result(outcome)

    @contextlib.asynccontextmanager
    async def _process(self, queueing: Callable[[], contextlib.AbstractContextManager[None]]) -> AsyncIterator[None]:
        with queueing():
            await self._slots.acquire()
        try:
            yield
        finally:
            self._slots.release()

    async def _on_loop(self, tool: Tool, keywords: dict[str, Any]) -> Any:
        async def call() -> str:
            return _text(await tool.function(**keywords))

        try:
            return await asyncio.wait_for(self._user_loop.run(call), self._timeout)
        except TimeoutError:
            await self._user_loop.replace_if_stuck()
            raise

    async def _in_process(self, tool: Tool, keywords: dict[str, Any]) -> Any:
        if self._pool is None or not self._pool.active:  # pebble gives a pool up when an idle process is killed
            self._pool = self._new_pool()
        job = self._pool.schedule(_call_in_process, [tool.name, cloudpickle.dumps(keywords)], timeout=self._timeout)
        outcome = await asyncio.wrap_future(job)
        if isinstance(outcome, Raised):
            return outcome
        if (state := cloudpickle.loads(outcome[1])) is not None:
            keywords["episode_state"].clear()
            keywords["episode_state"].update(state)
        return outcome[0]

    def close(self) -> None:
        self._user_loop.close()
        if self._pool:
            self._pool.stop()
            self._pool.join()
