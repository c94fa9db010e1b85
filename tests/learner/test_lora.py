"""LoRA, against PEFT's own model in the plain reference."""

import pytest
import torch
from peft import PeftModel

from groupwise import InputError
from groupwise.learner.learner import Learner
from groupwise.learner.snapshots import export
from tests.support import reference
from tests.support.ranks import on_host, probe_config, read_all, train
from tests.support.tiny import make_batch

pytestmark = [pytest.mark.device, pytest.mark.slow, pytest.mark.usefixtures("one_rank")]

LORA = {"lora": {"rank": 4}, "objective": {"kl_coef": 0.5}}


@pytest.mark.parametrize("name", ["llama_tied", "gpt2", "qwen2_moe"])
def test_gradient_kl_exports_and_sent_weights_agree_with_pefts_own_model(models, tmp_path, name):
    config = probe_config(models(name), **LORA)
    batch, learner, base = make_batch(config), Learner(config, horizon=2), reference.load(models(name))
    assert learner.step(batch)["kl"] == 0
    learner.save(tmp_path)
    sent = on_host(learner.weights())
    for kind in ("adapter", "merged"):
        export(config, tmp_path, tmp_path / kind, merged=kind == "merged")
    reference.assert_same_tensors(sent, dict(reference.load(tmp_path / "merged").named_parameters()), 1e-6)

    own = PeftModel.from_pretrained(reference.load(models(name)), tmp_path / "adapter", is_trainable=True).eval()
    loss, gradient = reference.loss_and_gradient(own.base_model.model, batch, config, reference_model=base)
    metrics = learner.step(batch)
    assert (metrics["loss"], metrics["kl"] > 1e-3) == (pytest.approx(loss, abs=1e-5), True)
    reference.assert_same_tensors(read_all(learner, "exp_avg"), gradient)
    assert all("lora_" in name for name in gradient)
    ids = torch.arange(3, 20)[None]
    assert torch.allclose(own(ids).logits, reference.load(tmp_path / "merged")(ids).logits, atol=1e-4)


def steps_and_sent_weights(config, batches, checkpoint=None):
    learner = Learner(config, horizon=10, checkpoint=checkpoint)
    for batch in batches:
        learner.step(batch)
    return on_host(learner.weights())


@pytest.mark.slow
@pytest.mark.parametrize("stage", [1, 2, 3])
def test_resume_on_two_ranks_sends_the_weights_of_an_unbroken_run(models, two_ranks, tmp_path, stage):
    settings = LORA | {"optimizer": {"betas": (0.5, 0.9)}}
    config = probe_config(models(), **settings)
    batches = [make_batch(config, seed=seed) for seed in range(3)]
    train(config, batches[:1], save=tmp_path)
    learner = {"zero_stage": stage, "micro_batch_tokens": 35, "gradient_checkpointing": stage != 1}
    sharded = probe_config(models(), **settings, learner=learner)
    for sent in two_ranks.run(steps_and_sent_weights, sharded, batches[1:], tmp_path):
        reference.assert_same_tensors(sent, steps_and_sent_weights(config, batches))


def test_sending_never_rounds_the_base_and_only_the_targets_change(models):
    lora = {"rank": 2, "targets": ["v_proj"]}
    config = probe_config(models(), lora=lora, model={"dtype": "bfloat16"}, learner={"zero_stage": 1})
    learner, base = Learner(config, horizon=3), reference.load(models()).bfloat16().state_dict()
    for _ in range(3):
        learner.step(make_batch(config))
        changed = {name for name, value in learner.weights() if not torch.equal(value.cpu(), base[name])}
    assert changed == {name for name in base if "v_proj" in name}
    held = {name.replace(".base_layer", ""): each for name, each in learner.model.named_parameters()}
    assert all(torch.equal(held[name].cpu(), base[name]) for name in base)


def test_head_is_no_target_and_the_message_lists_what_is(models):
    with pytest.raises(InputError, match="'lm_head' cannot be adapted; choose from down_proj, gate_proj"):
        Learner(probe_config(models(), lora={"rank": 2, "targets": ["lm_head"]}), horizon=1)
