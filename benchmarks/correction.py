"""How much of the gradient a sequence-level sampler correction keeps, by the length of a completion.

    python -m benchmarks.correction

SmolLM2-135M samples in bfloat16, and the learner scores the same tokens with the same weights, so only rounding parts
them. Longer completions are then made up by drawing from the gaps of those tokens.
"""

import argparse
import asyncio

import numpy as np

import groupwise
from groupwise.learner.parity import sampler_gaps
from groupwise.services.local import LocalSampler, LocalScorer, this_machine
from groupwise.services.planning import preflight
from groupwise.services.planning.defaults import resolve_sampler

LENGTHS = (64, 256, 1024, 4096, 16384)
CAP = 3.0  # TRL's default
TOPICS = ("a fox", "prime numbers", "the sea", "a long division")


async def measure(engine: str) -> np.ndarray:
    config = groupwise.Config(
        device="cpu",
        model={"name": "HuggingFaceTB/SmolLM2-135M-Instruct", "dtype": "bfloat16"},
        data={"train": [{"prompt": f"Write at length about {topic}."} for topic in TOPICS]},
        rewards=["format"],
        sampling={"group_size": 4, "max_new_tokens": 128},
        train={"prompts_per_step": len(TOPICS)},
        rollout={"engine": engine},
    )
    task = preflight.prepare(config)
    planned = resolve_sampler(task.config, this_machine())
    async with LocalScorer.open(task.config) as scorer, LocalSampler.open(planned, scorer) as sampler:
        groups = await sampler.groups([task.request(draw) for draw in range(len(TOPICS))], print)
    return sampler_gaps(planned, [group.rollout for group in groups]).double().numpy()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", choices=["vllm", "transformers"], default="vllm")
    gaps = asyncio.run(measure(parser.parse_args().engine))
    print(f"{len(gaps):,} tokens, with a mean gap of {np.abs(gaps).mean():.3f}")
    print(f"By token: the mean weight is {np.minimum(np.exp(gaps), CAP).mean():.3f}")
    gaps -= np.log(np.exp(gaps).mean())  # a ratio's mean is 1, and this sample's error would grow with the length
    generator = np.random.default_rng(0)
    for length in LENGTHS:
        weights = np.exp([generator.choice(gaps, length).sum() for _ in range(4000)])
        masked, truncated = np.where(weights > CAP, 0, weights).mean(), np.minimum(weights, CAP).mean()
        print(f"By sequence, at {length:6,} tokens: {masked:.3f} with mask, and {truncated:.3f} with truncate")


if __name__ == "__main__":
    main()
