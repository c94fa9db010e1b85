"""`forward_backward` and `optim_step`, and algorithms from outside, through the public names alone."""

import runpy
import sys
from pathlib import Path

import pytest
import torch

import groupwise
from groupwise import Datum, InputError, RunError
from groupwise.algorithms.table import ALGORITHMS
from groupwise.config.objective import Objective
from groupwise.learner.batching.rank_work import divide
from groupwise.learner.memory.worst_case import fullest_batches
from groupwise.records.summary import GroupSummary
from groupwise.services.planning.objective_trial import try_objective
from tests.support import reference
from tests.support.ranks import probe_config, read_all, train
from tests.support.tiny import make_batch, make_config

pytestmark = pytest.mark.usefixtures("one_rank")

PROBE = {"betas": (0.0, 0.999), "max_grad_norm": 0.0}  # the first moment is then the gradient
SEQUENCES = [([5, 6, 7], [[8, 9, 10], [11]]), ([20], [[21, 22, 23, 24]])]


class Supervised(groupwise.Algorithm):
    defaults = {"normalizer": "token"}  # noqa: RUF012

    def loss(self, tokens):
        return -tokens.logprobs


class BestOnly(groupwise.Algorithm):
    """Rejection sampling: it has a default, an argument, advantages, a selection, a loss and a metric of its own."""

    defaults = {"normalizer": "token", "correction": "none"}  # noqa: RUF012
    default_args = {"weight": 1.0}  # noqa: RUF012

    def advantages(self, rewards):
        best = max(reward for reward in rewards if reward is not None)
        return [self.args["weight"] * (reward == best) for reward in rewards]

    def select(self, usable, advantages):
        return [[index for index in usable if advantages[index]]]

    def loss(self, tokens):
        return groupwise.TokenLoss(-tokens.advantages * tokens.logprobs, {"best/logprob": tokens.logprobs})


def cross_entropy(folder, sequences, temperature=1.0):
    """The mean over the tokens of (prompt, completion, mask), and its gradient, by the model's own forward pass."""
    model = reference.load(folder)
    logprobs = [
        reference.sequence_logprobs(model, prompt, ids, temperature)[0][torch.tensor(mask)]
        for prompt, ids, mask in sequences
    ]
    loss = -torch.cat(logprobs).mean()
    loss.backward()
    return loss.item(), {name: parameter.grad for name, parameter in model.named_parameters()}


def supervised_update(folder, calls=1, **learner):
    learner = groupwise.create_learner(
        {"name": folder, "dtype": "float32"}, objective={"type": Supervised}, optimizer=PROBE, learner=learner
    )
    data = [
        Datum.from_tokens(prompt, own, [0.0] * len(own), masks=[[token != 9 for token in ids] for ids in own])
        for prompt, own in SEQUENCES
    ]
    losses = [learner.forward_backward(data)["loss"] for _ in range(calls)]
    return losses[0], learner.optim_step(1e-3), read_all(learner, "exp_avg")


def expected_update(folder):
    sequences = [(prompt, ids, [token != 9 for token in ids]) for prompt, own in SEQUENCES for ids in own]
    return cross_entropy(folder, sequences)


@pytest.mark.parametrize(("calls", "learner"), [(1, {}), (2, {"zero_stage": 2, "micro_batch_tokens": 1})])
def test_plain_records_give_the_gradient_of_the_cross_entropy_and_calls_add_up(models, calls, learner):
    loss, norm, gradient = supervised_update(models(), calls, **learner)
    expected_loss, expected = expected_update(models())
    assert loss == pytest.approx(expected_loss, abs=1e-5)
    assert norm == pytest.approx(
        calls * torch.cat([each.flatten() for each in expected.values()]).norm().item(), rel=1e-4
    )
    reference.assert_same_tensors(gradient, {name: calls * each for name, each in expected.items()})


