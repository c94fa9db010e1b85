"""Reads verl's settings from a launch script or a YAML config, as flat keys with resolved values."""

import os
import re
from pathlib import Path
from typing import Any

from groupwise.config.loading import read_yaml
from groupwise.errors import InputError
from groupwise.services.convert import hydra
from groupwise.services.convert.shell import commands_of
from groupwise.services.convert.shell_expansion import portable
from groupwise.services.convert.unknown import why_unknown
from groupwise.services.convert.verl_keys import DEFAULTS, full_name

MAX_CONFIG_FILES = 100
_TRAINER = re.compile(r"(?:(?:\S*/|-m)?verl[./]trainer[./]main_ppo|(?:[^\s=]*[./])?main_dapo)(?:\.py)?")
_OVERRIDE = re.compile(r"(\+{0,2}|~)([\w.@/-]+)(?:=(.*))?", re.DOTALL)
_OPTIONS = {"-cn": "--config-name", "-cp": "--config-path", "-cd": "--config-dir"}
_DAPO = {"reward_model.reward_manager": "dapo"}
# verl's own config files, and what each changes in the defaults.
_STOCK_CONFIGS: dict[str, dict[str, Any]] = {
    "ppo_trainer": {},
    "ppo_megatron_trainer": {},
    "dapo_trainer": _DAPO,
    "dapo_megatron_trainer": _DAPO,
    "legacy_reward_impl": {},
}
_STOCK_OPTIONS = re.compile(
    r"(actor|ref|critic|reward_model)/(dp|megatron)_\1|(rollout|reward|distillation|transfer_queue|npu_profile)/\3"
    r"|data/legacy_data|model/hf_model|algorithm/rollout_correction"
)


def is_config(recipe: dict[str, Any]) -> bool:
    """Whether a YAML file has any of verl's sections, which no TRL recipe has."""
    sections = {"actor_rollout_ref", "algorithm", "trainer", "data", "defaults", "hydra"}
    return any(str(key).partition(".")[0] in sections for key in recipe)


def from_config(path: Path) -> dict[str, Any]:
    return _resolved(_compose(path, "", []))


def from_script(script: str, path: Path) -> dict[str, Any]:
    trainer, *arguments = _launch(script, path)
    options, overrides = {}, []
    remaining = iter(arguments)
    for argument in remaining:
        name, equals, value = argument.partition("=")
        if name in _OPTIONS or name in _OPTIONS.values():
            options[_OPTIONS.get(name, name)] = portable(value) if equals else portable(next(remaining, ""))
        elif argument:
            overrides.append(argument)
    values = _base_config(options, "dapo_trainer" if "main_dapo" in trainer else "ppo_trainer", path)
    for override in overrides:
        found = _OVERRIDE.fullmatch(override)
        if cause := not found and why_unknown(override):
            raise InputError(f"{path}: an argument of the trainer cannot be worked out: {cause}")
        if not found or found[1] == "~" or found[3] is None:
            raise InputError(f"{path}: the trainer's argument {override!r:.80} does not set a key; write key=value")
        if found[3].strip().lower() == "null":
            values = {key: value for key, value in values.items() if not key.startswith(found[2] + ".")}
        values |= hydra.flatten(hydra.parse_value(found[3]), found[2])
    return _resolved(values)


def _resolved(values: dict[str, Any]) -> dict[str, Any]:
    return hydra.resolve(values, {full_name(key): value for key, value in DEFAULTS.items()})


