"""Kills and freezes the processes of a real asynchronous run, and checks that it loses nothing.

python -m benchmarks.chaos --engine vllm --faults 30
"""

import argparse
import contextlib
import random
import signal
import statistics
import tempfile
import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks.harness import Trainer, audit, set_gate, write_task
from tests.support.tiny import make_model

HEARTBEAT = 6  # seconds; a freeze is noticed after this long
STALL = 12  # the same for vLLM's engine process, which has no heartbeat of its own
_STEPS_PER_FAULT = 12


@dataclass(frozen=True)
class Fault:
    role: str  # "driver" holds the replay queue; "engine" is vLLM's process behind a rollout actor
    freeze: bool = False

    def __str__(self) -> str:
        return f"{self.role}, {'frozen' if self.freeze else 'killed'}"


def draw_faults(count: int, engine: str, seed: int) -> list[Fault]:
    """Every kind once, the rest at random, in random order."""
    generator = random.Random(seed)
    roles = ["rollout", "reward", "learner", *(["engine"] if engine == "vllm" else [])]
    kinds = [Fault(role, freeze) for role in roles for freeze in (False, True)]
    weights = [3 if kind.role in ("reward", "learner") else 1 if engine == "vllm" else 2 for kind in kinds]
    faults = [*kinds, Fault("driver"), *generator.choices(kinds, weights, k=count)][:count]
    return generator.sample(faults, len(faults))


def _strike(trainer: Trainer, fault: Fault, generator: random.Random) -> tuple[float, float]:
    """Returns the seconds until the role worked again, and how many of them its replacement took to start."""
    role = "rollout" if fault.role == "engine" else fault.role
    victim = generator.choice(trainer.workers(role))
    process = psutil.Process(victim["pid"])
    if fault.role == "engine":
        [process] = [child for child in process.children() if "EngineCore" in " ".join(child.cmdline())]
    struck = time.time()
    process.send_signal(signal.SIGSTOP if fault.freeze else signal.SIGKILL)

    def event(kind: str) -> dict | None:
        own = (each for each in trainer.run.events() if each["time"] > struck and each["kind"] == kind)
        return next(
            (
                each
                for each in own
                if each.get("worker", victim["name"]) == victim["name"] and each.get("role", role) == role
            ),
            None,
        )

    ready = trainer.until(lambda: event("worker_ready"), f"a new {role} worker")
    back = (
        trainer.until(lambda: (e := event("worker_serving")) and e["time"] >= ready["time"] and e, "its weights")
        if role == "rollout"
        else ready
    )
    return back["time"] - struck, ready["seconds"]


def run(folder: Path, engine: str, faults: list[Fault], seed: int = 0) -> dict[Fault, list[tuple[float, float]]]:
    steps = _STEPS_PER_FAULT * len(faults)
    config = write_task(
        folder,
        make_model(folder / "model"),
        seed=seed,
        train={"steps": steps, "max_staleness": 2},
        optimizer={"lr": 1e-4},
        rollout={"engine": engine, "workers": 2},
        checkpoint={"every": 3},
        timeouts={"heartbeat": HEARTBEAT, "broadcast": HEARTBEAT, "rollout": STALL},
    )
    set_gate(folder, 1)
    generator = random.Random(seed)
    times = defaultdict(list)
    with contextlib.ExitStack() as stack:
        trainer = stack.enter_context(Trainer(config))
        for number, fault in enumerate(faults, 1):
            trainer.until(
                lambda t=trainer: [len(t.workers(role)) for role in ("rollout", "reward", "learner")] == [2, 1, 1],
                "all workers",
            )
            # The fault meets a run that is moving, and that has steps left for the faults to come.
            set_gate(folder, _STEPS_PER_FAULT * number - 4)
            trainer.reach(len(trainer.run.metrics()) + generator.randint(1, 3))
            time.sleep(generator.uniform(0, 0.1))
            if fault.role == "driver":
                struck = time.monotonic()
                trainer.process.kill()
                trainer.wait()
                assert not trainer.survivors(15), "the killed driver left processes behind"
                trainer = stack.enter_context(Trainer(config))
                trainer.reach(0)
                times[fault].append((time.monotonic() - struck,) * 2)
            else:
                times[fault].append(_strike(trainer, fault, generator))
            trainer.reach(furthest := _STEPS_PER_FAULT * number - 4)  # a new step refills the restart budget
            print(
                f"{number:2}. {fault} by step {furthest}: working again after {times[fault][-1][0]:.1f} s",
                flush=True,
            )
        set_gate(folder, None)
        assert trainer.wait() == 0, trainer.output
        assert not trainer.survivors(), "the run left processes behind"
    audit(trainer.run, steps, max_staleness=2)
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", choices=["transformers", "vllm"], default="transformers")
    parser.add_argument("--faults", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep", type=Path, help="a folder for the run; by default a temporary one")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        faults = draw_faults(arguments.faults, arguments.engine, arguments.seed)
        times = run((arguments.keep or Path(scratch)).absolute(), arguments.engine, faults, arguments.seed)
    print(f"\nThe run finished, and each prompt was trained once per epoch. Medians with {arguments.engine}:")
    for fault, pairs in sorted(times.items(), key=lambda item: str(item[0])):
        recovery, start = map(statistics.median, zip(*pairs, strict=True))
        print(f"  {fault!s:17} {len(pairs):2} times  recovery {recovery:5.1f} s, of which start-up {start:5.1f} s")


if __name__ == "__main__":
    main()
