"""`groupwise export`."""

import tempfile
from pathlib import Path

from groupwise.errors import InputError, RunError
from groupwise.rundir.directory import RunDirectory
from groupwise.services.orchestrator.resume import saved_config
from groupwise.services.reporting.output import chatter_to


def export_checkpoint(
    run: Path, target: Path, step: int | None, *, adapter: bool = False, float32: bool = False
) -> list[str]:
    """Returns what to tell the user."""
    directory = RunDirectory(run)
    directory.status()  # refuses what is no run, or of a later format
    checkpoint = directory.checkpoint(step)
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise InputError(f"{target} is not empty; name a new folder")
    config = saved_config(directory)
    if adapter and not config.lora.rank:
        raise InputError(f"--adapter: {run} trained all weights, and has no adapter")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with chatter_to(None), tempfile.TemporaryDirectory(dir=target.parent) as scratch:
            from groupwise.learner.export import export

            notices = export(config, checkpoint.path, Path(scratch, "model"), merged=not adapter, float32=float32)
            Path(scratch, "model").replace(target)
    except OSError as error:
        raise RunError(f"cannot write {target}: {error.strerror}") from None
    return [f"Wrote step {checkpoint.step} to {target}", *notices]
