"""LoRA, against PEFT's own model in the plain reference."""

import json

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file

from groupwise import InputError
from groupwise.learner.checkpoint.export import export
from groupwise.learner.learner import Learner
from groupwise.learner.step import train_on_groups
from groupwise.services.planning.examination import resolve_model
from tests.support import reference
from tests.support.ranks import on_host, probe_config, read_all, train
from tests.support.tiny import make_batch, make_config

pytestmark = [pytest.mark.device, pytest.mark.usefixtures("one_rank")]

LORA = {"lora": {"rank": 4}, "objective": {"kl_coef": 0.5}}


@pytest.mark.parametrize("name", ["llama_tied", "gpt2", "qwen2_moe"])
def test_gradient_kl_exports_and_sent_weights_agree_with_pefts_own_model(models, tmp_path, name):
    config = probe_config(models(name), **LORA)
    batch, learner, base = make_batch(config), Learner(config), reference.load(models(name))
    assert train_on_groups(learner, batch)["kl"] == 0
    learner.save(tmp_path)
    sent = on_host(learner.weights())
    for kind in ("adapter", "merged"):
        export(config, tmp_path, tmp_path / kind, merged=kind == "merged")
    reference.assert_same_tensors(sent, load_file(tmp_path / "adapter" / "adapter_model.safetensors"), 0)

    own = PeftModel.from_pretrained(reference.load(models(name)), tmp_path / "adapter", is_trainable=True).eval()
    loss, gradient = reference.loss_and_gradient(own.base_model.model, batch, config, reference_model=base)
    metrics = train_on_groups(learner, batch)
    assert (metrics["loss"], metrics["kl"] > 1e-3) == (pytest.approx(loss, abs=1e-5), True)
    reference.assert_same_tensors(read_all(learner, "exp_avg"), gradient)
    assert all("lora_" in name for name in gradient)
    ids = torch.arange(3, 20)[None]
    assert torch.allclose(own(ids).logits, reference.load(tmp_path / "merged")(ids).logits, atol=1e-4)


def steps_and_sent_weights(config, batches, checkpoint=None):
    learner = Learner(config, checkpoint=checkpoint)
    for batch in batches:
        train_on_groups(learner, batch)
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


def test_merge_is_in_float32_only_if_bfloat16_would_lose_over_a_hundredth_of_the_change(models, tmp_path):
    settings = {"lora": {"rank": 8, "targets": ["v_proj"]}, "optimizer": {"lr": 1e-5}}
    config = make_config(models(), model={"dtype": "bfloat16"}, learner={"zero_stage": 1}, **settings)
    trained = train(config, [make_batch(config)] * 3, save=tmp_path).weights
    paths = [f"model.layers.{layer}.self_attn.v_proj" for layer in (0, 1)]
    matrices = ([trained[f"{path}.lora_{each}.default.weight"] for each in "BA"] for path in paths)
    change = torch.cat([32 / 8 * left @ right for left, right in matrices])

    base = load_file(f"{models()}/model.safetensors")
    before = torch.cat([base[f"{path}.weight"] for path in paths])

    def exported(name, scale, **options):
        """With an adapter that is so many times as strong. Also what bfloat16 would lose of it."""
        notices = export(config.with_values({"lora.alpha": 32.0 * scale}), tmp_path, tmp_path / name, **options)
        merged, rounded = load_file(tmp_path / name / "model.safetensors"), before.bfloat16().float()
        [dtype] = {str(each.dtype).removeprefix("torch.") for each in merged.values()}
        assert json.loads((tmp_path / name / "config.json").read_text())["dtype"] == dtype
        changed = {key for key in base if not torch.equal(merged[key], base[key].to(merged[key].dtype))}
        assert changed == {f"{path}.weight" for path in paths}
        after = torch.cat([merged[f"{path}.weight"] for path in paths]).float()
        kept = after - (before if dtype == "float32" else rounded)
        assert (kept - scale * change).norm() < 0.01 * scale * change.norm()
        lost = (rounded + scale * change).bfloat16().float() - rounded - scale * change
        return dtype, notices, (lost.norm() / (scale * change).norm()).item()

    dtype, [notice], lost = exported("small", 1)
    assert (dtype, lost > 0.2, f"would lose {lost:.1%} of the adapter's change" in notice) == ("float32", True, True)
    assert exported("asked", 1, float32=True)[:2] == ("float32", [])
    even = 100 * exported("trial", 100)[2] / 0.01  # the scale at which about 1% is lost
    (over, _, more), (under, notices, less) = exported("over", even / 1.3), exported("under", even * 1.3)
    assert (over, under, notices) == ("float32", "bfloat16", [])
    assert 0.005 < less < 0.01 < more < 0.02


def test_training_goes_on_from_an_adapter_which_is_also_the_reference(models, tmp_path):
    first = probe_config(models(), **LORA)
    batch = make_batch(first)
    train(first, [batch] * 2, save=tmp_path)
    export(first, tmp_path, tmp_path / "adapter", merged=False)
    config = resolve_model(probe_config(str(tmp_path / "adapter"), objective=LORA["objective"]))
    learner = Learner(config)
    assert train_on_groups(learner, batch)["kl"] == 0
    learner.save(tmp_path)
    export(config, tmp_path, tmp_path / "later", merged=False)

    def own(name):
        return PeftModel.from_pretrained(reference.load(models()), tmp_path / name, is_trainable=True).eval()

    _, gradient = reference.loss_and_gradient(own("later").base_model.model, batch, config, None, own("adapter"))
    assert train_on_groups(learner, batch)["kl"] > 1e-3
    reference.assert_same_tensors(read_all(learner, "exp_avg"), gradient)


def test_head_is_no_target_and_the_message_lists_what_is(models):
    with pytest.raises(InputError, match="'lm_head' cannot be adapted; choose from down_proj, gate_proj"):
        Learner(probe_config(models(), lora={"rank": 2, "targets": ["lm_head"]}))
