"""Estimates of what a model takes on a GPU, in bytes."""

from dataclasses import dataclass
from typing import Any

from groupwise.config.schema import Config

GIB = 2**30
_CONTEXTS = 2 * GIB  # CUDA's own, in two processes, and what a checkpoint gathers


@dataclass(frozen=True)
class ModelSize:
    parameters: int
    hidden: int
    layers: int
    vocabulary: int
    mlp: int  # the width that one token passes through
    tower: int = 0  # values that a vision tower which trains keeps for each token of a picture

    @classmethod
    def of(cls, config: Config) -> "ModelSize":
        from groupwise.models import load_skeleton

        model = load_skeleton(config.model)
        text = model.config.get_text_config()
        mlp = getattr(text, "intermediate_size", None) or 4 * text.hidden_size
        if experts := getattr(text, "num_experts_per_tok", None):
            mlp = experts * getattr(text, "moe_intermediate_size", mlp)
            mlp += getattr(text, "shared_expert_intermediate_size", 0)
        return cls(
            model.num_parameters(),
            text.hidden_size,
            text.num_hidden_layers,
            text.vocab_size,
            mlp,
            _tower_values(model, config),
        )


def _tower_values(model: Any, config: Config) -> int:
    vision = getattr(model.config, "vision_config", None)
    if vision is None or config.model.freeze_vision or config.lora.rank:
        return 0
    patches = (getattr(vision, "spatial_merge_size", None) or getattr(model.config, "scale_factor", 1)) ** 2
    layers = getattr(vision, "depth", None) or vision.num_hidden_layers
    return int(patches * layers * 28 * getattr(vision, "embed_dim", vision.hidden_size))


def _width(config: Config) -> int:
    return 2 if config.model.dtype == "bfloat16" else 4


def _learner_state(config: Config, size: ModelSize) -> float:
    """What stays between steps."""
    learner, rank = config.learner, config.lora.rank
    ranks, stage = int(learner.workers), int(learner.zero_stage)
    copies = 2 if config.objective.kl_coef and not (rank or learner.offload_reference) else 1
    weights = _width(config) * copies / (ranks if stage == 3 else 1)
    gradients = 4 / (ranks if stage >= 2 else 1)
    optimizer = 0 if learner.offload_optimizer else 12 / ranks if stage else 8
    # The inputs and outputs of a layer's seven matrices come to about 22 times the hidden size.
    trained = 22 * rank * size.hidden * size.layers if rank else size.parameters
    return size.parameters * weights + trained * (gradients + optimizer)


def learner_memory(config: Config, size: ModelSize) -> int:
    """On each learner GPU, during a step."""
    layer = 12 * size.hidden + 4 * size.mlp  # values kept per token; with recomputation, only its input stays
    recomputed = config.learner.gradient_checkpointing is True
    kept = size.layers * size.hidden + layer if recomputed else size.layers * layer
    kept += size.tower // 8 if recomputed else size.tower  # a tower has 12 layers or more
    activations = _width(config) * config.learner.micro_batch_tokens * kept
    head = (0 if config.lora.rank else 6 * size.vocabulary * size.hidden) + 2 * GIB
    return int(_learner_state(config, size) + activations + head)


def sampler_memory(config: Config, size: ModelSize) -> int:
    """The weights on each rollout GPU; the rest of it holds the KV cache."""
    return size.parameters * _width(config) // config.rollout.tensor_parallel


def beside_learner(config: Config, size: ModelSize, total: float) -> float:
    """What a GPU has left for the sampler while the learner waits on it."""
    return total - _learner_state(config, size) - _CONTEXTS
