"""A user's function as a tool: its schema for the chat template, and its arguments from a call."""

import inspect
import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from pydantic import ConfigDict, Field, PydanticUserError, ValidationError, create_model
from pydantic.json_schema import GenerateJsonSchema

from groupwise.config.functions import Function
from groupwise.config.loading import describe
from groupwise.errors import InputError
from groupwise.models.transformers_compat import parse_docstring
from groupwise.runtime.usercode import load_function

SUPPLIED = ("episode_state", "episode_row")  # parameters that groupwise fills in, and the model never sees
_MAX_TOOLS = 4096
_MAX_TOOL_BYTES = 2**18
_MAX_TOTAL_BYTES = 2**21


def _check_size(name: str, size: int) -> None:
    if size > _MAX_TOOL_BYTES:
        raise InputError(
            f"tool {name:.60}: its description and schema have {size >> 10:,} KiB, and the limit is "
            f"{_MAX_TOOL_BYTES >> 10} KiB"
        )


def check_tools(schemas: Sequence[dict[str, Any]]) -> None:
    """Refuses tools that are too many or too long, before any template or tokenizer spends time on them."""
    if len(schemas) > _MAX_TOOLS:
        raise InputError(f"there are {len(schemas):,} tools, and the limit is {_MAX_TOOLS:,}")
    total = 0
    for schema in schemas:
        size = len(json.dumps(schema, ensure_ascii=False, default=str).encode(errors="replace"))
        _check_size(schema["function"]["name"], size)
        if (total := total + size) > _MAX_TOTAL_BYTES:
            raise InputError(f"the tools' schemas together are over the limit of {_MAX_TOTAL_BYTES >> 20} MiB")


class _WithoutTitles(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


class Tool:
    """A user's function as a tool, with a JSON schema made from its signature and docstring."""

    def __init__(self, setting: Function) -> None:
        self.name = setting.label
        self.function = load_function(setting.name, setting.function, f"tool {self.name}")
        self.is_async = any(map(inspect.iscoroutinefunction, (self.function, type(self.function).__call__)))
        try:
            parameters = inspect.signature(self.function, eval_str=True).parameters
            self.supplied = [name for name in SUPPLIED if name in parameters]
            self._offered = [
                parameter
                for parameter in parameters.values()
                if parameter.name not in SUPPLIED
                and parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
            ]
            # By alias, since a parameter may have a name that Pydantic keeps for itself.
            fields: Any = {
                f"field_{parameter.name}": (
                    Any if parameter.annotation is parameter.empty else parameter.annotation,
                    Field(... if parameter.default is parameter.empty else parameter.default, alias=parameter.name),
                )
                for parameter in self._offered
            }
            rules = ConfigDict(extra="forbid", coerce_numbers_to_str=True)
            self._arguments = create_model("Arguments", __config__=rules, **fields)
            self._parameters = self._arguments.model_json_schema(schema_generator=_WithoutTitles)
        except (PydanticUserError, NameError, ValueError) as error:
            raise InputError(
                f"tool {self.name}: its parameters need types that JSON can hold ({str(error).split('. ')[0]:.200})"
            ) from None
        if any(parameter.kind is parameter.POSITIONAL_ONLY for parameter in self._offered):
            raise InputError(f"tool {self.name}: a model gives arguments by name; remove the / from its signature")

    def schema(self) -> dict[str, Any]:
        """Descriptions come from the docstring, and from its `Args:` if it has them."""
        docstring = inspect.getdoc(self.function) or ""
        _check_size(self.name, len(docstring))
        summary, described = parse_docstring(docstring)
        properties = {
            name: schema | ({"description": described[name]} if name in described else {})
            for name, schema in self._parameters["properties"].items()
        }
        rest = {key: self._parameters[key] for key in ("required", "$defs") if key in self._parameters}
        parameters = {"type": "object", "properties": properties} | rest
        function = {"name": self.name, "description": summary or "", "parameters": parameters}
        check_tools([schema := {"type": "function", "function": function}])
        return schema

    def keywords(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """A call's arguments as the types that the function asks for. A `ValueError` is worded for the model."""
        arguments = dict(arguments)
        for name, schema in self._parameters["properties"].items():
            kinds = {option.get("type") for option in schema.get("anyOf", [schema])}
            # Some templates write every value as bare text.
            if isinstance(arguments.get(name), str) and "string" not in kinds and schema.keys() - {"default"}:
                with suppress(ValueError, RecursionError):
                    arguments[name] = json.loads(arguments[name])
        try:
            checked = self._arguments.model_validate(arguments)
        except ValidationError as error:
            raise ValueError(describe(error)) from None
        return {name.removeprefix("field_"): value for name, value in checked}


def load_tools(settings: Sequence[Function]) -> dict[str, Tool]:
    return {tool.name: tool for tool in map(Tool, settings)}
