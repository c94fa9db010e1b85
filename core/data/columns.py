"""Reading single values of a row: those inside other columns, and numbers with a decimal comma."""

import re
from typing import Any

from groupwise.data.tables import Row, column_key

_COMMA = re.compile(r"(\W{0,3}?)(\d{1,3}(?:\.\d{3})+|\d+)(?:,(\d+))?((?:[eE][-+]?\d+)?[^\d,;]*)")
_EITHER = re.compile(r"\W{0,3}[1-9]\d{0,2}[.,]\d{3}[^\d,.]*")
_POINT = re.compile(r"\W{0,3}[\d,]*\.\d+[^\d,.]*|\W{0,3}\d{1,3}(?:,\d{3}){2,}\D*")


def nested(row: Row, dotted: str) -> list[Any]:
    """The value that a name such as `reward_model.ground_truth` or `answers.0` leads to, if there is one."""
    value: Any = row
    for key in dotted.split("."):
        if isinstance(value, list) and key.isdecimal() and int(key) < len(value):
            value = value[int(key)]
        elif isinstance(value, dict) and (names := [name for name in value if column_key(name) == column_key(key)]):
            value = value[key if key in value else names[0]]
        else:
            return []
    return [value]


def nested_names(row: Row) -> list[str]:
    """The row's columns, and the keys of those that are mappings."""
    return [*row, *(f"{name}.{key}" for name, value in row.items() if isinstance(value, dict) for key in value)]


class DecimalMarks:
    """A spreadsheet that saves with semicolons writes 3.5 as `3,5`. The whole column says what `1,250` then is."""

    def __init__(self, *, active: bool) -> None:
        self._active = active
        self._commas = self._points = False
        self._ambiguous: str | None = None

    def observe(self, answer: Any) -> None:
        if not self._active or not isinstance(answer, str):
            return
        if _EITHER.fullmatch(answer):
            self._ambiguous = self._ambiguous or answer
        elif _POINT.fullmatch(answer):
            self._points = True
        elif (found := _COMMA.fullmatch(answer)) and found[3]:
            self._commas = True

    def conclude(self, table: str) -> list[str]:
        """Returns notices."""
        if self._ambiguous and self._commas == self._points:
            return [
                f"{table} is separated by semicolons, and the comma or point of the answer {self._ambiguous} may mark "
                "decimals or thousands. It is read as in English; if that is wrong, save the file with commas."
            ]
        return []

    def read(self, answer: Any) -> Any:
        found = self._commas and not self._points and isinstance(answer, str) and _COMMA.fullmatch(answer)
        if not found:
            return answer
        return f"{found[1]}{found[2].replace('.', '')}{'.' + found[3] if found[3] else ''}{found[4]}"
