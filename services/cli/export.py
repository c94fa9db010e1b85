"""`groupwise export`: writes a checkpoint as a model folder."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

from groupwise.config.loading import load_config
from groupwise.config.marks import Mark, marked_keys
from groupwise.config.schema import Config, ModelConfig
from groupwise.errors import InputError, RunError
from groupwise.models.hub import is_on_hub
from groupwise.rundir.checksums import checkpoint_damage
from groupwise.rundir.directory import Checkpoint, RunDirectory
from groupwise.rundir.migrations import recorded_commit
from groupwise.services.cluster.shared_paths import with_absolute_paths
from groupwise.services.orchestrator.resume import saved_config
from groupwise.services.planning.examination import resolve_model
from groupwise.services.reporting.output import chatter_to

_MOVABLE = [f"model.{key}" for key in marked_keys(ModelConfig, Mark.MODEL | Mark.TEMPLATE)]


def _with_original_model(directory: RunDirectory, overrides: Sequence[str]) -> Config:
    """The run's config, pointing at the model that it began with. Frozen weights are read from that model."""
    from groupwise.models.loading import model_identity

    config, recorded = saved_config(directory), directory.identity()["model"]
    if overrides:
        if other := next((override for override in overrides if override.partition("=")[0] not in _MOVABLE), None):
            raise InputError(f"'{other}': an export takes only the new places of {', '.join(_MOVABLE)}")
        config = resolve_model(with_absolute_paths(load_config(directory.config_file, overrides)))
    if is_on_hub(config.model) and recorded.startswith(f"{config.model.name}@"):
        return config.with_values({"model.revision": recorded_commit(recorded)})
    is_there = Path(config.model.name).is_dir() and (not config.model.adapter or Path(config.model.adapter).exists())
    if not is_there or model_identity(config.model) != recorded:
        source = " with ".join(filter(None, (config.model.name, config.model.adapter)))
        raise InputError(
            f"{source} is no longer the model that {directory.path} began with; "
            "give its new place as model.name=DIR, and any adapter's as model.adapter=DIR"
        )
    return config


def _intact_checkpoint(directory: RunDirectory, step: int | None) -> tuple[Checkpoint, list[str]]:
    """The step's checkpoint or, without a step, the latest undamaged one, with notices about any later ones."""
    problems: list[str] = []
    latest = directory.checkpoint(step)
    for checkpoint in reversed(directory.checkpoints()) if step is None else [latest]:
        if not (damage := checkpoint_damage(checkpoint.path)):
            return checkpoint, [f"A later checkpoint is damaged: {problem}." for problem in problems]
        problems.append(damage)
    alternative = "" if step is None else ", or choose another --step"
    raise InputError(f"{'; '.join(problems)}. Put the file back{alternative}")


def export_checkpoint(
    run: Path,
    target: Path,
    step: int | None,
    *,
    adapter: bool = False,
    float32: bool = False,
    overrides: Sequence[str] = (),
) -> list[str]:
    """Returns what to tell the user."""
    directory = RunDirectory(run)
    if not directory.checkpoints():
        directory.written_status()  # refuses what is no run
    directory.refuse_later_format()
    checkpoint, skipped = _intact_checkpoint(directory, step)
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise InputError(f"{target} is not empty; name a new folder")
    config = saved_config(directory)
    if adapter and not config.lora.rank:
        raise InputError(f"--adapter: {run} trained all weights, and has no adapter")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with chatter_to(None), tempfile.TemporaryDirectory(dir=target.parent) as scratch:
            from groupwise.learner.checkpoint.export import export

            config = _with_original_model(directory, overrides)
            notices = export(config, checkpoint.path, Path(scratch, "model"), merged=not adapter, float32=float32)
            Path(scratch, "model").replace(target)
    except OSError as error:
        raise RunError(f"cannot write {target}: {error.strerror}") from None
    return [f"Wrote step {checkpoint.step} to {target}", *skipped, *notices]
