"""The memory that sampling takes in the sampler's own process, as tracemalloc counts it: Python's and numpy's."""

import tracemalloc
from typing import NamedTuple
from unittest import mock

from groupwise.records import Rollout
from groupwise.rollout.engines.protocol import Decoder


class Held(NamedTuple):
    """Bytes for each sampled token."""

    peak: float  # includes messages from the engine that wait to be read, so it grows on a busy machine
    running: float  # at the last token, while the engine still has all that it kept for the request
    after: float
    rollout: Rollout


async def held_per_token(sampler, request):
    at_the_ends, real_completion = [], Decoder.completion

    def completion(*args):
        at_the_ends.append(tracemalloc.get_traced_memory()[0])
        return real_completion(*args)

    with mock.patch.object(Decoder, "completion", completion):
        tracemalloc.start()
        try:
            rollout = await sampler.generate([request])[0]
            after, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    tokens = sum(len(completion.token_ids) for completion in rollout.completions)
    return Held(peak / tokens, max(at_the_ends) / tokens, after / tokens, rollout)
