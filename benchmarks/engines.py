"""Whether the quickstart learns as fast with vLLM as with the transformers engine, over many seeds.

python -m benchmarks.engines
"""

import argparse
import math
import statistics
import tempfile
from pathlib import Path

from benchmarks.against_trl import ENGINES, Run, train

STEP = 8
SEEDS = 12
T_95 = 2.201  # Student's t at 11 degrees of freedom
MEASURES = {
    "Held-out accuracy before training": lambda run: run.directory.evals()[0]["reward"],
    f"Held-out accuracy at step {STEP}": lambda run: run.directory.evals()[1]["reward"],
    f"Training reward of steps 1 to {STEP}": lambda run: statistics.fmean(
        row["reward"] for row in run.directory.metrics()[:STEP]
    ),
}


def run_seed(root: Path, engine: str, seed: int, dtype: str) -> Run:
    settings = f"seed={seed} eval.every={STEP} model.dtype={dtype} timeouts.heartbeat=600"
    return train(root, "quickstart", engine, settings, until=lambda evaluation: evaluation["step"] >= STEP)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    parser.add_argument("--keep", type=Path, help="a folder for the runs; those already in it are not run again")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        root = (arguments.keep or Path(scratch)).absolute()
        root.mkdir(exist_ok=True)
        pairs = [[run_seed(root, engine, seed, arguments.dtype) for engine in ENGINES] for seed in range(SEEDS)]
        for name, measure in MEASURES.items():
            first, second = ([measure(run) for run in runs] for runs in zip(*pairs, strict=True))
            gaps = [one - other for one, other in zip(first, second, strict=True)]  # a seed fixes the prompts' order
            gap, margin = statistics.fmean(gaps), T_95 * statistics.stdev(gaps) / math.sqrt(SEEDS)
            means = ", ".join(
                f"{engine} {statistics.fmean(values):.3f} ({min(values):.3f} to {max(values):.3f})"
                for engine, values in zip(ENGINES, (first, second), strict=True)
            )
            print(f"{name}: {means}; the difference is {gap - margin:+.3f} to {gap + margin:+.3f} at 95%")


if __name__ == "__main__":
    main()
