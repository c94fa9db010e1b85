"""How the learner's ranks divide the data and the model's state."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class ParallelDims:
    """The learner's parallel layout, and one rank's place in it.

    Each `sequence_parallel` neighbouring ranks split the same rows, and count as one data-parallel rank. ZeRO shards
    over all the ranks.
    """

    world_size: int
    zero_stage: int
    sequence_parallel: int = 1
    rank: int = 0

    @property
    def data_parallel(self) -> int:
        return self.world_size // self.sequence_parallel

    @property
    def data_rank(self) -> int:
        return self.rank // self.sequence_parallel

    @property
    def shards_gradients(self) -> bool:
        """If so, ranks communicate in every pass, and must all make the same number of passes."""
        return self.zero_stage >= 2

    @property
    def shards_weights(self) -> bool:
        return self.zero_stage == 3

    @property
    def loading_ranks(self) -> range:
        """Those that read the model's files. With sharded weights, rank 0 sends the others their shards."""
        return range(1 if self.shards_weights else self.world_size)

    @property
    def loads_weights(self) -> bool:
        return self.rank in self.loading_ranks

    def per_data_rank(self, by_rank: Sequence[T]) -> Sequence[T]:
        """Drops the repeats of ranks that split the same rows, and so have measured the same."""
        return by_rank[:: self.sequence_parallel]
