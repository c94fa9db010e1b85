"""What a step reports, and what the optimizer does over several."""

import dataclasses
import math

import pytest
import torch

from groupwise import InputError, RunError
from groupwise.learner.learner import Learner
from groupwise.learner.step import train_on_groups
from tests.support import devices, reference
from tests.support.ranks import probe_config, read_all, train
from tests.support.tiny import make_batch, make_config

pytestmark = [pytest.mark.device, pytest.mark.usefixtures("one_rank")]

EVERY_OPTIMIZER = [
    (0, "float32"),
    (1, "float32"),
    (2, "float32"),
    (3, "float32"),
    (1, "bfloat16"),
    (2, "bfloat16"),
    (3, "bfloat16"),
]


def test_on_policy_grpo_loss_is_the_kl_loss_and_starts_at_zero_with_a_gradient(models):
    config = probe_config(models(), objective={"kl_coef": 0.04, "correction": "none"})
    first, second = train(config, [make_batch(config)] * 2).metrics
    assert first["loss"] == pytest.approx(0, abs=1e-7)
    assert first["kl_loss"] == 0
    assert first["grad_norm"] > 0.1
    assert second["kl_loss"] > 1e-5
    assert second["loss"] == pytest.approx(second["kl_loss"], abs=1e-7)


def test_parts_add_up_to_the_loss_and_the_norm_is_taken_before_clipping(models):
    objective = {"kl_coef": 0.1, "entropy_coef": 0.02, "aux_coef": 0.01}
    config = probe_config(models("qwen3_moe"), objective=objective, optimizer={"max_grad_norm": 0.01})
    for stage in (0, 2):
        outcome = train(config.with_values({"learner.zero_stage": stage}), [make_batch(config)] * 2)
        step = outcome.metrics[1]
        parts = [step[name] for name in ("policy_loss", "kl_loss", "entropy_loss", "aux_loss")]
        assert all(parts)
        assert step["loss"] == pytest.approx(sum(parts), abs=1e-12)
        assert step["entropy_loss"] == pytest.approx(-0.02 * step["entropy"])
        assert step["grad_norm"] > 0.1
        assert math.hypot(*(each.norm() for each in outcome.gradient.values())) == pytest.approx(0.01, rel=1e-3)


def test_step_with_nothing_usable_observes_nothing_and_changes_nothing(models):
    config = probe_config(
        models(), objective={"kl_coef": 0.1, "mask_truncated": True}, optimizer={"betas": (0.9, 0.99)}
    )
    empty = make_batch(config, [(3, (4, 24), (None, 1.0))])
    before, after = train(config, [make_batch(config)]), train(config, [make_batch(config), empty])
    for name in ("loss", "policy_loss", "kl_loss", "kl", "entropy", "grad_norm", "clip_ratio/region_mean"):
        assert after.metrics[1][name] is None, name
    torch.testing.assert_close(after.weights, before.weights, atol=0, rtol=0)


def test_sampler_gap_is_not_reported_for_a_reshaped_distribution(models):
    config = probe_config(models(), sampling={"top_k": 2}, objective={"correction": "none"})
    [step] = train(config, [make_batch(config)]).metrics
    assert step["sampling/sampling_logp_difference/mean"] is None
    assert step["policy_loss"] == pytest.approx(0, abs=1e-6), "every ratio is 1"


@pytest.mark.parametrize(("stage", "dtype"), EVERY_OPTIMIZER)
def test_non_finite_update_is_skipped_counted_and_fatal_if_it_goes_on(models, stage, dtype):
    from groupwise.learner.learner import Learner
    from groupwise.learner.step import train_on_groups

    optimizer = {"lr": 0.01, "max_skipped_updates": 2}
    config = make_config(models(), model={"dtype": dtype}, learner={"zero_stage": stage}, optimizer=optimizer)
    learner, batch = Learner(config), make_batch(config)
    poisoned = [
        dataclasses.replace(batch[0], scores=dataclasses.replace(batch[0].scores, advantages=(math.inf, 0, 0, 0)))
    ]
    train_on_groups(learner, batch)
    before = [read_all(learner, state) for state in ("weights", "exp_avg", "exp_avg_sq")]

    step = train_on_groups(learner, poisoned)
    assert (step["updates_skipped"], step["loss"], step["grad_norm"], learner.engine.updates) == (1, None, None, 1)
    torch.testing.assert_close(
        [read_all(learner, state) for state in ("weights", "exp_avg", "exp_avg_sq")], before, atol=0, rtol=0
    )

    assert train_on_groups(learner, batch)["grad_norm"] == pytest.approx(
        train(config, [batch] * 2).metrics[1]["grad_norm"]
    )
    assert train_on_groups(learner, poisoned)["updates_skipped"] == 2
    with pytest.raises(RunError, match="2 updates in a row had a non-finite gradient"):
        train_on_groups(learner, poisoned)


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_bfloat16_keeps_small_updates_in_its_masters(stage):
    from groupwise.learner.backend.zero import ZeroEngine

    module = torch.nn.Linear(1, 1, bias=False, dtype=torch.bfloat16)
    module.weight.data.fill_(1)
    engine = ZeroEngine(
        module, make_config(model={"dtype": "bfloat16"}, learner={"zero_stage": stage}), devices.device()
    )
    for _ in range(100):
        engine.backward(engine(torch.ones(1, 1, dtype=torch.bfloat16, device=devices.device())).sum())
        engine.step(1e-6)
    assert engine.read(module.weight, "weights").item() == pytest.approx(0.9999, abs=2e-6)