@pytest.mark.parametrize("learner", [{"zero_stage": 3}, {"sequence_parallel": 2}], ids=str)
def test_two_ranks_that_are_given_the_whole_batch_give_the_same_gradient(models, two_ranks, learner):
    folder, (expected_loss, expected) = models(), expected_update(models())
    for loss, _, gradient in two_ranks.run(lambda: supervised_update(folder, **learner)):
        assert loss == pytest.approx(expected_loss, abs=1e-5)
        reference.assert_same_tensors(gradient, expected)


def test_example_script_learns_without_ray_and_its_model_can_be_saved(models, monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "argv", ["own_loop.py", models()])
    monkeypatch.setitem(sys.modules, "ray", None)  # so that importing it fails
    script = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "own_loop.py"))
    groupwise.save_model(script["learner"], tmp_path / "model")

    def margin(folder):
        model, prompt = reference.load(folder), script["data"][0].prompt.tolist()
        right, wrong = (reference.sequence_logprobs(model, prompt, script[name], 1.0)[0] for name in ("right", "wrong"))
        return (right.sum() - wrong.sum()).item()

    assert margin(tmp_path / "model") > margin(models()) + 0.1
    assert not [path for path in (tmp_path / "model").iterdir() if path.is_dir()]
    with pytest.raises(InputError, match="exists already"):
        groupwise.save_model(script["learner"], tmp_path / "model")


@pytest.mark.parametrize("by", ["table", "class"])
def test_algorithm_from_outside_trains_a_runs_groups(models, monkeypatch, by):
    if by == "table":
        monkeypatch.setitem(ALGORITHMS, "best_only", BestOnly)
    objective = {"type": "best_only" if by == "table" else BestOnly, "args": {"weight": 2.0}}
    config = probe_config(models(), objective=objective, learner={"micro_batch_tokens": 20})
    groups = make_batch(config)
    best = [
        (group.rollout.request.prompt.token_ids.tolist(), completion.token_ids.tolist(), completion.loss_mask)
        for group, indices in zip(groups, ([0], [1], [2], [0, 1]), strict=True)
        for completion in (group.rollout.completions[index] for index in indices)
    ]
    loss, gradient = cross_entropy(models(), best, config.sampling.temperature)
    outcome = train(config, [groups])
    assert (outcome.metrics[0]["loss"], outcome.metrics[0]["best/logprob"]) == pytest.approx((2 * loss, -loss))
    reference.assert_same_tensors(outcome.gradient, {name: 2 * each for name, each in gradient.items()})


def test_saved_config_of_an_algorithm_from_outside_can_be_read_without_its_class():
    class Wide(groupwise.GRPO):
        defaults = {"clip_high": 0.5}  # noqa: RUF012

    assert Objective(**Objective(type=Wide).model_dump()).clip_high == 0.5
    with pytest.raises(ValueError, match="did you mean 'weight'"):
        Objective(type=BestOnly, args={"wieght": 1})


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"optimizer": {"lr": 1e-3}}, "optimizer.lr is read by a run's training loop"),
        ({"objective": {"minibatches": 2}}, "objective.minibatches is read by"),
        ({"sampling": {"top_p": 0.9}}, "sampling.top_p is read by"),
        ({"optimiser": {}}, "did you mean 'optimizer'"),
        ({"learner": {"sequence_parallel": 2}}, "must divide the number of ranks"),
        ({"objective": {"type": "groupwise:GRPO"}}, "GRPO is an Algorithm"),
    ],
)
def test_setting_that_a_learner_cannot_honour_is_refused(models, sections, message):
    with pytest.raises(InputError, match=message):
        groupwise.create_learner(models(), **sections)


