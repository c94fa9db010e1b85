"""The process in which the user's episode functions and `async` tools run, as the rollout worker sees it.

They share one event loop there. An episode that blocks it is found by a mark in shared memory, so that the others'
clocks stand still meanwhile. It is interrupted when its time is up, and if that fails the process is killed.
"""

import asyncio
import contextlib
import functools
import itertools
import mmap
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import Pipe
from typing import Any

import cloudpickle
import psutil

from groupwise.config.schema import Config
from groupwise.errors import GroupwiseError, RunError
from groupwise.rollout.agents.address import agent_environment, reached_as
from groupwise.rollout.episodes.marks import MARKS_BYTES, Marks
from groupwise.runtime.processes import ProcessTree

_BLOCKED_AFTER = 0.15  # seconds in which the loop has not turned
_TO_OBEY = 1.0  # seconds for an interrupted episode to let go of the loop
_LOADING = -1
_MAX_STRAYS = 64  # processes, beside a few for each open episode

Serve = Callable[..., Awaitable[Any]]  # answers an episode's own calls, given a method's name and its arguments


class HostLostError(GroupwiseError):
    """The process has ended. `culprit` is the episode that was running in it, if any."""

    def __init__(self, message: str, culprit: int) -> None:
        super().__init__(message)
        self.culprit = culprit


