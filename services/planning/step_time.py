"""A rough time for the learner's step, from arithmetic and traffic. It only serves to compare settings."""

import math
from dataclasses import dataclass

from groupwise.config.planned import PlannedConfig
from groupwise.services.planning.hardware import Hardware
from groupwise.services.planning.model_profile import ModelProfile

FLOPS = 400e12
MEAN_LENGTH = 0.25  # of sampling.max_new_tokens; an exponential distribution then has 2% at the limit
_WITHIN_A_NODE, _BETWEEN_NODES, TO_HOST = 100e9, 25e9, 20e9  # bytes a second
_LAUNCH_PER_LAYER = 0.5e-3  # seconds that a micro-batch takes whatever its size
_HIDDEN = 0.5  # of the shorter of computing and communicating, when they overlap
_ADAM_ON_HOST = 0.5e9  # weights a second, for each rank


@dataclass(frozen=True)
class StepTime:
    """The estimated seconds of one training step."""

    computing: float
    communicating: float  # between the learner's ranks, as far as computing does not hide it
    offloading: float

    @property
    def seconds(self) -> float:
        return self.computing + self.communicating + self.offloading


def link_rate(gpus: int, hardware: Hardware) -> float:
    """Bytes a second between so many GPUs, one of which is the learner's."""
    return _WITHIN_A_NODE if gpus <= hardware.open_to("learner").gpus_per_node else _BETWEEN_NODES


def step_time(config: PlannedConfig, model: ModelProfile, hardware: Hardware, length: float = MEAN_LENGTH) -> StepTime:
    """For prompts at their limit, and completions that reach this `length` of theirs."""
    ranks, stage = config.learner.workers, config.learner.zero_stage
    layers = model.size("num_hidden_layers")
    prompt, completion = model.longest_prompt(config), length * config.sampling.max_new_tokens
    tokens = config.train.prompts_per_step * (prompt + config.sampling.group_size * completion) / ranks
    micro_batches = math.ceil(tokens * config.learner.sequence_parallel / config.learner.micro_batch_tokens)
    passes = max(micro_batches, 2)  # some rank's share is always larger
    forwards = 1 + bool(config.objective.kl_coef) + (config.teacher.is_set and not config.teacher.url)
    products = forwards + (1 if config.lora.rank else 2) + (config.learner.gradient_checkpointing)
    computing = 2 * products * model.active * tokens / FLOPS + passes * _LAUNCH_PER_LAYER * layers

    gradient = 4 * model.trained
    if stage == 3:
        sent = passes * (gradient + (forwards + 1) * model.width * model.parameters)
    else:
        sent = (passes * gradient if stage == 2 else 2 * gradient) + (model.width * model.trained if stage else 0)
    sending = sent * (ranks - 1) / ranks / link_rate(ranks, hardware)
    if config.learner.overlap and stage >= 2:
        sending -= _HIDDEN * min(sending, computing)
    # A split row exchanges queries, keys, values and outputs in every layer and pass, mostly within a node.
    states = 4 * products * tokens * model.width * model.size("hidden_size") * layers
    exchanging = states * (1 - 1 / config.learner.sequence_parallel) / _WITHIN_A_NODE

    offloading = 0.0
    if config.learner.offload_optimizer:  # the gradient's running sum goes both ways in every pass
        offloading = (2 * passes * gradient / TO_HOST + model.trained / _ADAM_ON_HOST) / ranks
    return StepTime(computing, sending + exchanging, offloading)
