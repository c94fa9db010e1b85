"""The learner against the plain reference, and the faults that this comparison must catch."""

import dataclasses

import pytest
import torch

from groupwise import InputError
from tests.support import reference
from tests.support.ranks import probe_config, train
from tests.support.tiny import make_batch, make_branching_group

pytestmark = [pytest.mark.device, pytest.mark.usefixtures("one_rank")]


def check_against_reference(folder, **sections):
    """Two updates, so that the second meets ratios and a KL that are not trivial."""
    config = probe_config(folder, **sections)
    batch = [*make_batch(config), make_branching_group(config)]
    base, moved = reference.load(folder), reference.load(folder)
    first_loss, gradient = reference.loss_and_gradient(base, batch, config)
    with torch.no_grad():
        for name, parameter in moved.named_parameters():
            parameter -= config.optimizer.lr * gradient[name] / (gradient[name].abs() + config.optimizer.eps)
    second_loss, gradient = reference.loss_and_gradient(moved, batch, config, old_model=base, reference_model=base)

    outcome = train(config.with_values({"objective.updates_per_batch": 2}), [batch])
    assert outcome.metrics[0]["loss"] == pytest.approx((first_loss + second_loss) / 2, abs=1e-5)
    reference.assert_same_tensors(outcome.gradient, gradient)
    return outcome.metrics[0]


@pytest.mark.parametrize(
    "objective",
    [
        {},
        {"kl_coef": 0.3, "correction": "none"},
        {"type": "dapo", "correction": "mask", "mask_truncated": True},
        {"type": "dr_grpo", "entropy_coef": 0.1},
        {"advantage_scale": "batch", "clip_low": 0.05, "clip_high": 0.1},
    ],
    ids=str,
)
def test_loss_and_gradient_equal_the_plain_reference(models, objective):
    metrics = check_against_reference(models(), objective=objective, learner={"micro_batch_tokens": 30})
    if objective.get("type") != "dr_grpo":  # its steps are too small to reach a clip
        assert metrics["clip_ratio/region_mean"] > 0


@pytest.mark.parametrize(
    "name", ["llama_tied", "qwen2", "qwen3", "qwen2_moe", "qwen3_moe", "gemma2", "granite", "gpt2"]
)
def test_architecture_gives_its_own_logprobs_and_gradient_on_the_fast_path(models, name):
    from groupwise.learner.batching.packing import lay_out
    from groupwise.learner.learner import Learner
    from groupwise.records.datum import Datum

    config = probe_config(models(name))
    batch, model, learner = make_batch(config), reference.load(models(name)), Learner(config)
    assert (learner.paths.shared, learner.paths.chunked, learner.paths.notices) == (True, True, ())

    pieces = [Datum(g.rollout.request.prompt.token_ids, g.rollout.completions, g.scores.advantages) for g in batch]
    with torch.no_grad():
        ours = learner.engine(lay_out(pieces, learner.device, shared=True))[0].cpu()
        own = [
            reference.sequence_logprobs(model, piece.prompt.tolist(), each.token_ids.tolist(), 0.7)[0][each.loss_mask]
            for piece in pieces
            for each in piece.completions
        ]
    torch.testing.assert_close(ours, torch.cat(own), atol=1e-5, rtol=0)
    reference.assert_same_tensors(train(config, [batch]).gradient, reference.loss_and_gradient(model, batch, config)[1])


def test_long_sequences_take_their_own_attention_blocks_and_stay_exact(models):
    config = probe_config(models(), sampling={"max_new_tokens": 400})
    batch = make_batch(config, [(300, (290, 40, 3), (1.0, 0.0, 0.5)), (70, (65, 33), (0.0, 1.0))])
    expected = reference.loss_and_gradient(reference.load(models()), batch, config)[1]
    reference.assert_same_tensors(train(config, [batch]).gradient, expected)


def test_recurrent_model_takes_the_plain_path_with_a_notice(models):
    from groupwise.learner.learner import Learner

    paths = Learner(probe_config(models("lfm2"))).paths
    assert not paths.shared
    assert "conv layers" in paths.notices[0]
    check_against_reference(models("lfm2"))


def test_self_check_finds_an_unusual_head_and_an_unusual_attention(models):
    from groupwise.learner.model.selfcheck import choose_paths

    model = reference.load(models())
    model.lm_head.register_forward_hook(lambda _module, _inputs, logits: logits * 1.5)
    model.model.layers[0].mlp.register_forward_hook(lambda _module, _inputs, out: out + out.cumsum(1))
    paths = choose_paths(model, probe_config(models()).learner, model.device)
    assert (paths.shared, paths.chunked, len(paths.notices)) == (False, False, 2)


def test_auxiliary_loss_is_the_mean_of_transformers_own_over_sequences(models):
    folder = models("qwen3_moe")
    config = probe_config(folder, objective={"aux_coef": 0.5})
    batch, model = make_batch(config, [(6, (9, 4), (1.0, 1.0)), (3, (2, 12), (0.0, 0.0))]), reference.load(folder)
    inputs = [
        [*group.rollout.request.prompt.token_ids, *each.token_ids[:-1]]
        for group in batch
        for each in group.rollout.completions
    ]
    loss = 0.5 * sum(model(torch.tensor([ids]).long(), output_router_logits=True).aux_loss for ids in inputs) / 4
    loss.backward()

    outcome = train(config, [batch])
    assert outcome.metrics[0]["aux_loss"] == pytest.approx(loss.item(), abs=1e-6)
    expected = {name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in model.named_parameters()}
    reference.assert_same_tensors(outcome.gradient, expected, 1e-4)


def test_auxiliary_loss_is_refused_for_a_dense_model(models):
    with pytest.raises(InputError, match="no mixture of experts"):
        train(probe_config(models(), objective={"aux_coef": 0.1}), [])


def flip_sign(monkeypatch):
    from groupwise.algorithms.grpo import GRPO

    loss = GRPO.loss
    monkeypatch.setattr(GRPO, "loss", lambda *args: dataclasses.replace(loss(*args), loss=-loss(*args).loss))


def drop_mask(monkeypatch):
    from groupwise.records.datum import Datum

    select = Datum.select

    def unmasked(datum, members):
        completions = tuple(dataclasses.replace(each, loss_mask=each.loss_mask | True) for each in datum.completions)
        return select(dataclasses.replace(datum, completions=completions), members)

    monkeypatch.setattr(Datum, "select", unmasked)


def mean_per_micro_batch(monkeypatch):
    from groupwise.learner import learner
    from groupwise.learner.losses import objectives

    def local(tokens, balance, totals, *rest):
        batches = 4
        own = dataclasses.replace(totals, completions=batches * len(tokens.completion_advantages))
        return objectives.micro_batch_loss(tokens, balance, own, *rest)

    monkeypatch.setattr(learner, "micro_batch_loss", local)


def ignore_temperature(monkeypatch):
    from groupwise.learner.model.head import LogitTransform

    monkeypatch.setattr(LogitTransform, "of", lambda *_: LogitTransform(1.0, None, 1.0))


@pytest.mark.parametrize("plant", [flip_sign, drop_mask, mean_per_micro_batch, ignore_temperature])
def test_planted_fault_is_caught(models, monkeypatch, plant):
    check_against_reference(models(), learner={"micro_batch_tokens": 30})
    plant(monkeypatch)
    with pytest.raises(AssertionError):
        check_against_reference(models(), learner={"micro_batch_tokens": 30})
