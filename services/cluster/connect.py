"""Joining a Ray cluster or starting a private one."""

import contextlib
import logging
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import psutil

from groupwise.errors import InputError
from groupwise.services.cluster import ray_compat
from groupwise.services.cluster.actor_env import PRIVATE_RAY_ENV

# Under `uv run`, Ray would upload the working directory and start its workers through uv.
os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")
os.environ.setdefault("RAY_IGNORE_UNHANDLED_ERRORS", "1")  # results of abandoned calls

import ray

from groupwise.services.cluster.cluster import Cluster


@contextlib.contextmanager
def connect() -> Iterator[Cluster]:
    """The cluster that this process has joined already, else that at `RAY_ADDRESS`, else a private one."""
    if ray.is_initialized():
        yield Cluster()
    elif address := os.environ.get("RAY_ADDRESS"):  # `ray job submit` sets it too
        try:
            ray.init(log_to_driver=False, logging_level=logging.WARNING)
        except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
            raise InputError(f"cannot join the Ray cluster at RAY_ADDRESS={address}: {error}") from None
        try:
            yield Cluster()
        finally:
            ray.shutdown()
    else:
        with _private_cluster() as token:
            # Actors get the user's HOME back, for the model cache and reward code.
            env = {"HOME": str(Path.home()), "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
            yield Cluster(env | ({"RAY_AUTH_TOKEN_PATH": str(token)} if token.exists() else {}))


def job_notices() -> Iterator[str]:
    wait = "RAY_JOB_STOP_WAIT_TIME_S"
    if "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ and wait not in os.environ:
        yield f"`ray job stop` allows 3 s, too few for a checkpoint. Set {wait}=600 in the job's runtime env."


# Reads process groups until its input ends, which is when the driver does, however that happens. Left to themselves,
# Ray's agents outlive a killed driver by a minute, trying to report it.
_REAPER = 'while read -r group; do set -- "$@" "-$group"; done; kill -s KILL -- "$@"; rm -rf -- "$0"'


@contextlib.contextmanager
def _private_cluster() -> Iterator[Path]:
    """Yields where Ray keeps the cluster's token."""
    # Under /tmp whatever TMPDIR says: Ray's socket paths must stay short.
    home = Path(tempfile.mkdtemp(prefix="groupwise-", dir="/tmp"))
    # Without this file in its HOME, a Ray head asks cloud metadata addresses where it runs.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    ours: list[psutil.Process] = []
    with subprocess.Popen(
        ["sh", "-c", _REAPER, home], stdin=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True, start_new_session=True
    ) as reaper:

        def detached(*args: Any, **kwargs: Any) -> "subprocess.Popen[Any]":
            """In a session of its own, Ray outlives a signal to our group for long enough to save a checkpoint."""
            process = subprocess.Popen(*args, **kwargs, start_new_session=True)
            print(process.pid, file=reaper.stdin, flush=True)
            ours.append(psutil.Process(process.pid))
            return process

        ray_compat.forget_token()
        try:
            with (
                mock.patch.dict(os.environ, PRIVATE_RAY_ENV | {"HOME": str(home)}),
                ray_compat.on_loopback_through(detached),
                ray_compat.without_monitors(),
            ):
                ray.init(
                    "local",
                    include_dashboard=False,
                    log_to_driver=False,
                    logging_level=logging.WARNING,
                    _temp_dir=str(home),
                )
            yield home / ".ray" / "auth_token"
        finally:
            _shut_down(ours)
            ray_compat.forget_token()


def _shut_down(roots: list[psutil.Process]) -> None:
    started = list(roots)
    for process in roots:
        with contextlib.suppress(psutil.Error):
            started += process.children(recursive=True)
    ray.shutdown()
    for process in started:
        with contextlib.suppress(psutil.Error):
            process.kill()
    psutil.wait_procs([each for each in started if _lives(each)], timeout=5)


def _lives(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
