"""What the benchmarks share: a tiny task, a `groupwise train` process to watch, and a running service."""

import contextlib
import json
import os
import random
import re
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import psutil
import yaml

from groupwise.rundir.directory import RunDirectory

T = TypeVar("T")
ROWS = 24
GROUPWISE = str(Path(sys.executable).with_name("groupwise"))

_REWARD = """
import time
from pathlib import Path

def letters(completions, log_extra, trainer_state, **kwargs):
    while trainer_state.global_step >= int(min(Path(FOLDER).glob("gate.*"), default=Path("gate.999999")).suffix[1:]):
        time.sleep(0.02)
    log_extra("scored_at", [time.time()] * len(completions))
    texts = [completion[0]["content"] for completion in completions]
    return [sum(letter.isascii() and letter.islower() for letter in text) / 12 for text in texts]
"""


def write_task(folder: Path, model: str, /, **sections: Any) -> Path:
    """A config that rewards lower-case letters. `set_gate` on its folder holds the run back."""
    folder.mkdir(parents=True, exist_ok=True)
    generator = random.Random(0)
    rows = [{"prompt": f"Row {index} " + "x" * generator.randrange(20)} for index in range(ROWS + 4)]
    for name, part in (("train", rows[:ROWS]), ("test", rows[ROWS:])):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in part))
    (folder / "rewards.py").write_text(_REWARD.replace("FOLDER", repr(str(folder))))
    config: dict[str, Any] = {
        "output_dir": str(folder / "run"),
        "device": "cpu",
        "model": {"name": model, "dtype": "float32"},
        "data": {"train": "train.jsonl", "eval": "test.jsonl", "max_prompt_tokens": 64},
        "rewards": ["rewards.py:letters"],
        "scoring": {"processes": 1, "timeout": 900},
        "sampling": {"group_size": 4, "max_new_tokens": 12, "temperature": 0.7},
        "optimizer": {"lr": 3e-3},
        "train": {"steps": 12, "prompts_per_step": 4},
        "rollout": {"engine": "transformers"},
        "logging": {"samples": "all"},
    }
    for key, value in sections.items():
        config[key] = config.get(key, {}) | value if isinstance(value, dict) else value
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    return folder / "config.yaml"


def set_gate(folder: Path, version: int | None) -> None:
    """Groups asked for at this version or later wait for their reward, so the run reaches that step and then stalls.

    With a `max_staleness` of n it may take n steps more. None opens the gate.
    """
    earlier = list(folder.glob("gate.*"))
    if version is not None:
        (folder / f"gate.{version:06}").touch()
    for path in earlier:
        if version is None or path.name != f"gate.{version:06}":
            path.unlink()


class Trainer:
    """`groupwise train` in a session of its own. It remembers every process that the run has started."""

    def __init__(
        self,
        config: Path,
        *arguments: str,
        output: int | None = None,
        prefix: Sequence[str] = (),
        env: dict[str, str] | None = None,
    ) -> None:
        self.run = RunDirectory(Path(yaml.safe_load(config.read_text())["output_dir"]))
        self._log = config.with_name("output.txt")
        with self._log.open("wb") as log:
            command = [*prefix, GROUPWISE, "train", str(config), *arguments]
            self.process = subprocess.Popen(command, stdout=output or log, stderr=log, env=env, start_new_session=True)
        self.started: set[psutil.Process] = set()
        self._next_census = 0.0

    def __enter__(self) -> "Trainer":
        return self

    def __exit__(self, *_: object) -> None:
        self.look(now=True)
        self.process.kill()
        self.process.wait()
        for process in self.survivors(5):
            process.kill()

    @property
    def output(self) -> str:
        return self._log.read_text()

    def look(self, *, now: bool = False) -> dict[str, Any]:
        """The status as this process wrote it; empty before then."""
        if self.process.poll() is None and (now or time.monotonic() > self._next_census):
            self._next_census = time.monotonic() + 1  # it reads every process of the machine
            self.started.update(psutil.Process(self.process.pid).children(recursive=True))
        status = json.loads(self.run.status_file.read_bytes()) if self.run.status_file.exists() else {}
        return status if status.get("pid") == self.process.pid else {}

    def until(self, condition: Callable[[], T], what: str, timeout: float = 300) -> T:
        deadline = time.monotonic() + timeout
        while True:
            ended = self.process.poll() is not None
            self.look()
            if value := condition():
                return value
            if ended or time.monotonic() > deadline:
                raise AssertionError(f"waited in vain for {what}; the output was:\n{self.output}")
            time.sleep(0.1)

    def reach(self, step: int) -> None:
        def reached() -> bool:
            return self.look().get("state") in ("running", "finished") and len(self.run.metrics()) >= step

        self.until(reached, f"step {step}")

    def workers(self, role: str) -> list[dict[str, Any]]:
        return [each for each in self.look().get("workers", ()) if each["role"] == role and each["state"] == "ready"]

    def wait(self, timeout: float = 400) -> int:
        self.until(lambda: self.process.poll() is not None, "the end", timeout)
        return self.process.returncode

    def signal_group(self, number: int) -> None:
        """As a terminal or a scheduler does."""
        os.killpg(self.process.pid, number)

    def survivors(self, grace: float = 0) -> list[psutil.Process]:
        def lives(process: psutil.Process) -> bool:
            try:
                return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
            except psutil.NoSuchProcess:
                return False

        deadline = time.monotonic() + grace
        while (alive := [each for each in self.started if lives(each)]) and time.monotonic() < deadline:
            time.sleep(0.1)
        return alive


@contextlib.contextmanager
def serving(runs: Path, *arguments: str, token: str = "", **env: str) -> Iterator[str]:
    """`groupwise serve` on a free port. Yields its address."""
    command = [GROUPWISE, "serve", "--runs", str(runs), "--port", "0", *arguments]
    env = os.environ | {"GROUPWISE_API_TOKEN": token} | env
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield re.search(r"http://[\d.:]+", process.stdout.readline())[0]
        finally:
            process.kill()


def audit(run: RunDirectory, steps: int, max_staleness: int) -> None:
    """From the saved samples alone: each step once, each prompt once per epoch, and nothing too stale."""
    assert [row["step"] for row in run.metrics()] == list(range(1, steps + 1))
    evaluated = [row["step"] for row in run.evals()]
    assert evaluated == sorted(set(evaluated))
    rows = [row for step in range(1, steps + 1) for row in run.samples(step)]
    prompts_per_step = group_size = 4  # as `write_task` has them
    epochs, rest = divmod(steps * prompts_per_step, ROWS)
    assert rest == 0, "the run should be a whole number of epochs"
    trained = Counter((row["epoch"], row["prompt_id"]) for row in rows)
    assert trained == {(epoch, prompt): group_size for epoch in range(epochs) for prompt in range(ROWS)}
    assert all(0 <= row["staleness"] <= max_staleness for row in rows)
