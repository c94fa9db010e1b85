"""`groupwise export`."""

import tempfile
from pathlib import Path

from groupwise.config.schema import Config
from groupwise.errors import InputError, RunError
from groupwise.hub import is_on_hub
from groupwise.rundir.directory import RunDirectory
from groupwise.services.orchestrator.resume import saved_config
from groupwise.services.reporting.output import chatter_to


def _with_its_own_model(config: Config, directory: RunDirectory) -> Config:
    """What did not train is read from the model that the run began with."""
    from groupwise.models import model_identity

    recorded = directory.identity()["model"]
    if is_on_hub(config.model) and "@" in recorded:  # the first release saved the branch, which may have moved
        return config.with_values({"model.revision": recorded.partition("@")[2].split()[0]})
    if not Path(config.model.name).is_dir() or model_identity(config.model) != recorded:
        source = " with ".join(filter(None, (config.model.name, config.model.adapter)))
        raise InputError(f"{source} is no longer the model that {directory.path} began with; put that back there")
    return config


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

            config = _with_its_own_model(config, directory)
            notices = export(config, checkpoint.path, Path(scratch, "model"), merged=not adapter, float32=float32)
            Path(scratch, "model").replace(target)
    except OSError as error:
        raise RunError(f"cannot write {target}: {error.strerror}") from None
    return [f"Wrote step {checkpoint.step} to {target}", *notices]
