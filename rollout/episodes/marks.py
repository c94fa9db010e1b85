"""What a host of episodes and its rollout worker can tell each other even while the host's loop is blocked."""

import mmap

MARKS_BYTES = 24


class _Mark:
    def __init__(self, place: int) -> None:
        self._place = place

    def __get__(self, marks: "Marks", _: object) -> int:
        return marks.words[self._place]

    def __set__(self, marks: "Marks", value: int) -> None:
        marks.words[self._place] = value


class Marks:
    turns = _Mark(0)  # rises whenever the loop turns
    running = _Mark(1)  # the episode whose code is on the loop, or 0
    unwanted = _Mark(2)  # the episode that a signal is meant to interrupt

    def __init__(self, shared: mmap.mmap) -> None:
        self.words = memoryview(shared).cast("q")
