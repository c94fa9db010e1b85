"""The limit on how deeply lists and mappings may be nested. Much deeper, and pickle could not send them."""

from typing import Any

from groupwise.errors import InputError

MAX_DEPTH = 64
TOO_DEEP = f"is over the limit of {MAX_DEPTH} levels of nesting"


def check_nesting(value: Any, where: str) -> None:
    level = [value]
    for _ in range(MAX_DEPTH):
        members = (member for node in level for member in (node.values() if isinstance(node, dict) else node))
        if not (level := [member for member in members if isinstance(member, dict | list)]):
            return
    raise InputError(f"{where} {TOO_DEEP}")
