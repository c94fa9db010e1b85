"""Loading a model and its tokenizer, the same way for the learner, the engines and the driver."""

import hashlib
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from groupwise.config.schema import ModelConfig
from groupwise.config.section import is_template_file
from groupwise.errors import InputError
from groupwise.hub import cannot_load, commit_of, is_on_hub
from groupwise.vision import family_of, tower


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
    tokenizer = _load(AutoTokenizer, model)
    if sees_images(model):
        tokenizer.chat_template = load_processor(model).chat_template or tokenizer.chat_template
    if model.chat_template and not is_template_file(model.chat_template):
        tokenizer.chat_template = model.chat_template
    elif model.chat_template:
        try:
            tokenizer.chat_template = Path(model.chat_template).read_text("utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise InputError(f"model.chat_template: cannot read {model.chat_template}: {error}") from None
    return tokenizer


def load_model(model: ModelConfig, *, weights: bool = True) -> Any:
    """The model on the CPU, in evaluation mode: dropout would make the learner disagree with the sampler.

    Without `weights`, its parameters are on the meta device.
    """
    architecture, loader = load_architecture(model), _model_class(model)
    options: dict[str, Any] = {"dtype": torch.bfloat16 if model.dtype == "bfloat16" else torch.float32}
    if getattr(architecture.get_text_config(), "attn_logit_softcapping", None):
        options["attn_implementation"] = "eager"  # transformers' default attention ignores Gemma 2's soft cap
    if weights:
        loaded = _load(loader, model, **options)
    else:
        from accelerate import init_empty_weights

        with init_empty_weights(include_buffers=False):
            loaded = loader.from_config(architecture, trust_remote_code=model.trust_remote_code, **options)
        loaded.tie_weights()
    for module in tower(loaded):
        module.requires_grad_(not model.freeze_vision)
    return loaded.eval()


def load_skeleton(model: ModelConfig) -> Any:
    """The model's names and shapes, without weights."""
    loader = _model_class(model)
    with torch.device("meta"):
        return loader.from_config(load_architecture(model), trust_remote_code=model.trust_remote_code)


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
