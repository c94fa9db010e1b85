"""The paths in a config, as the driver and as the actors on other nodes see them."""

import itertools
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

from groupwise.config.marks import Key, Mark, walk
from groupwise.config.schema import Config
from groupwise.config.section import is_template_file, is_url
from groupwise.errors import InputError
from groupwise.rundir.directory import RunDirectory
from groupwise.runtime.storage import local_path

AnyConfig = TypeVar("AnyConfig", bound=Config)

# The working directory of `ray job submit`: a temporary copy, made anew on each node.
_JOB_FOLDER = re.compile(r"/.*?/runtime_resources/working_dir_files/[^/]+(/|$)")


def relative_to_job(path: str) -> str:
    """Every actor of a job starts in its own node's copy of the working directory."""
    match = _JOB_FOLDER.match(path)
    return f"./{path[match.end() :]}" if match else path


def with_paths(config: AnyConfig, change: Callable[[str], str]) -> AnyConfig:
    """Applies a function to each setting that may name a file or folder that an actor reads."""

    def changed(value: Any, marks: Mark, key: Key) -> Any:
        if not value or Mark.DRIVER in marks or (key[0] == "teacher" and config.teacher.url):
            return value
        if Mark.MODEL in marks or (Mark.TEMPLATE in marks and is_template_file(value)):
            return change(value)
        if Mark.CODE in marks and (parts := value.rpartition(":"))[0].endswith(".py"):
            return f"{change(parts[0])}:{parts[2]}"
        if Mark.COMMAND in marks:
            return tuple(change(argument) if re.search(r"[./]", argument) else argument for argument in value)
        if (key[0], key[-1]) == ("rewards", "args") and config.rewards[int(key[1])].name == "reward_model":
            return value | {"model": change(str(value["model"]))} if "model" in value else value
        return value

    return cast(AnyConfig, walk(Config, config, changed))


def with_absolute_paths(config: Config) -> Config:
    """Actors do not share the driver's working directory. Paths from a config file are absolute already."""
    config = with_paths(config, lambda path: os.path.abspath(path) if os.path.exists(path) else path)
    runs, root = os.environ.get("GROUPWISE_RUNS_DIR"), os.environ.get("GROUPWISE_REMOTE_DIR")
    output_dir = Path(os.path.abspath(Path(runs or "") / config.output_dir.expanduser()))
    base = os.path.abspath(runs) if runs and output_dir.is_relative_to(os.path.abspath(runs)) else "/"
    remote = config.checkpoint.remote or (f"{root.rstrip('/')}/{output_dir.relative_to(base)}" if root else None)
    remote = os.path.abspath(remote) if remote and not is_url(remote) else remote
    return config.with_values({"output_dir": output_dir, "checkpoint.remote": remote})


def actor_paths(config: Config) -> list[str]:
    """The files and folders that every node has to have, apart from those that Ray copies there with a job."""
    found: list[str] = []

    def note(path: str) -> str:
        found.append(relative_to_job(path))
        return path

    with_paths(config, note)
    return [path for path in found if os.path.isabs(path)]


def is_in_job_folder(path: Path) -> bool:
    return bool(_JOB_FOLDER.match(os.path.realpath(path)))


def _is_within(path: str | Path, folder: Path) -> bool:
    """By their names, or through links and mounts. Neither need exist yet."""
    real, real_folder = Path(os.path.realpath(path)), Path(os.path.realpath(folder))
    if Path(path).is_relative_to(folder) or real.is_relative_to(real_folder):
        return True
    return os.path.exists(folder) and any(
        os.path.exists(part) and part.samefile(folder) for part in (real, *real.parents)
    )


def check_output_dir(config: Config) -> None:
    """Refuses an `output_dir` or a `checkpoint.remote` in which the run would destroy what it needs."""
    if is_in_job_folder(config.output_dir):
        raise InputError(
            f"output_dir: {relative_to_job(str(config.output_dir))} lies in the job's working directory, a copy that "
            "Ray deletes when the job ends; give an absolute path that all nodes share, or set GROUPWISE_RUNS_DIR"
        )
    for (section, model), key in itertools.product(
        ({"model": config.model} | config.frozen_models).items(), ("name", "adapter")
    ):
        if os.path.isabs(path := getattr(model, key) or "") and _is_within(path, config.output_dir):
            raise InputError(
                f"{section}.{key} lies inside output_dir, {config.output_dir}, where a run replaces it; choose another"
            )
    directory = RunDirectory(config.output_dir)
    written = [*directory.records, *directory.folders]
    if remote := local_path(config.checkpoint.remote) if config.checkpoint.remote else None:
        if any(_is_within(remote, own) or _is_within(own, remote) for own in (directory.path, *written)):
            raise InputError(
                f"checkpoint.remote, {remote}, and output_dir, {directory.path}, overlap; give the remote a folder "
                "that is neither inside output_dir nor above it, or a URL such as s3://bucket/run"
            )
        written.append(remote)
    data = (local_path(source.path) for source in (*config.data.train, *config.data.eval))
    inputs = [*actor_paths(config), *(str(path) for path in data if path and path.is_absolute())]
    for needed, place in itertools.product(inputs, written):
        if _is_within(needed, place):
            raise InputError(f"the run reads {needed}, and writes to {place}; copy it elsewhere, and name the copy")
