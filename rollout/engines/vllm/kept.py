"""A request's log-probs and kept sets, read from vLLM's top log-probs: a token that top-p or top-k cut has none.

vLLM's `return_sampling_mask` is not used. It needs Model Runner V2, which the CPU build does not run, and it makes
the engine refuse every request that is greedy or has no top-k.
"""

import math
from array import array
from typing import Any

import numpy as np
from numpy.typing import NDArray

from groupwise.records import KeptSets
from groupwise.records.packed_ids import IdPacker


class LogprobReader:
    """Keeps what training needs of one request's log-probs, as each token arrives."""

    def __init__(self, top: int) -> None:
        """`top` is how many of the likeliest tokens the request asked for. With 0 there are no kept sets."""
        self._top = top
        self._packer = IdPacker()
        self.logprobs = array("f")

    def read(self, ids: NDArray[np.integer[Any]], logprobs: NDArray[np.float32]) -> None:
        """One token's row: the sampled token, then the likeliest, as many as any request in the batch asked for.

        An error here would end the engine, so a log-prob that is not finite is left for `Decoder` to refuse.
        """
        logprob = float(logprobs[0])
        if self._top:
            ids, logprobs = ids[: 1 + self._top], logprobs[: 1 + self._top]
            is_kept = np.isfinite(logprobs)
            may_have_more = is_kept[-1]
            is_kept &= ids != ids[0]
            is_kept[0] = True
            self._packer.add(ids[is_kept])
            if may_have_more and math.isfinite(logprob):  # the learner will renormalise over the ties that were seen
                logprob -= np.logaddexp.reduce(logprobs[is_kept], dtype=np.float64)
        self.logprobs.append(logprob)

    def kept_sets(self) -> KeptSets | None:
        return KeptSets.packed([self._packer.finish()]) if self._top else None
