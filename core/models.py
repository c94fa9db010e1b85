"""Loading a model and its tokenizer, the same way for the learner, the engines and the driver."""

import hashlib
import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from groupwise import adapter_folder, float32_head
from groupwise.config.schema import Config, ModelConfig
from groupwise.config.section import is_template_file
from groupwise.errors import InputError
from groupwise.hub import cannot_load, commit_of, is_on_hub
from groupwise.model_files import local_file, stored_tensors, weight_files
from groupwise.vision import accept_decoder_inputs, family_of, tower

# `check_loading` reads the report. Later versions of transformers would swap layers for kernels from the hub, chosen
# for inference.
_LOADING = {"output_loading_info": True, "ignore_mismatched_sizes": True, "use_kernels": False}


def _origin(model: ModelConfig) -> dict[str, Any]:
    return {"revision": model.revision, "trust_remote_code": model.trust_remote_code}


def _load(loader: Any, model: ModelConfig, **kwargs: Any) -> Any:
    try:
        return loader.from_pretrained(model.name, **_origin(model), **kwargs)
    except (OSError, ValueError, SafetensorError) as error:
        raise cannot_load(model, error) from error


def load_architecture(model: ModelConfig) -> Any:
    return _load(AutoConfig, model)


def context_length(model: ModelConfig) -> int | None:
    return getattr(load_architecture(model).get_text_config(), "max_position_embeddings", None)


def sees_images(model: ModelConfig) -> bool:
    try:
        return family_of(load_architecture(model)) is not None
    except InputError:  # a tokenizer alone is enough for some commands
        return False


def _model_class(model: ModelConfig) -> Any:
    return transformers.AutoModelForImageTextToText if sees_images(model) else AutoModelForCausalLM


def load_processor(model: ModelConfig) -> Any:
    try:
        processor = _load(transformers.AutoProcessor, model, **model.processor_kwargs)
    except ImportError as error:
        raise InputError(f"{model.name} needs groupwise's vision extra: {str(error).strip()[:200]}") from None
    for key in model.processor_kwargs:
        if not any(hasattr(each, key) for each in (processor, processor.image_processor)) and "_pixels" not in key:
            raise InputError(f"model.processor_kwargs.{key} is no setting of the processor of {model.name}")
    return processor


