"""Tells which trainer a file is for, and converts it."""

from pathlib import Path

from groupwise.config.loading import read_yaml
from groupwise.errors import InputError
from groupwise.services.convert import verl_input
from groupwise.services.convert.trl import TrlConversion
from groupwise.services.convert.verl import VerlConversion

MAX_SCRIPT_LENGTH = 200_000


def convert(path: Path, gpus: int | None = None) -> str:
    """The text of a config. Only TRL's batch sizes depend on `gpus`."""
    try:
        if (script := _read_script(path)) is not None:
            return VerlConversion(verl_input.from_script(script, path)).render(path)
        recipe = read_yaml(path)
        if verl_input.is_config(recipe):
            return VerlConversion(verl_input.from_config(path)).render(path)
    except RecursionError:
        raise InputError(f"{path} is nested too deeply, or refers to itself") from None
    if gpus is None:
        raise InputError(f"{path} is read as a TRL recipe, whose batches are per GPU; say how many with --gpus N")
    return TrlConversion(recipe, gpus).render(path)


def _read_script(path: Path) -> str | None:
    """The file's text, if it is a shell script."""
    if path.suffix.lower() in (".yaml", ".yml", ".json"):
        return None
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_SCRIPT_LENGTH + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not text in UTF-8") from None
    is_script = path.suffix in (".sh", ".bash", ".slurm", ".sbatch") or text.startswith("#!")
    if not (is_script or "main_ppo" in text or "main_dapo" in text):
        return None
    if len(text) > MAX_SCRIPT_LENGTH:
        raise InputError(f"{path} is over the limit of {MAX_SCRIPT_LENGTH:,} characters for a script")
    return text
