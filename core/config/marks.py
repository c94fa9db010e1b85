"""Marks on the config's fields, and the walker that finds them. No other module needs a list of keys."""

import functools
from collections.abc import Callable, Iterator, Sequence
from enum import Flag, auto
from typing import Any, get_args

from groupwise.config.section import Section

Key = tuple[str, ...]


class Mark(Flag):
    """What a setting is. A field takes it as `Annotated[str, Mark.FREE]`, and a section's mark holds for its fields."""

    FREE = auto()  # may change on a resume
    RANKS = auto()  # after a change, evaluations cannot be compared with earlier ones
    RUN_ONLY = auto()  # read by a run's loop or samplers, so that `create_learner` refuses it
    UNCOMPARED = auto()  # a resume does not even list its change
    LAYOUT = auto()  # says how the run uses the hardware, so the self-test takes it over
    TEXT = auto()  # an override is taken as typed: YAML would read `Answer: yes` as a mapping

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

    # Settings that may hold the user's objects, which are sent only to the processes that use them.
    DRIVER = auto()
    SAMPLERS = auto()
    SCORERS = auto()


def _section_in(annotation: Any) -> type[Section] | None:
    if isinstance(annotation, type) and issubclass(annotation, Section):
        return annotation
    return next(filter(None, map(_section_in, get_args(annotation))), None)


@functools.cache
def _fields(section: type[Section]) -> dict[str, tuple[Mark, type[Section] | None]]:
    return {
        name: (
            next((mark for mark in field.metadata if isinstance(mark, Mark)), Mark(0)),
            _section_in(field.annotation),
        )
        for name, field in section.model_fields.items()
        if not field.exclude
    }


def follow(root: type[Section], key: Sequence[str]) -> tuple[Mark, type[Section] | None]:
    """A key's marks, and the section that it ends at, if any. A list's indices and unknown names are passed over."""
    marks = Mark(0)
    section: type[Section] | None = root
    for name in key:
        if section and name in _fields(section):
            own, section = _fields(section)[name]
            marks = (marks & ~Mark.RANKS if Mark.FREE in own else marks) | own
    return marks, section


def marks_at(root: type[Section], key: Sequence[str]) -> Mark:
    return follow(root, key)[0]


def marked_keys(root: type[Section], marks: Mark) -> Iterator[str]:
    """The dotted keys of the outermost fields that have any of these marks."""
    for name, (own, section) in _fields(root).items():
        if own & marks:
            yield name
        elif section:
            yield from (f"{name}.{key}" for key in marked_keys(section, marks))


def walk(root: type[Section], tree: Any, change: Callable[[Any, Mark, Key], Any], key: Key = ()) -> Any:
    """A copy of the part of a config at `key`, with `change(value, marks, key)` in place of each setting.

    The config may be a `Section`, or plain values: as written, as saved by any version, or not valid at all.
    """
    marks, section = follow(root, key)
    if isinstance(tree, Section):
        values = {name: walk(root, getattr(tree, name), change, (*key, name)) for name in _fields(type(tree))}
        return tree.model_copy(update={name: value for name, value in values.items() if value != getattr(tree, name)})
    if section and isinstance(tree, dict):
        return {name: walk(root, value, change, (*key, str(name))) for name, value in tree.items()}
    if section and isinstance(tree, list | tuple):
        return type(tree)(walk(root, value, change, (*key, str(index))) for index, value in enumerate(tree))
    if section:  # written as one text, which stands for its first field
        marks |= next(iter(_fields(section).values()))[0]
    return change(tree, marks, key)