def load_tokenizer(model: ModelConfig) -> Any:
    """An adapter that has a tokenizer was trained with that one."""
    own = adapter_folder.folder_of(model.adapter) if model.adapter else None
    source = model.model_copy(update={"name": str(own)}) if own and (own / "tokenizer.json").is_file() else model
    try:
        tokenizer = AutoTokenizer.from_pretrained(source.name, **_origin(source))
    except (OSError, ValueError, TypeError, AttributeError) as error:
        if is_on_hub(source) or any(Path(source.name).glob("tokenizer*")):
            raise cannot_load(source, error) from error
        tokenizer = None
    # Without its files, some classes make a tokenizer that knows only their special tokens.
    if tokenizer is None or not tokenizer("a b", add_special_tokens=False)["input_ids"] or tokenizer.vocab_size < 16:
        raise InputError(
            f"model.name: {source.name} has no tokenizer; save the one that the model was trained with into the folder"
        )
    if sees_images(model) and (legacy := local_file(source, "chat_template.json", fetch=True)):  # the processor's
        tokenizer.chat_template = json.loads(legacy.read_bytes())["chat_template"]
    if model.chat_template and not is_template_file(model.chat_template):
        tokenizer.chat_template = model.chat_template
    elif model.chat_template:
        try:
            tokenizer.chat_template = Path(model.chat_template).read_text("utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise InputError(f"model.chat_template: cannot read {model.chat_template}: {error}") from None
    return tokenizer


def some_of(names: Collection[str]) -> str:
    """For a message."""
    return ", ".join(sorted(names)[:5]) + (f" and {len(names) - 5:,} more" if len(names) > 5 else "")


def check_loading(model: ModelConfig, report: dict[str, Any]) -> None:
    """transformers draws at random what a checkpoint does not give it, and only logs that."""
    if missing := report["missing_keys"]:
        instead = (
            f"; it has unexpected ones instead: {some_of(others)}" if (others := report["unexpected_keys"]) else ""
        )
        raise InputError(
            f"model.name: {model.name} is missing tensors, which would start at random: {some_of(missing)}{instead}"
        )
    for name, stored, wanted in sorted(report["mismatched_keys"]):
        raise InputError(
            f"model.name: {name} of {model.name} has the shape {list(stored)}, and its config.json asks for "
            f"{list(wanted)}"
        )


def _options(model: ModelConfig, architecture: Any) -> dict[str, Any]:
    options: dict[str, Any] = {"dtype": torch.bfloat16 if model.dtype == "bfloat16" else torch.float32}
    if getattr(architecture.get_text_config(), "attn_logit_softcapping", None):
        options["attn_implementation"] = "eager"  # transformers' default attention ignores Gemma 2's soft cap
    return options


def load_model(model: ModelConfig, *, weights: bool = True, images: bool = True) -> Any:
    """The model on the CPU, in evaluation mode: dropout would make the learner disagree with the sampler.

    Without `weights`, its parameters are on the meta device. Without `images`, a vision tower does not train.
    """
    if weights:
        options = _options(model, load_architecture(model)) | _LOADING
        loaded, report = _load(_model_class(model), model, **options)
        check_loading(model, report)
    else:
        loaded = _from_config(model)
    for module in tower(loaded):
        module.requires_grad_(images and not model.freeze_vision)
    accept_decoder_inputs(loaded)
    if model.float32_head:
        float32_head.install(loaded, model.name)
    return loaded.eval()


def load_frozen(config: Config, *, weights: bool = True) -> Any:
    """The model of `Config.for_frozen`, with any adapter on it."""
    from groupwise import lora

    model = load_model(config.model, weights=weights, images=False)
    if config.model.adapter:
        lora.add(model, adapter_folder.with_its_shape(config))
    return model


def _from_config(model: ModelConfig) -> Any:
    from accelerate import init_empty_weights

    architecture = load_architecture(model)
    with init_empty_weights(include_buffers=False):
        options = _options(model, architecture) | {"trust_remote_code": model.trust_remote_code}
        hollow = _model_class(model).from_config(architecture, **options)
    hollow.tie_weights()
    return hollow


def trial_load(model: ModelConfig, stored: dict[str, torch.Tensor]) -> tuple[Any, dict[str, Any]]:
    """Has transformers load tensors that have shapes and no values. Returns the model and transformers' report."""
    hollow = _from_config(model)
    try:
        loaded, report = type(hollow).from_pretrained(
            None,
            config=hollow.config,
            state_dict=dict(stored),
            device_map="meta",
            **_LOADING,
        )
    except (RuntimeError, ValueError) as error:
        raise cannot_load(model, error) from error
    loaded.tie_weights()  # without values it cannot see that a stored head is the embedding
    return loaded, report


def load_skeleton(model: ModelConfig) -> Any:
    """The model's names and shapes. If its weights are on this machine, it also knows what they are called there."""
    stored = stored_tensors(model) if weight_files(model) else None
    return trial_load(model, stored)[0] if stored else _from_config(model)


def end_token_ids(model: ModelConfig, tokenizer: Any) -> frozenset[int]:
    """Every id that the checkpoint calls an end of text; nothing else is taken from its generation config."""
    try:
        declared = GenerationConfig.from_pretrained(model.name, revision=model.revision).eos_token_id
    except OSError:  # the file is optional
        declared = getattr(load_architecture(model).get_text_config(), "eos_token_id", None)
    ids = declared if isinstance(declared, list) else [declared]
    return frozenset(token for token in [*ids, tokenizer.eos_token_id] if token is not None)


def model_identity(model: ModelConfig) -> str:
    """Tells one model from another without reading it all: a hub commit, or samples of a folder's weights."""
    if model.adapter:
        digest = hashlib.sha256(adapter_folder.weights_file(model.adapter).read_bytes())
        return f"{model_identity(model.model_copy(update={'adapter': None}))} with adapter {digest.hexdigest()[:16]}"
    if is_on_hub(model):
        return f"{model.name}@{commit_of(model)}"
    folder = Path(model.name)
    digest = hashlib.sha256()
    for path in sorted([*folder.glob("*.safetensors"), *folder.glob("pytorch_model*.bin")]):
        size = path.stat().st_size
        with path.open("rb") as file:
            for offset in range(0, size, max(size // 64, 2**16)):
                file.seek(offset)
                digest.update(file.read(2**16))
    return f"weights {digest.hexdigest()[:16]}"
