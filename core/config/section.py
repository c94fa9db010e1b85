"""What every part of the config has in common."""

import re
from collections import Counter
from collections.abc import Iterable
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, model_validator
from pydantic_core import PydanticCustomError


def suggest(word: str, choices: list[str]) -> str:
    """The nearest valid word as a question, or else all of them."""
    near = get_close_matches(word[:200].strip().lower(), choices, n=1)
    return f"did you mean '{near[0]}'?" if near else f"choose from {', '.join(choices)}"


def repeated(names: Iterable[str]) -> str | None:
    return next((name for name, count in Counter(names).items() if count > 1), None)


def is_url(path: str) -> bool:
    return bool(re.match(r"[a-zA-Z][\w+.-]+://", path))


def is_template_file(chat_template: str | None) -> bool:
    """Whether `model.chat_template` names a file, or is the template itself."""
    return bool(chat_template) and "{" not in str(chat_template)


class Section(BaseModel):
    """The base of the config's sections, which are frozen and refuse unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys_and_accept_paths(cls, values: Any) -> Any:
        if values is None:  # a YAML heading with nothing under it
            return {}
        if isinstance(values, dict):
            valid = [name for name, field in cls.model_fields.items() if not field.exclude]
            for key in values:
                if key not in cls.model_fields:
                    context = {"key": str(key)[:200], "hint": suggest(str(key), valid)}
                    raise PydanticCustomError("unknown_key", "unknown key; {hint}", context)
            return {key: str(value) if isinstance(value, Path) else value for key, value in values.items()}
        return values
