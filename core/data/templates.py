"""Text with columns in braces, as in a prompt template or a rubric."""

import re
from collections.abc import Mapping
from typing import Any

# `{question}` is a column. `{{x}}` stands for `{x}`, and the arguments of LaTeX such as `\frac{a}{b}` are text.
_FIELD = re.compile(r"\{(?P<escaped>\{[^{}]*\})\}|\\[a-zA-Z]+(?:\{[^{}]*\})+|\{(?P<column>[^\W\d][\w ]*)\}")


def columns_named(template: str) -> list[str]:
    return [name for _, name in _FIELD.findall(template) if name]


def filled(template: str, row: Mapping[str, Any]) -> str:
    return _FIELD.sub(
        lambda field: str(row[field["column"]]) if field["column"] else field["escaped"] or field[0], template
    )
