"""From a YAML file and `a.b=value` overrides to a `Config`."""

import contextlib
import glob
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from groupwise.config.frozen import FrozenModel
from groupwise.config.handover import restore_secrets
from groupwise.config.marks import Key, Mark, follow, marked_keys, walk
from groupwise.config.nesting import MAX_DEPTH, TOO_DEEP
from groupwise.config.schema import Config
from groupwise.config.secrets import quoted
from groupwise.config.section import is_template_file, is_url
from groupwise.config.task import Reward, Source
from groupwise.errors import InputError

MAX_CONFIG_BYTES = 2**20
MAX_CONFIG_VALUES = 50_000  # after YAML aliases are expanded
_MAX_PROBLEMS = 20  # that one error lists
DATA_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
# By their last names, which hold in a reward's free-form arguments too. Only a judge's arguments have a rubric.
_TEXT_NAMES = {key.rpartition(".")[2] for key in marked_keys(Config, Mark.TEXT)} | {"rubric"}


def load_config(path: str | os.PathLike[str], overrides: Iterable[str] = ()) -> Config:
    """Reads a config file. Paths in it are relative to the file; in overrides, to the working directory."""
    path = Path(path)
    written = read_yaml(path)
    restore_secrets(written)
    tree = _anchor(written, (), path.absolute().parent)
    tree.setdefault("output_dir", f"runs/{path.stem}")
    for override in overrides:
        _apply(tree, override, Path.cwd())
        if override.strip().startswith("teacher"):
            _apply(written, override, None)
    if isinstance(teacher := written.get("teacher"), dict) and teacher.get("url"):
        tree["teacher"] = teacher  # a server's name for its model is no path, whatever it looks like
    return validate(tree, str(path))


def validate(tree: dict[str, Any], origin: str) -> Config:
    try:
        return Config.model_validate(tree, context={"from_file": True})
    except ValidationError as error:
        raise InputError(f"{origin}: " + describe(error)) from None


def describe(error: ValidationError) -> str:
    """One line per key, without Pydantic's type names and links."""
    problems: dict[str, list[str]] = {}
    for problem in error.errors(include_url=False)[:_MAX_PROBLEMS]:
        # A union adds its member's type to the location, such as "constrained-int" or "literal['auto']".
        parts = [str(part) for part in problem["loc"] if not any(c in str(part) for c in "-[") and part != "bool"]
        message = problem["msg"].removeprefix("Value error, ")
        if problem["type"] == "unknown_key":
            parts.append(problem["ctx"]["key"])
        elif problem["type"] == "missing":
            message = "is required"
        elif problem["type"] == "too_short" and problem["input"]:
            continue  # only a consequence of the error in one of the items
        elif problem["type"] != "value_error":
            message = message.replace("a valid tuple", "a list").replace("Tuple should", "The list should")
            message = f"{message[0].lower()}{message[1:]} (got {quoted(problem['input'], tuple(parts[-1:]))!r:.60})"
        problems.setdefault(".".join(parts), []).append(message)
    lines = [f"{key:.200}: {', or '.join(texts):.2000}".removeprefix(": ") for key, texts in problems.items()]
    if (others := error.error_count() - _MAX_PROBLEMS) > 0:
        lines.append(f"and {others:,} more")
    return "\n".join(lines)


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_CONFIG_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if len(raw) > MAX_CONFIG_BYTES:
        raise InputError(f"{path} is over the limit of 1 MiB for a config")
    tree = _parse(raw, str(path))
    if not isinstance(tree, dict):
        raise InputError(f"{path} should hold `key: value` settings, such as model, data and rewards")
    return tree


def _parse(raw: bytes | str, origin: str) -> Any:
    try:
        # The slow loader words its errors better.
        loader = yaml.CSafeLoader if _parses_within_limits(raw, origin) else yaml.SafeLoader
        _check_nodes(yaml.compose(raw, loader), origin)
        return yaml.load(raw, loader)
    except yaml.MarkedYAMLError as error:
        line = f" line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{origin}{line}: not valid YAML: {error.problem}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InputError(f"{origin}: not valid YAML in UTF-8: {error}") from None


