"""TensorBoard and Weights & Biases. Each is an extra, imported only when it is switched on."""

import contextlib
import importlib.util
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Protocol

from groupwise.config.schema import Config, LoggingConfig
from groupwise.config.secrets import shown
from groupwise.errors import InputError
from groupwise.rundir.files import encode

_TABLE_COLUMNS = ("step", "source", "prompt_id", "prompt", "completion", "reward", "advantage")
_TABLE_ROWS = 64


class Tracker(Protocol):
    """An experiment tracker that receives a run's metrics and samples."""

    def rewind(self, step: int) -> None:
        """The run goes on from this step. Called before the first `log`."""

    def log(self, step: int, values: dict[str, float]) -> None: ...

    def log_samples(self, step: int, rows: list[dict[str, Any]]) -> None: ...

    def close(self) -> None: ...


class TensorBoard:
    """Writes metrics as TensorBoard's event files."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._writer: Any = None

    def rewind(self, step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self.close()
        self._writer = SummaryWriter(str(self._folder), purge_step=step + 1, flush_secs=10)

    def log(self, step: int, values: dict[str, float]) -> None:
        for name, value in values.items():
            self._writer.add_scalar(name, value, step)

    def log_samples(self, step: int, rows: list[dict[str, Any]]) -> None:
        """It has no tables."""

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()


class WeightsAndBiases:
    """Logs metrics and tables of samples to Weights & Biases."""

    def __init__(self, config: Config, run_id: str) -> None:
        import wandb

        # W&B records the command line, with no setting against it. An override may hold a key.
        command, sys.argv = sys.argv, sys.argv[:1]
        try:
            self._run = wandb.init(
                project=config.logging.wandb_project,
                entity=config.logging.wandb_entity,
                group=config.logging.wandb_group,
                tags=config.logging.wandb_tags,
                name=config.output_dir.name,
                id=run_id,
                resume="allow",
                dir=config.output_dir,
                config=shown(json.loads(encode(config.model_dump()))),
                settings=wandb.Settings(console="off"),
            )
        except wandb.Error as error:
            raise InputError(f"logging.wandb_project: {error}") from None
        finally:
            sys.argv = command
        # Its own step may only rise, and a resume repeats some of ours.
        self._run.define_metric("*", step_metric="step")

    def rewind(self, step: int) -> None:
        """It cannot drop rows; those of a repeated step are added."""

    def log(self, step: int, values: dict[str, float]) -> None:
        self._run.log(values | {"step": step})

    def log_samples(self, step: int, rows: list[dict[str, Any]]) -> None:
        import wandb

        columns = [*_TABLE_COLUMNS, *(f"rewards/{label}" for label in rows[0]["rewards"])]
        data = [[*(row[name] for name in _TABLE_COLUMNS), *row["rewards"].values()] for row in rows[:_TABLE_ROWS]]
        self._run.log({"train/completions": wandb.Table(columns, json.loads(encode(data))), "step": step})

    def close(self) -> None:
        self._run.finish()


def check_installed(logging: LoggingConfig) -> None:
    for key, package in (("tensorboard", "tensorboard"), ("wandb_project", "wandb")):
        if getattr(logging, key) and importlib.util.find_spec(package) is None:
            raise InputError(f"logging.{key} needs {package}; install groupwise's {package} extra")


@contextlib.contextmanager
def open_trackers(config: Config, folder: Path, run_id: str) -> Iterator[list[Tracker]]:
    trackers: list[Tracker] = [TensorBoard(folder)] if config.logging.tensorboard else []
    if config.logging.wandb_project:
        trackers.append(WeightsAndBiases(config, run_id))
    try:
        yield trackers
    finally:
        for tracker in trackers:
            tracker.close()
