"""Finds the last whole checkpoint, in the run directory or in `checkpoint.remote`."""

import json
from collections.abc import Callable
from pathlib import Path

from groupwise.errors import InputError
from groupwise.rundir import files
from groupwise.rundir.checksums import MANIFEST, checkpoint_damage, encode_manifest, first_difference
from groupwise.rundir.directory import Checkpoint
from groupwise.rundir.remote import RemoteRun
from groupwise.rundir.writer import RunWriter
from groupwise.services.orchestrator.mirror import small_files

Say = Callable[[str], None]


def _fetch_folder(remote: RemoteRun, directory: RunWriter, name: str) -> str | None:
    """Returns what is wrong with the remote copy, if anything."""
    if (manifest := remote.manifest(name)) is None:
        return f"{remote.url}/{name}/{MANIFEST} is missing or torn"
    target = directory.path / name
    target.parent.mkdir(exist_ok=True)
    draft = directory.new_draft(target)
    try:
        remote.download(list(manifest), name, draft)
        if damage := first_difference(draft, manifest):
            return damage.replace(str(draft), f"{remote.url}/{name}")
        if name.startswith("checkpoints/"):
            (draft / MANIFEST).write_bytes(encode_manifest(manifest))
        directory.set_aside([target])
        directory.commit(draft, target)
    finally:
        directory.remove(draft)
    return None


def last_whole_checkpoint(
    directory: RunWriter, remote: RemoteRun | None, say: Say, step: int | None = None
) -> Checkpoint | None:
    """The latest that is whole here or can be fetched whole, or that of a step. Later ones are moved aside.

    Raises `InputError`, and moves nothing, if there are checkpoints and all are damaged.
    """
    here = {each.step: each for each in directory.checkpoints()}
    there = remote.steps() if remote else []
    problems: list[str] = []
    damaged: list[Path] = []
    for candidate in sorted((each for each in {*here, *there} if step in (None, each)), reverse=True):
        found = [checkpoint_damage(here[candidate].path)] if candidate in here else []
        if found != [None] and remote and candidate in there:
            found.append(_fetch_folder(remote, directory, f"checkpoints/step-{candidate:06d}"))
            if not found[-1]:
                say(
                    f"{found[0] + '. ' if found[0] else ''}Fetched the checkpoint of step {candidate} from {remote.url}"
                )
        if not found[-1]:
            moved = directory.set_aside(damaged)
            if problems:
                where = f" What is damaged is now in {moved}" if moved else ""
                say(f"Going back to the last whole checkpoint, of step {candidate}: {'; '.join(problems)}.{where}")
            return directory.checkpoint(candidate)
        problems += filter(None, found)
        damaged += [here[candidate].path] if candidate in here else []
    if problems:
        way_out = "choose another with --from-step" if step is not None else "start again with --fresh"
        raise InputError(f"no whole checkpoint is left: {'; '.join(problems)}. Put the file back, or {way_out}")
    return None


def _run_id(content: bytes | None) -> str | None:
    try:
        return str(json.loads(content or b"")["run_id"])
    except (ValueError, KeyError, TypeError):
        return None


def fetch_records(directory: RunWriter, remote: RemoteRun) -> None:
    """The run's small files and final model, unless the directory is as far on as the remote."""
    steps, here = remote.steps(), directory.checkpoints()
    if not steps:
        return
    with files.opened(directory.identity_file) as file:
        ours, theirs = _run_id(file.read()), _run_id(remote.read(directory.identity_file.name))
    if here and ours and theirs and ours != theirs:
        raise InputError(
            f"checkpoint.remote: {remote.url} holds another run than {directory.path}; give each run a URL of its own"
        )
    if here and ours and here[-1].step >= steps[-1]:
        return
    if not here and directory.metrics():
        directory.set_aside()
    wanted = {path.name for path in small_files(directory)}
    names = [name for name in remote.sizes() if name in wanted or name.startswith("samples/")]
    draft = directory.new_draft(directory.samples_dir)
    remote.download(names, "", draft)
    directory.samples_dir.mkdir(exist_ok=True)
    for name in names:
        (draft / name).replace(directory.path / name)
    directory.remove(draft)
    for name in ("model", "best"):
        if remote.manifest(name):
            _fetch_folder(remote, directory, name)


def leave_behind(remote: RemoteRun, step: int | None) -> list[str]:
    """Moves aside what follows a step or, with None, all, so that no later start resumes from it. Returns notices."""
    later = [f"checkpoints/step-{each:06d}" for each in remote.steps() if step is None or each > step]
    if not later:
        return []
    moved = remote.set_aside([""] if step is None else later)
    return [f"What checkpoint.remote held of the earlier history is now in {moved}"]