class Host:
    def __init__(self, config: Config) -> None:
        self._longest_block = max(config.episode.timeout, config.episode.tool_timeout) + 2 * _TO_OBEY
        self._connection, theirs = Pipe()
        with theirs, open(os.memfd_create("marks"), "r+b") as file:
            file.truncate(MARKS_BYTES)
            self._marks, descriptors = Marks(mmap.mmap(file.fileno(), MARKS_BYTES)), [theirs.fileno(), file.fileno()]
            command = [sys.executable, "-m", "groupwise.rollout.episodes.host_process", *map(str, descriptors)]
            path = os.pathsep.join(map(os.path.abspath, sys.path))
            env = agent_environment(os.environ, reached_as(config.episode.host)) | {"PYTHONPATH": path}
            self._tree = ProcessTree(command, descriptors, env=env, stdout=2)
        self._outbox, self._jobs = ThreadPoolExecutor(1), itertools.count()
        self._waiting: dict[int, asyncio.Future[Any]] = {}
        self._loop: asyncio.AbstractEventLoop | None = None
        self._answering: dict[int, asyncio.Task[None]] = {}
        self._turned = (0, time.monotonic())
        self._pid: int | None = None  # once it has loaded the user's code
        self._counted = time.monotonic()
        self.episodes: dict[int, Serve] = {}
        self.lost: GroupwiseError | None = None
        self._send(cloudpickle.dumps(config))

    def _send(self, message: Any) -> None:
        with contextlib.suppress(RuntimeError):  # it has been closed
            self._outbox.submit(self._connection.send_bytes, pickle.dumps(message))

    def _listen(self, loop: asyncio.AbstractEventLoop) -> None:
        with contextlib.suppress(RuntimeError):  # the worker's loop has ended
            with contextlib.suppress(EOFError, OSError):
                while True:
                    loop.call_soon_threadsafe(self._handle, *self._connection.recv())
            loop.call_soon_threadsafe(self.close, "ended its process")

    def _handle(self, kind: str, key: int, *rest: Any) -> None:
        if kind == "ready":
            self._pid, self._turned = key, (0, time.monotonic())
        elif kind == "failed":
            self.lost = RunError(rest[0])
            self.close()
        elif kind == "done" and (job := self._waiting.get(key)) and not job.done():
            job.set_result(rest[0])
        elif kind == "ask" and rest[0] in self.episodes:
            self._answering[key] = asyncio.create_task(self._answer(key, self.episodes[rest[0]], *rest[1:]))
            self._answering[key].add_done_callback(lambda _: self._answering.pop(key))
        elif kind == "abandoned" and key in self._answering:
            self._answering[key].cancel()

    async def _answer(self, ticket: int, serve: Serve, *call: Any) -> None:
        try:
            self._send(("answer", ticket, await serve(*call), None))
        except Exception as error:
            self._send(("answer", ticket, None, str(error)))

    async def call(self, episode: int, method: str, *args: Any) -> Any:
        """One of `Guest`'s methods. Cancelling this cancels it there."""
        if self.lost:
            raise self.lost
        if self._loop is None:
            self._loop = asyncio.get_running_loop()
            threading.Thread(target=functools.partial(self._listen, self._loop), daemon=True).start()
        job = next(self._jobs)
        self._waiting[job] = self._loop.create_future()
        self._send(("call", job, episode, method, cloudpickle.dumps(args)))
        try:
            return await self._waiting[job]
        except asyncio.CancelledError:
            self._send(("cancel", job))
            raise
        finally:
            del self._waiting[job]

    def blocker(self) -> int | None:
        """The episode whose code keeps the loop from turning, if it is kept; not above 0 if it is no episode's."""
        if self._pid is None:
            return _LOADING
        turns, now = self._marks.turns, time.monotonic()
        if turns != self._turned[0]:
            self._turned = turns, now
        if now - self._turned[1] > self._longest_block:
            self.close("blocked its process")
        return self._marks.running if now - self._turned[1] > _BLOCKED_AFTER else None

    async def interrupt(self, episode: int) -> None:
        """For one that is out of time. Does nothing unless it is blocking the loop."""
        if self._marks.running == episode:
            self.blocker()
            await asyncio.sleep(2 * _BLOCKED_AFTER)
        if self.lost or self._pid is None or self.blocker() != episode:
            return
        self._marks.unwanted, deadline = episode, time.monotonic() + _TO_OBEY
        with contextlib.suppress(ProcessLookupError):
            os.kill(self._pid, signal.SIGUSR1)
        while self.blocker() == episode and not self.lost:
            if time.monotonic() > deadline:
                self.close("could not be interrupted")
            await asyncio.sleep(0.02)

    async def has_busy_thread(self) -> bool:
        """Whether a thread other than the loop's keeps a core busy, which nothing but the process's end stops."""

        def used() -> float:
            with contextlib.suppress(psutil.Error):
                threads = psutil.Process(self._pid).threads() if self._pid else []
                return sum(thread.user_time + thread.system_time for thread in threads if thread.id != self._pid)
            return 0.0

        before = used()
        await asyncio.sleep(0.2)
        return used() - before > 0.04

    def has_strays(self) -> bool:
        """Whether episodes have left many processes behind. A few may be a server or a pool that they share."""
        if self.lost or time.monotonic() - self._counted < 1:
            return False
        self._counted = time.monotonic()
        with contextlib.suppress(psutil.Error):
            children = psutil.Process(self._tree.process.pid).children(recursive=True)
            return len(children) > _MAX_STRAYS + 8 * len(self.episodes)
        return False

    def wait_until_gone(self) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._tree.process.wait(5)

    def forget(self, episode: int) -> None:
        del self.episodes[episode]
        self._send(("forget", episode))

    def close(self, reason: str = "was closed") -> None:
        if self._pid is None and reason != "was closed":
            self.lost = self.lost or RunError("the process for episodes ended while it loaded their code")
        self.lost = self.lost or HostLostError(reason, self._marks.running)
        self._tree.kill()
        self._outbox.shutdown(wait=False, cancel_futures=True)
        for job in self._waiting.values():
            if not job.done() and not job.get_loop().is_closed():
                job.set_exception(self.lost)


class Hosts:
    """The host that takes new episodes, and an earlier one that ends with its last."""

    def __init__(self, config: Config, *, at_once: bool) -> None:
        self._config = config
        self._current = Host(config) if at_once else None
        self._retired: Host | None = None

    def admit(self, episode: int, serve: Serve) -> Host:
        if self._current is None or isinstance(self._current.lost, HostLostError):
            self._current = Host(self._config)
        self._current.episodes[episode] = serve
        return self._current

    def release(self, host: Host, episode: int, *, overran: bool) -> None:
        """An episode that overran may have left a busy thread or a process behind, so its host takes no more."""
        host.forget(episode)
        if host is self._current and self._retired is None and (overran or host.has_strays()):
            self._current, self._retired = None, host
        if host is self._retired and not host.episodes:
            host.close()
            self._retired = None

    def close(self) -> None:
        for host in filter(None, (self._current, self._retired)):
            host.close()
            host.wait_until_gone()
