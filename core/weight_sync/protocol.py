"""What the members of a weight broadcast agree on beforehand. The driver passes it on without needing torch."""

import math
import re
from dataclasses import dataclass

from groupwise.errors import GroupwiseError, RunError


@dataclass(frozen=True)
class TensorSpec:
    name: str
    shape: tuple[int, ...]
    dtype: str  # torch's name

    @property
    def bytes(self) -> int:
        bits = re.search(r"\d+", self.dtype)
        return math.prod(self.shape) * (int(bits[0]) // 8 if bits else 1)


@dataclass(frozen=True)
class BroadcastSpec:
    host: str
    port: int
    size: int  # the sender, which is rank 0, and every receiver
    manifest: tuple[TensorSpec, ...]
    bucket_bytes: int
    timeout: float
    through_host: bool = False  # gloo although on a GPU, since NCCL refuses two ranks on one


class BroadcastError(GroupwiseError):
    """A transfer broke off. A new group may succeed."""


class WeightMismatchError(RunError):
    """Sender and receiver disagree about the model. No retry can help."""
