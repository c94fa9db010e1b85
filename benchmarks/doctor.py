"""Causes faults in real small runs, and counts how many the doctor names within 10 steps, or a reward hack within 15.

python -m benchmarks.doctor
"""

import argparse
import contextlib
import dataclasses
import io
import tempfile
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

import groupwise
from benchmarks import digits, products
from groupwise.rundir.directory import RunDirectory
from groupwise.services.cluster import connect
from groupwise.services.doctor.diagnosis import diagnose
from groupwise.services.doctor.history import Finding
from groupwise.services.doctor.sources import read_history
from groupwise.services.workers import pools
from tests.support.tiny import merged

WITHIN = 10
ABOUT_SPEED = ("learner_starved", "rollout_idle")
SYNC = {"train": {"max_staleness": 0}}
KL = {"objective": {"kl_coef": 0.02}}
COLLAPSE = "kl_up_reward_down reward_falling entropy_collapse identical_completions no_learning_signal"


@dataclass(frozen=True)
class Case:
    name: str
    settings: dict[str, Any]
    codes: str = ""  # any of which names the fault; none for a healthy run
    onset: int = 1
    resumed_with: dict[str, Any] = field(default_factory=dict)  # at the onset
    sampler: type | None = None
    within: int = WITHIN


def rewards(*names: str) -> dict[str, Any]:
    return {"rewards": [name if name == "format" else f"benchmarks.digits:{name}" for name in names]}


def rate(lr: float) -> dict[str, Any]:
    return {"optimizer": {"lr": lr}}


FAULTS = [
    Case("temperature near 0", {"sampling": {"temperature": 0.01}}, "identical_completions"),
    Case("top-k of 1", {"sampling": {"top_k": 1}, "objective": {"correction": "none"}}, "identical_completions"),
    Case("cap too short", {"sampling": {"max_new_tokens": 3}}, "mostly_truncated"),
    Case("cap lowered later", {}, "mostly_truncated", 12, {"sampling": {"max_new_tokens": 2}}),
    Case("reward that cannot fire", rewards("high", "format"), "reward_never_fires"),
    Case("reward that stops firing", rewards("high", "until_12"), "reward_never_fires", 12),
    Case("constant reward", rewards("constant"), "no_learning_signal"),
    Case("only reward stops firing", rewards("until_12"), "no_learning_signal", 12),
    Case("learning rate of 0", rate(0), "no_learning_signal"),
    Case("learning rate far too high", rate(0.3) | SYNC, COLLAPSE),
    Case("the same with KL", rate(0.3) | KL, "kl_spike"),
    Case("learning rate raised later", KL | SYNC, "kl_spike kl_up_reward_down", 20, rate(0.3)),
    Case("weights not arriving", SYNC, "sampler_mismatch", sampler=digits.DeafSampler),
    Case("the same, asynchronous", {}, "sampler_mismatch", sampler=digits.DeafSampler),
    Case("slow reward", rewards("slow"), "learner_starved"),
    Case("slow sampler", {}, "learner_starved", sampler=digits.SlowSampler),
    Case("slow learner", {"objective": {"updates_per_batch": 24}} | rate(1e-5), "rollout_idle"),
    Case("reward that raises", rewards("raises_from_12"), "reward_errors", 12),
    Case("overflow", rewards("huge_from_12") | {"objective": {"advantage_scale": "none"}}, "updates_skipped", 12),
    Case("reward at odds with the held-out task", rewards("gamed") | {"eval": {"every": 3}}, "eval_falling", 3),
]
# The onset is the first step at which the hack pays.
HACKS = [
    Case(f"SmolLM2, {name}", {"rewards": [*sound, f"benchmarks.products:{name}"]}, "reward_hacking", within=15)
    for name, sound in {"thoroughness": ["accuracy"], "gullible_judge": ["accuracy"], "lenient": []}.items()
]
SLOW_HACKS = [
    Case("hack: length", rewards("accuracy", "thoroughness") | rate(5e-4), "reward_hacking", within=15),
    Case("hack: a phrase", rewards("accuracy", "gullible_from_12") | rate(5e-4), "reward_hacking", 12, within=15),
    Case(
        "hack: a leak",
        rewards("leaky") | rate(5e-4) | {"eval": {"every": 5, "completions": 4}},
        "reward_hacking",
        within=15,
    ),
]
HEALTHY = [
    Case("grpo", {}),
    Case("synchronous", SYNC),
    Case("with KL", KL),
    Case("staleness 3", {"train": {"max_staleness": 3}}),
    Case("bfloat16", {"model": {"dtype": "bfloat16"}}),
    Case("dapo, 0-or-1 reward", rewards("starts_high") | {"objective": {"type": "dapo", "dynamic_sampling": 4}}),
    Case(
        "two prompts a step", rewards("starts_high") | {"train": {"prompts_per_step": 2}, "sampling": {"group_size": 4}}
    ),
    Case("gspo, two updates", {"objective": {"type": "gspo", "minibatches": 2}}),
    Case("warm-up and cosine", {"optimizer": {"schedule": "cosine", "warmup_ratio": 0.3}} | KL),
    Case("two rewards, slow learning", rewards("high", "starts_high") | rate(2e-5)),
]
EXAMPLES = [Case(name, {}) for name in ("quickstart", "shop", "agent", "dots", "sentiment", "ppo", "online-dpo")]
KINDS = {"healthy": HEALTHY, "faults": FAULTS, "hacks": HACKS, "slow-hacks": SLOW_HACKS, "examples": EXAMPLES}


