"""Breaks a real asynchronous run on two hosts in every way that we know, and checks that it loses nothing.

It needs root, iproute2 and `make storage`.

python -m benchmarks.chaos --faults 100
"""

import argparse
import contextlib
import random
import shutil
import signal
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import psutil

from benchmarks.harness import Trainer, audit, set_gate, write_task
from tests.support.hosts import ADDRESSES, Hosts
from tests.support.tiny import make_model

HEARTBEAT = 6  # seconds; a freeze is noticed after this long
STALL = 12  # the same for vLLM's engine process, which has no heartbeat of its own
_STEPS_PER_FAULT = 12

# How often each is drawn, beside once for every kind. The quick ones are the common ones.
FAULTS = {
    "reward killed": 8,
    "reward frozen": 2,
    "rollout killed": 3,
    "rollout frozen": 1,
    "learner killed": 2,
    "learner frozen": 1,
    "grader refusing": 8,
    "grader gone": 8,
    "storage frozen": 4,
    "link cut": 6,
    "host lost": 1,
    "checkpoint damaged": 3,
    "driver killed": 1,
    "disk wiped": 2,
}
_OF_VLLM = {"engine killed": 1, "engine frozen": 1}

# Takes all of a role's resource on both hosts but what one worker needs.
_SPREAD = """
import ray, sys
ray.init(logging_level="ERROR")
assert ray.util.placement_group([{sys.argv[1]: 0.999}] * 2, "STRICT_SPREAD", lifetime="detached").wait(60)
"""
_GRADER = """
import json, os, sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

class Grader(BaseHTTPRequestHandler):
    def do_POST(self):
        completions = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["completions"]
        self.send_response(429 if os.path.exists(sys.argv[1]) else 200)
        self.send_header("Retry-After", "1")
        self.end_headers()
        self.wfile.write(json.dumps({"rewards": [len(each) / 100 for each in completions]}).encode())

    def log_message(self, *_): ...

ThreadingHTTPServer.request_queue_size = 128
server = ThreadingHTTPServer(("127.0.0.1", 8000), Grader)
print("listening")
server.serve_forever()
"""


def draw_faults(count: int, engine: str, seed: int) -> list[str]:
    """Every kind once, the rest at random, in random order."""
    generator, weights = random.Random(seed), FAULTS | (_OF_VLLM if engine == "vllm" else {})
    faults = [*weights, *generator.choices(list(weights), list(weights.values()), k=count)][:count]
    return generator.sample(faults, len(faults))


