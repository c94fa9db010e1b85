"""The service's writes: submitting a run, and passing commands to its trainer."""

import json
import re
import tempfile
import threading
import time
from pathlib import Path, PurePath
from typing import Any

from pydantic import TypeAdapter, ValidationError

from groupwise.config.handover import split_secrets
from groupwise.config.loading import MAX_CONFIG_BYTES, MAX_CONFIG_VALUES, load_config
from groupwise.config.nesting import check_nesting
from groupwise.errors import GroupwiseError, InputError
from groupwise.rundir import files
from groupwise.rundir.directory import LIVE_STATES, Command, RunDirectory
from groupwise.rundir.submissions import CONFIG_NAME, Submitted
from groupwise.services.api.jobs import ClusterError
from groupwise.services.api.models import FileName, Receipt, Run, Submission
from groupwise.services.api.runs import RunsFolder, UnknownRunError

_ANSWER_WITHIN = 3.0  # seconds
_one_at_a_time = threading.Lock()  # across replicas, the run's lease refuses a second trainer


class ConflictError(GroupwiseError):
    """A valid request that the state of the run or the service does not allow."""


def _run_id(submission: Submission) -> str:
    name = submission.id or PurePath(str(submission.config.get("output_dir") or "")).name
    try:
        return TypeAdapter(FileName).validate_python(name or f"run-{time.strftime('%Y%m%d-%H%M%S')}")
    except ValidationError:
        raise InputError(f"output_dir: {name!r:.60} cannot be a run's id; use letters, digits, _, . and -") from None


def _check_size(config: dict[str, Any]) -> None:
    """Refuses an oversized config before it is written as YAML, which is slow."""
    check_nesting(config, "config")
    if len(text := json.dumps(config)) > MAX_CONFIG_BYTES:
        raise InputError("config is over the limit of 1 MiB")
    if len(re.sub(r'"(?:[^"\\]|\\.)*"', "", text).split(",")) > MAX_CONFIG_VALUES:
        raise InputError(f"config is over the limit of {MAX_CONFIG_VALUES:,} values")


def submit(folder: RunsFolder, submission: Submission) -> Run:
    """Submitting the id of a run that has ended resumes it."""
    if folder.jobs is None:
        raise ConflictError("this service has no cluster to submit to; start it with --ray and the dashboard's address")
    if CONFIG_NAME in submission.files:
        raise InputError(f"files: {CONFIG_NAME} is where the config is saved; choose another name")
    name = _run_id(submission)
    directory = RunDirectory(folder.place(name))
    _check_size(submission.config)
    config, secrets = split_secrets(submission.config | {"output_dir": str(directory.path)})
    with tempfile.TemporaryDirectory(prefix=".submitting-", dir=folder.path) as scratch:
        try:
            draft = Submitted.create(Path(scratch), config, submission.files)
        except (UnicodeError, RecursionError) as error:
            raise InputError(f"the submission cannot be saved as text: {type(error).__name__}") from None
        try:
            load_config(draft.config_file)
        except InputError as error:
            raise InputError(str(error).replace(str(draft.config_file), "config")) from None
        with _one_at_a_time:
            _check_free(folder, name)
            heartbeat = directory.written_status().heartbeat if directory.status_file.exists() else None
            submitted = draft.move_to(directory.path, heartbeat)
    try:
        folder.jobs.submit(submitted, secrets)
    except ClusterError as error:
        submitted.record_ending("failed", str(error))
        raise
    return folder.describe(directory)


def _check_free(folder: RunsFolder, name: str) -> None:
    try:
        state = folder.describe(folder.find(name)).state
    except UnknownRunError:
        if folder.place(name).exists():
            raise ConflictError(f"the runs folder holds a {name} that is not a run; choose another id") from None
    else:
        if state in (*LIVE_STATES, "unreadable"):
            raise ConflictError(f"the run {name} is {state}; choose another id")


def send(folder: RunsFolder, directory: RunDirectory, command: Command) -> Receipt:
    name = directory.path.name
    if (state := folder.status(directory).state) not in LIVE_STATES:
        raise ConflictError(f"the run {name} is {state}")
    if submitted := folder.awaited(directory):
        if command.action != "stop" or folder.jobs is None:
            raise ConflictError(f"the trainer of {name} has not started yet; try again shortly")
        folder.jobs.stop(submitted)
        return Receipt(id=submitted.job_id, acknowledged=True)

    offset = directory.events_file.stat().st_size if directory.events_file.exists() else 0
    command_id, deadline = directory.send(command), time.monotonic() + _ANSWER_WITHIN
    while time.monotonic() < deadline:
        time.sleep(0.05)
        for _, event in files.rows_after_offset(directory.events_file, offset, 10_000):
            if event.get("id") == command_id:
                if not event["accepted"]:
                    raise ConflictError(event["message"].partition(": ")[2])
                return Receipt(id=command_id, acknowledged=True)
    return Receipt(id=command_id, acknowledged=False)
