"""What differs between families of vision-language models, and how pictures enter any of them.

A picture's features go where its record says, never where a token has a certain id: a model may sample that token.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from groupwise.records import Picture

Arrays = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class Family:
    tower: tuple[str, ...]  # the base model's modules that turn pixels into features
    inputs: tuple[str, ...]  # what they take from the processor
    axis: int  # along which the inputs of several pictures are joined
    smallest: Callable[[Any], Arrays]  # inputs that give one feature


def _smallest_grid(config: Any) -> Arrays:
    vision = config.vision_config
    side, size = vision.spatial_merge_size, 3 * vision.temporal_patch_size * vision.patch_size**2
    return {"pixel_values": np.ones((side**2, size), np.float32), "image_grid_thw": np.array([[1, side, side]])}


def _smallest_tile(config: Any) -> Arrays:
    side = config.vision_config.patch_size * config.scale_factor
    pixels = np.ones((1, 1, 3, side, side), np.float32)
    return {"pixel_values": pixels, "pixel_attention_mask": np.ones((1, 1, side, side), np.bool_)}


_QWEN = Family(("visual",), ("pixel_values", "image_grid_thw"), 0, _smallest_grid)
_SMOL = Family(("vision_model", "connector"), ("pixel_values", "pixel_attention_mask"), 1, _smallest_tile)
FAMILIES = {"qwen2_vl": _QWEN, "qwen2_5_vl": _QWEN, "idefics3": _SMOL, "smolvlm": _SMOL}


def family_of(architecture: Any) -> Family | None:
    return FAMILIES.get(architecture.model_type)


def tower(model: Any) -> list[nn.Module]:
    """Empty for a model of text alone."""
    family = family_of(model.config)
    return [getattr(model.base_model, name) for name in family.tower] if family else []


def _features(model: Any, inputs: list[Arrays]) -> Tensor:
    family, device = FAMILIES[model.config.model_type], model.get_input_embeddings().weight.device
    joined = {key: np.concatenate([each[key] for each in inputs], family.axis) for key in family.inputs}
    tensors = {key: torch.from_numpy(value).to(device) for key, value in joined.items()}
    features = model.base_model.get_image_features(**tensors, return_dict=True).pooler_output
    return torch.cat([each.flatten(0, -2) for each in features])


def embed(model: Any, input_ids: Tensor, placed: Sequence[tuple[Picture, int]], *, in_step: bool = False) -> Tensor:
    """Input embeddings. With each picture comes the index of its prompt's start, counting through the rows.

    With `in_step` the tower runs even without a picture, as it does on the other ranks.
    """
    embeddings: Tensor = model.get_input_embeddings()(input_ids)
    if not placed:
        smallest = FAMILIES[model.config.model_type].smallest(model.config)
        return embeddings + 0 * _features(model, [smallest]).sum() if in_step else embeddings
    distinct = {picture.digest: picture for picture, _ in placed}
    sizes = [len(picture.slots) for picture in distinct.values()]
    computed = _features(model, [picture.inputs for picture in distinct.values()]).split(sizes)  # type: ignore[no-untyped-call,unused-ignore]
    features = dict(zip(distinct, computed, strict=True))
    slots = torch.from_numpy(np.concatenate([start + picture.slots for picture, start in placed])).to(input_ids.device)
    values = torch.cat([features[picture.digest] for picture, _ in placed]).to(embeddings.dtype)
    return embeddings.flatten(0, 1).index_copy(0, slots, values).view_as(embeddings)