def test_bad_calls_are_refused_and_change_nothing(models):
    learner = groupwise.create_learner(models(), objective={"type": "online_dpo"})
    pair, before = Datum.from_tokens([1], [[2], [3]], [1, -1]), read_all(learner, "weights")
    for call, message in [
        (lambda: learner.optim_step(1e-3), "call forward_backward first"),
        (lambda: learner.forward_backward([]), "no token"),
        (lambda: learner.forward_backward([Datum.from_tokens([1], [[2], [10**6]], [1, -1])]), "outside the model's"),
        (lambda: learner.forward_backward([Datum.from_tokens([1], [[2]], [1])]), "needs 2 completions"),
        (lambda: learner.forward_backward([Datum.from_tokens([1], [[2], [3]], [2, 1])]), "opposite signs"),
        (
            lambda: learner.forward_backward([pair, Datum.from_tokens([1], [[2], [3]], [1, -1], logprobs=[[0], [0]])]),
            "every",
        ),
        (lambda: Datum.from_tokens([1], [[2]], [1, 2]), "1 completions and 2 advantages"),
        (lambda: Datum.from_tokens([1], [[2, 3]], [1], masks=[[True]]), r"its masks have \[1\]"),
        (lambda: Datum.from_tokens("text", [[2]], [1]), "token ids"),
    ]:
        with pytest.raises(InputError, match=message):
            call()
    torch.testing.assert_close(read_all(learner, "weights"), before, atol=0, rtol=0)


def test_selection_of_an_algorithm_applies_to_plain_records(models):
    learner = groupwise.create_learner({"name": models(), "dtype": "float32"}, objective={"type": BestOnly})
    metrics = learner.forward_backward([Datum.from_tokens([5, 6], [[8, 9], [11]], [0, 1])])
    assert metrics["best/logprob"] == pytest.approx(-cross_entropy(models(), [([5, 6], [11], [True])])[0], abs=1e-5)


def test_plan_covers_whatever_an_algorithm_from_outside_selects():
    def fullest(kind):
        return fullest_batches(make_config(objective={"type": kind}), 16, 1000, shared=True)

    assert fullest(BestOnly) == fullest("grpo")


def test_gradient_that_a_failed_call_left_is_never_applied(models, monkeypatch):
    learner = groupwise.create_learner(models(), objective={"type": Supervised}, learner={"micro_batch_tokens": 1})
    data, answers = [Datum.from_tokens([1], [[2, 3], [4]], [0, 0])], [None, lambda tokens: -tokens.logprobs]
    monkeypatch.setattr(Supervised, "loss", lambda _, tokens: answers.pop()(tokens))
    with pytest.raises(RunError, match="Supervised failed"):
        learner.forward_backward(data)
    for call in (lambda: learner.forward_backward(data), lambda: learner.optim_step(1e-3)):
        with pytest.raises(RunError, match="left part of a gradient"):
            call()


def with_loss(**parts):
    def loss(_, tokens):
        made = {kind: {name: make(tokens.logprobs)} for kind, (name, make) in parts.items()}
        return groupwise.TokenLoss(-tokens.logprobs, **made)

    return {"loss": loss}


@pytest.mark.parametrize(
    ("members", "message"),
    [
        (with_loss(extra_losses=("policy_loss", abs)), "policy_loss, which is taken"),
        (with_loss(metrics=("entropy", abs)), "entropy, which is taken"),
        (with_loss(metrics=("mine", torch.mean)), "mine should be a flat tensor"),
        (with_loss(extra_losses=("mine", lambda values: values - values.mean())), "depend on the micro-batches"),
        ({"advantages": lambda _, rewards: [1.0 for each in rewards if each is not None]}, "a finite number for each"),
    ],
)
def test_faulty_algorithm_is_refused_before_the_start(members, message):
    with pytest.raises(InputError, match=message):
        try_objective(Objective(type=type("Faulty", (Supervised,), members)))


@pytest.mark.parametrize("units", [[[0], [1]], [[0, 0]], [[7]]], ids=str)
def test_selection_that_the_learner_cannot_train_on_is_named(units):
    config = make_config(objective={"type": type("Faulty", (Supervised,), {"select": lambda *_: units})})
    with pytest.raises(RunError, match=r"Faulty\.select returned"):
        divide(list(map(GroupSummary.of, make_batch(config))), config, 1, shared=True)


def test_default_mini_batches_of_an_algorithm_each_get_an_update():
    assert Objective(type=type("Halves", (Supervised,), {"defaults": {"minibatches": 2}})).updates_per_batch == 2
