"""The sets that top-p and top-k kept, read from vLLM's top log-probs: a token that was cut has none."""

from typing import Any

import numpy as np

from groupwise.config.schema import Config
from groupwise.records import TokenIds

_TIES = 16  # top-k keeps all that are level with the last, which in bfloat16 is common


def engine_arguments(config: Config, vocabulary: int) -> dict[str, Any]:
    return {"max_logprobs": min(config.top_k_in_vllm + _TIES, vocabulary)} if config.renormalises else {}


def read_kept(flat: Any) -> tuple[list[float], list[TokenIds]]:
    """From `FlatLogprobs`, whose every position has the sampled token and then the likeliest ones."""
    values = np.array(flat.logprobs).reshape(len(flat), -1)
    ids = np.array(flat.token_ids, np.int32).reshape(values.shape)
    is_kept = np.isfinite(values)
    is_kept[:, 1:] &= ids[:, 1:] != ids[:, :1]
    # The sum is 1, unless there were more ties than were asked for. Then this side renormalises too.
    logprobs = values[:, 0] - np.log(np.exp(values).sum(1, where=is_kept))
    return logprobs.tolist(), [row[kept] for row, kept in zip(ids, is_kept, strict=True)]
