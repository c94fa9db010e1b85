"""A rough time for a step, from arithmetic and traffic. It ranks layouts, so only the ratios of its rates matter."""

import math
from dataclasses import dataclass

from groupwise.config.planned import PlannedConfig
from groupwise.services.planning.hardware import Hardware
from groupwise.services.planning.model_profile import ModelProfile

_FLOPS = 400e12
_WITHIN_A_NODE, _BETWEEN_NODES = 100e9, 25e9  # bytes a second
_LAUNCH_PER_LAYER = 0.5e-3  # seconds that a micro-batch takes whatever its size


@dataclass(frozen=True)
class StepTime:
    """The estimated seconds of one training step."""

    computing: float
    communicating: float  # between the learner's ranks; the two do not overlap

    @property
    def seconds(self) -> float:
        return self.computing + self.communicating


def step_time(config: PlannedConfig, model: ModelProfile, hardware: Hardware) -> StepTime:
    """For prompts and completions at their limits."""
    ranks, stage = config.learner.workers, config.learner.zero_stage
    layers = model.size("num_hidden_layers")
    prompt, completion = model.longest_prompt(config), config.sampling.max_new_tokens
    tokens = config.train.prompts_per_step * (prompt + config.sampling.group_size * completion) / ranks
    micro_batches = math.ceil(tokens * config.learner.sequence_parallel / config.learner.micro_batch_tokens)
    passes = max(micro_batches, 2)  # some rank's share is always larger
    forwards = 1 + bool(config.objective.kl_coef) + (config.teacher.is_set and not config.teacher.url)
    products = forwards + (1 if config.lora.rank else 2) + (config.learner.gradient_checkpointing)
    computing = 2 * products * model.active * tokens / _FLOPS + passes * _LAUNCH_PER_LAYER * layers

    gradient = 4 * model.trained
    if stage == 3:
        sent = passes * (gradient + (forwards + 1) * model.width * model.parameters)
    else:
        sent = (passes * gradient if stage == 2 else 2 * gradient) + (model.width * model.trained if stage else 0)
    rate = _WITHIN_A_NODE if ranks <= hardware.open_to("learner").gpus_per_node else _BETWEEN_NODES
    # A split row exchanges queries, keys, values and outputs in every layer and pass, mostly within a node.
    states = 4 * products * tokens * model.width * model.size("hidden_size") * layers
    exchanging = states * (1 - 1 / config.learner.sequence_parallel) / _WITHIN_A_NODE
    return StepTime(computing, sent * (ranks - 1) / ranks / rate + exchanging)
