"""Shared-prompt attention on a GPU: one call of the variable-length flash kernel, with no mask or padding."""

import inspect
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.varlen import AuxRequest, varlen_attn

from groupwise.learner.attention_blocks import Variant, widened
from groupwise.learner.layout import Layout, send

_SHARES_KEYS = "enable_gqa" in inspect.signature(varlen_attn).parameters  # older torch lacks it


class _Ragged:
    """The row's own order as queries, and for each segment its prefix and itself as keys."""

    def __init__(self, layout: Layout) -> None:
        self.keys = send(np.concatenate([each.keys for each in layout.in_order]), layout.device)
        sizes = np.array([(len(each.own), len(each.prefix) + len(each.own)) for each in layout.in_order]).T
        starts = np.pad(sizes.cumsum(1), ((0, 0), (1, 0)))
        self.extents = (*(send(each.astype(np.int32), layout.device) for each in starts), *sizes.max(1).tolist())


def attend(layout: Layout, query: Tensor, key: Tensor, value: Tensor, variant: Variant) -> Tensor:
    """[tokens, heads, d] in and out. The kernel lines a segment's last query up with its last key."""
    ragged, home, size = layout.once(_Ragged), query.device, value.shape[-1]
    # In the self-check, a model that has yet to be sharded is still on the CPU.
    query, key, value = (each.to(layout.device) for each in (query, key, value))
    key, value = (each.index_select(0, ragged.keys) for each in (key, widened(value, key.shape[-1])))
    options: dict[str, Any] = {"enable_gqa": True} if _SHARES_KEYS else {}
    if not _SHARES_KEYS:
        key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], dim=1) for each in (key, value))
    options |= {"scale": variant.scale, "window_size": ((variant.window or 0) - 1, 0)}
    flash: Any = varlen_attn
    if variant.sinks is None:
        output = flash(query, key, value, *ragged.extents, **options)
        return cast(Tensor, output[..., :size].to(home))

    # A sink scales the output by the share of the softmax that it leaves, which follows from the log-sum-exp.
    output, sums = flash(query, key, value, *ragged.extents, return_aux=AuxRequest(lse=True), **options)
    sums = sums.detach().T
    if torch.is_grad_enabled():
        # The kernel gives that no gradient. The mean score under fixed weights has the same one, by queries and keys.
        mean_score = variant.scale * (query * flash(query.detach(), key.detach(), key, *ragged.extents, **options))
        mean_score = mean_score.sum(-1, dtype=torch.float32)
        sums = sums + (mean_score - mean_score.detach())
    left = torch.sigmoid(sums - variant.sinks.to(sums.device))
    return cast(Tensor, (output[..., :size] * left[..., None].to(output.dtype)).to(home))
