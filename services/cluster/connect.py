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

from groupwise.errors import InputError
from groupwise.runtime.processes import ProcessTree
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


@contextlib.contextmanager
def _private_cluster() -> Iterator[Path]:
    """Yields where Ray keeps the cluster's token."""
    # Under /tmp whatever TMPDIR says: Ray's socket paths must stay short.
    home = Path(tempfile.mkdtemp(prefix="groupwise-", dir="/tmp"))
    # Without this file in its HOME, a Ray head asks cloud metadata addresses where it runs.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    # Its input ends when the driver and all of Ray's processes have, however that happens.
    remover: Any = subprocess.Popen(
        ["sh", "-c", 'read _; rm -rf -- "$0"', home], stdin=subprocess.PIPE, start_new_session=True
    )
    trees: list[ProcessTree] = []

    def start_tree(command: list[str], **options: Any) -> "subprocess.Popen[bytes]":
        """Ray then outlives a signal to our group for long enough to save a checkpoint, and never outlives us."""
        trees.append(ProcessTree(command, [remover.stdin.fileno()], **options))
        return trees[-1].process

    ray_compat.forget_token()
    try:
        with (
            mock.patch.dict(os.environ, PRIVATE_RAY_ENV | {"HOME": str(home)}),
            ray_compat.on_loopback_through(start_tree),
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
        ray.shutdown()
        ray_compat.forget_token()
        for tree in trees:
            tree.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):  # a killed process may be stuck in a GPU's driver
            remover.communicate(timeout=10)
