"""Runs reward functions in processes that can be killed, and finds the completion that breaks one."""

import asyncio
import multiprocessing
import os
import signal
import subprocess
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import cloudpickle
from pebble import ProcessExpired, ProcessPool

from groupwise.actor import die_with_parent
from groupwise.config.task import Reward
from groupwise.errors import InputError
from groupwise.rewards import functions
from groupwise.rewards.inputs import Sample, Verdict

# In each process of the pool: the loaded rewards, or why one could not be loaded.
_loaded: dict[str, functions.RewardFunction | InputError] = {}


def _take_children_along() -> None:
    """Leads a new process group, in which a shell waits for this process to end and then kills the group."""
    os.setpgrp()
    reading, writing = os.pipe()
    subprocess.Popen(["sh", "-c", "read _; kill -s KILL 0"], stdin=reading, stdout=subprocess.DEVNULL)
    os.close(reading)
    held = [writing]
    os.register_at_fork(after_in_child=lambda: os.close(held.pop()) if held else None)


def _initialise(pickled: bytes) -> None:
    die_with_parent()
    _take_children_along()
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
        errors = {index: each for index, each in enumerate(alone) if isinstance(each, str)}
        sound = [index for index in range(count) if index not in errors]
        # A reward may compare completions with each other, so the scores of single ones are never used.
        again = await self._attempt(label, sample.select(sound), timeout) if sound else whole
        if isinstance(again, str):
            return Verdict([None] * count, errors | dict.fromkeys(sound, again))

        def spread(values: list[Any]) -> list[Any]:
            placed = dict(zip(sound, values, strict=True))
            return [placed.get(index) for index in range(count)]

        errors |= {sound[position]: message for position, message in again.errors.items()}
        extras = {column: spread(values) for column, values in again.extras.items()}
        return replace(again, values=spread(again.values), errors=errors, extras=extras)

    def close(self) -> None:
        self._pool.stop()
        self._pool.join()
