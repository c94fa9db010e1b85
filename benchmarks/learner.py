"""Times the real DeepSpeed learner on a CPU, in bfloat16, on a random model of SmolLM2-135M's shape.

python -m benchmarks.learner
"""

import argparse
import statistics
import tempfile
from pathlib import Path

from benchmarks.apart import Apart, LearnerSide
from benchmarks.figures import ratio, spread
from benchmarks.work import PADDED, SHAPES, Work, configure, matrix_rate, write_model

_PARTS = {"forward and backward": "time/forward_backward", "with the optimizer": "seconds"}


def against_padded(model: str, work: Work, rounds: int) -> None:
    with (
        Apart(LearnerSide, configure(model, "cpu")) as ours,
        Apart(LearnerSide, configure(model, "cpu", learner=PADDED)) as padded,
    ):
        steps = [(ours("step", work), padded("step", work)) for _ in range(rounds + 1)][1:]
    print(f"Seconds for {work}")
    for part, key in _PARTS.items():
        fast, slow = ([step[key] for step in side] for side in zip(*steps, strict=True))
        print(f"  {part:21} ours {spread(fast)}, padded with full logits {spread(slow)}: {ratio(slow, fast)}")


def utilisation(model: str, work: Work, rounds: int) -> None:
    with Apart(LearnerSide, configure(model, "cpu")) as learner:
        steps, rates = zip(*[(learner("step", work), matrix_rate("cpu", 2048)) for _ in range(rounds + 1)], strict=True)
    print(f"Useful GFLOP/s for {work}, where a matrix product reaches {max(rates) / 1e9:.0f}")
    for part, key in _PARTS.items():
        useful = [work.flops / step[key] / 1e9 for step in steps[1:]]
        print(f"  {part:21} {spread(useful)}: {statistics.median(useful) * 1e9 / max(rates):.0%}")


def scaling(model: str, shape: str, rounds: int) -> None:
    print("Forward and backward with a budget of 1,024 tokens")
    base, works = None, [Work(shape, 3, 96, 31), Work(shape, 30, 96, 31), Work(shape, 3, 96, 310)]
    with Apart(LearnerSide, configure(model, "cpu", learner={"micro_batch_tokens": 1024})) as learner:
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
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        model = write_model(Path(scratch), arguments.shape)
        against_padded(model, Work(arguments.shape, 2, 512, 64), arguments.rounds)
        utilisation(model, Work(arguments.shape, 8, 96, 48), arguments.rounds)
        scaling(model, arguments.shape, arguments.rounds)


if __name__ == "__main__":
    main()
