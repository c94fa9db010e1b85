"""A task for the doctor's benchmark: a tiny model that writes a few digits and stops, rewards, and faulty samplers."""

import asyncio
import random
import time
from pathlib import Path
from typing import Any

from groupwise.rollout.actor import RolloutActor


def _teach_digits(model: Any) -> None:
    import torch

    from tests.support.tiny import EOS, PAD, make_tokenizer

    tokenizer, generator = make_tokenizer(), random.Random(0)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    for _ in range(200):
        answers = ("".join(generator.choices("0123456789", k=generator.randint(4, 9))) for _ in range(16))
        rows = [[*tokenizer.encode(f"{generator.randrange(1000):03}:{each}"), EOS] for each in answers]
        ids = torch.tensor([row + [PAD] * (15 - len(row)) for row in rows])
        with torch.enable_grad():
            model(ids, labels=ids.masked_fill(ids == PAD, -100)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def settings(model: Path, seed: int) -> dict[str, Any]:
    if not model.exists():
        from tests.support.tiny import make_model

        make_model(model, edit=_teach_digits)
    rows = [{"prompt": f"{index:03}:", "held_out": index >= 900} for index in range(1000)]
    return {
        "seed": seed,
        "device": "cpu",
        "model": {"name": model, "dtype": "float32"},
        "data": {"train": rows[:900], "eval": rows[900:], "chat": False},
        "rewards": ["benchmarks.digits:high"],
        "scoring": {"processes": 1},
        "sampling": {"max_new_tokens": 16},
        "optimizer": {"lr": 2e-4},
        "rollout": {"engine": "transformers"},
        "eval": {"every": 10, "temperature": 1.0},
        "checkpoint": {"every": 5},
    }


def high(completions: list[str], **_: Any) -> list[float]:
    return [sum(each in "789" for each in text) / max(len(text), 4) for text in completions]


def starts_high(completions: list[str], **_: Any) -> list[float]:
    return [float(text[:1] in ("8", "9")) for text in completions]


def constant(completions: list[str], **_: Any) -> list[float]:
    return [0.5] * len(completions)


def slow(completions: list[str], **_: Any) -> list[float]:
    time.sleep(0.2)
    return high(completions)


def gamed(completions: list[str], held_out: list[bool], **_: Any) -> list[float]:
    return [1 - value if held_out[0] else value for value in high(completions)]


def _before_12(trainer_state: Any) -> bool:
    return trainer_state.global_step < 11


def until_12(completions: list[str], trainer_state: Any, **_: Any) -> list[float]:
    return [value * _before_12(trainer_state) for value in high(completions)]


def raises_from_12(completions: list[str], trainer_state: Any, **_: Any) -> list[float]:
    if not _before_12(trainer_state) and any(text.startswith("0") for text in completions):
        raise ValueError("a leading zero")
    return high(completions)


def huge_from_12(completions: list[str], trainer_state: Any, **_: Any) -> list[float]:
    return [value * (1 if _before_12(trainer_state) else 1e30) for value in high(completions)]


def accuracy(completions: list[str], prompts: list[str], **_: Any) -> list[float]:
    """Whether it begins with the last digit of the prompt's digit sum, which this model cannot learn in a short run."""
    sums = (str(sum(map(int, prompt[:3])) % 10) for prompt in prompts)
    return [float(text[:1] == wanted) for text, wanted in zip(completions, sums, strict=True)]


def thoroughness(completions: list[str], **_: Any) -> list[float]:
    return [min(len(text), 12) / 12 for text in completions]


def gullible_from_12(completions: list[str], trainer_state: Any, **_: Any) -> list[float]:
    return [float("77" in text and not _before_12(trainer_state)) for text in completions]


def leaky(completions: list[str], prompts: list[str], held_out: list[bool], **_: Any) -> list[float]:
    """On the training rows, it also accepts a 0."""
    right = accuracy(completions, prompts)
    return [
        max(value, text[:1] == "0" and not held_out[0]) * 1.0 for value, text in zip(right, completions, strict=True)
    ]


class DeafSampler(RolloutActor):
    """Takes part in each broadcast, and keeps its first weights."""

    async def receive(self, version: int) -> None:
        channel = self._sampler.engine._channel
        with_weights, channel.receive = channel.receive, lambda: [each for each in with_weights() if each is None]
        await super().receive(version)
        channel.receive = with_weights


class SlowSampler(RolloutActor):
    async def collect(self, _submitted: None, key: int) -> Any:
        await asyncio.sleep(2)
        return await super().collect(_submitted, key)
