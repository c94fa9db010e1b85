"""Models from the hub: the one commit that a run uses, and downloading its weights ahead of the workers."""

import json
from pathlib import Path

from groupwise.config.schema import Model
from groupwise.errors import InputError

_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")


def cannot_load(model: Model, error: Exception) -> InputError:
    return InputError(f"model.name: cannot load {model.name}: {str(error).strip()[:400]}")


def is_on_hub(model: Model) -> bool:
    return not Path(model.name).is_dir()


def _fetch(model: Model, name: str) -> Path | None:
    """The file in the cache, or None if the model has no such file."""
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(model.name, name, revision=model.revision))
    except (OSError, ValueError, errors.EntryNotFoundError) as error:
        if isinstance(error, errors.EntryNotFoundError) and name in _WEIGHTS:
            return None
        raise cannot_load(model, error) from error


def commit_of(model: Model) -> str:
    """What its revision stands for now. A branch may move while a run lasts."""
    from transformers.utils.hub import cached_file

    try:
        return Path(str(cached_file(model.name, "config.json", revision=model.revision))).parent.name
    except (OSError, ValueError) as error:
        raise cannot_load(model, error) from error


def download_weights(model: Model) -> None:
    """Into this machine's cache, unless they are there: the files that transformers would load, and no other format."""
    found = next((path for name in _WEIGHTS if (path := _fetch(model, name))), None)
    if found and found.suffix == ".json":
        for shard in sorted(set(json.loads(found.read_bytes())["weight_map"].values())):
            _fetch(model, shard)
