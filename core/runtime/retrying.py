"""The one way in which rewards, tools, episodes and teachers wait for a service that is away."""

import asyncio
import itertools
import math
import random
import time
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from groupwise.errors import RunError
from groupwise.runtime.outages import Outage

R = TypeVar("R")
T = TypeVar("T")
LONGEST_PAUSE = 30.0
_PLAIN_TRIES = 2  # of a call with a doubtful error, before earlier calls are repeated to find who is at fault
_STRIKES = 3
_TICK = 0.05


@dataclass(frozen=True)
class Attempt(Generic[T]):
    """The result of one try of a call. With an outage, `result` is used only if the call itself is at fault."""

    result: T
    outage: Outage | None = None
    is_inconclusive: bool = False  # it shows nothing about the service, as when it has failed for another cause


def backoff(first: float, retry: int) -> float:
    return min(first * 2.0 ** min(retry, 20) * random.uniform(1, 1.5), LONGEST_PAUSE)


class Retrier:
    """Repeats the calls of one service until it is back. Meanwhile they queue, and one goes through after each pause.

    `patience` is in seconds. After it every call raises `RunError`, so the run fails with no prompt lost.
    """

    def __init__(self, name: str, patience: float, first_pause: float = 0.5) -> None:
        self._name, self._patience, self._first_pause = name, patience, max(first_pause, _TICK)
        self._queue = asyncio.Lock()
        self._answered: deque[Any] = deque(maxlen=_STRIKES)  # the latest requests that succeeded
        self._problem = ""
        self._waiting = self._probes = 0
        self._down_until = math.inf  # when patience ends; finite only while the service is away
        self._next_probe = self._asked_until = 0.0
        self._given_up: RunError | None = None

    @property
    def waiting_for(self) -> str | None:
        return f"{self._name}, which {self._problem}" if self._waiting else None

    def _check(self, deadline: float) -> None:
        if self._given_up is None and time.monotonic() >= deadline:
            minutes = f"{self._patience / 60:g} minutes (recovery.outage_minutes)"
            self._given_up = RunError(f"{self._name} {self._problem}, and was not back within {minutes}")
        if self._given_up:
            raise self._given_up

    async def _take_turn(self) -> None:
        async with self._queue:
            self._check(math.inf)
            while time.monotonic() < max(self._next_probe, self._asked_until):
                if time.monotonic() >= self._down_until > self._asked_until:
                    return  # one last try
                self._check(self._down_until)
                await asyncio.sleep(_TICK)
            if self._down_until < math.inf:
                self._probes += 1
                self._next_probe = time.monotonic() + backoff(self._first_pause, self._probes)

    def _open_up(self) -> None:
        self._down_until, self._next_probe, self._probes = math.inf, 0.0, 0

    def _note(self, attempt: Attempt[Any], *, is_certain: bool) -> None:
        now = time.monotonic()
        if attempt.outage:
            self._problem = attempt.outage.problem
            self._asked_until = max(self._asked_until, now + min(attempt.outage.pause, self._patience))
            if is_certain and self._down_until == math.inf:
                self._down_until, self._next_probe = now + self._patience, now + self._first_pause
        elif not attempt.is_inconclusive:
            self._open_up()
        else:
            self._next_probe = 0.0

    async def call(self, send: Callable[[R], Awaitable[Attempt[T]]], request: R) -> T:
        """A call is itself at fault if it keeps failing right after calls that succeeded before succeed again."""
        deadline, strikes, doubts, is_waiting = math.inf, 0, 0, False
        try:
            for retry in itertools.count():
                await self._take_turn()
                is_up = False
                if doubts >= _PLAIN_TRIES and self._answered:
                    control = await send(self._answered[retry % len(self._answered)])
                    self._note(control, is_certain=True)
                    is_up = not (control.outage or control.is_inconclusive)
                attempt = await send(request)
                is_doubtful = bool(attempt.outage and attempt.outage.kind == "doubtful")
                self._note(attempt, is_certain=not is_doubtful)
                doubts, strikes = (doubts + 1, strikes + 1 if is_up else 0) if is_doubtful else (0, 0)
                if attempt.outage is None or strikes == _STRIKES:
                    break
                if not is_waiting:
                    is_waiting, deadline = True, time.monotonic() + self._patience
                    self._waiting += 1
                if not strikes:
                    self._check(min(deadline, self._down_until))
                    pause = backoff(self._first_pause, retry if is_doubtful else min(retry, 3))
                    await asyncio.sleep(min(pause, deadline - time.monotonic()))
        finally:
            self._waiting -= is_waiting
            if not self._waiting:
                self._open_up()
        if not (attempt.outage or attempt.is_inconclusive):
            self._answered.append(request)
        return attempt.result
