"""Models from the hub: the one commit that a run uses, and downloading its weights ahead of the workers."""

import json
from pathlib import Path

from groupwise.config.schema import ModelConfig
from groupwise.errors import InputError
from groupwise.models.adapter_folder import SETTINGS
from groupwise.models.hub_cache import cached_path, fetch_file, is_known_absent

WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


def cannot_load(model: ModelConfig, error: Exception) -> InputError:
    return InputError(f"model.name: cannot load {model.name}: {str(error).strip()[:400] or type(error).__name__}")


class HubError(InputError):
    """The hub failed or could not be reached. If it has served this run before, it will do so again."""


def as_outage(error: BaseException) -> HubError | None:
    """The same error as a `HubError`, if the hub's client is behind it, however it has been wrapped."""
    cause: BaseException | None = error
    while cause is not None:
        if type(cause).__module__.partition(".")[0] in ("huggingface_hub", "httpx", "httpx2"):
            return HubError(str(error).strip()[:600] if isinstance(error, InputError) else f"the hub: {error!s:.600}")
        cause = cause.__cause__ or cause.__context__
    return None


def is_on_hub(model: ModelConfig) -> bool:
    return not Path(model.name).is_dir()


def is_adapter(model: ModelConfig) -> bool:
    """Whether it has an adapter's settings, and no model's."""

    def has(file: str) -> bool:
        try:
            fetch_file(model.name, file, model.revision)
        except (OSError, ValueError):
            return False
        return True

    return not has("config.json") and has(SETTINGS)


def commit_of(model: ModelConfig, file: str = "config.json") -> str:
    """The commit that the model's revision points to now. A branch may move while a run lasts."""
    try:
        return fetch_file(model.name, file, model.revision).parent.name
    except (OSError, ValueError) as error:
        raise cannot_load(model, error) from error


def download_weights(model: ModelConfig) -> None:
    """Downloads the weight files that transformers would load into this machine's cache, unless they are there."""
    from huggingface_hub import errors, hf_hub_download

    unreachable: Exception | None = None
    cached = [name for name in WEIGHT_FILES if cached_path(model.name, name, model.revision)]
    for name in cached or [name for name in WEIGHT_FILES if not is_known_absent(model.name, name, model.revision)]:
        try:
            found = Path(hf_hub_download(model.name, name, revision=model.revision))
        except errors.LocalEntryNotFoundError as error:  # offline, the cache may still have the next
            unreachable = error
        except errors.EntryNotFoundError:
            continue
        else:
            shards = json.loads(found.read_bytes())["weight_map"].values() if name.endswith(".json") else ()
            for shard in sorted(set(shards)):
                hf_hub_download(model.name, shard, revision=model.revision)
            return
    raise unreachable or InputError(f"model.name: {model.name} has no weights; it should have {WEIGHT_FILES[0]}")
