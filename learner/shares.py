"""Dividing a step between the ranks. The driver does it, so that each rank fetches only its own groups."""

from collections.abc import Sequence
from dataclasses import dataclass

from groupwise.config.planned import PlannedConfig
from groupwise.learner.batching import Part, plan
from groupwise.learner.selection import parts_of
from groupwise.outline import Outline


@dataclass(frozen=True)
class MiniBatchShare:
    micro_batches: list[list[Part]]
    fillers: int  # passes on nothing, to keep pace with the other ranks
    completions: int  # these two over all ranks
    tokens: int


@dataclass(frozen=True)
class Share:
    """One rank's work in a step."""

    minibatches: list[MiniBatchShare]
    frac_groups_skipped: float
    checks_sampler: bool = False  # whether a sampler made the groups, with the weights that the learner was given

    @property
    def groups(self) -> set[int]:
        """The places in the step of those that it needs."""
        return {part.group for each in self.minibatches for parts in each.micro_batches for part in parts}


def divide(
    outlines: Sequence[Outline], config: PlannedConfig, ranks: int, *, shared: bool, checks_sampler: bool = False
) -> list[Share]:
    """Each rank's share. Ranks that split their rows have the same one."""
    objective, sharing = config.objective, config.learner.sequence_parallel
    by_group = parts_of(outlines, objective)
    parts = [part for own in by_group for part in own]
    count = min(objective.minibatches, len(parts))
    skipped = by_group.count([]) if objective.compares_pairs else 0
    minibatches: list[list[MiniBatchShare]] = [[] for _ in range(ranks // sharing)]
    for index in range(count):
        members = parts[len(parts) * index // count : len(parts) * (index + 1) // count]
        lengths = [part.outline.scores.lengths[each] for part in members for each in part.members]
        needed = _needed(members, config)
        skipped += len(members) - len(needed)
        plans = plan(needed, config.learner.micro_batch_tokens, len(minibatches), shared=shared)
        # ZeRO-2 and 3 communicate in every pass, so all ranks make the same number; every stage needs one.
        least = max(map(len, plans)) if config.learner.zero_stage in (2, 3) else 1
        for own, batches in zip(minibatches, plans, strict=True):
            own.append(MiniBatchShare(batches, max(least - len(batches), 0), len(lengths), sum(lengths)))
    return [Share(minibatches[rank // sharing], skipped / len(outlines), checks_sampler) for rank in range(ranks)]


def _needed(parts: list[Part], config: PlannedConfig) -> list[Part]:
    """A built-in term is 0 where the advantage is; the user's need not be."""
    objective = config.objective
    if (
        config.learner.skip_equal_groups
        and objective.spec.term
        and not (config.teacher.is_set or objective.samples_a_mixture)
        and objective.loss_parts == ["policy_loss"]
    ):
        return [part for part in parts if any(part.advantages)] or parts[:1]
    return parts
