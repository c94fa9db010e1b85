"""Outages behind users' rewards, in the real pool of processes."""

import asyncio
import sys
import urllib.request

import cloudpickle
import pytest

from groupwise import RunError, TryLater
from groupwise.records import Request, Rollout
from groupwise.rewards.inputs import TrainerState
from groupwise.rewards.scorer import Scorer
from tests.support.flaky import flaky_service
from tests.support.tiny import make_completion, make_config, make_prompt


def plain(completions, url):
    return [urllib.request.urlopen(f"{url[0]}/plain/{text}").status for text in completions]


async def awaited(completions, url):
    try:
        return [urllib.request.urlopen(f"{url[0]}/awaited/{text}").status for text in completions]
    except OSError:
        raise TryLater(0.1) from None


def scored(rewards, answer, groups, minutes=1):
    """The groups' scores, one group after another, and all that was waited for."""
    entries = [{"name": each, "on_error": -1, "timeout": 1} for each in rewards]
    config = make_config(rewards=entries, scoring={"processes": 1}, recovery={"outage_minutes": minutes})

    async def run():
        scorer, scores, waits = Scorer(config), [], set()
        try:
            await scorer.start()
            for texts in groups:
                request = Request(make_prompt(columns={"url": url}), (), 1.0)
                rollout = Rollout(request, tuple(make_completion([5], text) for text in texts), 0)
                task = asyncio.create_task(scorer.score(rollout, TrainerState(), {}))
                while not (await asyncio.wait([task], timeout=0.02))[0]:
                    waits.add(scorer.waiting_for())
                scores.append(task.result().scores)
            assert scorer.waiting_for() is None
            return scores, waits
        finally:
            await scorer.close()

    cloudpickle.register_pickle_by_value(sys.modules[__name__])
    try:
        with flaky_service(answer) as url:
            return asyncio.run(run())
    finally:
        cloudpickle.unregister_pickle_by_value(sys.modules[__name__])


def test_plain_and_async_rewards_wait_past_their_timeout_and_are_then_scored():
    statuses = {"plain": iter([429, 502]), "awaited": iter([503])}
    [scores], waits = scored([plain, awaited], lambda path: next(statuses[path.split("/")[1]], 200), ["ab"])
    assert (scores.rewards, scores.failures) == ({"plain": (200, 200), "awaited": (200, 200)}, ())
    assert {"reward plain, which got the status 429", "reward plain, which got the status 502"} <= waits


def test_completion_that_breaks_a_sound_service_fails_alone():
    scores, _ = scored([plain], lambda path: 500 if path.endswith("x") else 200, ["ab", "ax"])
    assert [each.totals for each in scores] == [(200, 200), (200, -1)]


def test_reward_whose_service_stays_away_ends_the_run():
    with pytest.raises(RunError, match=r"reward awaited raised TryLater.*recovery\.outage_minutes"):
        scored([awaited], lambda _: 503, ["ab"], minutes=0.005)
