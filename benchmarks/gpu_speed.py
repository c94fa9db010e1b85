"""The parts of `benchmarks.gpu` that time the learner, and compare its peak of memory with the plan."""

import importlib.util
import statistics
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from benchmarks.apart import Apart, learner_ranks, on_gpu
from benchmarks.figures import ratio, spread
from benchmarks.gpu_bench import Bench
from benchmarks.gpu_checks import largest_shape
from benchmarks.trl_learner import TrlSide
from benchmarks.work import PADDED, Work, configure
from groupwise.config.planned import PlannedConfig
from groupwise.services.planning.learner_memory import learner_memory
from groupwise.services.planning.model_profile import ModelProfile
from tests.support.tiny import merged

WARM_UP, TIMED = 3, 5  # steps; the first ones compile
BUDGETS = (9216, 4608, 2304, 1024)  # the first holds two whole groups of `_groups`
TIMES_PUBLISHED = 1.5


@dataclass(frozen=True)
class Case:
    """A step to time, and what it should reach on an H100."""

    work: Work
    sections: dict[str, Any] = field(default_factory=dict)
    budgets: tuple[int, ...] = BUDGETS  # the first that fits is taken
    published: int | None = None  # tokens a second
    target_mfu: float | None = None


def _groups(shape: str) -> Work:
    return Work(shape, 2, 200, 50) if shape == "tiny" else Work(shape, 8, 512, 512)


def _as_prime_rl(shape: str, published: int, rank: int | None = None) -> Case:
    """The step of prime-rl's `run_single_benchmark.py`, with every layer recomputed and no reference model.

    It has two micro-batches, each one sequence of 16,384 tokens that are all in the loss. Nothing is shared.
    """
    sections = {"learner": {"gradient_checkpointing": True}, "lora": {"rank": rank}}
    return Case(Work(shape, 1, 1, 16384, size=2), sections, (16384,), published)


CASES = {
    "0.6B": _as_prime_rl("Qwen3-0.6B", 11_900),
    "4B": _as_prime_rl("Qwen3-4B", 6_230, rank=16),
    "1.5B": Case(_groups("Qwen2.5-1.5B"), target_mfu=0.45),
}


@dataclass(frozen=True)
class Timing:
    """Of the timed steps. The two rates are medians."""

    seconds: list[float]
    tokens_per_second: float
    mfu: float | None
    is_sound: bool  # whether every update was applied, with memory within the plan


