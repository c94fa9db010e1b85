"""Values that only running a recipe would give.

Such a value is a marker inside ordinary text, so it passes through variables, lists and interpolations, and is refused
only if it reaches a key that matters.
"""

import re
from typing import Any

_MARKER = re.compile("\0((?:[0-9a-f]{2})+)\1")


def unknown(cause: str) -> str:
    # In hexadecimal, so that nothing in the cause is taken for a space, a quote or a comma.
    return f"\0{cause.encode(errors='replace').hex()}\1"


def why_unknown(value: Any) -> str | None:
    """The cause of the first unknown part of a value, or None if all of it is known."""
    if isinstance(value, dict):
        return why_unknown([*value, *value.values()])
    if isinstance(value, list):
        return next(filter(None, map(why_unknown, value)), None)
    found = _MARKER.search(value) if isinstance(value, str) else None
    return bytes.fromhex(found[1]).decode(errors="replace") if found else None
