"""What was submitted for a run over HTTP: a folder under `submitted/` for each time, and how its job ended."""

import time
import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from groupwise.rundir import files, migrations

CONFIG_NAME = "config.yaml"
_BEFORE = ".before.json"


@dataclass(frozen=True)
class Submitted:
    """The folder of one submission: its config and its files."""

    path: Path

    @classmethod
    def create(cls, folder: Path, config: dict[str, Any], texts: Mapping[str, str]) -> "Submitted":
        """The folder's name starts with the time, in milliseconds."""
        path = folder / f"{time.time_ns() // 10**6}-{uuid.uuid4().hex[:8]}"
        path.mkdir(parents=True)
        for name, text in {**texts, CONFIG_NAME: yaml.dump(config, Dumper=yaml.CSafeDumper, sort_keys=False)}.items():
            (path / name).write_bytes(text.encode())
        return cls(path)

    @classmethod
    def latest(cls, run: Path) -> "Submitted | None":
        paths = (path for path in (run / "submitted").glob("*-*") if path.name.partition("-")[0].isdecimal())
        return cls(path) if (path := max(paths, default=None)) else None

    def move_to(self, run: Path, heartbeat: float | None) -> "Submitted":
        """Makes it the run's latest, whatever clock dated the others. `heartbeat` is that of the run's last status."""
        files.write_rows(self.path / _BEFORE, [{"heartbeat": heartbeat}])
        earlier = Submitted.latest(run)
        date = max(round(1000 * self.time), round(1000 * earlier.time) + 1 if earlier else 0)
        (run / "submitted").mkdir(parents=True, exist_ok=True)
        return Submitted(self.path.rename(run / "submitted" / f"{date}-{self.path.name.partition('-')[2]}"))

    def is_before(self, heartbeat: float) -> bool:
        """Whether a status with this heartbeat was written since."""
        if before := files.read_rows(self.path / _BEFORE):
            return bool(heartbeat != before[0]["heartbeat"])
        return migrations.status_follows_submission(heartbeat, self.time)

    @property
    def config_file(self) -> Path:
        return self.path / CONFIG_NAME

    @property
    def job_id(self) -> str:
        return f"groupwise-{self.path.name}"

    @property
    def time(self) -> float:
        return int(self.path.name.partition("-")[0]) / 1000

    def ending(self) -> dict[str, Any] | None:
        """The state and error of a job that ended before its trainer wrote a status."""
        return next(iter(files.read_rows(self.path / ".ending.json")), None)

    def record_ending(self, state: str, error: str | None) -> None:
        files.write_rows(self.path / ".ending.json", [{"state": state, "error": error}])
