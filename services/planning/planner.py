"""Replaces every `auto` in a config, from the model and the hardware, and refuses a layout that cannot run."""

from collections.abc import Iterator
from dataclasses import dataclass

from groupwise.config.planned import PlannedConfig
from groupwise.config.schema import Config
from groupwise.config.vllm_args import checked_vllm_args
from groupwise.errors import InputError
from groupwise.learner.model.split_limits import why_not_split_rows
from groupwise.services.planning import learner_settings
from groupwise.services.planning.defaults import fill, resolve_device, settle
from groupwise.services.planning.hardware import GIB, Hardware
from groupwise.services.planning.learner_memory import RUNTIME, LearnerMemory, learner_memory
from groupwise.services.planning.model_profile import ModelProfile
from groupwise.services.planning.resources import check_fits, reward_gpus
from groupwise.services.planning.sampler_memory import VLLM_SHARE, SamplerMemory, sampler_memory, why_not_split
from groupwise.services.planning.step_time import step_time

_USABLE = 0.9  # of a learner's GPU; the rest is for fragmentation


@dataclass(frozen=True)
class MemoryPlan:
    """The model's sizes, and the memory that each role needs for it."""

    model: ModelProfile
    learner: LearnerMemory
    sampler: SamplerMemory


@dataclass(frozen=True)
class Plan:
    """A config with every `auto` replaced, and notices for the user."""

    config: PlannedConfig
    notices: list[str]
    memory: MemoryPlan | None = None  # a run on a CPU needs none

    def sized(self) -> MemoryPlan:
        """The memory plan or, on a CPU, what the same work would take of a GPU."""
        if self.memory:
            return self.memory
        model = ModelProfile(self.config)
        return MemoryPlan(model, learner_memory(self.config, model), sampler_memory(self.config, model, GIB))


def make_plan(config: Config, hardware: Hardware, *, planning: bool = False) -> Plan:
    """Raises `InputError` for what cannot run. With `planning`, the hardware is another machine's, with vLLM."""
    asked, config = config.rollout.engine, resolve_device(config, hardware, planning=planning)
    notices = []
    if (asked, config.rollout.engine, config.device) == ("auto", "transformers", "cuda"):
        is_mixture = config.objective.algorithm.engine
        why = "vLLM cannot sample from a mixture" if is_mixture else "install groupwise's vllm extra for vLLM"
        notices.append(f"Sampling with transformers, which is slow on GPUs; {why}.")
    if config.rollout.engine == "vllm" and config.renormalises and not config.sampling.top_k:
        notices.append(
            f"So that vLLM can report what top-p kept, training samples with a top_k of {config.top_k_in_vllm} too. "
            "A smaller sampling.top_k is faster."
        )
    lowest = learner_settings.lowest_stage(config)
    if config.learner.zero_stage != "auto" and config.learner.zero_stage < lowest:
        reason = "offloading the optimizer" if lowest == 2 else "accumulating bfloat16 gradients in float32"
        notices.append(f"Using ZeRO stage {lowest}, the lowest that allows {reason}.")
        config = config.with_values({"learner.zero_stage": lowest})
    config = fill(config, {"rollout.colocate": config.device == "cuda" and hardware.gpus - reward_gpus(config) < 2})
    if colocated := config.rollout.colocate:
        turns = "Learner and sampler take turns on one device, so"
        notices += [f"{turns} train.max_staleness acts as 0."] if config.train.max_staleness else []
        notices += [] if config.eval.blocking else [f"{turns} eval.blocking acts as true."]
        config = config.with_values({"eval.blocking": True})
    if colocated or config.device == "cpu":
        ranks = config.learner.least_ranks
        config = fill(config, {"learner.workers": ranks, "rollout.workers": 1, "rollout.tensor_parallel": 1})
    if (ranks := config.learner.least_ranks) > 1 and (obstacle := _why_not_split_rows(config, ranks)):
        raise InputError(f"learner.sequence_parallel: {obstacle}")
    if config.device == "cuda":
        return _GpuPlanner(config, hardware, notices).plan()
    planned = settle(config, {"learner.zero_stage": lowest})
    check_fits(planned, hardware)
    return Plan(planned, notices)