def as_asked(case: Case, bench: Bench) -> Case:
    """Another shape or budget is other work, which has no target."""
    if bench.shape not in (None, case.work.shape):
        case = Case(replace(case.work, shape=bench.shape), case.sections, case.budgets)
    if bench.shape == "tiny":
        work = replace(case.work, prompt=max(case.work.prompt // 64, 1), length=case.work.length // 64)
        case = Case(work, case.sections, (256,))
    if bench.budget:
        case = replace(case, budgets=(bench.budget,), published=None)
    return case


def config_of(case: Case, bench: Bench) -> PlannedConfig:
    base = configure(bench.model(case.work.shape), bench.device, **merged(case.work.limits, case.sections))
    options = [base.with_values({"learner.micro_batch_tokens": budget}) for budget in case.budgets]
    return next(filter(bench.fits, options[:-1]), options[-1])


def _time(name: str, config: PlannedConfig, work: Work, bench: Bench, trace: Path | None = None) -> Timing:
    planned = learner_memory(config, ModelProfile(config))
    with learner_ranks(config) as learner:
        warm_up = [learner("step", work)["seconds"] for _ in range(WARM_UP)]
        print(f"  {name}: the first steps took {', '.join(f'{seconds:.3g}' for seconds in warm_up)} s")
        for notice in learner("notices"):
            print(f"  {notice}")
        learner("peak_memory")
        steps = [learner("step", work) | learner("throughput", bench.peak_rate) for _ in range(TIMED)]
        peak, seconds = learner("peak_memory"), [step["seconds"] for step in steps]
        speed = statistics.median(step["learner/tokens_per_second"] for step in steps)
        mfu = steps[0]["learner/mfu"] and statistics.median(step["learner/mfu"] for step in steps)
        is_within, skipped = bench.device == "cpu" or planned.holds(peak), steps[-1]["updates_skipped"]
        plan = f", {'within' if is_within else 'ABOVE'} the plan's {planned.tensors / 2**30:.2f}"
        print(
            f"  {name}: {spread(seconds)} s a step, {speed:,.0f} tokens/s, MFU {f'{mfu:.1%}' if mfu else 'unknown'}; "
            f"micro-batches of {config.learner.micro_batch_tokens}; peak {peak / 2**30:.2f} GiB"
            + plan * (bench.device == "cuda")
            + f"; {skipped} updates were SKIPPED" * bool(skipped)
        )
        if trace:
            print(f"  A further step's profile: {learner('trace', work, trace) or trace}")
    return Timing(seconds, speed, mfu, is_within and not skipped)


def against_target(case: Case, timing: Timing, bench: Bench) -> str | None:
    """None unless this is the work and the card that the target was set for."""
    if bench.card.has_targets and case.published:
        speed, target = timing.tokens_per_second, TIMES_PUBLISHED * case.published
        return (
            f"{speed:,.0f} tokens/s against a target of {target:,.0f}: {'met' if speed >= target else 'MISSED'}. "
            f"That is {speed / case.published:.2f}× prime-rl's published {case.published:,}"
        )
    if bench.card.has_targets and case.target_mfu and timing.mfu and not bench.peak_rate:
        verdict = "met" if timing.mfu >= case.target_mfu else "MISSED"
        return f"MFU {timing.mfu:.1%} against a target of {case.target_mfu:.0%}: {verdict}"
    return None


def speed(name: str, bench: Bench) -> bool:
    """On one GPU, and then TRL's learner on the same tokens."""
    case = as_asked(CASES[name], bench)
    work, config = case.work, config_of(case, bench)
    manner = ", recomputed" * config.learner.gradient_checkpointing + ", with LoRA" * bool(config.lora.rank)
    print(f"A step of {work} at the shape {work.shape}{manner}")
    ours = _time("ours", config, work, bench, bench.output and bench.output / f"profile-{name}.json.gz")
    if verdict := against_target(case, ours, bench):
        print(f"  {verdict}")
    if importlib.util.find_spec("trl") is None:
        print("  TRL is left out, since it is not installed")
        return ours.is_sound
    with Apart(TrlSide, config, HF_HUB_OFFLINE="1", TRL_EXPERIMENTAL_SILENCE="1", **on_gpu(0)) as trl:
        theirs, peak = trl("steps", work, WARM_UP + TIMED)[WARM_UP:], trl("peak_memory")
    equivalent = ours.tokens_per_second * statistics.median(ours.seconds) / statistics.median(theirs)
    print(
        f"  TRL: {spread(theirs)} s a step, {equivalent:,.0f} of the same tokens/s; peak {peak / 2**30:.2f} GiB. "
        f"Ours is {ratio(theirs, ours.seconds)} as fast"
    )
    return ours.is_sound


def layouts(bench: Bench) -> bool:
    """Shared prompts against padded rows, and LoRA, on two ranks if there are two GPUs."""
    work, timings = _groups(largest_shape(bench)), {}
    print(f"A step of {work} at the shape {work.shape}, with learner.workers={bench.ranks}")
    for name, settings, rank in (("ours", {}, None), ("padded", PADDED, None), ("LoRA", {}, 16)):
        sections = {"learner": settings | {"workers": bench.ranks}, "lora": {"rank": rank}}
        config = config_of(Case(work, sections, (bench.budget,) if bench.budget else BUDGETS), bench)
        timings[name] = _time(name, config, work, bench)
    print(f"  ours against padded: {ratio(timings['padded'].seconds, timings['ours'].seconds)}")
    return all(timing.is_sound for timing in timings.values())
