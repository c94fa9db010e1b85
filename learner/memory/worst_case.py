"""The micro-batches that take the most memory, of all that a config allows."""

import itertools
from dataclasses import dataclass, replace

import numpy as np

from groupwise.config.planned import PlannedConfig
from groupwise.learner.model.head import tokens_in_a_chunk
from groupwise.records import Completion, Group, KeptSets, Prompt, Request, Rollout, Scores, TokenIds

_SHORTEST = 2  # tokens of a completion that is an input at all


@dataclass(frozen=True)
class GroupShape:
    """The lengths of a prompt and its completions, in tokens."""

    prompt: int
    completions: tuple[int, ...]


BatchShape = tuple[GroupShape, ...]


def fullest_batches(config: PlannedConfig, prompt: int, vocabulary: int, *, shared: bool) -> list[BatchShape]:
    """Memory is highest with one of these. `prompt` is the longest prompt; the first has the longest sequence.

    Short completions matter too: each has its own copy of its prompt's keys, or its own padded row.
    """
    budget, longest = config.learner.micro_batch_tokens, config.sampling.max_new_tokens
    algorithm, size = config.objective.algorithm, config.sampling.group_size
    least = algorithm.unit_size or 1  # completions that are never split
    groups = config.train.prompts_per_step
    if algorithm.unit_size:  # each unit has the prompt again; how many a user's algorithm selects is not known
        units = algorithm.select(list(range(size)), algorithm.advantages(range(size)))
        size, groups = least, groups * (len(units) if config.objective.is_builtin else size)
    if shared:
        alone = prompt + least * (longest - 1)
        batches = [_packed(max(budget, alone), prompt, longest, size, groups, long_tokens=budget + alone)]
        # The head's memory grows with the completions' tokens until they fill a chunk.
        batches += [
            _packed(budget, prompt, longest, size, groups, tokens) for tokens in (tokens_in_a_chunk(vocabulary), 0)
        ]
    else:
        widest, narrow = prompt + longest - 1, prompt + _SHORTEST - 1
        rows = (max(budget // widest, least), -(-budget // widest), budget // narrow)
        counts = [min(count, size * groups) for count in rows if count >= least]
        widths = [widest, *(min(budget // count, widest) for count in counts[1:])]
        batches = [_padded(count, width, prompt, size) for count, width in zip(counts, widths, strict=True)]
    return [batch for batch in dict.fromkeys(batches) if batch]


def _packed(room: int, prompt: int, longest: int, size: int, groups: int, long_tokens: int) -> BatchShape:
    """Whole prompts, and completions that are as long as they may be until they have had `long_tokens`."""
    batch: list[GroupShape] = []
    while room > size and len(batch) < groups and (batch or room > prompt):
        own = min(prompt, room - size)
        room -= own
        completions: list[int] = []
        while room > 0 and len(completions) < size:
            inputs = min(max(long_tokens, _SHORTEST - 1), longest - 1, room)
            completions.append(inputs + 1)
            room, long_tokens = room - inputs, long_tokens - inputs
        batch.append(GroupShape(own, tuple(completions)))
    return tuple(batch)


def _padded(rows: int, width: int, prompt: int, size: int) -> BatchShape:
    prompt = min(prompt, width - _SHORTEST + 1)
    return tuple(GroupShape(prompt, (width - prompt + 1,) * min(size, rows - row)) for row in range(0, rows, size))


def made_up_groups(batch: BatchShape, *, kept: bool = False) -> list[Group]:
    """Groups of these lengths, all of whose completions are trained on."""

    firsts = itertools.count()  # so that neighbours have no start in common

    def tokens(length: int) -> TokenIds:
        return (next(firsts) + np.arange(length, dtype=np.int32)) % 256

    groups = []
    for shape in batch:
        completions = tuple(Completion.written(tokens(length)) for length in shape.completions)
        if kept:
            completions = tuple(
                replace(completion, kept=KeptSets.of(list(completion.token_ids[:, None]))) for completion in completions
            )
        signs = tuple((-1.0) ** index for index in range(len(completions)))
        request = Request(Prompt("made up", 0, "", "", tokens(shape.prompt)), tuple(range(len(signs))), 1.0)
        scores = Scores.of(completions, rewards={}, totals=signs, signal=signs, advantages=signs)
        groups.append(Group(Rollout(request, completions, 0), scores))
    return groups
