"""One episode's use of a host, which begins with its first call there, and the clock that it runs on."""

import contextlib
import itertools
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, TypeVar

from groupwise.rollout.episodes.clock import OutOfTimeError, within
from groupwise.rollout.episodes.host import Host, Hosts, Serve

T = TypeVar("T")
_numbers = itertools.count(1)


class Stay:
    def __init__(self, hosts: Hosts, serve: Serve) -> None:
        self._hosts, self._serve = hosts, serve
        self.number = next(_numbers)
        self._host: Host | None = None
        self._queueing, self._overran = 0, False
        self.is_held = False  # by a tool's outage, which stops the episode's clock but not that of each try

    async def call(self, method: str, *args: Any) -> Any:
        """The result of one of `Guest`'s methods, or `Raised`."""
        self._host = self._host or self._hosts.admit(self.number, self._serve)
        return await self._host.call(self.number, method, *args)

    @contextlib.contextmanager
    def off_the_clock(self) -> Iterator[None]:
        """How busy the worker is must not decide which episodes run out of time."""
        self._queueing += 1
        try:
            yield
        finally:
            self._queueing -= 1

    async def within(self, seconds: float, work: Awaitable[T], is_waiting: Callable[[], bool] = bool) -> T:
        """Raises `OutOfTimeError`, once any code of the episode's that blocks its host has been stopped."""

        def is_excused() -> bool:
            if self._host and (blocker := self._host.blocker()) is not None:
                return blocker != self.number
            return bool(self._queueing) or is_waiting()

        try:
            return await within(seconds, work, is_excused)
        except OutOfTimeError:
            if self._host:
                await self._host.interrupt(self.number)
                self._overran |= await self._host.has_busy_thread()
            raise

    def end(self, *, overran: bool) -> None:
        if self._host:
            self._hosts.release(self._host, self.number, overran=overran or self._overran)
