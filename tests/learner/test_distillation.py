"""A teacher's advantage, and a reference other than the starting model, against the plain reference."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from groupwise.learner.batching.packing import lay_out
from groupwise.learner.checkpoint.export import export
from groupwise.records.datum import Datum
from tests.support import reference
from tests.support.ranks import probe_config, train
from tests.support.tiny import BATCH, make_batch, make_completion, planned

pytestmark = [pytest.mark.device, pytest.mark.usefixtures("one_rank")]


def assert_as_the_reference(config, batch, student, **models):
    outcome = train(config, [batch])
    loss, gradient = reference.loss_and_gradient(student, batch, config, **models)
    assert outcome.metrics[0]["loss"] == pytest.approx(loss, abs=1e-5)
    reference.assert_same_tensors(outcome.gradient, gradient)
    return outcome.metrics[0]


# lfm2 cannot share a prompt, so its batches are laid out anew.
@pytest.mark.parametrize(
    ("architecture", "hint_column"), [("qwen3", None), ("lfm2", None), (None, "hint"), ("gemma2", "hint")]
)
def test_teachers_advantage_is_added_to_the_tasks_also_where_rewards_are_equal(models, architecture, hint_column):
    name = architecture and models(architecture, 1)
    config = probe_config(models(), teacher={"name": name, "weight": 0.4, "hint_column": hint_column})
    batch, teacher = make_batch(config), reference.load(name or models())
    metrics = assert_as_the_reference(config, batch, reference.load(models()), teacher_model=teacher)

    student = reference.load(models())
    with torch.no_grad():
        gaps = [
            reference.teacher_gap(teacher, student, group.rollout.request.prompt, each, 0.7)[each.loss_mask]
            for group in batch
            for each, total in zip(group.rollout.completions, group.scores.totals, strict=True)
            if total is not None
        ]
    assert metrics["teacher/kl"] == pytest.approx(-torch.cat(gaps).mean().item(), abs=1e-5)
    assert metrics["frac_groups_skipped"] == 0


@pytest.mark.parametrize("shared", [True, False])
def test_teachers_pass_with_long_hints_stays_within_the_budget(shared):
    completions, hinted = (make_completion([5, 6, 7]),) * 3, np.arange(90, dtype=np.int32)
    [batches] = planned([Datum(hinted[:4], completions, (0.0,) * 3, hinted_prompt=hinted)] * 9, 200, 1, shared=shared)
    hints = ([replace(each, prompt=hinted + at) for at, each in enumerate(batch)] for batch in batches)
    seen = [lay_out(pieces, "cpu", shared=shared) for pieces in hints]
    assert max(each.input_ids.numel() for each in seen) == (192 if shared else 184)


def test_groups_of_one_without_any_reward_learn_from_a_served_teacher(models):
    served = {"name": "big", "url": "http://127.0.0.1:9/v1"}
    config = probe_config(models(), rewards=[], teacher=served, sampling={"group_size": 1, "temperature": 1})
    teacher, batch = reference.load(models("qwen3", 1)), []
    for group in make_batch(config, [(prompt, lengths[-1:], ()) for prompt, lengths, _ in BATCH]):
        [completion], prompt = group.rollout.completions, group.rollout.request.prompt.token_ids.tolist()
        logprobs = reference.completion_logprobs(teacher, prompt, completion, 1)[0].detach().numpy()
        annotated = replace(completion, teacher_logprobs=logprobs[completion.loss_mask])
        batch.append(replace(group, rollout=replace(group.rollout, completions=(annotated,))))
    assert_as_the_reference(config, batch, reference.load(models()), teacher_model=teacher)


def test_with_top_p_the_teacher_is_compared_over_the_whole_vocabulary_and_the_reference_over_the_kept_set(models):
    teacher, anchor = models("qwen3", 1), models("qwen2", 2)
    objective = {"kl_coef": 0.3, "reference_model": anchor}
    config = probe_config(models(), teacher=teacher, objective=objective, sampling={"top_p": 0.9})
    others = {"teacher_model": reference.load(teacher), "reference_model": reference.load(anchor)}
    assert assert_as_the_reference(config, make_batch(config), reference.load(models()), **others)["kl"] > 0.1


def test_adapter_is_a_teacher_and_with_lora_another_model_is_still_the_reference(models, tmp_path):
    adapted = probe_config(models(), lora={"rank": 4}, optimizer={"lr": 1.0})
    train(adapted, [make_batch(adapted)] * 2, save=tmp_path / "saved")
    export(adapted, tmp_path / "saved", tmp_path / "merged")
    export(adapted, tmp_path / "saved", tmp_path / "adapter", merged=False)

    def metrics(frozen):
        config = probe_config(
            models(), lora={"rank": 2}, teacher=frozen, objective={"kl_coef": 0.1, "reference_model": frozen}
        )
        [step] = train(config, [make_batch(config)]).metrics
        return [step["teacher/kl"], step["kl"]]

    expected = metrics(str(tmp_path / "merged"))
    assert np.abs(expected).min() > 1e-3
    assert metrics({"name": models(), "adapter": str(tmp_path / "adapter")}) == pytest.approx(expected, abs=1e-5)
