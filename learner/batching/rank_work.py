"""Dividing a step between the ranks. The driver does it, so that each rank fetches only its own groups."""

from collections.abc import Sequence
from dataclasses import dataclass

from groupwise.config.planned import PlannedConfig
from groupwise.learner.batching.micro_batches import Part, plan
from groupwise.learner.batching.selection import parts_of
from groupwise.records.summary import GroupSummary


@dataclass(frozen=True)
class MiniBatchWork:
    micro_batches: list[list[Part]]
    fillers: int  # passes on nothing, to keep pace with the other ranks
    completions: int  # these two over all ranks
    tokens: int


@dataclass(frozen=True)
class RankWork:
    """One rank's work in a step."""

    minibatches: list[MiniBatchWork]
    frac_groups_skipped: float
    checks_sampler: bool = False  # whether a sampler made the groups, with the weights that the learner was given

    @property
    def groups(self) -> set[int]:
        """The places in the step of those that it needs."""
        return {part.group for minibatch in self.minibatches for parts in minibatch.micro_batches for part in parts}


def divide(
    summaries: Sequence[GroupSummary], config: PlannedConfig, ranks: int, *, shared: bool, checks_sampler: bool = False
) -> list[RankWork]:
    """Each rank's share. Ranks that split their rows have the same one."""
    objective, sharing = config.objective, config.learner.sequence_parallel
    by_group = parts_of(summaries, objective)
    parts = [part for own in by_group for part in own]
    count = min(objective.minibatches, len(parts))
    skipped = by_group.count([]) if objective.compares_pairs else 0
    minibatches: list[list[MiniBatchWork]] = [[] for _ in range(ranks // sharing)]
    for index in range(count):
        members = parts[len(parts) * index // count : len(parts) * (index + 1) // count]
        lengths = [part.summary.scores.lengths[member] for part in members for member in part.members]
        needed = _needed(members, config)
        skipped += len(members) - len(needed)
        plans = plan(needed, config.learner.micro_batch_tokens, len(minibatches), shared=shared)
        # ZeRO-2 and 3 communicate in every pass, so all ranks make the same number; every stage needs one.
        least = max(map(len, plans)) if config.learner.zero_stage in (2, 3) else 1
        for own, batches in zip(minibatches, plans, strict=True):
            own.append(MiniBatchWork(batches, max(least - len(batches), 0), len(lengths), sum(lengths)))
    return [RankWork(minibatches[rank // sharing], skipped / len(summaries), checks_sampler) for rank in range(ranks)]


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
