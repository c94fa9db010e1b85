"""The part of `benchmarks.gpu` that is a whole short `groupwise train`, on a random model and made-up prompts."""

import json
import os
import random
import shutil
import statistics
import string
import subprocess
import sys
import time
from pathlib import Path

import yaml

from benchmarks.gpu_bench import Bench
from benchmarks.work import Work
from groupwise.rundir.directory import RunDirectory
from groupwise.services.planning.defaults import engine_for

STEPS, WARM_UP = 8, 3  # the last step is profiled, and so is not timed
LARGEST_GAP = 0.1  # between the sampler's log-probs and the learner's; bfloat16 alone gives about 0.03
_ELSEWHERE = ("RAY_ADDRESS", "GROUPWISE_RUNS_DIR", "GROUPWISE_REMOTE_DIR")
_REWARD = """
def even(completion_ids, **kwargs):
    return [sum(token % 2 == 0 for token in ids) / len(ids) for ids in completion_ids]
"""
_SHOWN = {
    "step_time": "{:.3g} s a step",
    "time/wait": "{:.3g} s waiting for groups",
    "time/train": "{:.3g} s training",
    "time/broadcast": "{:.3g} s sending weights",
    "tokens_per_second": "{:,.0f} completion tokens/s",
    "learner/tokens_per_second": "{:,.0f} tokens/s in the learner",
    "learner/mfu": "MFU {:.1%}",
}


def _write_task(folder: Path, work: Work, bench: Bench) -> Path:
    """The layout is left to the planner, as a user would leave it."""
    generator, letters = random.Random(0), string.ascii_uppercase  # a token each
    prompts = ("".join(generator.choices(letters, k=work.prompt - 8)) for _ in range(STEPS * work.groups))
    (folder / "train.jsonl").write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))
    (folder / "rewards.py").write_text(_REWARD)
    config = work.limits | {
        "output_dir": str(folder / "run"),
        "device": bench.device,
        "model": {"name": bench.model(work.shape)},
        "rewards": ["rewards.py:even"],
        "rollout": {"engine": engine_for(bench.device)},
        "logging": {"profile_steps": [STEPS]},
    }
    config["data"]["train"], config["train"]["steps"] = "train.jsonl", STEPS
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    return folder / "config.yaml"


def _faults(run: RunDirectory) -> list[str]:
    rows, events, status = run.metrics(), run.events(), run.status()
    gaps = [row["sampling/sampling_logp_difference/mean"] for row in rows]
    profiles = [event for event in events if event["kind"] == "profile"]
    checks = {
        f"it took {len(rows)} steps of {STEPS}": len(rows) == STEPS,
        f"{status.updates_skipped} updates were skipped": not status.updates_skipped,
        f"{status.restarts} workers were restarted": not status.restarts,
        f"the sampler's log-probs are not the learner's: {gaps}": all(
            gap is not None and gap < LARGEST_GAP for gap in gaps
        ),
        "the learner's memory was above the plan": not any(
            "too low" in event["message"] for event in events if event["kind"] == "memory"
        ),
        "the profile is not whole": any(event["path"] and not event["problems"] for event in profiles),
    }
    return [fault for fault, passed in checks.items() if not passed]


def whole_run(bench: Bench) -> bool:
    """With vLLM if a build for the device is installed, and else with the transformers engine."""
    shape = bench.shape or "Qwen3-0.6B"
    work = Work(shape, 2, 32, 8, size=4) if shape == "tiny" else Work(shape, 16, 256, 256)
    print(f"{STEPS} steps of {work} at the shape {shape}, with the {engine_for(bench.device)} engine")
    (folder := bench.scratch / "task").mkdir()
    config, run = _write_task(folder, work, bench), RunDirectory(folder / "run")
    command = shutil.which("groupwise", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    if command is None:
        raise FileNotFoundError("the groupwise command is not installed")
    env = {name: value for name, value in os.environ.items() if name not in _ELSEWHERE}
    started = time.time()
    try:
        subprocess.run([command, "train", config], env=env | {"HF_HUB_OFFLINE": "1"}, check=True)
    finally:
        for path in (run.metrics_file, run.profile_dir(STEPS) / "learner-0.json.gz"):
            if bench.output and path.exists():
                shutil.copy(path, bench.output / f"run-{path.name}")
    rows = run.metrics()
    print(f"  {time.time() - started:.0f} s in all, and {rows[0]['time/unix'] - started:.0f} s until step 1 had ended")
    columns = {text: [row[name] for row in rows[WARM_UP:-1]] for name, text in _SHOWN.items()}
    medians = (text.format(statistics.median(values)) for text, values in columns.items() if None not in values)
    print(f"  Medians of steps {WARM_UP + 1} to {STEPS - 1}: {', '.join(medians)}")
    for fault in (faults := _faults(run)):
        print(f"  WRONG: {fault}")
    return not faults
