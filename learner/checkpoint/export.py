"""Writes a checkpoint as a model folder, with the architecture and all the tensors of the model that it came from."""

import gc
import json
import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from groupwise.config.schema import Config, ModelConfig
from groupwise.errors import RunError
from groupwise.learner.checkpoint import snapshots
from groupwise.learner.checkpoint.tensor_files import inherit_permissions
from groupwise.models import lora
from groupwise.models.adapter_folder import OVERRIDES
from groupwise.models.loading import (
    config_overrides,
    load_architecture,
    load_model,
    load_processor,
    load_tokenizer,
    trial_load,
)
from groupwise.models.model_files import PROCESSOR_FILES, local_file, read_tensors, stored_tensors
from groupwise.models.transformers_compat import as_in_checkpoint

_INDEX, _ONE_FILE = "model.safetensors.index.json", "model.safetensors"
_NEGLIGIBLE = 0.01  # of the adapter's change


def export(config: Config, checkpoint: Path, target: Path, *, merged: bool = True, float32: bool = False) -> list[str]:
    """Saves in the sampler's dtype, unless `float32` is set or a merge needs float32. Returns notices."""
    model, wrapper = _load(config, checkpoint, float32=float32)
    notices = []
    if wrapper and merged and (lost := _lost_by_merging(model)) > _NEGLIGIBLE:
        notices.append(
            f"The model is in float32, since merging into {config.model.dtype} would lose {lost:.1%} of the adapter's "
            f"change. Loading it in {config.model.dtype} loses that too; the adapter on its base model does not."
        )
        del model, wrapper
        gc.collect()  # so that the host never holds both
        model, wrapper = _load(config, checkpoint, float32=True)
    try:
        if wrapper and not merged:
            wrapper.save_pretrained(target, save_embedding_layers=False)
            notices += _save_overrides(config.model, target)
        else:
            if wrapper:
                _merge(wrapper)
            _save(model, config.model, target)
    except SafetensorError as error:
        raise RunError(f"cannot write the model in {target}: {error}") from None
    for path in target.glob("*.safetensors"):
        inherit_permissions(path)
    if config.data.image_column:
        load_processor(config.model).save_pretrained(target)
    else:
        for source in filter(None, (local_file(config.model, name, fetch=True) for name in PROCESSOR_FILES)):
            shutil.copyfile(source, target / source.name)
    load_tokenizer(config.model).save_pretrained(target)
    return notices


def _load(config: Config, checkpoint: Path, *, float32: bool) -> tuple[Any, Any]:
    """The model with the checkpoint's weights, and PEFT's wrapper if it has an adapter."""
    settings = config.model.model_copy(update={"dtype": "float32"}) if float32 else config.model
    model = load_model(settings, images=bool(config.data.image_column))
    wrapper = lora.add(model, config) if config.lora.rank else None
    for parameter in lora.tensors(model).values():  # they are small, and so lose nothing
        parameter.data = parameter.data.float()
    snapshots.load_weights(model, snapshots.trained(model), checkpoint, "weights")
    return model, wrapper


def _save_overrides(base: ModelConfig, target: Path) -> list[str]:
    """Saves config overrides beside an adapter. With a config.json, transformers would take it for a whole model."""
    if not (overrides := config_overrides(base)):
        return []
    (target / OVERRIDES).write_text(json.dumps(overrides, indent=2))
    return [
        f"The adapter was trained with model.yarn_factor {base.yarn_factor:g}. groupwise reads that from {OVERRIDES}; "
        "PEFT and vLLM do not, so apply that file's values to the base model's config (vLLM: --hf-overrides)."
    ]


@torch.no_grad()
def _lost_by_merging(model: Any) -> float:
    """The norm of the error from rounding to the weights' dtype, over the norm of the adapter's change."""
    error = whole = 0.0
    for layer in lora.layers(model).values():
        if (weight := layer.get_base_layer().weight).dtype != torch.float32:
            before, change = weight.float(), lora.change_of(layer)
            error += ((before + change).to(weight.dtype) - before - change).square().sum().item()
            whole += change.square().sum().item()
    return float((error / whole) ** 0.5) if whole else 0.0


@torch.no_grad()
def _merge(wrapper: Any) -> None:
    for layer in lora.layers(wrapper).values():
        weight = layer.get_base_layer().weight
        weight.copy_(weight.float() + lora.change_of(layer))
    wrapper.unload()


def _save(model: Any, source: ModelConfig, target: Path) -> None:
    # Some published generation configs fail the check that saving makes, so save that file without it.
    generation, model.generation_config = model.generation_config, type(model.generation_config)()
    model.save_pretrained(target)
    generation.to_json_file(target / "generation_config.json")
    saved = {name: path.name for path in target.glob("*.safetensors") for name in _names(path)}
    if rest := _left_out(model, source, set(saved)):
        _add_tensors(target, saved, rest)
        if (architecture := load_architecture(source)).model_type != model.config.model_type:
            architecture.dtype = architecture.get_text_config().dtype = model.dtype
            architecture.save_pretrained(target)  # of which only the text part was loaded


def _names(path: Path) -> list[str]:
    with safe_open(path, "pt") as file:
        return list(file.keys())


def _left_out(model: Any, source: ModelConfig, saved: set[str]) -> dict[str, Tensor]:
    """The source's tensors that transformers does not load, such as a head that predicts several tokens."""
    stored = stored_tensors(source) or {}
    if not saved <= stored.keys():  # it has renamed some, so an old name may be that of a trained tensor
        return read_tensors(source, trial_load(source, stored)[1]["unexpected_keys"]) if stored else {}
    head = model.get_output_embeddings()
    [path] = (name for name, module in model.named_modules() if module is head)
    tied = as_in_checkpoint(model, {f"{path}.weight": head.weight.detach()})
    rest = read_tensors(source, stored.keys() - saved)
    return rest | {name: tied[name].clone() for name in tied.keys() & rest.keys()}


def _add_tensors(target: Path, saved: dict[str, str], tensors: dict[str, Tensor]) -> None:
    if (target / _ONE_FILE).exists():  # or the index would not be read
        first = (target / _ONE_FILE).rename(target / "model-trained.safetensors")
        saved = dict.fromkeys(saved, first.name)
    save_file(tensors, target / "model-rest.safetensors", {"format": "pt"})
    files = saved | dict.fromkeys(tensors, "model-rest.safetensors")
    size = sum((target / name).stat().st_size for name in set(files.values()))
    index = {"metadata": {"total_size": size}, "weight_map": dict(sorted(files.items()))}
    (target / _INDEX).write_text(json.dumps(index, indent=2))
