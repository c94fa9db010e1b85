"""Attention for a packed row in which completions share their prompt, as functions that transformers calls.

Each segment attends to its prefix and, causally, to itself. The cost follows the real sequences, never the square of
the row.
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from groupwise.learner.batching.layout import Layout
from groupwise.learner.model import attention_blocks, attention_fused
from groupwise.learner.model.attention_blocks import AttentionVariant

IN_BLOCKS, FUSED = "groupwise_blocks", "groupwise_fused"
_IMPLEMENTED = ("scaling", "sliding_window", "softcap", "s_aux")
# transformers hands every layer the model's own arguments too.
_NOT_ABOUT_ATTENTION = (
    *("position_ids", "cache_position", "use_cache", "return_dict", "logits_to_keep", "token_type_ids"),
    *("output_attentions", "output_hidden_states", "output_router_logits"),
)
_PLAIN = {"dropout": 0, "is_causal": True}


def _variant(module: Any, head_size: int, arguments: dict[str, Any]) -> AttentionVariant:
    """Raises for an argument that is not implemented here, which the self-check takes as a reason to pad instead."""
    for name, value in arguments.items():
        plain = value is None or (name in _PLAIN and value == _PLAIN[name])
        if not plain and name not in _IMPLEMENTED and name not in _NOT_ABOUT_ATTENTION:
            raise NotImplementedError(f"its attention takes {name}")
    if arguments.get("softcap") and arguments.get("s_aux") is not None:
        raise NotImplementedError("its attention has both sinks and a soft cap")
    # Some models pass their sliding window; others leave it to the mask that we replace.
    window = arguments.get("sliding_window", getattr(module.config, "sliding_window", None))
    kinds = getattr(module.config, "layer_types", None)
    window = None if kinds and kinds[module.layer_idx] != "sliding_attention" else window
    return AttentionVariant(
        arguments.get("scaling") or head_size**-0.5, window, arguments.get("softcap"), arguments.get("s_aux")
    )


def _attention(
    attend: Callable[[Layout, Tensor, Tensor, Tensor, AttentionVariant], Tensor],
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    _mask: None = None,
    *,
    shared_layout: Layout,
    **arguments: Any,
) -> tuple[Tensor, None]:
    """Takes [1, heads, tokens, d] and returns [1, tokens, heads, d], as transformers expects."""
    variant = _variant(module, query.shape[-1], arguments)
    attend = attention_blocks.attend if shared_layout.two_way else attend  # the flash kernel is causal throughout
    query, key, value = (states[0].transpose(0, 1) for states in (query, key, value))
    if (split := shared_layout.split) is None:
        return attend(shared_layout, query, key, value, variant)[None], None
    query, key, value = (split.by_heads(states, shared_layout.tokens) for states in (query, key, value))
    if variant.sinks is not None:
        variant = replace(variant, sinks=variant.sinks.chunk(split.size)[split.rank])
    return split.by_tokens(attend(shared_layout, query, key, value, variant))[None], None


attention_in_blocks = functools.partial(_attention, attention_blocks.attend)
fused_attention = functools.partial(_attention, attention_fused.attend)


def can_fuse(model: Any, device: torch.device) -> bool:
    """The flash kernel needs a GPU and half precision, and has no soft cap."""
    capped = getattr(model.config.get_text_config(), "attn_logit_softcapping", None)
    return bool(device.type == "cuda" and model.dtype == torch.bfloat16 and not capped)


AttentionInterface.register(IN_BLOCKS, attention_in_blocks)
AttentionInterface.register(FUSED, fused_attention)