def _launch(script: str, path: Path) -> list[str]:
    """The trainer's module, then its arguments."""
    commands = commands_of(script, str(path))
    launches = [words[at:] for words in commands for at, word in enumerate(words) if _TRAINER.fullmatch(word)]
    if len(launches) > 1:
        raise InputError(f"{path} has {len(launches)} commands that start verl's trainer; keep one")
    if launches:
        return launches[0]
    modules = [words[words.index("-m") + 1] for words in commands if "-m" in words[:-1]]
    others = [module for module in modules if module.startswith(("verl.", "recipe."))]
    if others and not why_unknown(others[0]):
        raise InputError(f"{path} starts {others[0]}; only verl.trainer.main_ppo and DAPO's main_dapo are converted")
    raise InputError(
        f"{path} reaches no command `python -m verl.trainer.main_ppo` or `main_dapo`; one in another file, "
        "or quoted for `bash -c`, is not read"
    )


def _base_config(options: dict[str, str], default: str, script: Path) -> dict[str, Any]:
    """The config that the overrides apply to."""
    name = options.get("--config-name", default).removesuffix(".yaml")
    folder = options.get("--config-path", options.get("--config-dir", "config"))
    if cause := why_unknown(name):
        raise InputError(f"{script}: --config-name cannot be worked out: {cause}")
    # Hydra takes a relative --config-path from the trainer's module, not from the working directory.
    is_stock = folder in ("config", "./config") or folder.rstrip("/").endswith(("trainer/config", "dapo/config"))
    if name in _STOCK_CONFIGS and (is_stock or "--config-path" not in options):
        return dict(_STOCK_CONFIGS[name])
    if cause := why_unknown(folder):
        raise InputError(f"{script}: the folder of --config-name {name} cannot be worked out: {cause}")
    for base in (script.parent, Path()):
        if os.path.isfile(file := base / os.path.expanduser(folder) / f"{name}.yaml"):
            return _compose(file, "", [])
    raise InputError(f"{script}: --config-name {name} is not one of verl's own, and there is no {folder}/{name}.yaml")


def _compose(path: Path, package: str, read: list[Path]) -> dict[str, Any]:
    """A file's keys under `package`, merged with those of its `defaults` list in Hydra's order."""
    read.append(path)
    if len(read) > MAX_CONFIG_FILES:
        raise InputError(f"{path}: defaults: includes itself, or more than {MAX_CONFIG_FILES} files")
    tree = read_yaml(path)
    if found := re.search(rb"(?m)^#\s*@package\s+(\S+)", path.read_bytes()):
        package = found[1].decode(errors="replace").replace("_global_", "").lstrip(".")
    entries = tree.pop("defaults", None) or []
    if not isinstance(entries, list):
        raise InputError(f"{path}: defaults: must be a list")
    values: dict[str, Any] = {}
    for entry in entries if "_self_" in entries else [*entries, "_self_"]:
        if entry == "_self_":
            values |= hydra.flatten(hydra.with_floats(tree), package)
        else:
            values |= _included(entry, path, package, read)
    return values


def _included(entry: Any, path: Path, package: str, read: list[Path]) -> dict[str, Any]:
    """The keys of one entry of a `defaults` list: `name`, or `group@package: option`."""
    if isinstance(entry, dict) and len(entry) == 1:
        [(target, option)] = entry.items()
        group, _, place = str(target).removeprefix("override ").partition("@")
        if group == "model_engine":
            return {group: option}
        if option is None or group.startswith("hydra/"):
            return {}
        # The engines' own files agree on every default that is carried over.
        name = f"{group}/{str(option).replace('${model_engine}', 'dp')}"
    else:
        name, _, place = str(entry).removesuffix(".yaml").partition("@")
        group = name.rpartition("/")[0]
    place = (place or group.strip("/").replace("/", ".")).replace("_here_", "")
    if os.path.isfile(file := path.parent / f"{name.lstrip('/')}.yaml") and file != path:
        return _compose(file, f"{package}.{place}".strip("."), read)
    if name.lstrip("/") in _STOCK_CONFIGS or _STOCK_OPTIONS.fullmatch(name.lstrip("/")):
        return dict(_STOCK_CONFIGS.get(name.lstrip("/"), {}))
    raise InputError(f"{path}: defaults: {name:.60} is not one of verl's own, and there is no such file beside this")
