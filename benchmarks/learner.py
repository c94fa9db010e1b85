"""Times the real DeepSpeed learner on a CPU, on a random model of SmolLM2-135M's shape.

python -m benchmarks.learner
"""

import argparse
import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks.apart import Apart, LearnerSide
from benchmarks.figures import ratio, spread
from benchmarks.work import PADDED, SHAPES, Work, configure, matrix_rate, write_model
from groupwise import Config

Setup = Callable[..., Config]
_PARTS = {"forward and backward": "time/forward_backward", "with the optimizer": "seconds"}


def against_padded(setup: Setup, work: Work, rounds: int) -> None:
    with (
        Apart(LearnerSide, setup()) as ours,
        Apart(LearnerSide, setup(learner=PADDED)) as padded,
    ):
        steps = [(ours("step", work), padded("step", work)) for _ in range(rounds + 1)][1:]
    print(f"Seconds for {work}")
    for part, key in _PARTS.items():
        fast, slow = ([step[key] for step in side] for side in zip(*steps, strict=True))
        print(f"  {part:21} ours {spread(fast)}, padded with full logits {spread(slow)}: {ratio(slow, fast)}")


def utilisation(setup: Setup, work: Work, rounds: int) -> None:
    rate = partial(matrix_rate, "cpu", 2048, setup().model.dtype)
    with Apart(LearnerSide, setup()) as learner:
        steps, rates = zip(*[(learner("step", work), rate()) for _ in range(rounds + 1)], strict=True)
        operators = learner("profile", work)
    print(f"Useful GFLOP/s for {work}, where a matrix product reaches {max(rates) / 1e9:.0f}")
    for part, key in _PARTS.items():
        useful = [work.flops / step[key] / 1e9 for step in steps[1:]]
        print(f"  {part:21} {spread(useful)}: {statistics.median(useful) * 1e9 / max(rates):.0%}")
    total, (seconds, flops) = sum(own for own, _ in operators.values()), operators["aten::mm"]
    longest = sorted(operators.items(), key=lambda each: each[1], reverse=True)[:12]
    print("  " + ", ".join(f"{name.removeprefix('aten::')} {own / total:.0%}" for name, (own, _) in longest))
    print(f"  In that profile, mm does {flops / work.flops:.2f}× the useful FLOP, at {flops / seconds / 1e9:.0f} G/s")


def scaling(setup: Setup, shape: str, rounds: int) -> None:
    print("Forward and backward with a budget of 1,024 tokens")
    base, works = None, [Work(shape, 3, 96, 31), Work(shape, 30, 96, 31), Work(shape, 3, 96, 310)]
    with Apart(LearnerSide, setup(learner={"micro_batch_tokens": 1024})) as learner:
        learner("step", works[0])
        for work in works:
            learner("peak_memory")
            times = [learner("step", work)["time/forward_backward"] for _ in range(rounds)]
            base = base or times
            print(
                f"  {work!s:26} {spread(times)} s: {ratio(times, base)} for {work.flops / works[0].flops:.1f}× the "
                f"arithmetic; peak memory {learner('peak_memory') / 2**30:.2f} GiB"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="SmolLM2-135M")
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=["padded", "utilisation", "scaling"])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        setup = partial(configure, write_model(Path(scratch), arguments.shape), "cpu", model={"dtype": arguments.dtype})
        if arguments.only in (None, "padded"):
            against_padded(setup, Work(arguments.shape, 2, 512, 64), arguments.rounds)
        if arguments.only in (None, "utilisation"):
            utilisation(setup, Work(arguments.shape, 8, 96, 48), arguments.rounds)
        if arguments.only in (None, "scaling"):
            scaling(setup, arguments.shape, arguments.rounds)


if __name__ == "__main__":
    main()
