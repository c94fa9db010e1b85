"""Runs many calls of `async` rewards at once, on the event loop of a process that can be killed.

The process takes one short job after another. Each starts the new calls, lets the loop run for a moment and returns
what has finished, so a loop that is stuck shows as a job that times out.
"""

import asyncio
import functools
import itertools
import pickle
import time
from collections.abc import Sequence

from groupwise.chat.toolsets.environment import load_factories
from groupwise.config.episode import EpisodeConfig
from groupwise.config.task import Reward
from groupwise.rewards import functions
from groupwise.rewards.conventions import UserReward
from groupwise.rewards.inputs import RewardResult
from groupwise.runtime.usercode import Raised, killable_pool

_TURN = 0.02  # seconds for which one job runs the loop
_STALL = 0.2  # a job that takes longer was held up by code that does not await

# None means that another call may be to blame, so that it has to be made alone.
Outcome = RewardResult | Raised | None
_Call = tuple[int, str, bytes, float]  # its key, the reward's label, the pickled sample, and the timeout


class _Loop:
    """The side of the rewards' process."""

    def __init__(self, rewards: Sequence[Reward]) -> None:
        self._rewards = {reward.label: functions.load(reward) for reward in rewards}
        self._runner = asyncio.Runner()
        self._open: dict[asyncio.Task[Outcome], int] = {}
        self._stalled = 0.0

    async def _call(self, label: str, sample: bytes, timeout: float) -> Outcome:
        reward, stalled = self._rewards[label], self._stalled
        assert isinstance(reward, UserReward)
        try:
            async with asyncio.timeout(timeout) as clock:
                return await reward.awaited(pickle.loads(sample))
        except BaseException:
            if not clock.expired():
                return Raised.now()
        await asyncio.sleep(2 * _TURN)  # until this job's own stall has been counted
        was_held_up = self._stalled - stalled > timeout / 10
        return None if was_held_up else Raised(f"gave no answer within its timeout of {timeout:g} s")

    async def _turn(self, calls: list[_Call]) -> dict[int, Outcome]:
        for key, label, sample, timeout in calls:
            self._open[asyncio.create_task(self._call(label, sample, timeout))] = key
        done, _ = await asyncio.wait(self._open, timeout=_TURN) if self._open else (set(), None)
        return {self._open.pop(task): None if task.cancelled() else task.result() for task in done}

    def turn(self, calls: list[_Call]) -> dict[int, Outcome]:
        started = time.monotonic()
        finished = self._runner.run(self._turn(calls))
        self._stalled += max(time.monotonic() - started - _STALL, 0)
        return finished


_loops: list[_Loop] = []  # in the rewards' process, the one that it has


def _load(rewards: Sequence[Reward], episodes: EpisodeConfig) -> None:
    load_factories(episodes)
    _loops.append(_Loop(rewards))


def _turn(calls: list[_Call]) -> dict[int, Outcome]:
    return _loops[0].turn(calls)


class ConcurrentCalls:
    def __init__(self, rewards: Sequence[Reward], episodes: EpisodeConfig) -> None:
        self._process = killable_pool(1, functools.partial(_load, rewards, episodes))
        self._keys = itertools.count()
        self._unsent: list[_Call] = []
        self._open: dict[int, tuple[asyncio.Future[Outcome], float]] = {}
        self._pump: asyncio.Task[None] | None = None

    def __len__(self) -> int:
        return len(self._open)

    async def start(self) -> None:
        await asyncio.wrap_future(self._process.schedule(_turn, [[]]))

    async def call(self, label: str, sample: bytes, timeout: float) -> Outcome:
        key, outcome = next(self._keys), asyncio.get_running_loop().create_future()
        self._open[key] = outcome, timeout
        self._unsent.append((key, label, sample, timeout))
        if self._pump is None or self._pump.done():
            self._pump = asyncio.create_task(self._keep_turning())
        result: Outcome = await asyncio.shield(outcome)
        return result

    async def _keep_turning(self) -> None:
        while self._open:
            calls, self._unsent = self._unsent, []
            sent, patience = list(self._open), max(timeout for _, timeout in self._open.values())
            try:
                finished = await asyncio.wrap_future(self._process.schedule(_turn, [calls], timeout=patience + _STALL))
            except (Exception, SystemExit):  # it was stuck, or a call ended it
                finished = dict.fromkeys(sent)
            for key in finished.keys() & self._open.keys():
                self._open.pop(key)[0].set_result(finished[key])

    def close(self) -> None:
        self._process.stop()
        self._process.join()
