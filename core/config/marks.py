"""Marks on the config's fields, and the walker that finds them in a config given as plain values."""

import functools
from collections.abc import Callable, Sequence
from enum import Flag, auto
from typing import Any, get_args

from groupwise.config.section import Section

Key = tuple[str, ...]


class Mark(Flag):
    """What a setting is. A field takes it as `Annotated[str, Mark.FREE]`, and a section's mark holds for its fields."""

    FREE = auto()  # may change on a resume
    RANKS = auto()  # after a change, evaluations cannot be compared with earlier ones

    # Paths, which a config file gives relative to itself. A URL in their place may have a secret user or query.
    PATH = auto()
    MODEL = auto()  # or a hub id
    DATA = auto()  # or a hub id, or a glob
    TEMPLATE = auto()  # or the template itself
    CODE = auto()  # `file.py:name`, or a name that is no path
    COMMAND = auto()  # any of a program's arguments

    # Free-form values, any of which may be a secret.
    SECRETS = auto()  # told by its name or its look
    NAMED_SECRETS = auto()  # told by its name alone, since these are a library's settings


def _section_in(annotation: Any) -> type[Section] | None:
    if isinstance(annotation, type) and issubclass(annotation, Section):
        return annotation
    return next(filter(None, map(_section_in, get_args(annotation))), None)


@functools.cache
def _fields(section: type[Section]) -> dict[str, tuple[Mark, type[Section] | None]]:
    return {
        name: (
            next((each for each in field.metadata if isinstance(each, Mark)), Mark(0)),
            _section_in(field.annotation),
        )
        for name, field in section.model_fields.items()
        if not field.exclude
    }


def _follow(root: type[Section], key: Sequence[str]) -> tuple[Mark, type[Section] | None]:
    """With the section that the key ends at, if any. A list's indices and unknown names are passed over."""
    marks = Mark(0)
    section: type[Section] | None = root
    for name in key:
        if section and name in _fields(section):
            own, section = _fields(section)[name]
            marks = (marks & ~Mark.RANKS if Mark.FREE in own else marks) | own
    return marks, section


def marks_at(root: type[Section], key: Sequence[str]) -> Mark:
    return _follow(root, key)[0]


def walk(root: type[Section], tree: Any, change: Callable[[Any, Mark, Key], Any], key: Key = ()) -> Any:
    """A copy of the part of a config at `key`, with `change(value, marks, key)` in place of each setting.

    The config may be as written, as saved by any version, or not valid at all.
    """
    marks, section = _follow(root, key)
    if section and isinstance(tree, dict):
        return {name: walk(root, value, change, (*key, str(name))) for name, value in tree.items()}
    if section and isinstance(tree, list | tuple):
        return [walk(root, value, change, (*key, str(index))) for index, value in enumerate(tree)]
    if section:  # written as one text, which stands for its first field
        marks |= next(iter(_fields(section).values()))[0]
    return change(tree, marks, key)
