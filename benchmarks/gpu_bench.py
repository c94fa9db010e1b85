"""What the parts of `benchmarks.gpu` share: the card, the options and the random models."""

from dataclasses import dataclass
from pathlib import Path

import torch

from benchmarks.apart import alone
from benchmarks.work import matrix_rate, write_model
from groupwise.config.planned import PlannedConfig
from groupwise.services.planning.learner_memory import learner_fits
from groupwise.services.planning.model_profile import ModelProfile

_H100_SXM = "NVIDIA H100 80GB HBM3"  # the card of the published figures


@dataclass(frozen=True)
class Card:
    """This machine's GPUs, or its CPU."""

    name: str
    count: int
    memory: int  # bytes
    computes: bool  # false for a stand-in, which has a real card's name and runs no kernel
    matrix_rate: float  # FLOP/s

    @property
    def has_targets(self) -> bool:
        return self.computes and self.name == _H100_SXM


def look_at_card(device: str, size: int) -> Card:
    """`size` is that of the matrices whose product is timed."""
    if device == "cpu":
        return Card("CPU", 1, 0, True, matrix_rate(device, size))
    matrix = torch.arange(64.0 * 64).view(64, 64) % 7
    computes = (matrix.to(device) @ matrix.to(device)).cpu().equal(matrix @ matrix)
    name, memory = torch.cuda.get_device_name(), torch.cuda.mem_get_info()[1]
    return Card(name, torch.cuda.device_count(), memory, computes, matrix_rate(device, size))


@dataclass(frozen=True)
class Bench:
    """The machine and the options that each part is given."""

    device: str
    card: Card
    scratch: Path
    shape: str | None = None  # in place of each part's own
    budget: int | None = None
    peak_rate: float | None = None
    output: Path | None = None

    @property
    def ranks(self) -> int:
        return min(self.card.count, 2)

    def model(self, shape: str) -> str:
        """The folder of a random model, which is written when first asked for."""
        folder = self.scratch / shape
        if (folder / "tokenizer.json").exists():  # the last file that is written
            return str(folder)
        return write_model(folder, shape) if self.device == "cpu" else alone(write_model, folder, shape, self.device)

    def fits(self, config: PlannedConfig) -> bool:
        return self.device == "cpu" or learner_fits(config, ModelProfile(config), 0.9 * self.card.memory)
