"""Settings that name the user's own code."""

from collections.abc import Callable
from typing import Annotated, Any

from pydantic import Field, model_serializer, model_validator

from groupwise.config.marks import Mark
from groupwise.config.section import Section
from groupwise.config.task import name_in_memory


def is_reference(value: Any) -> bool:
    """Whether it is written `file.py:name` or `module:name`."""
    return isinstance(value, str) and all(value.rpartition(":"))


def _written(value: Any) -> dict[str, str]:
    if not is_reference(value):
        raise ValueError(f"write a function as file.py:name or module:name, not {value!r:.60}")
    return {"name": value}


class Function(Section):
    """A function of the user's, written `file.py:name` or `module:name`, or from Python a callable."""

    name: Annotated[str, Mark.CODE]
    function: Callable[..., Any] | None = Field(default=None, exclude=True, repr=False)

    @model_validator(mode="before")
    @classmethod
    def _expand(cls, value: Any) -> Any:
        if callable(value):
            return {"name": name_in_memory(value), "function": value}
        return _written(value)

    @model_serializer
    def _as_written(self) -> str:
        return self.name

    @property
    def label(self) -> str:
        return self.name.rpartition(":")[2]


class Callback(Function):
    """A callback, written as a function is, or from Python any object."""

    function: Any = Field(default=None, exclude=True, repr=False)

    @model_validator(mode="before")
    @classmethod
    def _expand(cls, value: Any) -> Any:
        if value is None or isinstance(value, str | dict | list | int | float):
            return _written(value)
        return {"name": name_in_memory(value), "function": value}
