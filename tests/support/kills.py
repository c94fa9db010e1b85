"""Seeded kills of a run's workers, each at the moment when the driver makes one kind of call."""

import asyncio
import contextlib
import itertools
import random
from unittest import mock

from groupwise.services.workers.handle import WorkerHandle

# A call's method, with its phase where it has one. Between them they are every phase and hand-over of taking turns.
MOMENTS = (
    "rollout submit",
    "rollout sleep",
    "learner step",
    "learner enter handover",
    "rollout receive",
    "learner enter sampling",
    "rollout wake",
    "learner begin_save",
)
# These come only after a loss, so each of them costs two kills.
AFTER_A_LOSS = ("rollout start", "rollout join", "learner start")
ROLES = ("learner", "rollout")


def schedule(count, seed):
    """Pairs of a moment and the victim's role. Every pair comes once, if there are enough kills."""
    generator, kills = random.Random(seed), []
    single = [[pair] for pair in itertools.product(MOMENTS, ROLES)]
    double = [
        [(generator.choice(MOMENTS), moment.split()[0]), (moment, role)]
        for moment, role in itertools.product(AFTER_A_LOSS, ROLES)
    ]
    while len(kills) < count:
        kills += itertools.chain(*generator.sample(single + double, len(single + double)))
    return kills[:count]


class Killer:
    """Also a run's callback, so that it strikes only after a new step, which refills the budget of restarts."""

    def __init__(self, kills, seed, kill, longest_delay):
        self._left, self._random, self._kill, self._delay = list(kills), random.Random(seed), kill, longest_delay
        self._workers, self._furthest, self._is_armed = [], 0, False
        self.struck = []

    def on_step(self, metrics):
        if metrics["step"] > self._furthest:
            self._furthest, self._is_armed = metrics["step"], True

    def _note(self, worker, method, args):
        if worker not in self._workers:
            self._workers.append(worker)
        call = " ".join([worker.role, method.__name__, *(args if method.__name__ == "enter" else ())])
        if self._left and self._left[0][0] == call and (self._is_armed or call in AFTER_A_LOSS):
            role = self._left[0][1]
            living = [each for each in self._workers if each.role == role and each.state != "dead"]
            if victims := [each for each in living if each.has_answered and each not in dict(self.struck)]:
                self.struck.append((victim := self._random.choice(victims), self._left.pop(0)[0]))
                self._is_armed = False
                delay = self._random.choice([0, self._random.uniform(0, self._delay)])
                asyncio.get_running_loop().call_later(delay, self._kill, victim)

    @contextlib.contextmanager
    def watching(self):
        send = WorkerHandle.send

        def noting(worker, method, *args, **kwargs):
            self._note(worker, method, args)
            return send(worker, method, *args, **kwargs)

        with mock.patch.object(WorkerHandle, "send", noting):
            yield
