"""A pinned model that is in the cache is loaded without a request to the hub, and is the same model."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from huggingface_hub import hf_hub_download, snapshot_download
from transformers import AutoModelForCausalLM

from benchmarks.harness import write_task
from groupwise import load_config
from groupwise.models import lora
from groupwise.models.hub import download_weights
from groupwise.models.loading import (
    end_token_ids,
    load_model,
    load_processor,
    load_skeleton,
    load_tokenizer,
    model_folder,
    model_identity,
)
from groupwise.services.planning.preflight import prepare
from tests.support.hub import COMMIT, MISLABELLED, mislabel_tokenizer, stand_in_hub
from tests.support.tiny import CHAT_TEMPLATE, EOS, make_config, make_model

NAME = "owner/model"


@pytest.fixture
def hub(tmp_path):
    with stand_in_hub(tmp_path / "cache") as hub:
        yield hub


def pinned(name=NAME, **settings):
    return make_config(name, model={"revision": COMMIT} | settings).model


def load_all(model):
    """What a run's processes load, as values that can be compared."""
    download_weights(model)
    tokenizer, loaded = load_tokenizer(model), load_model(model)
    return {
        "text": tokenizer.decode(tokenizer("a b\nab", add_special_tokens=False)["input_ids"]),
        "template": tokenizer.chat_template,
        "ends": end_token_ids(model, tokenizer),
        "weights": sum(each.sum().item() for each in loaded.parameters()),
        "skeleton": load_skeleton(model).num_parameters(),
        "name": loaded.name_or_path,
        "identity": model_identity(model),
        "files": sorted(each.name for each in model_folder(model).iterdir()),
    }


def twice(hub, work):
    """The first time fills the cache."""
    first = work()
    assert hub.requests
    hub.requests.clear()
    assert (work(), hub.requests) == (first, [])
    return first


def test_sharded_model_is_the_same_from_the_cache_with_the_tokenizer_that_its_id_calls_for(hub, tmp_path):
    folder = mislabel_tokenizer(make_model(tmp_path / "model"))
    AutoModelForCausalLM.from_pretrained(folder).save_pretrained(folder, max_shard_size="200KB")
    for name in ("model.safetensors", "generation_config.json"):
        Path(folder, name).unlink(missing_ok=True)
    hub.repositories[MISLABELLED] = folder
    found = twice(hub, lambda: load_all(pinned(MISLABELLED)))
    assert (found["text"], found["name"], found["template"]) == ("a b\nab", MISLABELLED, CHAT_TEMPLATE)
    assert "model.safetensors.index.json" in found["files"]
    plain = load_tokenizer(make_config(folder).model)
    assert plain.decode(plain("a b\nab", add_special_tokens=False)["input_ids"]) != "a b\nab", "the id matters"


def test_cache_that_the_hubs_own_client_filled_needs_no_request(hub, models):
    hub.repositories[NAME] = models()
    snapshot_download(NAME, revision=COMMIT)
    hub.requests.clear()
    assert (load_all(pinned())["template"], hub.requests) == (CHAT_TEMPLATE, [])


def test_half_filled_cache_is_completed_and_not_taken_for_a_model_without_those_files(hub, tmp_path):
    hub.repositories[NAME] = make_model(tmp_path / "model", generation={"eos_token_id": [EOS, 7]})
    for name in ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"):
        hf_hub_download(NAME, name, revision=COMMIT)
    found = twice(hub, lambda: load_all(pinned()))
    assert (found["template"], found["ends"]) == (CHAT_TEMPLATE, {EOS, 7})


def test_folder_for_vllm_is_whole_on_a_machine_that_has_loaded_nothing(hub, families):
    hub.repositories[NAME] = folder = families("Qwen3-VL")
    names = twice(hub, lambda: {each.name for each in model_folder(pinned()).iterdir()})
    assert names == {each.name for each in Path(folder).iterdir()}
    load_processor(pinned())
    hub.requests.clear()
    assert (type(load_processor(pinned())).__name__, hub.requests) == ("Qwen3VLProcessor", [])


def test_model_with_code_of_its_own(hub, models, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    hub.repositories[NAME] = folder = shutil.copytree(models(), tmp_path / "model")
    (folder / "own_config.py").write_text(
        "import transformers\nclass OwnConfig(transformers.LlamaConfig):\n    model_type = 'own'\n"
    )
    (folder / "own_model.py").write_text(
        "import transformers\nfrom .own_config import OwnConfig\n"
        "class Own(transformers.LlamaForCausalLM):\n    config_class = OwnConfig\n"
    )
    classes = {"AutoConfig": "own_config.OwnConfig", "AutoModelForCausalLM": "own_model.Own"}
    settings = json.loads((folder / "config.json").read_text()) | {"model_type": "own", "auto_map": classes}
    (folder / "config.json").write_text(json.dumps(settings))
    assert "own_model.py" in twice(hub, lambda: load_all(pinned(trust_remote_code=True)))["files"]


def test_preflight_of_a_hub_adapter_on_a_hub_model_and_a_teacher(hub, models, tmp_path):
    hub.repositories |= {NAME: models(), "owner/adapter": tmp_path / "adapter", "owner/teacher": models("qwen3")}
    for name in (NAME, "owner/teacher"):
        load_all(pinned(name))
    config = make_config(NAME, model={"revision": COMMIT}, lora={"rank": 2})
    trained = load_model(config.model)
    lora.add(trained, config).save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    sections = {"teacher": {"name": "owner/teacher", "revision": COMMIT}, "model": {"revision": COMMIT}}
    task = load_config(write_task(tmp_path / "task", "owner/adapter", **sections))

    def start():
        resolved = prepare(task).config
        lora.add(model := load_model(resolved.model), resolved)
        torch.testing.assert_close(lora.tensors(model), lora.tensors(trained))
        return resolved.model.name, resolved.model.revision, resolved.model.adapter

    assert twice(hub, start) == (NAME, COMMIT, f"owner/adapter@{COMMIT}")


def test_reward_model(hub, models, tmp_path):
    from transformers import AutoModelForSequenceClassification

    from groupwise.rewards.model import RewardModel, RewardModelArgs

    hub.repositories[NAME] = folder = shutil.copytree(models(), tmp_path / "model")
    AutoModelForSequenceClassification.from_pretrained(folder, num_labels=1).save_pretrained(folder)
    args = RewardModelArgs(model=NAME, revision=COMMIT)
    assert twice(hub, lambda: RewardModel(args, "cpu")._tokenizer.chat_template) == CHAT_TEMPLATE
