"""Shared-prompt attention on a GPU, by the variable-length flash kernel, with no mask or padding.

A query's keys may be in two calls, whose outputs are merged by their log-sum-exps. As in ring attention, the backward
pass of each call then takes the merged output and log-sum-exp. A sink is merged too, as a key with no value.
"""

from typing import Any

import torch
from torch import Tensor

from groupwise.learner.batching.layout import Layout
from groupwise.learner.model.attention_blocks import AttentionVariant, widened
from groupwise.learner.model.flash_calls import FlashCall, FlashCalls, Rows

_DROPOUT = 0.0


def _take(states: Tensor, rows: Rows) -> Tensor:
    return states[rows] if isinstance(rows, slice) else states.index_select(0, rows)


def _add(total: Tensor, rows: Rows, part: Tensor) -> None:
    if isinstance(rows, slice):
        total[rows].add_(part)
    else:
        total.index_add_(0, rows, part.to(total.dtype))


def _joined(parts: list[Tensor], dim: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)


def _options(call: FlashCall, scale: float) -> dict[str, Any]:
    before, after = call.reach
    return {"scale": scale, "window_size_left": before, "window_size_right": after}


def _forward(call: FlashCall, query: Tensor, key: Tensor, value: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """The output [queries, heads, d], and the log-sum-exp of each query's scores [heads, queries]."""
    inputs = _take(query, call.queries), _take(key, call.keys), _take(value, call.keys)
    output, lse, *_ = torch.ops.aten._flash_attention_forward(
        *inputs, *call.extents, _DROPOUT, call.is_causal, return_debug_mask=False, **_options(call, scale)
    )
    return output, lse


def _share(lse: Tensor, merged: Tensor) -> Tensor:
    """One call's share of the merged softmax, as a factor for its output."""
    return (lse - merged).exp().T[..., None]


class _Attention(torch.autograd.Function):
    """Keeps no copy of any key: the backward pass gathers them again, one call at a time."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, calls: FlashCalls, scale: float
    ) -> Tensor:
        parts = [_forward(call, query, key, value, scale) for call in calls.causal]
        output, lse = _joined([part[0] for part in parts], 0), _joined([part[1] for part in parts], 1)
        del parts
        for call in calls.to_prompts:
            other, other_lse = _forward(call, query, key, value, scale)
            merged = torch.logaddexp(own_lse := lse[:, call.queries], other_lse)
            own = _take(output, call.queries).mul_(_share(own_lse, merged))
            output[call.queries] = own.addcmul_(other, _share(other_lse, merged))
            lse[:, call.queries] = merged
        if sinks is not None:
            own_lse, lse = lse, torch.logaddexp(lse, sinks[:, None])
            output.mul_(_share(own_lse, lse))
        ctx.save_for_backward(query, key, value, sinks, output, lse)
        ctx.calls, ctx.scale = calls, scale
        return output

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        (query, key, value, sinks, output, lse), [grad_output] = ctx.saved_tensors, grad_outputs
        # A key's gradient is a sum over many sequences.
        grad_key, grad_value = (key.new_zeros(key.shape, dtype=torch.float32) for _ in range(2))
        dropout_state = query.new_zeros(2, dtype=torch.uint64), query.new_empty(0)

        def backward_of(call: FlashCall) -> Tensor:
            call_grad_query, call_grad_key, call_grad_value = torch.ops.aten._flash_attention_backward(
                *(_take(states, call.queries) for states in (grad_output, query)),
                *(_take(states, call.keys) for states in (key, value)),
                _take(output, call.queries),
                lse[:, call.queries].contiguous(),
                *call.extents,
                _DROPOUT,
                call.is_causal,
                *dropout_state,
                **_options(call, ctx.scale),
            )
            _add(grad_key, call.keys, call_grad_key)
            _add(grad_value, call.keys, call_grad_value)
            return call_grad_query  # type: ignore[no-any-return]

        grad_query = _joined([backward_of(call) for call in ctx.calls.causal], 0)
        for call in ctx.calls.to_prompts:
            _add(grad_query, call.queries, backward_of(call))
        grad_sinks = None
        if sinks is not None:
            expected = (grad_output * output).sum(-1, dtype=torch.float32)
            grad_sinks = -((sinks[:, None] - lse).exp() * expected.T).sum(1)
        return grad_query, grad_key.to(key.dtype), grad_value.to(value.dtype), grad_sinks, None, None


def attend(layout: Layout, query: Tensor, key: Tensor, value: Tensor, variant: AttentionVariant) -> Tensor:
    """[tokens, heads, d] in and out. The kernel lines a sequence's last query up with its last key."""
    calls = layout.once(FlashCalls, variant.window if variant.window and variant.window < layout.longest else None)
    home, size = query.device, value.shape[-1]
    # In the self-check, a model that has yet to be sharded is still on the CPU.
    inputs = (states.to(layout.device) for states in (query, key, widened(value, key.shape[-1])))
    sinks = None if variant.sinks is None else variant.sinks.to(layout.device, torch.float32, copy=True)
    function: Any = _Attention
    output: Tensor = function.apply(*inputs, sinks, calls, variant.scale)
    return output[..., :size].to(home)
