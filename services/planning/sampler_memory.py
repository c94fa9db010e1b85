"""The memory of one rollout GPU, in bytes. These are formulas: vLLM measures its own needs only on a GPU."""

import math
from dataclasses import dataclass
from typing import Any

from groupwise.config.schema import Config
from groupwise.services.planning.learner_memory import RUNTIME
from groupwise.services.planning.model_profile import ModelProfile

VLLM_SHARE = 0.92  # of a card; vLLM's default
_PREFILL_TOKENS = 16384  # the most that vLLM computes at once


@dataclass(frozen=True)
class SamplerMemory:
    weights: int
    working: int  # activations, logits, CUDA graphs and the runtime
    reload: int  # held during a weight update, outside the engine's share of the card
    sequence: int  # the KV cache of one longest sequence
    share: float  # of the card, for all but the reload
    cache: int

    @property
    def least(self) -> int:
        """With room for one longest sequence. The cache takes whatever else there is."""
        return self.weights + self.working + self.reload + self.sequence

    @property
    def sequences(self) -> int:
        return self.cache // self.sequence


def _key_heads(text: Any) -> int:
    return int(getattr(text, "num_key_value_heads", None) or text.num_attention_heads)


def why_not_split(model: ModelProfile, gpus: int) -> str | None:
    """What of the model vLLM cannot divide among so many GPUs."""
    text = model.text
    counts = {
        "attention heads": text.num_attention_heads,
        "linear attention heads": getattr(text, "linear_num_key_heads", None),
        "MLP columns": getattr(text, "moe_intermediate_size", None) or getattr(text, "intermediate_size", None),
    }
    if gpus % _key_heads(text):  # fewer of them than GPUs are copied
        counts["key-value heads"] = _key_heads(text)
    return next((f"{count} {name}" for name, count in counts.items() if count and count % gpus), None)


def _cache_bytes(config: Config, model: ModelProfile) -> int:
    """Of one longest sequence."""
    text, gpus, tokens = model.text, int(config.rollout.tensor_parallel), model.longest_sequence(config)
    if getattr(text, "kv_lora_rank", None) and config.rollout.engine == "vllm":  # latent attention; no GPU has less
        per_token = text.kv_lora_rank + text.qk_rope_head_dim
    else:
        head = getattr(text, "qk_head_dim", None) or getattr(text, "head_dim", None)
        per_token = 2 * max(_key_heads(text) // gpus, 1) * (head or text.hidden_size // text.num_attention_heads)
    per_token *= 1 if str(config.rollout.vllm_args.get("kv_cache_dtype")).startswith("fp8") else model.width

    def layer(kind: str) -> int:
        if kind == "linear_attention" and hasattr(text, "linear_num_value_heads"):  # a float32 state
            return int(4 * text.linear_num_value_heads * text.linear_key_head_dim * text.linear_value_head_dim // gpus)
        window = text.sliding_window + _PREFILL_TOKENS if kind == "sliding_attention" else tokens
        return int(per_token * min(tokens, window))

    return sum(map(layer, getattr(text, "layer_types", None) or ["full_attention"] * text.num_hidden_layers))


def sampler_memory(config: Config, model: ModelProfile, card: int, taken: float = 0) -> SamplerMemory:
    """`taken` is what other workers hold of the same card."""
    text, gpus, arguments = model.text, int(config.rollout.tensor_parallel), config.rollout.vllm_args
    weights = model.width * model.parameters // gpus
    runtime = RUNTIME if config.device == "cuda" else 0
    mlp = model.active / text.num_hidden_layers / text.hidden_size  # about the sum of its three widths
    tokens = min(_PREFILL_TOKENS, config.rollout.max_sequences * model.longest_sequence(config))
    logits = 3 * 4 * config.rollout.max_sequences * text.vocab_size
    working = int(model.width * tokens * (4 * text.hidden_size + mlp / gpus)) + logits + runtime
    # Every GPU receives a whole layer while it holds the last, and vLLM builds its own part of it once more.
    layer = model.width * max(model.largest, model.largest_layer)
    reload = int(2 * max(layer, config.learner.bucket_mb * 2**20)) + layer // gpus + runtime // 3
    share = arguments.get("gpu_memory_utilization") or min(
        math.floor(100 * (1 - (taken + reload) / card)) / 100, VLLM_SHARE
    )
    cache = arguments.get("kv_cache_memory_bytes") or share * card - weights - working
    return SamplerMemory(weights, working, reload, _cache_bytes(config, model), share, max(int(cache), 0))
