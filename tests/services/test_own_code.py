"""A loss, an advantage estimator and callbacks of the user's own. `test_training.py` has them in a whole run."""

from pathlib import Path

import pytest

from groupwise import InputError, load_config
from groupwise.config.functions import Callback
from groupwise.config.objective import Objective
from groupwise.errors import RunError
from groupwise.services.orchestrator import resume
from groupwise.services.planning.objective_trial import try_objective
from groupwise.services.reporting.callbacks import Callbacks
from tests.support import reference
from tests.support.ranks import probe_config, train
from tests.support.tiny import make_batch, make_config

EXAMPLES = Path(__file__).parents[2] / "examples"
MAXRL = f"{EXAMPLES}/maxrl.py:maxrl"


def test_maxrl_divides_by_the_mean_of_the_usable_completions():
    config = make_config(objective={"advantage": MAXRL, "args": {"epsilon": 0.25}})
    [group] = make_batch(config, [(3, (2, 2, 2, 2, 2), (1.0, None, 0.0, 0.0, 0.0))])
    assert group.scores.advantages == (1.5, 0.0, -0.5, -0.5, -0.5)


def test_estimator_gets_the_lengths_of_what_was_sampled():
    [group] = make_batch(make_config(objective={"advantage": lambda _, lengths: lengths}), [(3, (2, 12), (1.0, 0.0))])
    assert group.scores.advantages == (2, 12 - 3)


def test_own_loss_gets_the_correction_the_kl_term_and_the_normaliser(models, one_rank):
    def grpo(tokens, ceiling):
        return -(tokens.logprobs - tokens.old_logprobs).exp().clamp(max=ceiling) * tokens.advantages

    objective = {"type": grpo, "args": {"ceiling": 9}, "normalizer": "token", "kl_coef": 0.1}
    config = probe_config(models(), objective=objective, learner={"micro_batch_tokens": 30})
    expected = reference.loss_and_gradient(reference.load(models()), make_batch(config), config)[1]
    reference.assert_same_tensors(train(config, [make_batch(config)]).gradient, expected)


def test_group_with_equal_rewards_is_not_skipped_for_a_loss_that_may_need_it(models, one_rank):
    config = probe_config(models(), objective={"type": lambda tokens: -tokens.logprobs})
    assert train(config, [make_batch(config)]).metrics[0]["frac_groups_skipped"] == 0


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"type": lambda tokens: tokens.logprobs.mean()}, r"lambda returned the shape \(\) for 14 tokens"),
        ({"type": lambda tokens: tokens.old_logprobs}, "has no gradient"),
        ({"type": lambda tokens: tokens.logprobs / tokens.advantages}, "is not finite"),
        ({"type": lambda tokens: tokens.logprobs - tokens.logprobs.mean()}, "would depend on the micro-batches"),
        ({"type": lambda tokens: tokens.logprobs - tokens.reference_logprobs}, "None unless kl_coef is above 0"),
        ({"type": lambda tokens, power: tokens.logprobs}, "(?s)objective.type: lambda failed.*'power'"),
        ({"type": f"{EXAMPLES}/own_loss.py:penalized"}, "did you mean 'penalised'"),
        ({"advantage": lambda rewards, _: [each / sum(rewards) for each in rewards]}, r"(?s)\[0.0, 0.0.*ZeroDivision"),
        ({"advantage": lambda rewards, _: rewards[1:]}, "a finite number for each"),
        ({"advantage": lambda rewards, _: [float("nan")] * len(rewards)}, "a finite number for each"),
        ({"advantage": MAXRL, "args": {"eps": 1}}, "objective.args.eps is no argument"),
    ],
)
def test_mistake_in_own_code_is_named_before_a_run(settings, message):
    with pytest.raises(InputError, match=message):
        try_objective(Objective(**settings))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"type": "grop"}, "did you mean 'grpo'"),
        ({"type": "my.py:loss", "clip_high": 0.3}, "clip_high has no meaning"),
        ({"type": "ppo", "advantage": MAXRL}, "advantage has no meaning for type ppo"),
        ({"advantage": MAXRL, "leave_one_out": True}, "leave_one_out has no meaning with an advantage estimator"),
        ({"args": {"strength": 1}}, "there is none"),
    ],
)
def test_setting_that_own_code_would_ignore_is_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        Objective(**settings)


def test_files_are_found_beside_the_config_and_a_resume_compares_their_names_and_arguments(tmp_path):
    def flat(folder, more=""):
        (tmp_path / folder).mkdir()
        own = "objective: {type: my.py:loss, advantage: my.py:estimator" + more + "}\ncallbacks: [my.py:" + folder + "]"
        (tmp_path / folder / "c.yaml").write_text("model: {name: m}\ndata: {}\nrewards: [accuracy]\n" + own)
        config = load_config(tmp_path / folder / "c.yaml")
        names = (config.objective.type, config.objective.advantage.name, config.callbacks[0].name)
        assert {name.rpartition(":")[0] for name in names} == {str(tmp_path / folder / "my.py")}
        return resume.flatten(config)

    first = flat("first")
    assert resume.learning_changes(first, flat("moved")) == []
    assert [each.split(":")[0] for each in resume.learning_changes(first, flat("other", ", args: {a: 1}"))] == [
        "objective.args"
    ]


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ({}, "Watcher has none of the methods"),
        ({"on_step_end": lambda self, metrics: None}, "on_step_end would never be called; did you mean 'on_step'"),
        ({"on_step": lambda self: None}, "Watcher.on_step should take one argument"),
        ({"__init__": lambda self, needed: None}, "(?s)loading <memory>:Watcher failed.*'needed'"),
    ],
)
def test_callback_that_could_not_be_called_is_refused(methods, message):
    with pytest.raises(InputError, match=message):
        Callbacks([Callback.model_validate(type("Watcher", (), methods))])


def test_error_in_a_callback_names_it():
    watcher = type("Watcher", (), {"on_step": lambda self, metrics: metrics["absent"]})()
    with pytest.raises(RunError, match=r"(?s)callbacks: Watcher\.on_step failed.*KeyError: 'absent'"):
        Callbacks([Callback.model_validate(watcher)]).call("on_step", {})
