"""Reading single values of a row: those inside other columns, and numbers with a decimal comma."""

import re
from collections.abc import Iterable
from typing import Any

from groupwise.data.tables import Row, Table, column_key
from groupwise.errors import InputError

# Each allows a sign or a currency before the number, and a unit after it.
_DECIMAL_COMMA = re.compile(r"(\W{0,3}?)(\d{1,3}(?:\.\d{3})+|\d+)(,\d+)?((?:[eE][-+]?\d+)?[^\d,;]*)")
_DECIMAL_POINT = re.compile(r"\W{0,3}[\d,]*\.\d+[^\d,.]*|\W{0,3}\d{1,3}(?:,\d{3}){2,}\D*")
_AMBIGUOUS = re.compile(r"\W{0,3}[1-9]\d{0,2}[.,]\d{3}[^\d,.]*")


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


def has_decimal_commas(table: Table, answers: Iterable[str]) -> bool:
    """Whether a semicolon file writes 3.5 as `3,5`. Raises if it has an answer such as `2,125` and does not say."""
    commas, points, ambiguous = False, False, None
    for index, answer in enumerate(answers):
        if _AMBIGUOUS.fullmatch(answer):
            ambiguous = ambiguous or f"{table.where(index)}: the answer {answer:.40}"
        elif _DECIMAL_POINT.fullmatch(answer):
            points = True
        elif (number := _DECIMAL_COMMA.fullmatch(answer)) and number[3]:
            commas = True
    if ambiguous and commas == points:
        raise InputError(
            f"{ambiguous} is ambiguous: in a file with semicolons, its comma or point may mark decimals or thousands. "
            "Write numbers as 2125 or 2.125, and save the file with commas or as JSONL"
        )
    return commas and not points


def with_decimal_point(answer: str) -> str:
    """`1.234,5 €` becomes `1234.5 €`. Text that is no number stays as it is."""
    if not (number := _DECIMAL_COMMA.fullmatch(answer)):
        return answer
    prefix, whole, fraction, suffix = number.groups("")
    return prefix + whole.replace(".", "") + fraction.replace(",", ".") + suffix
