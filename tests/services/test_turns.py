"""The driver's order of turns on shared devices. The workers are doubles, which say what they would hold."""

import asyncio
from collections import Counter

import pytest

from benchmarks.harness import audit
from groupwise import RunError
from groupwise.learner.actor import LearnerActor
from groupwise.rollout.actor import RolloutActor
from groupwise.rundir.directory import Command
from tests.support import kills, local_cluster, scenario
from tests.support.doubles import FakeLearnerActor, FakeRolloutActor, FakeSampler

SHARED = {"rollout": {"colocate": True, "workers": 2}, "learner": {"workers": 2, "offload_idle": "all"}}
# What a learner and a sampler may hold of one card at the same time.
FITS = {
    ("learning", "nothing"),
    ("handover", "nothing"),
    ("handover", "weights"),
    *(("sampling", held) for held in ("nothing", "weights", "cache")),
}


class Card:
    def __init__(self):
        self.phases, self.held, self.seen = {}, {}, set()

    async def note(self, holders, actor, state):
        holders[actor] = state
        self.seen |= {(phase, held) for phase in self.phases.values() for held in self.held.values()}
        await asyncio.sleep(0.001)


@pytest.fixture
def card(monkeypatch):
    card, kill = Card(), local_cluster.LocalActor.kill

    class Sampler(FakeRolloutActor):
        async def start(self):
            await card.note(card.held, self, "cache")
            await super().start()

        async def sleep(self):
            await super().sleep()
            await card.note(card.held, self, "nothing")

        async def receive(self, version):
            await card.note(card.held, self, "weights")
            await super().receive(version)

        async def wake(self):
            assert card.held[self] == "weights"
            await card.note(card.held, self, "cache")
            await super().wake()

    class Learner(FakeLearnerActor):
        async def start(self, *args):
            await self.enter("learning")
            return await super().start(*args)

        async def enter(self, phase):
            await card.note(card.phases, self, phase)

        async def begin_save(self, folder):
            await self.enter("learning")
            await super().begin_save(folder)

    def die(actor):
        kill(actor)
        card.phases.pop(actor.instance, None)
        card.held.pop(actor.instance, None)

    monkeypatch.setattr(scenario, "DOUBLES", {RolloutActor: Sampler, LearnerActor: Learner})
    monkeypatch.setattr(local_cluster.LocalActor, "kill", die)
    return card


@pytest.mark.parametrize("staleness", [0, 1])
def test_through_kills_in_every_phase_the_card_is_never_overfull_and_each_prompt_trains_once(
    card, scenario, monkeypatch, staleness
):
    monkeypatch.setattr("groupwise.services.orchestrator.weight_sync._TIME_TO_NOTICE", 0.02)
    monkeypatch.setattr("groupwise.services.workers.handle._TICK", 0.02)
    killer = kills.Killer(kills.schedule(30, staleness), staleness, lambda worker: worker._actor.kill(), 0.002)
    sections = {"train": {"steps": 120, "max_staleness": staleness}, "checkpoint": {"every": 2}}
    with killer.watching():
        scenario.train(options={"callbacks": [killer]}, **SHARED, **sections)
    assert len(killer.struck) == 30
    assert {moment for _, moment in killer.struck} == {*kills.MOMENTS, *kills.AFTER_A_LOSS}
    assert card.seen == FITS
    audit(scenario.run, 120, staleness)


def test_turn_ends_when_the_batch_is_whole_and_long_completions_train_as_often_as_short_ones(scenario, monkeypatch):
    sample, turns = FakeSampler._sample, Counter()

    async def with_a_long_tail(sampler, request):
        """Every fourth row needs a second turn, unless the learner waits for it."""
        version = sampler._version
        rollout = await sample(sampler, request)
        if request.prompt.row % 4 == 0:
            await asyncio.sleep(0.1)
            await sampler.awake.wait()
        turns[request.prompt.row % 4 == 0, sampler._version - version] += 1
        return rollout

    monkeypatch.setattr(FakeSampler, "_sample", with_a_long_tail)
    scenario.train(train={"max_staleness": 1}, data={"eval": None}, **SHARED)
    audit(scenario.run, 12, max_staleness=1)
    assert turns[True, 1] > 0, "some went on under newer weights"
    assert max(updates for _, updates in turns) == 1
    assert (turns.total(), scenario.run.status().ledger["resampled"]) == (48, 0)


def test_wait_through_the_learners_turn_does_not_count_against_a_sampler(scenario, monkeypatch):
    class Release:
        def on_step(self, metrics):
            scenario.folder.joinpath("faults", "hold-7").unlink(missing_ok=True)

    step = FakeLearnerActor.step

    async def slowly(learner, steps_saved):
        await asyncio.sleep(1.6 * (learner._steps == 0))
        return await step(learner, steps_saved)

    monkeypatch.setattr(FakeLearnerActor, "step", slowly)
    sections = {"train": {"steps": 2}, "data": {"eval": None}, "timeouts": {"rollout": 0.9}}
    scenario.train({"hold-7": 1}, options={"callbacks": [Release()]}, **SHARED, **sections)
    assert (scenario.run.status().restarts, scenario.run.metrics()[1]["staleness/max"]) == (0, 1)


def test_samplers_stay_asleep_while_the_next_batch_is_whole_but_wake_for_an_evaluation(scenario, monkeypatch):
    received, receive, step = [], FakeSampler.receive, FakeLearnerActor.step

    async def noting(sampler, version):
        received.append(version)
        await receive(sampler, version)

    async def once_all_is_scored(learner, steps_saved):
        await asyncio.sleep(0.3)
        return await step(learner, steps_saved)

    monkeypatch.setattr(FakeSampler, "receive", noting)
    monkeypatch.setattr(FakeLearnerActor, "step", once_all_is_scored)
    scenario.train(train={"steps": 6, "max_staleness": 2}, eval={"every": 4}, rollout={"colocate": True})
    audit(scenario.run, 6, max_staleness=2)
    assert (received, [row["step"] for row in scenario.run.evals()]) == ([0, 3, 4, 6], [0, 4, 6])


def test_stop_saves_without_waiting_for_a_lost_samplers_replacement_and_scaling_is_refused(scenario, monkeypatch):
    start = FakeRolloutActor.start

    async def only_at_first(actor):
        if scenario.run.metrics():
            scenario.run.send(Command(action="scale", rollout_workers=2))
            await asyncio.sleep(0.5)
            scenario.run.send(Command(action="stop"))
            await asyncio.Future()
        await start(actor)

    monkeypatch.setattr(FakeRolloutActor, "start", only_at_first)
    monkeypatch.setattr("groupwise.services.workers.turns._TIME_TO_EXIT", 0.1)
    result = scenario.train({"crash-13": 1}, train={"max_staleness": 0}, **SHARED)
    assert (result.state, scenario.kept()) == ("stopped", [result.step])
    assert any("cannot be scaled" in message for message in scenario.messages("command"))


@pytest.mark.parametrize("call", ["receive", "wake"])
def test_running_out_of_memory_on_waking_fails_the_run_with_a_remedy(scenario, monkeypatch, call):
    async def fail(*_):
        raise Exception("Call to wake_up method failed: CUDA Error: out of memory")  # as vLLM does

    monkeypatch.setattr(FakeSampler, call, fail)
    with pytest.raises(RunError, match=r"ran out of memory as it took new weights; set learner\.offload_idle to all"):
        scenario.train(rollout={"colocate": True})
    assert scenario.run.status().restarts == 0
