"""Keeps the garbage collector away from the objects of large libraries."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Importing torch and transformers makes many objects that all stay, so searching them for garbage is wasted."""
    was_running = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if not gc.get_freeze_count():  # this puts them with the oldest at once, and not after two searches
            gc.freeze()
            gc.unfreeze()
        if was_running:
            gc.enable()


def stop_searching_loaded() -> None:
    """For a server that has started: each search of its libraries for garbage would stall it for half a second."""
    gc.freeze()
