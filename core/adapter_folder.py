"""A PEFT adapter given as `model.name`, which stands for its base model with that adapter on it."""

import json
import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

from groupwise.config.schema import Config, LoraConfig
from groupwise.errors import InputError

if TYPE_CHECKING:
    from torch import Tensor

SETTINGS, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
PREFIX = "base_model.model."  # of each name in the weights' file
# Each changes the model in a way that a plain adapter's two matrices cannot.
_UNSUPPORTED = (
    *("use_dora", "rank_pattern", "alpha_pattern", "modules_to_save", "target_parameters", "lora_bias"),
    *("trainable_token_indices", "layer_replication", "alora_invocation_tokens", "use_qalora"),
)


def _folder(name: str) -> Path:
    """A hub adapter is `owner/name@commit`."""
    if Path(name).is_dir() or Path(name).is_absolute():
        return Path(name)
    from huggingface_hub import hf_hub_download

    repository, _, revision = name.partition("@")
    try:
        hf_hub_download(repository, WEIGHTS, revision=revision or None)
        return Path(hf_hub_download(repository, SETTINGS, revision=revision or None)).parent
    except (OSError, ValueError) as error:
        raise InputError(f"cannot fetch the adapter {name}: {str(error).strip()[:300]}") from None


def weights_file(name: str) -> Path:
    if not (path := _folder(name) / WEIGHTS).is_file():
        raise InputError(f"the adapter {name} has no {WEIGHTS}")
    return path


def read_tensors(name: str) -> dict[str, "Tensor"]:
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    try:
        tensors = load_file(weights_file(name))
    except SafetensorError as error:
        raise InputError(f"the adapter {name} is damaged: {error}") from None
    if other := next((each for each in tensors if not each.endswith((".lora_A.weight", ".lora_B.weight"))), None):
        raise InputError(f"the adapter {name} also holds {other}; merge it into its base model, and name that")
    return tensors


def _settings(name: str) -> dict[str, Any]:
    try:
        settings: dict[str, Any] = json.loads((_folder(name) / SETTINGS).read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {SETTINGS} of the adapter {name}: {error}") from None
    used = [key for key in _UNSUPPORTED if settings.get(key)]
    used += [key for key, plain in (("peft_type", "LORA"), ("bias", "none")) if settings.get(key, plain) != plain]
    # Such an adapter was trained against a base that its initialisation had changed.
    if str(settings.get("init_lora_weights")).startswith(("pissa", "olora", "loftq", "corda")):
        used.append("init_lora_weights")
    if used:
        raise InputError(
            f"the adapter {name} is no plain LoRA ({used[0]}: {settings[used[0]]}); merge it into its base model "
            "with PEFT's merge_and_unload, and name that"
        )
    return settings


def with_base_model(config: Config, adapter: str) -> Config:
    """`model.name` becomes the base that the adapter names, and `model.adapter` the adapter."""
    settings = _settings(adapter)
    base = settings.get("base_model_name_or_path")
    if not base or (not Path(base).is_dir() and (base.startswith(("/", ".")) or base.count("/") > 1)):
        raise InputError(
            f"model.name: {adapter} is an adapter, and its base model{f', {base},' if base else ''} is not to be "
            "found; set model.name to the base model, and model.adapter to the adapter"
        )
    base = str(Path(base).absolute()) if Path(base).is_dir() else base
    revision = settings.get("revision") or "main"
    return config.with_values({"model.name": base, "model.revision": revision, "model.adapter": adapter})


def with_its_shape(config: Config) -> Config:
    """`lora` becomes that of `model.adapter`, whose training the run continues."""
    assert config.model.adapter
    settings = _settings(config.model.adapter)
    rank = settings.get("r", 8)
    alpha = float(settings.get("lora_alpha", 8)) * (math.sqrt(rank) if settings.get("use_rslora") else 1)
    names = {name.rpartition(".lora_")[0].rpartition(".")[2] for name in read_tensors(config.model.adapter)}
    own, asked = LoraConfig(rank=rank, alpha=alpha, targets=tuple(sorted(names))), config.lora
    given: dict[str, Any] = {"rank": asked.rank, "targets": tuple(sorted(asked.targets))}
    given |= {"alpha": asked.alpha} if asked.alpha != LoraConfig().alpha else {}
    for key, value in given.items():
        if value and value != getattr(own, key):
            raise InputError(
                f"lora.{key}: training goes on from the adapter {config.model.adapter}, which has "
                f"{getattr(own, key)}; remove lora.{key}, or merge the adapter into its base model and name that"
            )
    if config.objective.reference_reset_every:
        raise InputError("objective.reference_reset_every: with an adapter, the reference is always the first model")
    return config.with_values({"lora": own})
