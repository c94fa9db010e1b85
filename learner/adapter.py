"""LoRA, through PEFT. Samplers never see an adapter: they get the weights with it merged in."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from groupwise.config.schema import Config
from groupwise.errors import InputError
from groupwise.transformers_compat import is_conv1d
from groupwise.vision import tower


def targets(model: Any, config: Config) -> list[str]:
    """The paths of the linear layers to adapt. The head is never one: it may be the embedding too."""
    left_alone = {model.get_output_embeddings(), *(each for part in tower(model) for each in part.modules())}
    linear = {
        path: path.rpartition(".")[2]
        for path, module in model.named_modules()
        if (isinstance(module, nn.Linear) or is_conv1d(module)) and module not in left_alone
    }
    names = sorted(set(linear.values()))
    if unknown := [name for name in config.lora.targets if name not in names]:
        raise InputError(f"lora.targets: '{unknown[0]}' cannot be adapted; choose from {', '.join(names)}")
    return [path for path, name in linear.items() if name in (config.lora.targets or names)]


def add(model: Any, config: Config) -> Any:
    """Changes the model in place, so that only the adapter trains. Returns PEFT's wrapper round it."""
    from peft import LoraConfig, get_peft_model

    # By whole paths, also in what is saved: PEFT reads a bare `up_proj` as the fused experts' weights too.
    paths = targets(model, config)
    settings = LoraConfig(task_type="CAUSAL_LM", r=config.lora.rank, lora_alpha=config.lora.alpha, target_modules=paths)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(config.seed)
        wrapper = get_peft_model(model, settings, autocast_adapter_dtype=False, revision=config.model.revision)
    wrapper.peft_config["default"].target_modules = paths
    return wrapper.eval()


@contextlib.contextmanager
def switched_off(model: nn.Module) -> Iterator[None]:
    layers: list[Any] = [module for module in model.modules() if hasattr(module, "base_layer")]
    for layer in layers:
        layer.enable_adapters(False)
    try:
        yield
    finally:
        for layer in layers:
            layer.enable_adapters(True)


@dataclass(frozen=True)
class Weight:
    """One weight of the model as a sampler has it."""

    name: str
    parameter: nn.Parameter
    layer: Any = None  # PEFT's, if the weight is adapted

    @property
    def sources(self) -> list[nn.Parameter]:
        return list(self.layer.parameters()) if self.layer else [self.parameter]

    @torch.no_grad()
    def value(self) -> Tensor:
        """A merged weight is a copy. Merging in place and undoing it would round the base a little more each step."""
        merged: Tensor = self.parameter.data
        return merged + self.layer.get_delta_weight("default") if self.layer else merged


def sampler_weights(model: nn.Module) -> list[Weight]:
    weights = []
    for name, parameter in model.named_parameters():
        path, adapted, leaf = name.partition(".base_layer.")
        if adapted:
            weights.append(Weight(f"{path}.{leaf}", parameter, model.get_submodule(path) if leaf == "weight" else None))
        elif ".lora_" not in name:
            weights.append(Weight(name, parameter))
    return weights
