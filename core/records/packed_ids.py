"""Sets of token ids in about 9 bits an id, by Elias-Fano coding.

A set is sorted, and each id's low byte is stored as it is. The rest of the id is stored in unary: the set's i-th id
sets bit `i + id // 256`. So n ids of a vocabulary of V take at most `n + (n + V / 256) / 8` bytes, rounded up: 651 for
512 ids of Qwen's 151,936, against 2,048 as int32.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


class PackedIds(NamedTuple):
    """Several sets, one after another."""

    sizes: NDArray[np.int32]  # none is 0
    low: NDArray[np.uint8]  # one for each id
    high: NDArray[np.uint8]  # each set's bits start at a new byte, and its last byte has its last id

    def unpack(self) -> NDArray[np.int32]:
        """All the ids, ascending within each set."""
        ones, ends = np.flatnonzero(np.unpackbits(self.high).view(np.bool_)), np.cumsum(self.sizes)
        first_bits = np.append(0, ones[ends - 1] // 8 * 8 + 8)[:-1]
        ones -= np.arange(len(ones))
        ones -= np.repeat(first_bits - (ends - self.sizes), self.sizes)
        return ones.astype(np.int32) << 8 | self.low


class IdPacker:
    """Packs each set as it arrives."""

    def __init__(self) -> None:
        self._sizes: list[int] = []
        self._low, self._high = bytearray(), bytearray()

    def add(self, ids: NDArray[np.integer[Any]]) -> None:
        """Takes at least one id, in any order."""
        ids = np.sort(ids)
        ones = (ids >> 8) + np.arange(len(ids))
        bits = np.zeros(ones[-1] + 1, np.bool_)
        bits[ones] = True
        self._sizes.append(len(ids))
        self._low += ids.astype(np.uint8).tobytes()
        self._high += np.packbits(bits).tobytes()

    def finish(self) -> PackedIds:
        """The result shares the packer's memory, so no set can be added afterwards."""
        low, high = (np.frombuffer(part, np.uint8) for part in (self._low, self._high))
        return PackedIds(np.array(self._sizes, np.int32), low, high)
