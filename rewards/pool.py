"""Runs reward functions in processes that can be killed, and finds the completion that breaks one."""

import asyncio
import multiprocessing
import os
import signal
from collections.abc import Sequence
from dataclasses import replace

import cloudpickle
from pebble import ProcessExpired, ProcessPool

from groupwise.actor import die_with_parent
from groupwise.config.task import Reward
from groupwise.errors import InputError
from groupwise.rewards import functions
from groupwise.rewards.inputs import Sample, Verdict

# In each process of the pool: the loaded rewards, or why one could not be loaded.
_loaded: dict[str, functions.RewardFunction | InputError] = {}


def _initialise(pickled: bytes) -> None:
    die_with_parent()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # pebble's handler cannot run while C code is stuck
    os.dup2(2, 1)  # what a reward prints must not mix with a command's results
    for reward in cloudpickle.loads(pickled):
        try:
            _loaded[reward.label] = functions.load(reward)
        except InputError as error:
            _loaded[reward.label] = error


def _confirm_loaded() -> None:
    for function in _loaded.values():
        if isinstance(function, InputError):
            raise InputError(str(function))


def _call(label: str, sample: Sample) -> Verdict | str:
    function = _loaded[label]
    if isinstance(function, InputError):
        return str(function)
    try:
        return function(sample)
    except BaseException:
        return functions.user_traceback()


class RewardPool:
    def __init__(self, rewards: Sequence[Reward], processes: int) -> None:
        context = multiprocessing.get_context("spawn")
        self._pool = ProcessPool(
            processes, initializer=_initialise, initargs=[cloudpickle.dumps(rewards)], context=context
        )
        self.attempts = 0

    async def start(self) -> None:
        try:
            await asyncio.wrap_future(self._pool.schedule(_confirm_loaded))
        except (ProcessExpired, RuntimeError) as error:
            raise InputError(f"a reward's process ended while the rewards were being loaded: {error}") from None

    async def _attempt(self, label: str, sample: Sample, timeout: float) -> Verdict | str:
        """The clock starts when a process takes the job, not while it waits for one."""
        try:
            result: Verdict | str = await asyncio.wrap_future(
                self._pool.schedule(_call, [label, sample], timeout=timeout)
            )
        except TimeoutError:
            return f"gave no answer within its timeout of {timeout:g} s"
        except ProcessExpired as error:
            return f"ended its process (exit code {error.exitcode})"
        finally:
            self.attempts += 1
        return result

    async def score(self, label: str, sample: Sample, timeout: float) -> Verdict:
        """If the whole group fails, each completion is tried alone, so that one does not cost its siblings."""
        count = len(sample.completions)
        whole = await self._attempt(label, sample, timeout)
        if isinstance(whole, Verdict):
            return whole
        if count == 1:
            return Verdict.failed(1, whole)

        alone = await asyncio.gather(*(self._attempt(label, sample.select([index]), timeout) for index in range(count)))
        verdict = Verdict([None] * count, {index: each for index, each in enumerate(alone) if isinstance(each, str)})
        parts = [([index], each) for index, each in enumerate(alone) if isinstance(each, Verdict)]
        # A reward may compare completions with each other, so the sound ones are scored together again.
        sound = [index for (index,), _ in parts]
        if 1 < len(sound) < count and isinstance(
            again := await self._attempt(label, sample.select(sound), timeout), Verdict
        ):
            parts = [(sound, again)]
        for indices, part in parts:
            for position, index in enumerate(indices):
                verdict.values[index] = part.values[position]
                for column, values in part.extras.items():
                    verdict.extras.setdefault(column, [None] * count)[index] = values[position]
            verdict.errors.update({indices[position]: message for position, message in part.errors.items()})
            verdict = replace(verdict, logged=verdict.logged + part.logged)
        return verdict

    def close(self) -> None:
        self._pool.stop()
        self._pool.join()
