"""The program that hosts the user's episode functions and `async` tools. `host.py` is the other side."""

import asyncio
import contextvars
import itertools
import mmap
import os
import signal
import sys
import threading
from collections.abc import Coroutine, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle

from groupwise.config.schema import Config
from groupwise.errors import InputError
from groupwise.rollout.episodes.guest import Guest, UserCode
from groupwise.rollout.episodes.marks import MARKS_BYTES, Marks
from groupwise.runtime.imports import stop_searching_loaded
from groupwise.runtime.usercode import Raised, user_traceback

_TICK = 0.05
_THREADS = 1024  # for `asyncio.to_thread`, in which hundreds of agents may wait for a turn
_episode = contextvars.ContextVar("episode", default=0)


class Interrupted(BaseException):
    """Raised in the code of an episode that blocks the loop past its time."""


class _Marked(Coroutine[Any, Any, Any]):
    """A task's coroutine, which shows the worker whose code is running."""

    def __init__(self, inner: Any, marks: Marks) -> None:
        self._inner, self._marks = inner, marks

    def _step(self, resume: Any, *args: Any) -> Any:
        self._marks.turns += 1
        self._marks.running = _episode.get()
        try:
            return resume(*args)
        finally:
            self._marks.running = 0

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


def _settle(answer: Future[Any], value: Any, problem: str | None) -> None:
    if problem is None:
        answer.set_result(value)
    else:
        answer.set_exception(RuntimeError(problem))


class _Server:
    def __init__(self, connection: Connection, marks: Marks, code: UserCode) -> None:
        self._connection, self._marks, self._code = connection, marks, code
        self._sending, self._tickets = threading.Lock(), itertools.count()
        self._asked: dict[int, tuple[int, Future[Any]]] = {}
        self._jobs: dict[int, asyncio.Task[None]] = {}
        self._guests: dict[int, Guest] = {}
        self._loop = asyncio.new_event_loop()
        self._loop.set_default_executor(ThreadPoolExecutor(_THREADS))
        self._loop.set_task_factory(
            lambda loop, inner, **options: asyncio.Task(_Marked(inner, marks), loop=loop, **options)
        )

    def _send(self, *message: Any) -> None:
        with self._sending:
            self._connection.send(message)

    def _ask(self, episode: int, method: str, *args: Any) -> Future[Any]:
        """From any thread."""
        answer: Future[Any] = Future()
        if episode not in self._guests:
            raise RuntimeError("the episode is over")
        self._asked[ticket := next(self._tickets)] = episode, answer
        self._send("ask", ticket, episode, method, *args)
        if method == "turn":  # one that the function has stopped waiting for must not be trained on
            answer.add_done_callback(lambda _: self._send("abandoned", ticket) if answer.cancelled() else None)
        return answer

    def _listen(self) -> None:
        try:
            while True:
                kind, key, *rest = self._connection.recv()
                if kind != "answer":
                    self._loop.call_soon_threadsafe(getattr(self, f"_{kind}"), key, *rest)
                elif (asked := self._asked.pop(key, None)) and asked[1].set_running_or_notify_cancel():
                    _settle(asked[1], *rest)
        finally:
            os._exit(0)

    def _call(self, job: int, episode: int, method: str, args: bytes) -> None:
        if episode not in self._guests:
            self._guests[episode] = Guest(self._code, lambda *call: self._ask(episode, *call))
        context = contextvars.copy_context()
        context.run(_episode.set, episode)
        self._jobs[job] = self._loop.create_task(self._run(job, self._guests[episode], method, args), context=context)

    async def _run(self, job: int, guest: Guest, method: str, args: bytes) -> None:
        try:
            outcome = await getattr(guest, method)(*cloudpickle.loads(args))
        except BaseException:  # SystemExit would end the loop, and a caller who cancelled is no longer listening
            outcome = Raised.now()
        del self._jobs[job]
        self._send("done", job, outcome)

    def _cancel(self, job: int) -> None:
        if job in self._jobs:
            self._jobs[job].cancel()

    def _forget(self, episode: int) -> None:
        self._guests.pop(episode, None)
        for ticket in [ticket for ticket, (asker, _) in list(self._asked.items()) if asker == episode]:
            if asked := self._asked.pop(ticket, None):
                asked[1].cancel()

    def _tick(self) -> None:
        self._marks.turns += 1
        self._loop.call_later(_TICK, self._tick)

    def _interrupt(self, *_: object) -> None:
        if self._marks.running == self._marks.unwanted:
            raise Interrupted

    def serve(self) -> None:
        signal.signal(signal.SIGUSR1, self._interrupt)
        threading.Thread(target=self._listen, daemon=True).start()
        self._tick()
        self._send("ready", os.getpid())
        while True:
            try:
                self._loop.run_forever()
            except (SystemExit, KeyboardInterrupt):  # from a task that an episode started, which has now ended
                continue


def main() -> None:
    connection, marks = Connection(int(sys.argv[1])), Marks(mmap.mmap(int(sys.argv[2]), MARKS_BYTES))
    os.set_inheritable(connection.fileno(), False)
    try:
        config: Config = cloudpickle.loads(connection.recv())
        code = UserCode(config)
    except Exception as error:
        connection.send(("failed", 0, str(error) if isinstance(error, InputError) else user_traceback()))
    else:
        stop_searching_loaded()
        _Server(connection, marks, code).serve()


if __name__ == "__main__":
    main()