def _parses_within_limits(raw: bytes | str, origin: str) -> bool:
    """With the C parser and before anything is built, so that too much is refused at once."""
    depth = 0
    with contextlib.suppress(yaml.YAMLError):
        for count, event in enumerate(yaml.parse(raw, yaml.CSafeLoader)):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_DEPTH:
                raise InputError(f"{origin} {TOO_DEEP}")
            if count > 3 * MAX_CONFIG_VALUES:
                raise InputError(f"{origin} is over the limit of {MAX_CONFIG_VALUES:,} values for a config")
        return True
    return False


def _check_nodes(root: yaml.Node | None, origin: str) -> None:
    """Refuses a key given twice, of which YAML would keep the last, and aliases that expand without end."""
    waiting = [root]
    for _ in range(MAX_CONFIG_VALUES):
        if not waiting:
            return
        node = waiting.pop()
        if isinstance(node, yaml.SequenceNode):
            waiting += node.value[:MAX_CONFIG_VALUES]
        elif isinstance(node, yaml.MappingNode):
            seen = set()
            for key, value in node.value:
                if str(key.value) in seen:
                    raise InputError(f"{origin} line {key.start_mark.line + 1}: '{key.value}' is given twice")
                seen.add(str(key.value))
                waiting.append(value)
        if len(waiting) > MAX_CONFIG_VALUES:
            break
    raise InputError(f"{origin} is over the limit of {MAX_CONFIG_VALUES:,} values for a config")


def _apply(tree: dict[str, Any], override: str, base: Path | None) -> None:
    """Paths are made absolute from `base`, if there is one."""
    dotted, equals, text = override.partition("=")
    keys = dotted.strip().split(".")
    override = quoted(dotted) if not equals else f"{dotted}={quoted(text, tuple(keys))}"  # for messages
    if not equals or not all(keys):
        raise InputError(f"'{override}' is not an override; write it as section.key=value")
    as_typed = keys[-1] in _TEXT_NAMES and text != "null"
    value = text if as_typed else _parse(text, override)
    value = _anchor(value, tuple(keys), base) if base else value
    if keys in (["train", "steps"], ["train", "epochs"]) and value and isinstance(tree.get("train"), dict):
        tree["train"] |= {"steps": None, "epochs": None}  # the length typed last replaces the file's

    node: Any = tree
    for depth, key in enumerate(keys):
        slot: Any = key
        if isinstance(node, list) and key.isdigit() and int(key) < len(node):
            slot = int(key)
        elif not isinstance(node, dict):
            raise InputError(f"'{override}': {'.'.join(keys[:depth])} has no entry '{key}'")
        if depth == len(keys) - 1:
            node[slot] = value
            return
        child = node[slot] if isinstance(node, list) else node.get(slot)
        _, section = follow(Config, keys[: depth + 1])
        if isinstance(child, str) and section and issubclass(section, Reward | Source | FrozenModel):
            child = {next(iter(section.model_fields)): child}  # the short form stands for the first field
        node[slot] = {} if child is None else child
        node = node[slot]


def _anchor(tree: Any, key: Key, base: Path) -> Any:
    """Makes the file paths in part of a config absolute; hub ids and everything else stay as they are."""

    def absolute(path: str) -> str:
        return os.path.normpath(base / os.path.expanduser(path))

    def anchored(value: Any, marks: Mark, key: Key) -> Any:
        if isinstance(value, dict):
            return {name: anchored(item, marks, (*key, name)) for name, item in value.items()}
        if isinstance(value, list):
            return [anchored(item, marks, key) for item in value]
        if not isinstance(value, str) or not value or is_url(value):
            return value
        if Mark.DATA in marks and glob.has_magic(value) and not os.path.exists(absolute(value)):
            return os.path.normpath(Path(glob.escape(str(base))) / os.path.expanduser(value))
        if marks & (Mark.MODEL | Mark.DATA) or (key[0], *key[2:]) == ("rewards", "args", "model"):
            is_path = value.startswith((".", "~")) or value.lower().endswith(DATA_SUFFIXES)
            return absolute(value) if is_path or os.path.exists(absolute(value)) else value
        if Mark.PATH in marks or (Mark.TEMPLATE in marks and is_template_file(value)):
            return absolute(value)
        if Mark.COMMAND in marks and re.search(r"[./]", value) and os.path.exists(absolute(value)):
            return absolute(value)
        if Mark.CODE in marks and ".py:" in value:
            file, _, name = value.rpartition(":")
            return f"{absolute(file)}:{name}"
        return value

    return walk(Config, tree, anchored, key)
