"""Runs reward functions in processes that can be killed, and finds the completion that breaks one."""

import asyncio
import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pebble import ProcessExpired

from groupwise.config.task import Reward
from groupwise.errors import InputError
from groupwise.rewards import functions
from groupwise.rewards.inputs import RewardResult, Sample
from groupwise.usercode import killable_pool, user_traceback

# In each process of the pool: the loaded rewards, or why one could not be loaded.
_loaded: dict[str, functions.RewardFunction | InputError] = {}


def _load(rewards: Sequence[Reward]) -> None:
    for reward in rewards:
        try:
            _loaded[reward.label] = functions.load(reward)
        except InputError as error:
            _loaded[reward.label] = error


def _confirm_loaded() -> None:
    for function in _loaded.values():
        if isinstance(function, InputError):
            raise InputError(str(function))


def _call(label: str, sample: Sample) -> RewardResult | str:
    function = _loaded[label]
    if isinstance(function, InputError):
        return str(function)
    try:
        return function(sample)
    except BaseException:
        return user_traceback()


class RewardPool:
    def __init__(self, rewards: Sequence[Reward], processes: int) -> None:
        self._pool = killable_pool(processes, functools.partial(_load, rewards))
        self.attempts = 0

    async def start(self) -> None:
        try:
            await asyncio.wrap_future(self._pool.schedule(_confirm_loaded))
        except (ProcessExpired, RuntimeError) as error:
            raise InputError(f"a reward's process ended while the rewards were being loaded: {error}") from None

    async def _attempt(self, label: str, sample: Sample, timeout: float) -> RewardResult | str:
        """The clock starts when a process takes the job, not while it waits for one."""
        try:
            result: RewardResult | str = await asyncio.wrap_future(
                self._pool.schedule(_call, [label, sample], timeout=timeout)
            )
        except TimeoutError:
            return f"gave no answer within its timeout of {timeout:g} s"
        except ProcessExpired as error:
            return f"ended its process (exit code {error.exitcode})"
        finally:
            self.attempts += 1
        return result

    async def score(self, label: str, sample: Sample, timeout: float) -> RewardResult:
        """If the whole group fails, each completion is tried alone, so that one does not cost its siblings."""
        count = len(sample.completions)
        whole = await self._attempt(label, sample, timeout)
        if isinstance(whole, RewardResult):
            return whole
        if count == 1:
            return RewardResult.failed(1, whole)

        alone = await asyncio.gather(*(self._attempt(label, sample.select([index]), timeout) for index in range(count)))
        errors = {index: each for index, each in enumerate(alone) if isinstance(each, str)}
        sound = [index for index in range(count) if index not in errors]
        # A reward may compare completions with each other, so the scores of single ones are never used.
        again = await self._attempt(label, sample.select(sound), timeout) if sound else whole
        if isinstance(again, str):
            return RewardResult([None] * count, errors | dict.fromkeys(sound, again))

        def spread(values: list[Any]) -> list[Any]:
            placed = dict(zip(sound, values, strict=True))
            return [placed.get(index) for index in range(count)]

        errors |= {sound[position]: message for position, message in again.errors.items()}
        extras = {column: spread(values) for column, values in again.extras.items()}
        return replace(again, values=spread(again.values), errors=errors, extras=extras)

    def close(self) -> None:
        self._pool.stop()
        self._pool.join()
