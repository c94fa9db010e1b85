"""CPU versions of the kernels that only CUDA has. They save for the backward pass what the real ones do."""

import itertools

import torch
from torch.nn import functional
from torch.nn.attention.bias import CausalBias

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


def _ragged(query, key, value, query_starts, key_starts, most_queries, most_keys, dropout_p, is_causal, **options):
    """For each sequence: where its queries are, its inputs as [heads, tokens, d] in float32, and their scores."""
    assert (query_starts.dtype, query_starts[-1], key_starts[-1]) == (torch.int32, len(query), len(key))
    assert (most_queries >= query_starts.diff().max(), most_keys >= key_starts.diff().max()) == (True, True)
    assert (query_starts.diff().min() > 0, key_starts.diff().min() > 0, dropout_p) == (True, True, 0)
    if query.shape[-1] != value.shape[-1] or query.shape[-1] > 256 or query.shape[-1] % 8:
        raise RuntimeError("FlashAttention needs one head size, a multiple of 8 up to 256")
    mask = {"causal": is_causal or options["window_size_right"] == 0, "window": options["window_size_left"]}
    for own, seen in zip(*(itertools.pairwise(each.tolist()) for each in (query_starts, key_starts)), strict=True):
        keys, values = (each[slice(*seen)].float().transpose(0, 1) for each in (key, value))
        keys, values = (each.repeat_interleave(query.shape[1] // key.shape[1], 0) for each in (keys, values))
        queries = query[slice(*own)].float().transpose(0, 1)
        yield slice(*own), queries, keys, values, _scores(queries, keys, options["scale"], **mask)


def ragged_flash(query, key, value, *extents, **options):
    """`aten._flash_attention_forward`, for sequences of many lengths."""
    parts = [(scores, values) for *_, values, scores in _ragged(query, key, value, *extents[:6], **options)]
    output = torch.cat([(scores.softmax(-1) @ values).transpose(0, 1) for scores, values in parts]).to(query.dtype)
    sums = torch.cat([scores.logsumexp(-1) for scores, _ in parts], 1)
    return output, sums, *(torch.zeros(size, dtype=torch.uint64) for size in (2, ())), torch.empty(0)


def ragged_flash_backward(upstream, query, key, value, output, sums, *extents, **options):
    """Like the real kernel, it takes the softmax's normaliser and its output as given."""
    assert sums.is_contiguous()
    parts = []
    for own, queries, keys, values, scores in _ragged(query, key, value, *extents[:6], **options):
        pull, given = (each[own].float().transpose(0, 1) for each in (upstream, output))
        weights = (scores - sums[:, own, None]).exp()
        by_scores = weights * (pull @ values.mT - (pull * given).sum(-1, keepdim=True)) * options["scale"]
        shared = (each.unflatten(0, (key.shape[1], -1)).sum(1) for each in (by_scores.mT @ queries, weights.mT @ pull))
        parts.append([each.transpose(0, 1) for each in (by_scores @ keys, *shared)])
    return tuple(torch.cat(each).to(query.dtype) for each in zip(*parts, strict=True))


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


ON_THE_CPU = {
    **{name: _in_float32(getattr(aten, name)) for name in ("mm", "bmm", "addmm")},
    "_flash_attention_forward": ragged_flash,
    "_flash_attention_backward": ragged_flash_backward,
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