def _why_not_split_rows(config: Config, ranks: int) -> str | None:
    from groupwise.models.loading import load_architecture

    models = (config, *map(config.for_frozen, config.frozen_models.values()))
    reasons = (why_not_split_rows(model, load_architecture(model.model), ranks) for model in models)
    return next(filter(None, reasons), None)


def _its(gpus: int) -> str:
    return "its GPU" if gpus == 1 else f"each of its {gpus} GPUs"


def _memory_limits(config: Config, sampler: SamplerMemory, card: int) -> dict[str, str]:
    """The config's own limits on vLLM's memory, and how much room each one gives."""
    effects = {
        "gpu_memory_utilization": f"gives the sampler {sampler.share * card / GIB:.1f} GiB",
        "kv_cache_memory_bytes": (
            f"gives the KV cache {sampler.cache / 2**20:,.1f} MiB, and one longest sequence takes "
            f"{sampler.sequence / 2**20:,.1f}"
        ),
    }
    return {key: effect for key, effect in effects.items() if key in checked_vllm_args(config)}


class _GpuPlanner:
    """`tp` is a sampler's tensor parallelism, and `sp` the learner's sequence parallelism."""

    def __init__(self, config: Config, hardware: Hardware, notices: list[str]) -> None:
        self._config, self._hardware, self._notices = config, hardware, notices
        # Before the model is read, refuse what is too much even with the least of everything.
        check_fits(settle(config), hardware)
        self._model = ModelProfile(config)
        self._learning, self._sampling = hardware.open_to("learner"), hardware.open_to("rollout")
        self._free = min(int(hardware.gpus - reward_gpus(config)), hardware.open_to("learner", "rollout").gpus)
        self._colocated = config.rollout.colocate
        self._for_rewards = reward_gpus(config) % 1 * self._learning.gpu_memory if self._colocated else 0
        # A sampler that sleeps keeps its runtime.
        self._learner_room = self._learning.gpu_memory - self._for_rewards - (RUNTIME if self._colocated else 0)

    def plan(self) -> Plan:
        tp_sizes = self._tp_sizes()
        fitting = (self._fit_learner(tp, sp) for sp in self._sp_sizes() for tp in tp_sizes)
        config = next(filter(None, fitting), None) or learner_settings.most_frugal(
            self._divide_gpus(tp_sizes[-1], self._rank_counts(tp_sizes[-1])[-1], self._config.learner.least_ranks)
        )
        check_fits(config, self._hardware)
        learner = learner_memory(config, self._model)
        sampler = self._sampler(config, learner.waiting + learner.runtime if self._colocated else 0)
        self._check_sampler(config, sampler, learner)
        self._check_learner(config, learner)
        self._notices += self._cautions(config, sampler)
        if config.rollout.engine == "vllm" and sampler.share < VLLM_SHARE:
            share = {"gpu_memory_utilization": max(sampler.share, 0.05)}
            config = config.with_values({"rollout.vllm_args": share | checked_vllm_args(config)})
        return Plan(config, self._notices, MemoryPlan(self._model, learner, sampler))

    def _sampler(self, config: PlannedConfig, taken: float = 0) -> SamplerMemory:
        return sampler_memory(config, self._model, self._sampling.gpu_memory, taken + self._for_rewards)

    def _sampler_with_tp(self, gpus: int) -> SamplerMemory:
        return self._sampler(settle(self._config.with_values({"rollout.tensor_parallel": gpus})))

    def _possible_tp_sizes(self) -> list[int]:
        """Each tensor parallelism that the model allows and a node has the GPUs for."""
        counts = range(1, self._sampling.gpus_per_node + 1) if self._config.rollout.engine == "vllm" else [1]
        return [gpus for gpus in counts if gpus.bit_count() == 1 and not why_not_split(self._model, gpus)]

    def _tp_sizes(self) -> list[int]:
        """To try, in order: the fewest GPUs that hold a group of longest sequences, then fewer that hold any."""
        config = self._config
        if (gpus := config.rollout.tensor_parallel) != "auto":
            if part := why_not_split(self._model, gpus):
                raise InputError(
                    f"rollout.tensor_parallel: the model's {part} cannot be divided among {gpus} GPUs; "
                    f"use auto, or one of {', '.join(map(str, self._possible_tp_sizes()))}"
                )
            return [gpus]
        least = settle(config)
        samplers, ranks = least.rollout.workers, least.learner.workers
        tp_sizes: list[int] = []
        for gpus in self._possible_tp_sizes():
            if tp_sizes and (gpus * samplers + ranks > self._free or self._sampling.places(gpus) < samplers):
                break
            tp_sizes = [gpus, *(fewer for fewer in tp_sizes if self._sampler_with_tp(fewer).sequences)]
            sampler = self._sampler_with_tp(gpus)
            if sampler.sequences >= config.sampling.group_size and not sampler.overcommitted:
                break
        return tp_sizes

    def _sp_sizes(self) -> Iterator[int]:
        """Over how many ranks to try splitting a row, in order."""
        learner = self._config.learner
        yield learner.least_ranks
        if learner.sequence_parallel != "auto":
            return
        for ranks in range(2, min(self._learning.gpus_per_node + 1, self._free)):
            divides = learner.workers == "auto" or learner.workers % ranks == 0
            if ranks.bit_count() == 1 and divides and not _why_not_split_rows(self._config, ranks):
                yield ranks

    def _rank_counts(self, tp: int) -> range:
        """Half of the GPUs learn, or those reserved for it, or more if memory needs it."""
        config = self._config
        if config.learner.workers != "auto":
            return range(config.learner.workers, config.learner.workers + 1)
        samplers, learning = config.rollout.workers, self._learning.gpus
        sampling = tp * (1 if samplers == "auto" else samplers)
        most = max(min(self._free - sampling, learning), 1)
        half = learning if self._hardware.reserves_for("learner") and learning < self._free else self._free // 2
        return range(min(max(half, 1), most) if samplers == "auto" else most, most + 1)

    def _divide_gpus(self, tp: int, ranks: int, sp: int) -> Config:
        """Samplers take the GPUs that so many ranks leave, and those too few for another go to the learner."""
        samplers, ranks = self._config.rollout.workers, max(ranks - ranks % sp, sp)
        if samplers == "auto":
            samplers = max(min((self._free - ranks) // tp, self._sampling.places(tp)), 1)
        learners = max(min(self._free - samplers * tp, self._learning.gpus) // sp, 1) * sp
        sampling = {"rollout.tensor_parallel": tp, "rollout.workers": samplers}
        return fill(self._config, sampling | {"learner.workers": learners, "learner.sequence_parallel": sp})

    def _fit_learner(self, tp: int, sp: int) -> PlannedConfig | None:
        counts = self._rank_counts(tp)
        layouts = (self._divide_gpus(tp, ranks, sp) for ranks in counts if ranks % sp == 0 or counts[-1] == ranks > sp)
        room = _USABLE * self._learner_room
        found = (learner_settings.fastest(layout, self._model, self._hardware, room) for layout in layouts)
        return next(filter(None, found), None)

    def _refuse(self, message: str, hardware: Hardware) -> None:
        """Unless the size of the GPUs is only a guess."""
        if any(node.gpu for node in hardware.nodes):
            raise InputError(message)
        self._notices.append(
            f"No GPU node is up yet, so each GPU is taken to have {hardware.gpu_memory // GIB} GiB. Then {message}."
        )

    def _check_learner(self, config: PlannedConfig, learner: LearnerMemory) -> None:
        room = self._learner_room
        if learner.total <= _USABLE * room:
            return
        remedies = learner_settings.remedies(config, self._model, _USABLE * room)
        advice = ", or ".join(remedies) or "no single setting is enough: use a smaller model or larger GPUs"
        message = (
            f"it needs {learner.total / GIB:.1f} GiB of {room / GIB:.1f} on {_its(config.learner.workers)}, at "
            f"the longest sequence of {self._model.longest_sequence(config):,} tokens; {advice}"
        )
        if learner.total > room:
            self._refuse(f"the learner does not fit: {message}", self._learning)
        else:
            self._notices.append(f"The learner barely fits: {message}.")

    def _check_sampler(self, config: PlannedConfig, sampler: SamplerMemory, learner: LearnerMemory) -> None:
        if sampler.possible and not sampler.overcommitted:
            return
        card, beside = self._sampling.gpu_memory, ""
        limits = _memory_limits(config, sampler, card)
        remedies = [f"remove rollout.vllm_args.{key}" for key in limits]
        if sampler.sequence > GIB and sampler.weights < card:
            remedies.append(f"lower sampling.max_new_tokens (now {config.sampling.max_new_tokens})")
        wider = next((gpus for gpus in self._possible_tp_sizes() if not self._sampler_with_tp(gpus).overcommitted), 0)
        if self._colocated:
            if learner.total > self._learner_room:  # the learner's own refusal says more
                return
            beside = f", of which the learner keeps {(learner.waiting + learner.runtime) / GIB:.1f}"
            remedies += [] if config.lora.rank else ["train a LoRA adapter (lora.rank)"]
            remedies.append("add a GPU")
        elif config.rollout.tensor_parallel < wider < self._free:
            remedies.append(f"give each sampler {wider} GPUs (rollout.tensor_parallel)")
        elif config.rollout.engine != "vllm":
            remedies.append("use vLLM, which can split it over GPUs")
        beside += "".join(f"; {key} {effect}" for key, effect in limits.items())
        message = (
            f"on {_its(config.rollout.tensor_parallel)} the weights take {sampler.weights / GIB:.1f} GiB, and it needs "
            f"about {sampler.least / GIB:.1f} with one longest sequence and a weight update; a GPU has {card / GIB:.1f}"
            f"{beside}; {', or '.join(remedies) or 'use a smaller model, or more or larger GPUs'}"
        )
        if sampler.possible:
            self._notices.append(f"The sampler may not fit: {message}.")
        else:
            self._refuse(f"the sampler does not fit: {message}", self._sampling)

    def _cautions(self, config: PlannedConfig, sampler: SamplerMemory) -> Iterator[str]:
        rollout, size = config.rollout, config.sampling.group_size
        if reason := self._model.unmeasurable:
            yield (
                f"This model's activations cannot be measured without a GPU ({reason}), so the plan may be too low. "
                "`groupwise selftest CONFIG` gives the real peak."
            )
        asked = config.train.prompts_per_step * size * (1 + config.train.max_staleness) / rollout.workers
        if rollout.engine != "vllm" and 0 < sampler.sequences < min(rollout.max_sequences, asked):
            yield f"Only {sampler.sequences} longest sequences fit the sampler; lower rollout.max_sequences to that."
        elif 0 < sampler.sequences < size and not sampler.overcommitted:
            yield (
                f"The KV cache holds {sampler.sequences} longest sequences, fewer than a group of {size}, so long "
                "completions will wait for each other; more GPUs for each sampler would help (rollout.tensor_parallel)."
            )
        time = step_time(config, self._model, self._hardware)
        if time.communicating > max(2 * time.computing, 5):
            yield (
                f"The learner's ranks may spend {time.communicating / time.seconds:.0%} of a step exchanging weights "
                f"and gradients (ZeRO-{config.learner.zero_stage}). A smaller model, LoRA or GPUs with more memory "
                "would allow a layout with less traffic."
            )


def describe_memory(config: PlannedConfig, memory: MemoryPlan) -> list[str]:
    model, learner, sampler = memory.model, memory.learner, memory.sampler
    unit = "GPU" if config.device == "cuda" else "process"
    bound = "" if model.unmeasurable else " at most"
    cache = f"; the KV cache holds {sampler.sequences:,} longest sequences" if config.device == "cuda" else ""
    return [
        f"{model.parameters / 1e9:.2f} billion parameters; the longest sequence has {model.longest_sequence(config):,} "
        f"tokens; micro-batches of {config.learner.micro_batch_tokens:,}; gradient checkpointing "
        f"{'on' if config.learner.gradient_checkpointing else 'off'}",
        f"each learner {unit}: {learner.total / GIB:.1f} GiB{bound}, of which {learner.state / GIB:.1f} is weights and "
        "optimizer",
        f"each rollout {unit}: {sampler.least / GIB:.1f} GiB at least, of which {sampler.weights / GIB:.1f} is "
        f"weights{cache}",
    ]
