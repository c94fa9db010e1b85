"""Decides, by comparing with the model's own forward pass, which fast paths a model may take."""

import logging
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from groupwise.config.schema import Config
from groupwise.learner import attention
from groupwise.learner.packing import Piece, lay_out
from groupwise.learner.policy import Policy, set_attention, share_prompts
from groupwise.records import Completion
from groupwise.transformers_compat import attention_of

logger = logging.getLogger(__name__)

# Mean gap in log-probs. bfloat16 rounds differently on the two paths; a wrong path is off by far more.
_TOLERANCE = {torch.float32: 2e-4, torch.bfloat16: 0.15}


@dataclass(frozen=True)
class Paths:
    shared: bool
    fused: bool  # whether attention over shared prompts runs on the flash kernel
    chunked: bool
    notices: tuple[str, ...]


def _probe(vocabulary: int) -> Piece:
    generator = np.random.default_rng(0)
    prompt, *completions = (generator.integers(vocabulary, size=size, dtype=np.int32) for size in (7, 9, 5, 3))
    records = [Completion.written(ids) for ids in completions]
    return Piece(prompt, tuple(records), (0.0,) * len(records))


def unshareable_layers(model: Any) -> str:
    """The probe is too short to show attention that is cut into long chunks, so such layers are known by name."""
    kinds = set(getattr(model.config.get_text_config(), "layer_types", None) or ())
    return ", ".join(sorted(kinds - {"full_attention", "sliding_attention"}))


def agree_on_paths(model: Any, config: Config, device: torch.device) -> Paths:
    """The paths that passed on every rank that has weights. Ranks on different paths would wait for each other.

    Every rank must call this. It leaves the model set up for them.
    """
    own_attention = attention_of(model)
    results: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(results, None if model.device.type == "meta" else choose_paths(model, config, device))
    found: list[Paths] = [each for each in results if each is not None]
    paths = Paths(
        shared=all(each.shared for each in found),
        fused=all(each.fused for each in found),
        chunked=all(each.chunked for each in found),
        notices=tuple(dict.fromkeys(notice for each in found for notice in each.notices)),
    )
    if paths.shared:
        share_prompts(model, fused=paths.fused)
    else:
        set_attention(model, own_attention)
    return paths


@torch.no_grad()
def choose_paths(model: Any, config: Config, device: torch.device) -> Paths:
    """Leaves the model set up for the packing that it returns. `device` is where it will train."""
    probe = _probe(model.get_input_embeddings().num_embeddings)

    def logprobs(*, shared: bool, chunked: bool, fused: bool = False) -> Tensor:
        batch = lay_out([probe], model.device, shared=shared)
        if fused and batch.layout:
            batch = replace(batch, layout=replace(batch.layout, device=device))
        result: Tensor = Policy(model, 1.0, chunked=chunked)(batch)[0]
        return result

    expected = logprobs(shared=False, chunked=False)

    def fault(*, shared: bool, chunked: bool, fused: bool = False) -> str | None:
        try:
            if shared:
                share_prompts(model, fused=fused)
            gap = (logprobs(shared=shared, chunked=chunked, fused=fused) - expected).abs().mean().item()
        except Exception as error:  # whatever an unusual architecture raises, the plain path is the answer
            logger.exception("a fast path failed its self-check")
            return f"{type(error).__name__}: {error}"[:200]
        return None if gap <= _TOLERANCE[model.dtype] else f"log-probs differ by {gap:.2g}"

    notices = []
    chunked = config.learner.head == "auto"
    if chunked and (reason := fault(shared=False, chunked=True)):
        chunked = False
        notices.append(f"This model's head cannot be chunked ({reason}); the learner holds whole logits.")

    shared = config.learner.packing == "auto"
    own_attention = attention_of(model)
    unusual = unshareable_layers(model)
    if shared and not unusual and attention.can_fuse(model, device):
        if not (reason := fault(shared=True, chunked=chunked, fused=True)):
            return Paths(True, True, chunked, tuple(notices))
        notices.append(f"The fused attention kernel cannot be used ({reason}); the learner uses a slower one.")
    if shared and (reason := f"it has {unusual} layers" if unusual else fault(shared=True, chunked=chunked)):
        shared = False
        set_attention(model, own_attention)
        notices.append(f"This model cannot share a prompt between completions ({reason}); the learner pads instead.")
    return Paths(shared, False, chunked, tuple(notices))
