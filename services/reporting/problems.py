"""Messages about rewards that failed, for the commands that score without training."""

from collections import Counter
from collections.abc import Sequence

from groupwise.errors import RunError
from groupwise.records import Scores


def fail_if_a_reward_always_failed(groups: Sequence[Scores]) -> None:
    total = sum(len(scores.totals) for scores in groups)
    for label in groups[0].rewards if groups else ():
        failures = [failure for scores in groups for failure in scores.failures if failure.label == label]
        if sum(failure.completions for failure in failures) == total:
            raise RunError(f"reward {label} failed on all {total} completions. The first time:\n{failures[0].message}")


def reward_problems(groups: Sequence[Scores]) -> list[str]:
    counts: Counter[str] = Counter()
    first: dict[str, str] = {}
    for failure in (failure for scores in groups for failure in scores.failures):
        counts[failure.label] += failure.completions
        first.setdefault(failure.label, failure.message)
    total = sum(len(scores.totals) for scores in groups)
    problems = [
        f"Reward {label} failed on {count} of {total} completions. The first time:\n{first[label]}"
        for label, count in counts.items()
    ]
    if golds := [scores.unusable_gold for scores in groups if scores.unusable_gold]:
        problems.append(
            f"{len(golds)} of {len(groups)} prompts have an answer that cannot be used. The first: {golds[0]}."
        )
    return problems
