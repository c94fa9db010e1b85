"""Keeps groupwise's own output apart from what libraries print, and keeps text from driving the terminal."""

import contextlib
import logging
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from groupwise.errors import whole_characters
from groupwise.masking import masked

STANDARD_ERROR = 2
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Text without secrets, and with its control characters made visible so that they cannot drive the terminal."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", whole_characters(masked(text)))


@contextlib.contextmanager
def chatter_to(log: Path | int | None) -> Iterator[None]:
    """Sends what libraries write to standard output and error to a file or a descriptor, or with None nowhere."""
    sys.stdout.flush()
    sys.stderr.flush()
    saved = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    if isinstance(log, Path):
        log.parent.mkdir(exist_ok=True)
    with open(log or os.devnull, "ab", closefd=not isinstance(log, int)) as file:
        for descriptor in saved:
            os.dup2(file.fileno(), descriptor)
    try:
        yield
    finally:
        with contextlib.suppress(OSError):  # the log's disk is full
            sys.stdout.flush()
            sys.stderr.flush()
        for descriptor, original in saved.items():
            os.dup2(original, descriptor)
            os.close(original)


@contextlib.contextmanager
def logging_to(log: Path) -> Iterator[None]:
    """Copies groupwise's own log records to a file."""
    handler, logger = logging.FileHandler(log, delay=True, errors="replace"), logging.getLogger("groupwise")
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        with contextlib.suppress(OSError):  # the log's disk is full
            handler.close()


@contextlib.contextmanager
def own_output() -> Iterator[TextIO]:
    """Standard output, as a stream that `chatter_to` leaves alone."""
    if sys.stdout is not sys.__stdout__:  # a notebook's, or a test's
        yield sys.stdout
        return
    with contextlib.suppress(BrokenPipeError), open(os.dup(1), "w", buffering=1, errors="replace") as stream:
        yield stream