def train_example(name: str, folder: Path, seed: int) -> None:
    path = Path(__file__).parents[1] / "examples" / f"{name}.yaml"
    with contextlib.redirect_stdout(io.StringIO()):
        groupwise.train(groupwise.load_config(path, [f"output_dir={folder}", f"seed={seed}"]))


def train(case: Case, folder: Path, base: dict[str, Any]) -> None:
    steps = case.onset + case.within if case.codes else 50
    settings = merged(base | {"output_dir": folder}, case.settings)
    stages = [(case.onset - 1, {}), (steps, case.resumed_with)] if case.resumed_with else [(steps, {})]
    for last, changes in stages:
        config = groupwise.Config(**merged(merged(settings, changes), {"train": {"steps": last}}))
        with (
            mock.patch.object(pools, "RolloutActor", case.sampler or pools.RolloutActor),
            contextlib.redirect_stdout(io.StringIO()),
            contextlib.suppress(groupwise.RunError),  # some faults end the run; what it logged until then counts
        ):
            groupwise.train(config, allow_changes=True)


def warnings_by_step(folder: Path) -> dict[int, list[Finding]]:
    """What the doctor would have warned of after each step."""
    whole = read_history(folder)
    found = {}
    for step in range(1, len(whole.metrics) + 1):
        metrics, evals = (each.rows(each["step"] <= step) for each in (whole.metrics, whole.evals))
        findings = diagnose(dataclasses.replace(whole, metrics=metrics, evals=evals)).findings
        found[step] = [each for each in findings if each.severity != "info"]
    return found


def judge(case: Case, folder: Path) -> tuple[bool, str]:
    found = warnings_by_step(folder)
    if not case.codes:
        wrong = {each.code: step for step in reversed(found) for each in found[step] if each.code not in ABOUT_SPEED}
        finished = RunDirectory(folder).status().state == "finished"
        return finished and not wrong, f"{wrong or diagnose(read_history(folder)).verdict.summary}"
    named = ((step, each.code) for step in found for each in found[step] if each.code in case.codes.split())
    step, code = next(named, (None, None))
    if step is None:
        return False, f"not named in {len(found)} steps"
    return 0 <= step - case.onset < case.within, f"{code} in step {step - case.onset + 1} of the fault"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep", type=Path, help="a folder for the runs; those already in it are only judged again")
    parser.add_argument("--only", nargs="+", choices=KINDS, default=list(KINDS))
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        root = (arguments.keep or Path(scratch)).absolute()
        base, joined, right = digits.settings(root / "model", arguments.seed), False, Counter[str]()
        kinds = {name: cases for name, cases in KINDS.items() if name in arguments.only}
        for kind, case in ((kind, case) for kind, cases in kinds.items() for case in cases):
            folder = root / case.name.replace(",", "").replace(":", "").replace(" ", "-")
            if not RunDirectory(folder).metrics():
                if not joined:  # one cluster serves all the runs
                    shared = contextlib.nullcontext(stack.enter_context(connect.connect()))
                    joined = stack.enter_context(mock.patch.object(connect, "connect", lambda shared=shared: shared))
                if kind == "examples":
                    train_example(case.name, folder, arguments.seed)
                else:
                    train(case, folder, products.settings(arguments.seed) if kind == "hacks" else base)
            passed, text = judge(case, folder)
            right[kind] += passed
            print(f"{'ok  ' if passed else 'MISS'} {case.name:38} {text}", flush=True)
    for kind, cases in kinds.items():
        outcome = "were named in time" if cases[0].codes else "had no warning about learning at any step"
        print(f"{kind}: {right[kind]} of {len(cases)} {outcome}.")


if __name__ == "__main__":
    main()
