"""Kills real workers that take turns, in every phase and hand-over, and checks that the run loses nothing.

python -m benchmarks.kills
"""

import argparse
import contextlib
import os
import signal
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import groupwise
from benchmarks.harness import audit, write_task
from groupwise.rundir.directory import RunDirectory
from tests.support.kills import Killer, schedule
from tests.support.tiny import make_model

STEPS_PER_KILL = 6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", choices=["transformers", "vllm"], default="transformers")
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--freeze-every", type=int, default=6, help="which of the victims are frozen instead")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep", type=Path, help="a folder for the run; by default a temporary one")
    arguments = parser.parse_args()

    def kill(worker: Any) -> None:
        freezes = len(killer.struck) % arguments.freeze_every == 0
        with contextlib.suppress(ProcessLookupError):
            os.kill(worker.status().pid, signal.SIGSTOP if freezes else signal.SIGKILL)

    killer = Killer(schedule(arguments.kills, arguments.seed), arguments.seed, kill, longest_delay=0.02)
    steps = STEPS_PER_KILL * arguments.kills
    with tempfile.TemporaryDirectory() as scratch, killer.watching():
        folder = (arguments.keep or Path(scratch)).absolute()
        config = write_task(
            folder,
            make_model(folder / "model"),
            train={"steps": steps, "max_staleness": 1},
            optimizer={"lr": 1e-4},
            rollout={"engine": arguments.engine, "workers": 2, "colocate": True},
            learner={"workers": 2, "zero_stage": 3, "offload_idle": "all"},
            checkpoint={"every": 2},
            timeouts={"heartbeat": 15, "broadcast": 15},
        )
        run = RunDirectory(groupwise.train(config, callbacks=[killer]).output_dir)
        audit(run, steps, max_staleness=1)
    assert len(killer.struck) == arguments.kills, f"the run ended after {len(killer.struck)} kills"
    for (moment, role), count in sorted(Counter((moment, worker.role) for worker, moment in killer.struck).items()):
        print(f"  at {moment:24} a {role} worker, {count} times")
    print(f"Through {arguments.kills} kills and {steps} steps, each prompt was trained on once per epoch.")


if __name__ == "__main__":
    main()
