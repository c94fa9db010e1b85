"""The server that hosts the user's episode functions and `async` tools. `host.py` is the rollout worker's side."""

import asyncio
import contextvars
import ctypes
import functools
import mmap
import signal
from collections.abc import Coroutine, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from groupwise.config.schema import Config
from groupwise.rollout.episodes.hosted_episode import HostedEpisode, UserCode
from groupwise.runtime.rpc import AsyncServer

_TICK = 0.05
_THREADS = 1024  # for `asyncio.to_thread`, in which hundreds of agents may wait for a turn
_episode = contextvars.ContextVar("episode", default=0)


class LoopState(ctypes.Structure):
    """Shared memory, through which the worker sees the host's event loop even while it is blocked."""

    _fields_ = (
        ("iterations", ctypes.c_int64),
        ("running", ctypes.c_int64),  # the episode whose code is on the loop, or 0
        ("to_interrupt", ctypes.c_int64),  # the episode that a signal is meant for
    )

    @classmethod
    def in_file(cls, descriptor: int) -> "LoopState":
        return cls.from_buffer(mmap.mmap(descriptor, ctypes.sizeof(cls)))


class Interrupted(BaseException):
    """Raised in the code of an episode that blocks the loop past its time."""


class _TrackedCoroutine(Coroutine[Any, Any, Any]):
    """A task's coroutine, which shows the worker whose code is running."""

    def __init__(self, inner: Any, state: LoopState) -> None:
        self._inner, self._state = inner, state

    def _step(self, resume: Any, *args: Any) -> Any:
        self._state.iterations += 1
        self._state.running = _episode.get()
        try:
            return resume(*args)
        finally:
            self._state.running = 0

    def send(self, value: Any) -> Any:
        return self._step(self._inner.send, value)

    def throw(self, *error: Any) -> Any:
        return self._step(self._inner.throw, *error)

    def close(self) -> None:
        self._inner.close()

    def __await__(self) -> Generator[Any, Any, Any]:
        return self._inner.__await__()  # type: ignore[no-any-return]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)  # libraries look at its frame


class HostServer(AsyncServer):
    """Runs the user's code for many episodes on one event loop."""

    def __init__(self, config: Config, state_descriptor: int) -> None:
        super().__init__()
        self._code, self._state = UserCode(config), LoopState.in_file(state_descriptor)
        self._episodes: dict[int, HostedEpisode] = {}
        self.loop.set_default_executor(ThreadPoolExecutor(_THREADS))
        self.loop.set_task_factory(
            lambda loop, inner, **options: asyncio.Task(_TrackedCoroutine(inner, self._state), loop=loop, **options)
        )
        signal.signal(signal.SIGUSR1, self._interrupt)
        self._tick()

    def _tick(self) -> None:
        self._state.iterations += 1
        self.loop.call_later(_TICK, self._tick)

    def _interrupt(self, *_: object) -> None:
        if self._state.running == self._state.to_interrupt:
            raise Interrupted

    def _call_worker(self, episode: int, method: str, *args: Any) -> Future[Any]:
        if episode not in self._episodes:
            raise RuntimeError("the episode is over")
        # A turn that the function has stopped waiting for must not be trained on.
        return self.parent.request((episode, method, *args), is_cancellable=method == "turn")

    async def call(self, episode: int, method: str, *args: Any) -> Any:
        _episode.set(episode)
        self._state.running = episode  # this step of the task began before the variable was set
        if episode not in self._episodes:
            self._episodes[episode] = HostedEpisode(self._code, functools.partial(self._call_worker, episode))
        return await getattr(self._episodes[episode], method)(*args)

    async def forget(self, episode: int) -> None:
        self._episodes.pop(episode, None)
