"""Shows each process's memory over a long run of a tiny model.

python -m benchmarks.memory --steps 1000
"""

import argparse
import tempfile
from pathlib import Path

import psutil

from benchmarks.harness import Trainer, write_task
from tests.support.tiny import make_model


def measure(trainer: Trainer) -> dict[str, float]:
    """MiB that each role does not share with any other process, its children included."""
    processes = {"driver": [psutil.Process(trainer.process.pid)]}
    for role in ("rollout", "reward", "learner"):
        actor = psutil.Process(trainer.workers(role)[0]["pid"])
        processes[role] = [actor, *actor.children(recursive=True)]
    known = {process for members in processes.values() for process in members}
    processes["Ray"] = [each for each in trainer.survivors() if each not in known]
    return {role: sum(each.memory_full_info().uss for each in members) / 2**20 for role, members in processes.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", choices=["transformers", "vllm"], default="transformers")
    parser.add_argument("--steps", type=int, default=1000)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        config = write_task(
            Path(scratch),
            make_model(Path(scratch, "model")),
            train={"steps": 2 * arguments.steps},
            optimizer={"lr": 1e-5},
            rollout={"engine": arguments.engine},
        )
        with Trainer(config) as trainer:
            for step in (arguments.steps * tenth // 10 for tenth in (1, 2, 4, 6, 8, 10)):
                trainer.until(lambda step=step: trainer.look().get("step", 0) >= step, f"step {step}", 900)
                print(
                    f"step {step:5}:",
                    "  ".join(f"{role} {size:6.1f} MiB" for role, size in measure(trainer).items()),
                    flush=True,
                )


if __name__ == "__main__":
    main()
