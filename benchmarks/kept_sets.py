"""What a vLLM sampler's own process holds, and computes, for each token under top-p and top-k.

    python -m benchmarks.kept_sets

A tiny random model has Qwen's vocabulary, and every kept set has the largest default size, 512 tokens.
"""

import asyncio
import contextlib
import tempfile
import time
from pathlib import Path

from groupwise.records import Request
from groupwise.rollout.sampler import Sampler
from tests.support.held import held_per_token
from tests.support.tiny import EOS, make_config, make_model, make_prompt

VOCABULARY, COMPLETIONS, TOKENS = 151_936, 16, 128


async def measure(sampler: Sampler) -> None:
    request = Request(make_prompt([1, 9, 8]), tuple(range(COMPLETIONS)), 1.0)
    await sampler.generate([request])[0]
    start = time.process_time()
    await sampler.generate([request])[0]
    seconds = (time.process_time() - start) / (COMPLETIONS * TOKENS)
    held = await held_per_token(sampler, request)
    print(f"bytes a token: {held.peak:.0f} at the peak, {held.after:.0f} afterwards")
    print(f"processor time a token: {seconds * 1e6:.0f} µs")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        model = make_model(Path(folder), vocab_size=VOCABULARY, edit=lambda model: model.lm_head.weight[EOS].zero_())
        config = make_config(model, rollout={"engine": "vllm"}, sampling={"top_k": 512, "max_new_tokens": TOKENS})
        with contextlib.closing(Sampler(config)) as sampler:
            asyncio.run(measure(sampler))


if __name__ == "__main__":
    main()
