"""`model.yarn_factor` gives every side the same, longer model."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from benchmarks.harness import write_task
from groupwise import InputError, load_config
from groupwise.learner.checkpoint.export import export
from groupwise.models.loading import context_length, load_architecture, load_model, model_folder
from groupwise.rollout.engines.transformers.mixture import load_reference
from groupwise.services.orchestrator.resume import flatten, learning_changes
from groupwise.services.planning.examination import resolve_model
from groupwise.services.planning.model_profile import ModelProfile
from groupwise.services.planning.preflight import prepare
from tests.support import devices, reference
from tests.support.family_checks import connected
from tests.support.hub import COMMIT, MISLABELLED, mislabel_tokenizer, stand_in_hub
from tests.support.ranks import train
from tests.support.tiny import make_batch, make_config, make_model, merged

ORIGINAL = 64
SCALED = {"rope_type": "yarn", "rope_theta": 10000.0, "factor": 4.0, "original_max_position_embeddings": ORIGINAL}
PROMPTS = [list(range(3, 3 + ORIGINAL + 10)), list(range(30, 250))]


@pytest.fixture(scope="module")
def short(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("short"), max_position_embeddings=ORIGINAL)


@pytest.fixture(scope="module")
def by_hand(tmp_path_factory):
    """The same weights, with the scaling written into config.json."""
    folder = make_model(tmp_path_factory.mktemp("scaled"), max_position_embeddings=4 * ORIGINAL, rope_parameters=SCALED)
    return reference.load(folder)


def scaled_config(name, **sections):
    return make_config(name, **merged({"model": {"yarn_factor": 4}}, sections))


def gap_to(model, rollouts):
    """The largest difference between the sampler's log-probs and those of this model's own forward pass."""
    with torch.no_grad():
        return max(
            (reference.sequence_logprobs(model, prompt, each.token_ids.tolist(), 0.7)[0] - torch.tensor(each.logprobs))
            .abs()
            .max()
            for rollout, prompt in zip(rollouts, PROMPTS, strict=True)
            for each in rollout.completions
        )


def logits(model):
    with torch.no_grad():
        return model(input_ids=torch.tensor(PROMPTS[1:])).logits


@pytest.mark.device
@pytest.mark.usefixtures("one_rank")
@pytest.mark.parametrize("engine", ["transformers", pytest.param("vllm", marks=devices.vllm_marks())])
def test_sampler_learner_and_reference_agree_beyond_the_original_context_and_ask_the_hub_nothing(
    engine, short, by_hand, tmp_path
):
    """The two claims share one start of vLLM."""
    sections = {"rollout": {"engine": engine}, "objective": {"kl_coef": 0.1}, "optimizer": {"lr": 0.02}}
    config = scaled_config(MISLABELLED, model={"revision": COMMIT}, **sections)
    with stand_in_hub(tmp_path / "cache") as hub:
        hub.repositories[MISLABELLED] = mislabel_tokenizer(shutil.copytree(short, tmp_path / "model"))
        model_folder(config.model)
        hub.requests.clear()
        with connected(config) as (pair, run):
            rollouts = run(pair.sample(PROMPTS))
            assert pair.gaps(rollouts).max() < 1e-4
            assert gap_to(by_hand, rollouts) < 1e-4
            assert gap_to(reference.load(short), rollouts) > 0.1
            assert abs(pair.train(rollouts)["kl"]) < 1e-6
            run(pair.publish())
            assert pair.gaps(rollouts).mean() > 0.1, "the update is large"
            assert pair.gaps(run(pair.sample(PROMPTS))).max() < 1e-4
            if engine == "vllm":
                spaced = pair.engine._decoder._tokenizer("a b", add_special_tokens=False)["input_ids"]
                assert pair.engine._llm.tokenizer.decode(spaced) == "a b", "or it would miss stop strings"
        assert hub.requests == []


def test_prompt_limit_and_plan_have_the_longer_context(short, tmp_path):
    path = write_task(tmp_path, short, data={"max_prompt_tokens": 1000})
    for factor, context in (("null", ORIGINAL), (2.5, 160)):
        task = prepare(load_config(path, [f"model.yarn_factor={factor}"]))
        assert task.prompter.limit == context - 12
        assert ModelProfile(task.config).longest_sequence(task.config) == context


def test_starting_model_is_scaled_as_a_reference_and_another_only_if_asked(short, by_hand, families, tmp_path):
    torch.testing.assert_close(logits(load_reference(scaled_config(short))), logits(by_hand))
    path = write_task(tmp_path, short, model={"yarn_factor": 4}, teacher={"name": short})
    with pytest.raises(InputError, match=r"teacher: .* has a context of 64 tokens.*yarn_factor"):
        prepare(load_config(path))
    config = prepare(load_config(path, ["teacher.yarn_factor=2"])).config
    assert context_length(config.for_frozen(config.teacher).model) == 2 * ORIGINAL
    with pytest.raises(InputError, match=r"^teacher\.yarn_factor: .*already scaled"):
        prepare(load_config(path, ["teacher.yarn_factor=2", f"teacher.name={families('gpt-oss')}"]))


@pytest.mark.usefixtures("one_rank")
def test_exported_model_and_adapter_keep_the_scaling(short, by_hand, tmp_path):
    config = scaled_config(short, lora={"rank": 2}, optimizer={"lr": 0.0})
    train(config, [make_batch(config)], save=tmp_path)
    export(config, tmp_path, tmp_path / "merged")
    torch.testing.assert_close(logits(reference.load(tmp_path / "merged")), logits(by_hand))
    assert context_length(make_config(str(tmp_path / "merged")).model) == 4 * ORIGINAL

    [notice] = export(config, tmp_path, tmp_path / "adapter", merged=False)
    assert "config_overrides.json" in notice
    overrides = json.loads((tmp_path / "adapter" / "config_overrides.json").read_text())
    assert overrides == {"rope_parameters": SCALED, "max_position_embeddings": 4 * ORIGINAL}
    resolved = resolve_model(make_config(str(tmp_path / "adapter")))
    torch.testing.assert_close(logits(load_model(resolved.model)), logits(by_hand))


def test_vision_model_is_scaled_in_its_text_part(families, tmp_path):
    load_model(scaled_config(families("Qwen3-VL")).model).save_pretrained(tmp_path)
    text = json.loads((tmp_path / "config.json").read_text())["text_config"]
    assert (text["max_position_embeddings"], text["rope_parameters"]["factor"]) == (4096, 4)
    assert "mrope_section" in text["rope_parameters"]


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("gpt2", "no rotary position embedding"),
        ("gpt-oss", r"already scaled \(yarn\)"),
        ("Gemma 3, text only", "each have a rotary embedding of their own"),
        ("Phi-3", "known to scale positions alike only for llama, "),
    ],
)
def test_model_that_cannot_take_it_is_refused(models, families, name, reason):
    folder = models(name) if name == "gpt2" else families(name)
    with pytest.raises(InputError, match=f"model.yarn_factor: {folder} .*{reason}"):
        load_architecture(scaled_config(folder).model)


def test_another_factor_changes_what_is_learned_and_a_released_config_has_none():
    def changes(before, after):
        return [each.partition(":")[0] for each in learning_changes(before, flatten(after))]

    released = load_config(Path(__file__).parents[1] / "fixtures" / "format-1" / "run" / "config.yaml")
    as_saved = {key: value for key, value in flatten(released).items() if "yarn" not in key}
    assert changes(as_saved, released) == []
    assert changes(as_saved, released.with_values({"model.yarn_factor": 2.0})) == ["model.yarn_factor"]
    one, other = (
        make_config(objective={"kl_coef": 0.1, "reference_model": {"name": "a", "yarn_factor": factor}})
        for factor in (None, 2)
    )
    assert changes(flatten(one), other) == ["objective.reference_model.yarn_factor"]