def test_schedule_counts_updates(models):
    config = make_config(models(), objective={"updates_per_batch": 4}, optimizer={"lr": 1e-3, "schedule": "linear"})
    steps = train(config, [make_batch(config, [(2, (2, 3), (0.0, 1.0))])] * 6).metrics
    # Of 40 updates, the sixth step makes those that follow 20, 21, 22 and 23.
    assert steps[5]["learning_rate"] == pytest.approx(1e-3 * (0.5 + 0.475 + 0.45 + 0.425) / 4)


def test_second_mini_batch_is_measured_against_the_start_of_the_step(models):
    config = probe_config(models(), objective={"minibatches": 2}, optimizer={"lr": 0.2})
    batch = make_batch(config)
    moved = reference.load(models())
    moved.load_state_dict(train(probe_config(models(), optimizer={"lr": 0.2}), [batch[:2]]).weights)
    expected = reference.loss_and_gradient(moved, batch[2:], config, old_model=reference.load(models()))[1]
    outcome = train(config, [batch])
    assert outcome.metrics[0]["clip_ratio/region_mean"] > 0
    reference.assert_same_tensors(outcome.gradient, expected)


@pytest.mark.parametrize("stage", [0, 3])
def test_reference_is_reset_to_the_policy(models, stage):
    objective = {"kl_coef": 0.1, "reference_reset_every": 2, "kl_target": 10.0}
    config = probe_config(models(), objective=objective, learner={"zero_stage": stage})
    steps = train(config, [make_batch(config)] * 4).metrics
    assert [step["kl"] > 1e-9 for step in steps] == [False, True, False, True]
    assert [step["kl_coef"] for step in steps] == pytest.approx([0.1 * 0.98**power for power in range(4)])


def test_no_reference_model_is_loaded_without_kl(models):
    from groupwise.learner.learner import Learner

    assert Learner(make_config(models())).reference is None


def resumable(folder, stage, dtype="float32", reset=None):
    objective = {"kl_coef": 0.5, "kl_target": 1e-3, "reference_reset_every": reset}
    optimizer = {"betas": (0.9, 0.99), "schedule": "linear", "weight_decay": 0.1, "max_grad_norm": 1.0, "lr": 0.2}
    return probe_config(
        folder, model={"dtype": dtype}, objective=objective, optimizer=optimizer, learner={"zero_stage": stage}
    )


@pytest.mark.parametrize(("stage", "dtype"), EVERY_OPTIMIZER)
def test_resumed_learner_equals_an_unbroken_one_exactly(models, tmp_path, stage, dtype):
    config = resumable(models("llama_tied"), stage, dtype, reset=2 if stage % 2 else None)
    batches = [make_batch(config, seed=seed) for seed in range(5)]
    unbroken = train(config, batches)
    train(config, batches[:3], save=tmp_path)
    resumed = train(config, batches[3:], checkpoint=tmp_path)
    assert resumed.metrics[0]["kl"] == unbroken.metrics[3]["kl"] > 0
    torch.testing.assert_close(resumed.weights, unbroken.weights, atol=0, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(("two", "one"), [(3, 0), (1, 3), (2, 1)])
def test_checkpoint_moves_between_rank_counts_and_stages(tmp_path, two_ranks, two, one):
    from groupwise.learner.checkpoint.export import export
    from tests.support.tiny import make_model

    folder = make_model(tmp_path / "odd", "qwen2", vocab_size=265, hidden_size=63)  # so that shards need padding
    pair, single = resumable(folder, two, reset=2), resumable(folder, one, reset=2)
    batches = [make_batch(single, seed=seed) for seed in range(5)]
    two_ranks.run(train, pair, batches[:1], None, tmp_path / "a")
    train(single, batches[1:3], tmp_path / "a", tmp_path / "b")
    moved = two_ranks.run(train, pair, batches[3:], tmp_path / "b", tmp_path / "c")[0]
    reference.assert_same_tensors(moved.weights, train(single, batches).weights, 1e-6)

    export(single, tmp_path / "c", tmp_path / "model")
    torch.testing.assert_close(
        dict(reference.load(tmp_path / "model").named_parameters()), moved.weights, atol=0, rtol=0
    )
    modes = {path.stat().st_mode for name in ("c", "model") for path in (tmp_path / name).iterdir()}
    assert len(modes) == 1, "whoever may read the other files may read the weights"


def test_damaged_checkpoint_is_named(models, tmp_path):
    config = probe_config(models())
    train(config, [make_batch(config)], save=tmp_path)
    file = next(tmp_path.glob("exp_avg-*"))
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(InputError, match=r"exp_avg-00000\.safetensors is damaged"):
        train(config, [], checkpoint=tmp_path)


@pytest.mark.parametrize(("stage", "dtype"), EVERY_OPTIMIZER)
def test_warming_up_changes_nothing_that_is_learned(models, stage, dtype):
    config = make_config(
        models(), model={"dtype": dtype}, learner={"zero_stage": stage}, optimizer={"lr": 1e-2, "weight_decay": 0.1}
    )
    cold, warm = Learner(config), Learner(config)
    warm.warm_up()
    assert warm.engine.updates == 0
    assert not any(torch.as_tensor(each).any() for each in read_all(warm, "exp_avg_sq").values())
    for learner in (cold, warm, cold, warm):
        train_on_groups(learner, make_batch(config))
    for state in ("weights", "exp_avg", "exp_avg_sq"):
        torch.testing.assert_close(read_all(warm, state), read_all(cold, state), rtol=0, atol=0)
