"""Reads verl's settings from a launch script, overrides or a YAML config, as flat keys with resolved values."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from groupwise.config.loading import read_yaml
from groupwise.errors import InputError
from groupwise.services.convert import hydra
from groupwise.services.convert.sandbox import Machine
from groupwise.services.convert.verl_keys import KEYS, full_name

MAX_CONFIG_FILES = 100
_DEFAULTS = {full_name(key): KEYS.default(key) for key in (*KEYS.copied, *KEYS.defaults)}
_MACHINES = (Machine(answer=1, equipped=False), Machine(answer=64, equipped=True))
_TRAINER = re.compile(r"(?:(?:\S*/|-m)?verl[./]trainer[./]main_ppo|(?:[^\s=]*[./])?main_dapo)(?:\.py)?")
_OVERRIDE = re.compile(r"\+{0,2}([\w.@/-]+)=(.*)", re.DOTALL)
_OPTIONS = {"-cn": "--config-name", "-cp": "--config-path", "-cd": "--config-dir"}
_DAPO = {"reward_model.reward_manager": "dapo"}  # all that DAPO's config changes in the defaults
_STOCK_CONFIGS = re.compile(r"(ppo|dapo)(_megatron)?_trainer|legacy_reward_impl")  # verl's own files
_STOCK_OPTIONS = re.compile(
    r"(actor|ref|critic|reward_model)/(dp|megatron)_\1|(rollout|reward|distillation|transfer_queue|npu_profile)/\3"
    r"|data/legacy_data|model/hf_model|algorithm/rollout_correction"
)


def from_config(path: Path) -> dict[str, Any]:
    return hydra.resolve(_compose(path, "", []), _DEFAULTS)


def from_script(script: str, path: Path, arguments: Sequence[str]) -> dict[str, Any]:
    """Runs the script on two made-up machines. A value on which they disagree is unknown."""
    launches = [_launch(script, path, arguments, machine) for machine in _MACHINES]
    cause = "it depends on the machine, or on a variable that the script does not set"
    if any("=" not in word for word in set(launches[0]) ^ set(launches[1])):
        raise InputError(f"{path}: an argument of the trainer cannot be worked out: {cause}")
    first, second = (from_overrides(words, path.parent, dapo="main_dapo" in module) for module, *words in launches)
    settings = first | second
    for key in settings:
        answers = [repr(values[key]) if key in values else "nothing" for values in (first, second)]
        if answers[0] != answers[1]:
            settings[key] = hydra.UnknownValueError(f"{cause} (two runs gave {answers[0]:.60} and {answers[1]:.60})")
    return settings


def from_overrides(arguments: Sequence[str], folder: Path, *, dapo: bool = False) -> dict[str, Any]:
    """The settings that the trainer's arguments give. A relative `--config-path` may start at `folder`."""
    options, overrides = {}, []
    remaining = iter(arguments)
    for argument in remaining:
        name, equals, value = argument.partition("=")
        if name in _OPTIONS or name in _OPTIONS.values():
            options[_OPTIONS.get(name, name)] = value if equals else next(remaining, "")
        elif argument:
            overrides.append(argument)
    values = _base_config(options, "dapo_trainer" if dapo else "ppo_trainer", folder)
    for override in overrides:
        if not (found := _OVERRIDE.fullmatch(override)):
            raise InputError(f"the trainer's argument {override!r:.80} does not set a key; write key=value")
        if found[2].strip().lower() == "null":
            values = {key: value for key, value in values.items() if not key.startswith(found[1] + ".")}
        values |= hydra.flatten(hydra.parse_value(found[2]), found[1])
    return hydra.resolve(values, _DEFAULTS)


def _launch(script: str, path: Path, arguments: Sequence[str], machine: Machine) -> list[str]:
    """The trainer's module, then its arguments."""
    commands, output = machine.run(script, path, arguments)
    launches = [words[at:] for words in commands for at, word in enumerate(words[:-1]) if _TRAINER.fullmatch(word)]
    if len(launches) > 1:
        raise InputError(f"{path} has {len(launches)} commands that start verl's trainer; keep one")
    if launches:
        return [machine.portable(word) for word in launches[0]]
    modules = (words[words.index("-m") + 1] for words in commands if "-m" in words[:-1])
    if other := next((module for module in modules if module.startswith(("verl.", "recipe."))), None):
        raise InputError(f"{path} starts {other}; only verl.trainer.main_ppo and DAPO's main_dapo are converted")
    raise InputError(
        f"{path} reaches no command `python -m verl.trainer.main_ppo` or `main_dapo` in the sandbox, where it sees no "
        f"other file and programs {'succeed' if machine.equipped else 'fail'}. Its output ended: {output[-300:]!r}"
    )


def _base_config(options: dict[str, str], default: str, start: Path) -> dict[str, Any]:
    """The config that the overrides apply to."""
    name = options.get("--config-name", default).removesuffix(".yaml")
    folder = options.get("--config-path", options.get("--config-dir", "config"))
    # Hydra takes a relative --config-path from the trainer's module, not from the working directory.
    is_stock = folder in ("config", "./config") or folder.rstrip("/").endswith(("trainer/config", "dapo/config"))
    if _STOCK_CONFIGS.fullmatch(name) and (is_stock or "--config-path" not in options):
        return dict(_DAPO) if name.startswith("dapo") else {}
    for base in (start, Path()):
        if os.path.isfile(file := base / os.path.expanduser(folder) / f"{name}.yaml"):
            return _compose(file, "", [])
    raise InputError(f"--config-name {name} is not one of verl's own, and there is no {folder}/{name}.yaml")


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
    if _STOCK_CONFIGS.fullmatch(name.lstrip("/")) or _STOCK_OPTIONS.fullmatch(name.lstrip("/")):
        return dict(_DAPO) if name.lstrip("/").startswith("dapo") else {}
    raise InputError(f"{path}: defaults: {name:.60} is not one of verl's own, and there is no such file beside this")
