"""What goes on beside training: evaluations, and fetching the next step's groups. The workers are doubles."""

import json

import pytest

from benchmarks.harness import audit
from groupwise import RunError
from groupwise.rundir.directory import Command


class AtSteps:
    """A callback that acts after the steps that it is given."""

    def __init__(self, actions):
        self._actions = actions

    def on_step(self, metrics):
        self._actions.pop(metrics["step"], lambda: None)()


def train(scenario, faults, actions, samplers, **sections):
    """The fault `evaluating-N` keeps that evaluation waiting until `let_go`."""
    sections["eval"] = {"every": 4, "blocking": False} | sections.get("eval", {})
    return scenario.train(faults, options={"callbacks": [AtSteps(actions)]}, rollout={"workers": samplers}, **sections)


def let_go(scenario, step):
    return (scenario.folder / "faults" / f"evaluating-{step}").unlink


def versions_evaluated(scenario):
    files = {row["step"]: scenario.run.evaluation_samples_file(row["step"]) for row in scenario.run.evals()}
    return {
        step: {int(json.loads(line)["completion"].split()[1]) for line in file.read_text().splitlines()}
        for step, file in files.items()
    }


@pytest.mark.parametrize(("samplers", "steps_meanwhile"), [(3, 4), (1, 2)])
def test_training_goes_on_while_an_evaluation_sees_one_version(scenario, samplers, steps_meanwhile):
    actions = {step + steps_meanwhile: let_go(scenario, step) for step in (0, 4)}
    evaluation = {"temperature": 1, "also_greedy": True}
    train(scenario, {"evaluating-0": 1, "evaluating-4": 1}, actions, samplers, eval=evaluation)
    audit(scenario.run, 12, max_staleness=1)
    assert versions_evaluated(scenario) == {step: {step} for step in (0, 4, 8, 12)}
    for step in range(1, 13):
        assert all(row["completion"] == f"version {step - 1 - row['staleness']}" for row in scenario.run.samples(step))


def test_best_model_is_the_step_that_was_evaluated_though_training_had_gone_on(scenario):
    sections = {"eval": {"best_metric": "reward"}, "checkpoint": {"every": None, "keep": 1}}
    train(scenario, {"evaluating-4": 1}, {7: let_go(scenario, 4)}, 2, reward="peaks_at_4", **sections)
    assert (scenario.run.best_dir / "steps").read_text() == "4"


def test_evaluation_that_loses_its_sampler_is_given_up_and_a_later_step_takes_its_place(scenario):
    train(scenario, {"evaluating-4": 1, "crash-evaluating-4": 1}, {5: let_go(scenario, 4)}, 2, eval={"every": 4})
    audit(scenario.run, 12, max_staleness=1)
    [message] = scenario.messages("evaluation_lost")
    assert "step 4 is given up: its samplers are gone" in message
    versions = versions_evaluated(scenario)
    assert all(seen == {step} for step, seen in versions.items())
    assert (4 in versions, {0, 8, 12} <= versions.keys(), bool({5, 6, 7} & versions.keys())) == (False, True, True)


def test_lost_learner_loses_no_evaluation(scenario):
    def later_checkpoint_waits():
        assert scenario.kept() in ([], [2], [2, 4])
        let_go(scenario, 4)()

    train(scenario, {"evaluating-4": 1, "die-7": 1}, {6: later_checkpoint_waits}, 2, checkpoint={"every": 2})
    assert versions_evaluated(scenario) == {step: {step} for step in (0, 4, 8, 12)}


def test_stop_does_not_wait_for_an_evaluation(scenario):
    result = train(scenario, {"evaluating-4": 1}, {5: lambda: scenario.run.send(Command(action="stop"))}, 2)
    assert (result.state, scenario.kept()[-1]) == ("stopped", result.step)
    assert "step 4 is given up: training has been interrupted" in scenario.messages("evaluation_lost")[0]


def test_error_in_an_evaluation_beside_training_fails_the_run(scenario):
    class Broken:
        def on_evaluation(self, metrics):
            raise ValueError("no good")

    with pytest.raises(RunError, match="no good"):
        scenario.train(options={"callbacks": [Broken()]}, eval={"blocking": False}, rollout={"workers": 2})


def test_each_rank_fetches_its_share_once_and_ahead_of_the_step(scenario):
    def fetches():
        return (scenario.folder / "fetches").read_text().split()

    ahead = []
    actions = {step: lambda step=step: ahead.append(f"fetch-0-{step + 1}:2" in fetches()) for step in range(1, 12)}
    options = {"callbacks": [AtSteps(actions)]}
    scenario.train({"slow-learner": 24}, options=options, learner={"workers": 2}, train={"max_staleness": 2})
    assert sorted(fetches()) == sorted(f"fetch-{rank}-{step}:2" for rank in (0, 1) for step in range(1, 13))
    assert any(ahead)
