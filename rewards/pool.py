"""Runs reward functions in processes that can be killed, and finds the completion that breaks one."""

import asyncio
import contextlib
import functools
import pickle
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pebble import ProcessExpired

from groupwise.chat.toolsets.environment import load_factories
from groupwise.config.episode import EpisodeConfig
from groupwise.config.task import Reward, Scoring
from groupwise.errors import InputError
from groupwise.rewards import functions
from groupwise.rewards.concurrent import ConcurrentCalls
from groupwise.rewards.conventions import UserReward
from groupwise.rewards.inputs import RewardResult, Sample
from groupwise.runtime.retrying import Attempt, Retrier
from groupwise.runtime.usercode import Raised, killable_pool

# In each process of the pool: the loaded rewards, or why one could not be loaded.
_loaded: dict[str, functions.RewardFunction | InputError] = {}


def _load(rewards: Sequence[Reward], episodes: EpisodeConfig) -> None:
    with contextlib.suppress(InputError):  # the samplers report it
        load_factories(episodes)  # so that their instances can be unpickled
    for reward in rewards:
        try:
            _loaded[reward.label] = functions.load(reward)
        except InputError as error:
            _loaded[reward.label] = error


def _confirm_loaded() -> list[str]:
    """Returns the labels of the `async` ones."""
    for function in _loaded.values():
        if isinstance(function, InputError):
            raise InputError(str(function))
    return [label for label, function in _loaded.items() if isinstance(function, UserReward) and function.is_async]


def _call(label: str, sample: bytes) -> RewardResult | Raised:
    function = _loaded[label]
    if isinstance(function, InputError):
        return Raised(str(function))
    try:
        return function(pickle.loads(sample))
    except BaseException:
        return Raised.now()


class RewardPool:
    def __init__(self, rewards: Sequence[Reward], settings: Scoring, episodes: EpisodeConfig, patience: float) -> None:
        self._episodes = episodes
        self._rewards, self._processes = rewards, settings.processes
        self._pool = killable_pool(settings.processes, functools.partial(_load, rewards, episodes))
        self._async_labels: list[str] = []
        self._shared: list[ConcurrentCalls] = []
        self._slots = asyncio.Semaphore(settings.concurrency)
        self.retriers = {reward.label: Retrier(f"reward {reward.label}", patience) for reward in rewards}
        self.attempts = 0

    async def start(self) -> None:
        try:
            self._async_labels = await asyncio.wrap_future(self._pool.schedule(_confirm_loaded))
            if waiting := [reward for reward in self._rewards if reward.label in self._async_labels]:
                self._shared = [ConcurrentCalls(waiting, self._episodes) for _ in range(self._processes)]
                await asyncio.gather(*(each.start() for each in self._shared))
        except (ProcessExpired, RuntimeError) as error:
            raise InputError(f"a reward's process ended while the rewards were being loaded: {error}") from None

    async def _run(self, label: str, sample: Sample, timeout: float, crowded: set[str]) -> RewardResult | Raised:
        """The clock starts when a process takes the job, not while it waits for one.

        `crowded` is a group's own: once a call of its has been caught in a stuck loop, its others each get a process.
        """
        try:
            pickled = pickle.dumps(sample)  # here, because a failure in the pool's own thread would never be answered
            if label in self._async_labels and label not in crowded:
                async with self._slots:
                    if (shared := await min(self._shared, key=len).call(label, pickled, timeout)) is not None:
                        return shared
                crowded.add(label)
            result: RewardResult | Raised = await asyncio.wrap_future(
                self._pool.schedule(_call, [label, pickled], timeout=timeout)
            )
        except TimeoutError:
            return Raised(f"gave no answer within its timeout of {timeout:g} s")
        except ProcessExpired as error:
            return Raised(f"ended its process (exit code {error.exitcode})")
        except (pickle.PicklingError, RecursionError, TypeError, AttributeError) as error:
            return Raised(f"could not be sent the row: {error}")
        finally:
            self.attempts += 1
        return result

    async def _attempt(self, label: str, sample: Sample, timeout: float, crowded: set[str]) -> RewardResult | str:
        """Waits out any outage. Text says why the call failed."""

        async def send(sample: Sample) -> Attempt[RewardResult | str]:
            if isinstance(result := await self._run(label, sample, timeout, crowded), RewardResult):
                return Attempt(result)
            outage = result.outage and result.outage.given("\n".join(sample.texts))
            return Attempt(result.traceback, outage, is_moot=True)

        return await self.retriers[label].call(send, sample)

    async def score(self, label: str, sample: Sample, timeout: float) -> RewardResult:
        """If the whole group fails, each completion is tried alone, so that one does not cost its siblings."""
        count = len(sample.completions)
        attempt = functools.partial(self._attempt, label, timeout=timeout, crowded=set())
        whole = await attempt(sample)
        if isinstance(whole, RewardResult):
            return whole
        if count == 1:
            return RewardResult.failed(1, whole)

        alone = await asyncio.gather(*(attempt(sample.select([index])) for index in range(count)))
        errors = {index: each for index, each in enumerate(alone) if isinstance(each, str)}
        sound = [index for index in range(count) if index not in errors]
        # A reward may compare completions with each other, so the scores of single ones are never used.
        again = await attempt(sample.select(sound)) if sound else whole
        if isinstance(again, str):
            return RewardResult([None] * count, errors | dict.fromkeys(sound, again))

        def spread(values: list[Any]) -> list[Any]:
            placed = dict(zip(sound, values, strict=True))
            return [placed.get(index) for index in range(count)]

        errors |= {sound[position]: message for position, message in again.errors.items()}
        extras = {column: spread(values) for column, values in again.extras.items()}
        return replace(again, values=spread(again.values), errors=errors, extras=extras)

    def close(self) -> None:
        for each in self._shared:
            each.close()
        self._pool.stop()
        self._pool.join()
