"""`groupwise convert`: tells which trainer a recipe is for, and converts it."""

import os
from collections.abc import Sequence
from pathlib import Path

from groupwise.config.loading import read_yaml
from groupwise.errors import InputError
from groupwise.services.convert import verl_input
from groupwise.services.convert.trl import TrlConversion
from groupwise.services.convert.verl import VerlConversion

MAX_SCRIPT_LENGTH = 200_000
_VERL_SECTIONS = {"actor_rollout_ref", "algorithm", "trainer", "data", "defaults", "hydra"}  # no TRL recipe has any


def convert(arguments: Sequence[str], gpus: int | None = None) -> str:
    """The text of a config, for verl's overrides or for a file and its arguments. Only TRL needs `gpus`."""
    path = Path(arguments[0])
    try:
        if ("=" in arguments[0] or arguments[0].startswith("-")) and not os.path.exists(path):
            return VerlConversion(verl_input.from_overrides(arguments, Path())).render(Path("the command line"))
        if (script := _read_script(path)) is not None:
            return VerlConversion(verl_input.from_script(script, path, arguments[1:])).render(path)
        if arguments[1:]:
            raise InputError(f"{path} is no script, so it takes no arguments such as {arguments[1]!r:.60}")
        recipe = read_yaml(path)
        if any(str(key).partition(".")[0] in _VERL_SECTIONS for key in recipe):
            return VerlConversion(verl_input.from_config(path)).render(path)
    except RecursionError:
        raise InputError(f"{path!s:.200} is nested too deeply, or refers to itself") from None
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
