"""Whether groupwise learns as much in a step as TRL's `GRPOTrainer`, over many seeds of a cheap task.

    python -m benchmarks.seeds_against_trl

A tiny model is rewarded for writing high digits. No prompt comes twice, so the reward in training is held out.
"""

import argparse
import contextlib
import io
import math
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path

from datasets import Dataset
from trl import GRPOTrainer

import groupwise
from benchmarks import digits
from benchmarks.trl_side import trl_arguments
from groupwise.rundir.directory import RunDirectory

STEPS = 24
SEEDS = 12
T_95 = 2.201  # Student's t at 11 degrees of freedom, the fewest that the two samples can have
MEASURES: dict[str, Callable[[list[float]], float]] = {
    "the first step": lambda rewards: rewards[0],
    "all steps": statistics.fmean,
    "the last four steps": lambda rewards: statistics.fmean(rewards[-4:]),
}


def configure(root: Path, seed: int, dtype: str) -> groupwise.Config:
    settings = digits.settings(root / "model", seed)
    settings["model"]["dtype"] = dtype
    del settings["data"]["eval"], settings["eval"], settings["checkpoint"]
    settings["optimizer"] |= {"schedule": "linear", "min_lr_ratio": 0.3}
    train = {"steps": STEPS, "prompts_per_step": 8, "max_staleness": 0}
    return groupwise.Config(output_dir=root / f"{dtype}-{seed}", train=train, **settings)


def ours(config: groupwise.Config) -> list[float]:
    groupwise.train(config)
    return [row["reward"] for row in RunDirectory(config.output_dir).metrics()]


def theirs(config: groupwise.Config) -> list[float]:
    rows = digits.settings(Path(config.model.name), config.seed)["data"]["train"]
    trainer = GRPOTrainer(config.model.name, digits.high, trl_arguments(config, "float32"), Dataset.from_list(rows))
    trainer.train()
    return [row["reward"] for row in trainer.state.log_history if "reward" in row]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16", help="what both compute in")
    arguments = parser.parse_args()
    runs = []
    with tempfile.TemporaryDirectory() as scratch:
        for seed in range(SEEDS):
            with contextlib.redirect_stdout(io.StringIO()):
                config = configure(Path(scratch), seed, arguments.dtype)
                runs.append((ours(config), theirs(config)))
            assert [len(rewards) for rewards in runs[-1]] == [STEPS, STEPS]
            print(f"Seed {seed}: " + " against ".join(f"{statistics.fmean(each):.3f}" for each in runs[-1]), flush=True)
    for name, measure in MEASURES.items():
        our, their = ([measure(rewards) for rewards in side] for side in zip(*runs, strict=True))
        gap = statistics.fmean(our) - statistics.fmean(their)
        margin = T_95 * math.sqrt((statistics.variance(our) + statistics.variance(their)) / SEEDS)
        print(
            f"Reward of {name}: groupwise {statistics.fmean(our):.3f}, TRL {statistics.fmean(their):.3f}; "
            f"the difference is {gap - margin:+.3f} to {gap + margin:+.3f} at 95%"
        )


if __name__ == "__main__":
    main()
