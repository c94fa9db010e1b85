"""The memory of a run's GPUs: what each role needs and, where the roles take turns, what they hold together."""

from dataclasses import dataclass, field

from groupwise.config.planned import PlannedConfig
from groupwise.services.planning.learner_memory import LearnerMemory, learner_memory
from groupwise.services.planning.model_profile import ModelProfile
from groupwise.services.planning.resources import reward_share
from groupwise.services.planning.sampler_memory import SamplerMemory, sampler_memory


@dataclass(frozen=True)
class MemoryPlan:
    """The model's sizes, and the memory that each role needs for it."""

    model: ModelProfile
    learner: LearnerMemory
    sampler: SamplerMemory
    # Bytes on one shared GPU, of both processes, in "learning", "handover" and "sampling". Empty if none is shared.
    phases: dict[str, int] = field(default_factory=dict)


def plan_memory(config: PlannedConfig, model: ModelProfile, card: int, *, stepping: bool = True) -> MemoryPlan:
    """`card` is the size of a sampler's GPU. Without `stepping`, the learner is counted between its steps only."""
    learner = learner_memory(config, model, stepping=stepping)
    if not (config.rollout.colocate and config.device == "cuda"):
        return MemoryPlan(model, learner, sampler_memory(config, model, card))
    sampler = sampler_memory(config, model, card, learner.idle + learner.runtime + reward_share(config) * card)
    phases = {
        "learning": learner.total + sampler.asleep,
        "handover": learner.sending + learner.runtime + sampler.asleep + sampler.weights + sampler.reload,
        "sampling": learner.idle + learner.runtime + sampler.awake,
    }
    return MemoryPlan(model, learner, sampler, phases)
