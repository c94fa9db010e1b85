"""Refuses a run in which a model's rotary factors would depend on the length of a sequence."""

from typing import Any

from groupwise.config.schema import Config, ModelConfig
from groupwise.errors import InputError


def _switching_length(architecture: Any) -> int | None:
    """Beyond it, LongRoPE has other factors. Dynamic scaling begins only beyond the context, which no run passes."""
    rotary = getattr(architecture.get_text_config(), "rope_parameters", None) or {}
    by_layer_type = [rotary] if "rope_type" in rotary else [rope for rope in rotary.values() if isinstance(rope, dict)]
    lengths = (
        rope["original_max_position_embeddings"]
        for rope in by_layer_type
        if rope.get("rope_type") == "longrope"
        and any(rope.get(f"short_{name}") != rope.get(f"long_{name}") for name in ("factor", "mscale"))
    )
    return min(lengths, default=None)


def check_rotary(model: ModelConfig, longest: int, limits: str) -> None:
    """`longest` is the most tokens that the settings named in `limits` allow a sequence."""
    from groupwise.models.loading import load_architecture  # slow to import

    if (length := _switching_length(load_architecture(model))) and longest > length:
        raise InputError(
            f"model.name: {model.name} has other rotary factors (longrope) beyond {length:,} tokens, and a sequence "
            f"here may have {longest:,}. vLLM chooses the factors by the run and transformers by the batch, so the "
            f"log-probs would not be one model's. Lower {limits} to {length:,} or, to use the long factors at every "
            "length, give short_factor (and any short_mscale) the long values in the config.json of a copy of the model"
        )


def check_policy_rotary(config: Config) -> None:
    longest = config.data.max_prompt_tokens + config.longest_completion
    section = "eval" if config.longest_completion > config.sampling.max_new_tokens else "sampling"
    check_rotary(config.model, longest, f"data.max_prompt_tokens plus {section}.max_new_tokens")
    if config.rollout.engine != "transformers" and isinstance(
        own := config.rollout.vllm_args.get("max_model_len"), int
    ):
        check_rotary(config.model, own, "rollout.vllm_args.max_model_len")