class Chaos:
    """`alpha` has the driver, the storage, a learner and a sampler. `beta` has the reward worker and the grader, and
    a second sampler or else a second learner."""

    def __init__(self, hosts: Hosts, config: Path, stack: contextlib.ExitStack, seed: int, *, second: str) -> None:
        self._hosts, self._config, self._stack, self._random = hosts, config, stack, random.Random(seed)
        self._counts = {"rollout": 1, "reward": 1, "learner": 1} | {second: 2}
        self._on_beta = {"groupwise_reward": 1, f"groupwise_{second}": 1}
        self._refusing = config.with_name("refusing")
        hosts.start_storage()
        hosts.start_ray("alpha", {"groupwise_learner": 1, "groupwise_rollout": 1})
        hosts.start_ray("beta", self._on_beta)
        hosts.run_python(_SPREAD, f"groupwise_{second}")
        self._start_grader()
        hosts.fill_bucket("bucket", config.with_name("train.jsonl"))
        self._start_trainer()

    def _start_grader(self) -> None:
        self._hosts.start("grader", "beta", [sys.executable, "-c", _GRADER, self._refusing])
        self._hosts.await_line("grader", "listening")

    def _start_trainer(self) -> None:
        trainer = Trainer(self._config, prefix=self._hosts.on("alpha"), env=self._hosts.env)
        self.trainer = self._stack.enter_context(trainer)

    def until_whole(self) -> None:
        def is_whole() -> bool:
            living = [
                each for role in self._counts for each in self.trainer.workers(role) if psutil.pid_exists(each["pid"])
            ]
            return len(living) == sum(self._counts.values())

        self.trainer.until(is_whole, "all workers")

    def _event(self, since: float, what: str, **wanted: str) -> dict:
        def found() -> dict | None:
            later = (each for each in self.trainer.run.events() if each["time"] > since)
            return next((each for each in later if wanted.items() <= each.items()), None)

        return self.trainer.until(found, what)

    def _signal_worker(self, role: str, *, freeze: bool) -> None:
        is_engine, role = role == "engine", role.replace("engine", "rollout")
        victim = self._random.choice(self.trainer.workers(role))
        process, struck = psutil.Process(victim["pid"]), time.time()
        if is_engine:
            [process] = [child for child in process.children() if "EngineCore" in " ".join(child.cmdline())]
        process.send_signal(signal.SIGSTOP if freeze else signal.SIGKILL)
        which = {"role": role} if role == "learner" else {"worker": victim["name"]}
        ready = self._event(struck, f"a new {role} worker", kind="worker_ready", **which)
        if role == "rollout":
            self._event(ready["time"], "its weights", kind="worker_serving", **which)

    def _take_grader_away(self, *, refusing: bool) -> None:
        self._refusing.touch() if refusing else self._hosts.kill("grader")
        self.let_on(4)
        self.trainer.until(lambda: "the grader" in (self.trainer.look()["waiting_for"] or ""), "the outage to show")
        self._refusing.unlink() if refusing else self._start_grader()

    def _freeze_storage(self) -> None:
        self._hosts.services["storage"].suspend()
        self.trainer.reach(self.gate)
        self._hosts.services["storage"].resume()

    def _cut_link(self, *, for_good: bool) -> None:
        with self._hosts.cut():
            if for_good:
                self.trainer.until(lambda: "room for" in (self.trainer.look()["waiting_for"] or ""), "the host's loss")
                self._hosts.kill("beta")
            else:
                time.sleep(self._random.uniform(1, HEARTBEAT + 3))
        time.sleep(1)
        if for_good or self._hosts.services["beta"].poll() is not None:
            self._hosts.start_ray("beta", self._on_beta)

    def _damage_checkpoint(self) -> None:
        self.trainer.reach(self.gate)
        run = self.trainer.run
        self.trainer.until(
            lambda: not any(run.checkpoints_dir.glob(".*")) and len(run.checkpoints()) > 1, "checkpoints"
        )
        time.sleep(1)  # in which the steps past the gate, and their checkpoints, end
        victim = self._random.choice(sorted(run.checkpoint().path.glob("*.safetensors")))
        content, struck = victim.read_bytes(), time.time()
        half = content[: len(content) // 2]
        victim.write_bytes(self._random.choice([b"", half, half.ljust(len(content), b"\0")]))
        self._signal_worker("learner", freeze=False)
        notices = [each["message"] for each in run.events() if each["time"] > struck and each["kind"] == "notice"]
        assert any(victim.name in each for each in notices), f"the damage went unnoticed: {notices}"

    def _kill_driver(self, *, with_disk: bool) -> None:
        if with_disk:
            self.trainer.reach(self.gate)
            time.sleep(1)  # for a first checkpoint to be mirrored
        workers = [psutil.Process(each["pid"]) for each in self.trainer.look()["workers"]]
        self.trainer.process.kill()
        self.trainer.wait()
        assert not psutil.wait_procs(workers, 30)[1], "the killed driver left workers behind"
        if with_disk:
            shutil.rmtree(self.trainer.run.path)
        self._start_trainer()
        self.trainer.reach(0)
        assert not with_disk or "Fetched the checkpoint" in self.trainer.output, self.trainer.output

    def let_on(self, steps: int) -> None:
        self.gate += steps
        set_gate(self._config.parent, self.gate)

    def strike(self, number: int, fault: str) -> float:
        """Returns the seconds until the run has made a step that it had never made."""
        self.until_whole()
        # The fault meets a run that is moving, and that has steps left for the faults to come.
        self.gate = _STEPS_PER_FAULT * number - 5
        self.let_on(0)
        self.trainer.reach(min(len(self.trainer.run.metrics()) + self._random.randint(1, 3), self.gate))
        time.sleep(self._random.uniform(0, 0.1))
        struck, (what, how) = time.monotonic(), fault.split()
        {
            "grader": lambda: self._take_grader_away(refusing=how == "refusing"),
            "storage": self._freeze_storage,
            "link": lambda: self._cut_link(for_good=False),
            "host": lambda: self._cut_link(for_good=True),
            "checkpoint": self._damage_checkpoint,
            "driver": lambda: self._kill_driver(with_disk=False),
            "disk": lambda: self._kill_driver(with_disk=True),
        }.get(what, lambda: self._signal_worker(what, freeze=how == "frozen"))()
        self.let_on(_STEPS_PER_FAULT * number - 1 - self.gate)
        self.trainer.reach(self.gate)  # a new step refills the restart budget
        return time.monotonic() - struck


def run(folder: Path, engine: str, faults: list[str], seed: int = 0, second: str = "rollout") -> dict[str, list[float]]:
    """`second` is the role that has a worker on each host."""
    steps = _STEPS_PER_FAULT * (len(faults) + 1)
    config = write_task(
        folder,
        make_model(folder / "model"),
        seed=seed,
        data={"train": "s3://bucket/train.jsonl"},
        rewards=["rewards.py:letters", {"name": "http", "args": {"url": "http://127.0.0.1:8000", "backoff": 0.1}}],
        train={"steps": steps, "max_staleness": 2},
        optimizer={"lr": 1e-4},
        rollout={"engine": engine, "workers": 1 + (second == "rollout")},
        learner={"workers": 1 + (second == "learner")},
        checkpoint={"every": 3, "remote": "s3://bucket/run"},
        timeouts={"heartbeat": HEARTBEAT, "broadcast": HEARTBEAT, "rollout": STALL},
    )
    set_gate(folder, 1)
    times = defaultdict(list)
    with Hosts() as hosts, contextlib.ExitStack() as stack:
        chaos = Chaos(hosts, config, stack, seed, second=second)
        for number, fault in enumerate(faults, 1):
            times[fault].append(chaos.strike(number, fault))
            print(f"{number:3}. {fault}: new steps after {times[fault][-1]:.1f} s", flush=True)
        chaos.until_whole()
        assert {each["node"] for each in chaos.trainer.workers(second)} == set(ADDRESSES)
        set_gate(folder, None)
        assert chaos.trainer.wait() == 0, chaos.trainer.output
    audit(chaos.trainer.run, steps, max_staleness=2)
    assert not any(row["completions/frac_unusable"] for row in chaos.trainer.run.metrics()), "an outage cost a group"
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", choices=["transformers", "vllm"], default="transformers")
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep", type=Path, help="a folder for the run; by default a temporary one")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        faults = draw_faults(arguments.faults, arguments.engine, arguments.seed)
        times = run((arguments.keep or Path(scratch)).absolute(), arguments.engine, faults, arguments.seed)
    print(f"\nThe run finished, and each prompt was trained once per epoch. Medians with {arguments.engine}:")
    for fault, seconds in sorted(times.items()):
        print(f"  {fault:18} {len(seconds):2} times, new steps after {statistics.median(seconds):5.1f} s")


if __name__ == "__main__":
    main()
