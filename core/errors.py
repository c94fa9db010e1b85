"""The errors that reach a user. Each message names the cause and, where there is one, the fix."""

from groupwise.masking import masked


class GroupwiseError(Exception):
    """Base of every error that groupwise raises on purpose."""

    def __str__(self) -> str:
        return str(masked(super().__str__()))


class InputError(GroupwiseError):
    """The config, data, model or cluster cannot work as given. The command exits with 2."""


class RunError(GroupwiseError):
    """A run started and could not go on. The command exits with 1."""


class TryLater(GroupwiseError):  # noqa: N818
    """Raise this in a reward, tool or episode to report that a service is down.

    The work is done again later and is not scored meanwhile. `seconds` is the least time to wait.
    """

    def __init__(self, seconds: float | None = None) -> None:
        super().__init__(seconds)
        self.seconds = None if seconds is None else float(seconds)
        if self.seconds is not None and not self.seconds >= 0:
            raise ValueError(f"TryLater takes seconds from 0 up, or None; got {seconds!r}")


def whole_characters(text: str) -> str:
    """With any half of a surrogate pair, which no file or terminal can take, written as an escape."""
    return text.encode(errors="backslashreplace").decode()
