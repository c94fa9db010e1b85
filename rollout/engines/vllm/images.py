"""Pictures as vLLM's engine takes them when they have been processed already."""

from typing import Any

import numpy as np
import torch

from groupwise.records import Picture
from groupwise.rollout.engines.vllm.vllm_compat import (
    MultiModalFieldConfig,
    MultiModalKwargsItems,
    PlaceholderRange,
    mm_input,
)


def _item(picture: Picture, dtype: torch.dtype) -> Any:
    inputs = {key: torch.tensor(value) for key, value in picture.inputs.items()}
    if "pixel_attention_mask" in inputs:  # tiles, which vLLM wants without the batch's axis
        inputs = {key: value[0] for key, value in inputs.items()}
    if "image_grid_thw" not in inputs:
        inputs["num_patches"] = torch.tensor([len(inputs["pixel_values"])])
    inputs["pixel_values"] = inputs["pixel_values"].to(dtype)
    fields = {
        key: MultiModalFieldConfig.flat_from_sizes("image", torch.tensor([len(value)]))
        if key.startswith("pixel")
        else MultiModalFieldConfig.batched("image", keep_on_cpu=True)
        for key, value in inputs.items()
    }
    return MultiModalKwargsItems.from_hf_inputs(inputs, fields)["image"][0]


def with_pictures(token_ids: list[int], pictures: tuple[Picture, ...], dtype: torch.dtype, salt: str) -> Any:
    places = [
        PlaceholderRange(picture.span.start, len(picture.span), torch.from_numpy(np.isin(picture.span, picture.slots)))
        for picture in pictures
    ]
    return mm_input(
        token_ids,
        MultiModalKwargsItems({"image": [_item(picture, dtype) for picture in pictures]}),
        {"image": [f"{salt}-{picture.digest}" for picture in pictures]},  # it caches the tower's output by these
        {"image": places},
        cache_salt=salt,
    )
