"""Runs groupwise and TRL's `GRPOTrainer` in turn on a CPU, on the same work, with the same allocator and threads.

python -m benchmarks.against_trl
"""

import argparse
import itertools
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.figures import draw, spread
from benchmarks.harness import GROUPWISE
from groupwise.rundir.directory import RunDirectory
from groupwise.services.cluster.actor_env import CPU_ALLOCATOR_ENV

EXAMPLES = Path(__file__).parents[1] / "examples"
TARGET = 0.6
# Synchronous, as TRL is: with nothing sampled ahead, each step's time is that of its own work.
COMMON = "device=cpu train.max_staleness=0 rollout.workers=1 learner.workers=1 eval.also_greedy=false"
ENGINES = ("vllm", "transformers")
TASKS = {"quickstart": "train.steps=3", "gsm8k": "train.steps=2 sampling.max_new_tokens=96"}


@dataclass(frozen=True)
class Run:
    directory: RunDirectory
    started: float

    def step_time(self) -> float:
        return statistics.fmean(row["step_time"] for row in self.directory.metrics()[1:])

    def first_step(self) -> float:
        """Seconds from the command to its end."""
        return self.directory.metrics()[0]["time/unix"] - self.started

    def curve(self) -> list[tuple[int, float, float]]:
        """Each evaluation's step, the seconds since the command without those of evaluations, and its accuracy."""
        metrics, evals = self.directory.metrics(), self.directory.evals()
        # We sample the next step's groups during an evaluation, so that step is charged the usual wait for them.
        after = {row["step"] + 1 for row in evals}
        wait = statistics.median(row.get("time/wait", 0) for row in metrics if row["step"] not in after)
        points, excused = [], 0.0
        for row in evals:
            following = metrics[min(row["step"], len(metrics) - 1)]
            if row["step"]:
                ended = metrics[row["step"] - 1]["time/unix"]
            else:
                ended = following["time/unix"] - following["step_time"] - row["time/evaluation"]
            points.append((row["step"], ended - self.started - excused, row["reward"]))
            excused += row["time/evaluation"] - max(wait - following.get("time/wait", 0), 0)
        return points

    def seconds_to_target(self) -> float:
        """Interpolated between two evaluations."""
        for (_, then, low), (_, now, high) in itertools.pairwise(self.curve()):
            if high >= TARGET:
                return then + (now - then) * (TARGET - low) / (high - low)
        return math.inf


def _on_target(evaluation: dict[str, Any]) -> bool:
    return evaluation["reward"] >= TARGET


def train(root: Path, task: str, side: str, settings: str, until: Callable[[dict[str, Any]], bool] = _on_target) -> Run:
    """`side` is one of our engines, or the dtype of TRL's weights. It stops at an evaluation that meets `until`."""
    folder = root / "-".join([task, side, *settings.split()])
    config, stamp = str(EXAMPLES / f"{task}.yaml"), folder / "started"
    if not stamp.exists():
        ours = side in ENGINES
        command = (
            [GROUPWISE, "train", config, "--fresh", f"rollout.engine={side}"]
            if ours
            else [sys.executable, "-m", "benchmarks.trl_side", config, side]
        )
        env = os.environ | CPU_ALLOCATOR_ENV | {"OMP_NUM_THREADS": str(len(os.sched_getaffinity(0)))}
        started = time.time()
        with (root / "output.txt").open("a") as log:
            arguments = [*COMMON.split(), *settings.split(), f"output_dir={folder}"]
            process = subprocess.Popen([*command, *arguments], env=env, stdout=log, stderr=log)
        while process.poll() is None and not any(map(until, RunDirectory(folder).evals())):
            time.sleep(1)
        if ours:  # TRL's side stops by itself
            process.terminate()
        if process.wait():
            raise subprocess.CalledProcessError(process.returncode, command)
        stamp.write_text(str(started))
    return Run(RunDirectory(folder), float(stamp.read_text()))


def _gain(theirs: list[float], ours: list[float]) -> str:
    """Round by round, since the host's speed drifts."""
    return spread([their / our for their, our in zip(theirs, ours, strict=True)]) + "×"


def steps(root: Path, dtype: str, task: str, engines: list[str], rounds: int, skipping: bool) -> None:
    sides = {"TRL": (dtype, False)} | {engine: (engine, False) for engine in engines}
    if skipping:
        sides[f"{engines[0]}, skipping equal groups"] = engines[0], True
    runs: dict[str, list[Run]] = {name: [] for name in sides}
    for seed, (name, (side, skip)) in itertools.product(range(rounds), sides.items()):
        settings = f"{TASKS[task]} seed={seed} model.dtype={dtype} data.eval=null learner.skip_equal_groups={skip}"
        runs[name].append(train(root, task, side, settings))
    for title, measure in (("a step, after the first", Run.step_time), ("to the first step's end", Run.first_step)):
        times = {name: list(map(measure, each)) for name, each in runs.items()}
        print(f"Seconds {title}, on {task}")
        for name, own in times.items():
            print(f"  {name:32} {spread(own)}: {_gain(times['TRL'], own)}", flush=True)


def learning(root: Path, dtype: str, engines: list[str], rounds: int, picture: Path | None) -> None:
    # bfloat16 weights would round TRL's updates away, so it keeps float32 ones, under autocast.
    sides = {"TRL": "float32"} | {f"groupwise, {engine}": engine for engine in engines}
    runs: dict[str, list[Run]] = {name: [] for name in sides}
    for seed, (name, side) in itertools.product(range(rounds), sides.items()):
        runs[name].append(train(root, "quickstart", side, f"seed={seed} eval.every=4 model.dtype={dtype}"))
    times = {name: [run.seconds_to_target() for run in each] for name, each in runs.items()}
    for name, each in runs.items():
        points = zip(*(run.curve() for run in each), strict=False)  # runs stop at the target
        means = ", ".join(f"{statistics.fmean(p[2] for p in row):.2f} at step {row[0][0]}" for row in points)
        print(f"{name}: {spread(times[name])} s to {TARGET}, {_gain(times['TRL'], times[name])}; mean accuracy {means}")
    if picture:
        panels = {
            unit: {name: [[(p[axis], p[2]) for p in run.curve()] for run in each] for name, each in runs.items()}
            for axis, unit in enumerate(("step", "seconds since the command"))
        }
        draw(picture, "held-out accuracy, sampled", panels)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["steps", "learning"])
    parser.add_argument("--rounds", type=int, default=3, help="each has its own seed")
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16", help="what both compute in")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS), help="for step times")
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=ENGINES)
    parser.add_argument("--skipping", action="store_true", help="also time steps that skip equal-reward groups")
    parser.add_argument("--picture", type=Path, help="where to draw the learning curves")
    parser.add_argument("--keep", type=Path, help="a folder for the runs; those already in it are not run again")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        root = (arguments.keep or Path(scratch)).absolute()
        root.mkdir(exist_ok=True)
        for task in arguments.tasks if arguments.only != "learning" else ():
            steps(root, arguments.dtype, task, arguments.engines, arguments.rounds, arguments.skipping)
        if arguments.only != "steps":
            learning(root, arguments.dtype, arguments.engines, arguments.rounds, arguments.picture)


if __name__ == "__main__":
    main()
