"""CPU stand-ins for the kernels that only CUDA has. They save for the backward pass what the real ones do."""

import itertools

import torch
from torch.nn import functional
from torch.nn.attention.bias import CausalBias

from tests.support.emulation.card import counters

aten = torch.ops.aten


def _scores(query, key, scale, bias=None, causal=False, window=-1):
    """[..., heads, q, k]. A causal sequence's last query is level with its last key."""
    scores = query @ key.mT * scale + (0 if bias is None else bias)
    behind = torch.arange(key.shape[-2] - query.shape[-2], key.shape[-2])[:, None] - torch.arange(key.shape[-2])
    hidden = (behind < 0) | (behind > window) & (window >= 0)
    return scores.masked_fill(hidden, -torch.inf) if causal else scores


def _attend(query, key, value, upstream=None, *, scale=None, **mask):
    """[..., heads, tokens, d], in float32. The output or, given its gradient, the gradients of the three inputs."""
    repeats, scale = query.shape[-3] // key.shape[-3], scale or query.shape[-1] ** -0.5
    queries, keys, values = query.float(), *(each.float().repeat_interleave(repeats, -3) for each in (key, value))
    weights = _scores(queries, keys, scale, **mask).softmax(-1).nan_to_num()
    if upstream is None:
        return [(weights @ values).to(query.dtype)]
    by_weights = upstream.float() @ values.mT
    by_scores = weights * (by_weights - (weights * by_weights).sum(-1, keepdim=True)) * scale
    shared = (
        each.unflatten(-3, (-1, repeats)).sum(-3) for each in (by_scores.mT @ queries, weights.mT @ upstream.float())
    )
    return [each.to(query.dtype) for each in (by_scores @ keys, *shared)]


def _ragged(query, key, value, query_starts, key_starts, scale, window_size, upstream=None):
    if query.dtype not in (torch.bfloat16, torch.float16) or {query_starts.dtype, key_starts.dtype} != {torch.int32}:
        raise RuntimeError("FlashAttention only support fp16 and bf16 data type, with int32 offsets")
    if query.shape[-1] != value.shape[-1] or query.shape[-1] > 256 or query.shape[-1] % 8:
        raise RuntimeError("FlashAttention needs one head size, a multiple of 8 up to 256")
    assert window_size[1] == 0, "only causal attention is emulated"
    counters.flash_calls += 1
    parts = []
    for own, seen in zip(*(itertools.pairwise(each.tolist()) for each in (query_starts, key_starts)), strict=True):
        inputs = [query[slice(*own)], key[slice(*seen)], value[slice(*seen)]]
        inputs += [] if upstream is None else [upstream[slice(*own)]]
        parts.append(_attend(*(t.transpose(0, 1) for t in inputs), scale=scale, causal=True, window=window_size[0]))
    return [torch.cat([part.transpose(0, 1) for part in each]) for each in zip(*parts, strict=True)]


def _varlen(query, key, value, query_starts, key_starts, _max_q, _max_k, _causal, scale, window_size, *_):
    [output] = _ragged(query, key, value, query_starts, key_starts, scale, window_size)
    sums = []
    for own, seen in zip(*(itertools.pairwise(each.tolist()) for each in (query_starts, key_starts)), strict=True):
        queries, keys = query[slice(*own)].float(), key[slice(*seen)].float()
        keys = keys.repeat_interleave(query.shape[1] // key.shape[1], 1)
        scores = _scores(queries.transpose(0, 1), keys.transpose(0, 1), scale, causal=True, window=window_size[0])
        sums.append(scores.logsumexp(-1))
    return output, torch.cat(sums, 1), torch.zeros(2, dtype=torch.uint64)


def _varlen_backward(upstream, query, key, value, _output, _sums, query_starts, key_starts, *rest):
    *_, scale, window_size = rest
    return tuple(_ragged(query, key, value, query_starts, key_starts, scale, window_size, upstream))


def _flash(query, key, value, _dropout=0.0, is_causal=False, _debug=False, *, scale=None):
    [output] = _attend(query, key, value, scale=scale, causal=is_causal)
    seed = torch.zeros(2, dtype=torch.uint64)
    return (
        output,
        torch.zeros(query.shape[:-1]),
        None,
        None,
        query.shape[2],
        key.shape[2],
        seed,
        seed[0],
        torch.empty(0),
    )


def _flash_backward(upstream, query, key, value, *rest, scale=None):
    return tuple(_attend(query, key, value, upstream, scale=scale, causal=rest[7]))


def _efficient(query, key, value, bias, _keep_sums, _dropout=0.0, is_causal=False, *, scale=None):
    [output] = _attend(query, key, value, scale=scale, bias=bias, causal=is_causal)
    return output, torch.zeros(query.shape[:-1]), torch.tensor(0), torch.tensor(0)


def _efficient_backward(upstream, query, key, value, bias, *rest, scale=None):
    return *_attend(query, key, value, upstream, scale=scale, bias=bias, causal=rest[-1] is True), None


def _in_float32(operator):
    """A GPU adds up half-precision products in float32. A CPU without bfloat16 instructions is far quicker so, too."""

    def kernel(*tensors, **options):
        if tensors[-1] is torch.float32:  # `out_dtype`
            return operator(*(each.float() for each in tensors[:-1]), **options)
        if len({each.dtype for each in tensors}) > 1 or tensors[0].dtype != torch.bfloat16:
            return operator(*tensors, **options)
        return operator(*(each.float() for each in tensors), **options).bfloat16()

    return kernel


STAND_INS = {
    **{name: _in_float32(getattr(aten, name)) for name in ("mm", "bmm", "addmm")},
    "_varlen_attn": _varlen,
    "_varlen_attn_backward": _varlen_backward,
    "_scaled_dot_product_flash_attention": _flash,
    "_scaled_dot_product_flash_attention_backward": _flash_backward,
    "_scaled_dot_product_efficient_attention": _efficient,
    "_scaled_dot_product_efficient_attention_backward": _efficient_backward,
    "histc": lambda values, *args, **kwargs: aten.histc(values.float(), *args, **kwargs).to(values.dtype),
}


def install():
    """torch chooses the attention kernel by asking the driver about the card. This chooses as for an H100."""
    on_cpu = functional.scaled_dot_product_attention

    def attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, enable_gqa=False):
        if not query.is_cuda:
            return on_cpu(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
        if isinstance(attn_mask, CausalBias):  # `causal_lower_right`, which the kernels take without a mask
            attn_mask, is_causal = None, True
        if attn_mask is None and query.itemsize == 2 and query.shape[-1] == value.shape[-1] <= 256:
            return aten._scaled_dot_product_flash_attention(query, key, value, 0.0, is_causal, scale=scale)[0]
        if attn_mask is not None and attn_mask.dtype == torch.bool:
            attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype).masked_fill(~attn_mask, -torch.inf)
        if query.shape[1] != key.shape[1]:  # only flash shares keys
            return aten._scaled_dot_product_attention_math(
                query, key, value, attn_mask, 0.0, is_causal, scale=scale, enable_gqa=enable_gqa
            )[0]
        return aten._scaled_dot_product_efficient_attention(
            query, key, value, attn_mask, True, 0.0, is_causal, scale=scale
        )[0]

    functional.scaled_dot_product_attention = attention
    # torch cannot construct this subclass under a dispatch mode in its usual way.
    CausalBias.__new__ = lambda kind, *_: torch.Tensor._make_subclass(kind, torch.empty(0))
