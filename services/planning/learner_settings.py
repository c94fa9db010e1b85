"""Chooses the learner's ZeRO stage, recomputation and micro-batch budget, and finds what would help if none fit."""

import itertools
from collections.abc import Iterator
from typing import Any

from groupwise.config.planned import PlannedConfig
from groupwise.config.schema import Config
from groupwise.services.planning.defaults import DEFAULT_BUDGET, fill, settle
from groupwise.services.planning.hardware import Hardware
from groupwise.services.planning.learner_memory import learner_fits
from groupwise.services.planning.model_profile import ModelProfile
from groupwise.services.planning.step_time import step_time

_BUDGETS = [2**power for power in range(10, 17)]
_WORTH_MORE_MEMORY = 1.02  # the least gain in speed
_STAGE, _RECOMPUTE, _BUDGET = "learner.zero_stage", "learner.gradient_checkpointing", "learner.micro_batch_tokens"


def lowest_stage(config: Config) -> int:
    return 2 if config.learner.offload_optimizer is True else 1 if config.model.dtype == "bfloat16" else 0


def _stages(config: Config) -> range:
    """One rank has nothing to shard."""
    return range(lowest_stage(config), lowest_stage(config) + 1 if config.learner.workers == 1 else 4)


def fastest(config: Config, model: ModelProfile, hardware: Hardware, room: float) -> PlannedConfig | None:
    """Of the settings that fit in `room` bytes a GPU, for the config's number of ranks."""

    def seconds(option: PlannedConfig) -> float:
        return step_time(option, model, hardware).seconds

    if model.unmeasurable:
        config = fill(config, {_RECOMPUTE: True, _BUDGET: DEFAULT_BUDGET})
    # For each stage and recomputation, the budgets that are worth their memory, largest first.
    ladders = []
    for stage, recompute in itertools.product(_stages(config), (False, True)):
        options = [settle(config, {_STAGE: stage, _RECOMPUTE: recompute, _BUDGET: budget}) for budget in _BUDGETS]
        fast_enough = _WORTH_MORE_MEMORY * seconds(options[-1])
        enough = next(index for index, option in enumerate(options) if seconds(option) <= fast_enough)
        ladders.append(options[max(enough, _BUDGETS.index(DEFAULT_BUDGET)) :: -1])
    best = None
    for ladder in sorted(ladders, key=lambda ladder: seconds(ladder[0])):
        faster = [option for option in ladder if best is None or seconds(option) < seconds(best)]
        if faster and learner_fits(faster[-1], model, room):
            best = next(option for option in faster if learner_fits(option, model, room))
    return best


def most_frugal(config: Config) -> PlannedConfig:
    return settle(config, {_STAGE: _stages(config)[-1], _RECOMPUTE: True, _BUDGET: _BUDGETS[0]})


def _changes(config: PlannedConfig) -> Iterator[tuple[str, dict[str, Any]]]:
    learner, ranks = config.learner, config.learner.workers
    if not learner.gradient_checkpointing:
        yield "set learner.gradient_checkpointing to true", {_RECOMPUTE: True}
    if learner.zero_stage != 3 and ranks > 1:
        yield "set learner.zero_stage to 3", {_STAGE: 3}
    if learner.micro_batch_tokens != _BUDGETS[0]:
        yield "set learner.micro_batch_tokens to auto", {_BUDGET: _BUDGETS[0]}
    if not (learner.offload_optimizer or config.lora.rank):
        stage = max(learner.zero_stage, 2)
        yield "set learner.offload_optimizer", {"learner.offload_optimizer": True, _STAGE: stage}
    if (config.frozen_models or (config.objective.kl_coef and not config.lora.rank)) and not learner.offload_reference:
        yield "set learner.offload_reference", {"learner.offload_reference": True}


def remedies(config: PlannedConfig, model: ModelProfile, room: float) -> list[str]:
    """The changes, in words, of which any one makes the learner fit. Each has been planned to see that it does."""
    found = [text for text, values in _changes(config) if learner_fits(config.with_values(values), model, room)]
    adapted = config.with_values({"lora.rank": 16})
    if not config.lora.rank and learner_fits(adapted, ModelProfile(adapted), room):
        found.append("train a LoRA adapter (lora.rank)")

    def shortened(tokens: int) -> PlannedConfig:
        return config.with_values({"sampling.max_new_tokens": tokens})

    lengths = [2**power for power in range(8, (config.sampling.max_new_tokens - 1).bit_length())]
    if fitting := list(itertools.takewhile(lambda tokens: learner_fits(shortened(tokens), model, room), lengths)):
        found.append(f"lower sampling.max_new_tokens to {fitting[-1]}")
    more = (config.learner.workers * 2**doublings for doublings in range(1, 6))
    sharded = (config.with_values({"learner.workers": ranks, _STAGE: 3}) for ranks in more)
    if larger := next((option for option in sharded if learner_fits(option, model, room)), None):
        found.append(f"give the learner {larger.learner.workers} GPUs")
    return found
