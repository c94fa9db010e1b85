"""For the transformers engine: decoding a token without copying the cache, as transformers does twice by default."""

from typing import Any

from torch import Tensor
from torch.nn import functional
from transformers import AttentionInterface, DynamicLayer

from groupwise.models.transformers_compat import sdpa_attention

SPARE_TOKENS = 64


class _PreallocatedLayer(DynamicLayer):  # type: ignore[misc]
    """Keys and values are the start of longer tensors, so they move only once in `SPARE_TOKENS` tokens."""

    def __init__(self, keys: Tensor, values: Tensor) -> None:
        super().__init__()
        self.lazy_initialization(keys, values)
        self.keys, self.values = self._buffers = keys, values

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        start = self.get_seq_length()
        end = start + key_states.shape[2]
        keys, values = self._buffers
        if end > keys.shape[2]:
            padding = (0, 0, 0, end + SPARE_TOKENS - keys.shape[2])
            keys, values = self._buffers = functional.pad(keys, padding), functional.pad(values, padding)
        keys[:, :, start:end], values[:, :, start:end] = key_states, value_states
        self.keys, self.values = keys[:, :, :end], values[:, :, :end]
        return self.keys, self.values


def preallocate_cache(cache: Any) -> None:
    """Makes the cache append in place, after which it may only grow. Windowed and recurrent layers are unchanged."""
    for index, layer in enumerate(cache.layers):
        if type(layer) is DynamicLayer and layer.get_seq_length():
            cache.layers[index] = _PreallocatedLayer(layer.keys, layer.values)


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """One token's heads that share a key head go in as that head's several queries, so no key is repeated."""
    rows, heads, tokens, size = query.shape
    by_head = options.get("position_bias") is not None or (attention_mask is not None and attention_mask.shape[1] > 1)
    if tokens > 1 or heads == key.shape[1] or by_head:
        return sdpa_attention(module, query, key, value, attention_mask, **options), None
    output = functional.scaled_dot_product_attention(
        query.reshape(rows, key.shape[1], -1, size), key, value, attention_mask, scale=options.get("scaling")
    )
    return output.reshape(rows, 1, heads, -1), None


def share_key_heads() -> None:
    """Registers `_attention` for this process. The name stays `sdpa`, since some models choose their masks by it."""
    AttentionInterface.register("sdpa", _attention)
