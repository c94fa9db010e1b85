"""Compares the plan of host memory with the peak of real runs on a CPU.

python -m benchmarks.host_memory [CASE...]
"""

import argparse
import contextlib
import json
import re
import subprocess
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import psutil

from benchmarks.harness import GROUPWISE, Trainer, write_task

CASES: dict[str, dict[str, Any]] = {
    "transformers": {},
    "vllm-lora": {"rollout": {"engine": "vllm"}, "lora": {"rank": 16}},
    "zero3-reference": {"learner": {"workers": 2, "zero_stage": 3}, "objective": {"kl_coef": 0.1}},
}


def held(process: psutil.Process) -> float:
    """GiB of the process's PSS that the kernel cannot take back. Mapped files, libraries among them, are left out."""
    sizes = re.findall(r"Pss_(?:Anon|Shmem): +(\d+) kB", Path(f"/proc/{process.pid}/smaps_rollup").read_text())
    return sum(map(int, sizes)) / 2**20


def by_role(trainer: Trainer) -> Counter[str]:
    """A process belongs to the actor that it is or descends from, and otherwise to Ray."""
    sizes: Counter[str] = Counter()
    driver = psutil.Process(trainer.process.pid)
    for process in (driver, *trainer.survivors()):
        with contextlib.suppress(OSError, psutil.Error):
            titles = " ".join(" ".join(each.cmdline()[:1]) for each in (process, *process.parents()))
            actor = re.search(r"ray::(Learner|Rollout|Reward)", titles)
            sizes[actor[1].lower() if actor else "driver" if process == driver else "Ray"] += held(process)
    return sizes


def measure(config: Path) -> tuple[float, Counter[str]]:
    """The peak of the whole run, and each role's own peak."""
    peak, peaks = 0.0, Counter[str]()
    with Trainer(config) as trainer:
        while trainer.process.poll() is None:
            trainer.look()
            sizes = by_role(trainer)
            peak, peaks = max(peak, sum(sizes.values())), peaks | sizes
            time.sleep(0.2)
        if trainer.process.returncode:
            raise SystemExit(trainer.output)
    return peak, peaks


def write_case(folder: Path, model: str, case: str) -> Path:
    return write_task(folder, model, data={"eval": None}, train={"steps": 1}, optimizer={"lr": 1e-6}, **CASES[case])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)}; by default all")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - CASES.keys():
        parser.error(f"there is no case {min(unknown)}")
    for case in arguments.cases or CASES:
        with tempfile.TemporaryDirectory() as scratch:
            config = write_case(Path(scratch), arguments.model, case)
            plan = json.loads(subprocess.check_output([GROUPWISE, "check", config, "--json"]))
            peak, peaks = measure(config)
        roles = ", ".join(f"{role} {size:.2f}" for role, size in peaks.most_common())
        print(
            f"{case}: planned {plan['host_gib']:.2f} GiB, of which {plan['host_least_gib']:.2f} is certain; "
            f"measured {peak:.2f} ({roles})",
            flush=True,
        )


if __name__ == "__main__":
    main()
