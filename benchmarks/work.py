"""Made-up work for the real learner, and its arithmetic. Nothing here needs Ray, vLLM or a download."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from groupwise import Config
from groupwise.records import Group
from tests.support.published import PUBLISHED
from tests.support.tiny import make_completion, make_config, make_group, make_tokenizer, merged


def _llama_like(kind: str, *sizes: int) -> tuple[str, dict[str, Any]]:
    names = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
    return kind, dict(zip((*names, "head_dim", "vocab_size"), sizes, strict=True)) | {"tie_word_embeddings": True}


SHAPES: dict[str, tuple[str, dict[str, Any]]] = {
    "SmolLM2-135M": _llama_like("llama", 576, 1536, 30, 9, 3, 64, 49152),
    **{name: PUBLISHED[name] for name in ("Qwen2.5-0.5B", "Qwen2.5-1.5B", "Qwen3-0.6B", "Qwen3-4B")},
    "tiny": _llama_like("qwen2", 64, 96, 2, 2, 1, 32, 512),  # like the others, it has ids that the tokenizer lacks
}
PADDED = {"packing": "plain", "head": "plain"}


def write_architecture(folder: Path, shape: str) -> Any:
    from transformers import AutoConfig

    kind, settings = SHAPES[shape]
    architecture = AutoConfig.for_model(kind, **settings)
    architecture.save_pretrained(folder)
    return architecture


def write_model(folder: Path, shape: str, device: str = "cpu") -> str:
    """Random weights."""
    from transformers import AutoModelForCausalLM

    torch.manual_seed(0)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(write_architecture(folder, shape), dtype=torch.bfloat16)
    model.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return str(folder)


def configure(model: str, device: str, /, **sections: Any) -> Config:
    base = {"model": {"dtype": "bfloat16"}, "sampling": {"temperature": 1.0}, "objective": {"correction": "none"}}
    return make_config(model, device=device, **merged(base | {"learner": {"zero_stage": 1}}, sections))


@dataclass(frozen=True)
class Work:
    shape: str
    groups: int
    prompt: int
    length: int
    size: int = 8

    def __str__(self) -> str:
        return f"{self.groups} × (prompt {self.prompt}, {self.size} × {self.length})"

    @property
    def tokens(self) -> int:
        """Of completions."""
        return self.groups * self.size * self.length

    @property
    def flops(self) -> float:
        """What a forward and a backward pass cannot do without: each prompt once, and the head on completions only."""
        sizes, own = SHAPES[self.shape][1], self.length - 1
        hidden, layers, vocabulary = sizes["hidden_size"], sizes["num_hidden_layers"], sizes["vocab_size"]
        queries, keys = (sizes["head_dim"] * sizes[f"num_{kind}_heads"] for kind in ("attention", "key_value"))
        weights = layers * hidden * (2 * (queries + keys) + 3 * sizes["intermediate_size"])
        pairs = self.prompt**2 / 2 + self.size * own * (self.prompt + own / 2)
        per_group = weights * (self.prompt + self.size * own) + 2 * layers * queries * pairs
        return 6 * (self.groups * per_group + self.tokens * hidden * vocabulary)

    @property
    def limits(self) -> dict[str, Any]:
        """The sections of a config that allows this work and no more."""
        return {
            "data": {"max_prompt_tokens": self.prompt},
            "sampling": {"group_size": self.size, "max_new_tokens": self.length},
            "train": {"prompts_per_step": self.groups},
        }

    def batch(self, config: Config) -> list[Group]:
        generator, vocabulary = np.random.default_rng(0), SHAPES[self.shape][1]["vocab_size"]
        return [
            make_group(
                config,
                generator.integers(vocabulary, size=self.prompt),
                [make_completion(generator.integers(vocabulary, size=self.length)) for _ in range(self.size)],
                range(self.size),
            )
            for _ in range(self.groups)
        ]


def peak_memory(device: str) -> int:
    """Bytes, since the last call."""
    if device == "cuda":
        peak = torch.cuda.max_memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        return peak
    peak = 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
    Path("/proc/self/clear_refs").write_text("5")
    return peak


def seconds(work: Callable[[], object]) -> float:
    def now() -> float:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        return time.perf_counter()

    started = now()
    work()
    return now() - started


def matrix_rate(device: str, size: int, dtype: str = "bfloat16") -> float:
    """The best FLOP/s of a square product."""
    matrix = torch.randn(size, size, dtype=getattr(torch, dtype), device=device)
    return 2 * size**3 / min(seconds(lambda: matrix @ matrix) for _ in range(12))
