"""A longer context by YaRN, as changes to a model's config.json that transformers and vLLM read alike."""

from typing import Any

from groupwise.config.schema import ModelConfig
from groupwise.errors import InputError

# For these, the two libraries compute the same scaled positions. For others they may not: transformers reads Phi-3's
# YaRN as LongRoPE, and vLLM takes four times the original context for Qwen2-VL's.
MODEL_TYPES = (
    *("llama", "mistral", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "qwen3_next", "qwen3_5", "qwen3_5_moe"),
    *("qwen3_vl", "glm4_moe", "smollm3"),
)


def _why_not(architecture: Any) -> str | None:
    text = architecture.get_text_config()
    if not (rotary := getattr(text, "rope_parameters", None)):
        return "it has no rotary position embedding"
    if "rope_type" not in rotary:
        return "its kinds of layer each have a rotary embedding of their own"
    if rotary["rope_type"] != "default":
        return f"its positions are already scaled ({rotary['rope_type']})"
    if architecture.model_type not in MODEL_TYPES:
        return f"the sampler and the learner are known to scale positions alike only for {', '.join(MODEL_TYPES)}"
    if hasattr(text, "original_max_position_embeddings"):
        return "its config has original_max_position_embeddings, from which transformers would scale and vLLM would not"
    if getattr(text, "dual_chunk_attention_config", None):
        return "it has dual chunk attention, with which vLLM ignores the scaling"
    return None


def config_overrides(model: ModelConfig, architecture: Any) -> dict[str, Any]:
    """What `model.yarn_factor` changes in the stored architecture. Raises `InputError` if the model cannot take it."""
    if model.yarn_factor is None:
        return {}
    if reason := _why_not(architecture):
        raise InputError(f"model.yarn_factor: {model.name} ({architecture.model_type}) cannot take it: {reason}")
    text = architecture.get_text_config()
    original = text.max_position_embeddings
    scaling = {"rope_type": "yarn", "factor": model.yarn_factor, "original_max_position_embeddings": original}
    # `type` is the older name of `rope_type`, and vLLM refuses a config in which the two differ.
    rotary = text.rope_parameters | scaling | ({"type": "yarn"} if "type" in text.rope_parameters else {})
    changes = {"rope_parameters": rotary, "max_position_embeddings": int(original * model.yarn_factor)}
    return changes if text is architecture else {"text_config": changes}


def apply(architecture: Any, overrides: dict[str, Any]) -> None:
    architecture.get_text_config().update(overrides.get("text_config", overrides))


def factor_in(overrides: dict[str, Any]) -> float:
    return float(overrides.get("text_config", overrides)["rope_parameters"]["factor"])
