"""Moves tensors' memory to the host and back, under whatever holds them.

DeepSpeed's own `offload_states` refuses torch's AdamW at stage 3, and knows nothing of frozen models.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

_PIECE_BYTES = 2**24  # torch rounds each pinned allocation up to a power of two


@dataclass(frozen=True)
class _Away:
    tensor: Tensor
    size: int  # of its storage, in bytes
    pieces: list[Tensor] | None  # None if its values were not kept


def _pieces(tensor: Tensor) -> list[Tensor]:
    """Views that cover the whole of its storage."""
    width = tensor.element_size()
    whole = tensor.data.as_strided((tensor.untyped_storage().nbytes() // width,), (1,), 0)
    return list(whole.split(_PIECE_BYTES // width))


def by_storage(tensors: Iterable[Tensor]) -> dict[torch.UntypedStorage, Tensor]:
    return {tensor.untyped_storage(): tensor for tensor in tensors}


class Offloader:
    """Frees storages and later refills them. Each view of them is valid again afterwards, and none in between."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._away: dict[torch.UntypedStorage, _Away] = {}

    def offload(self, tensors: Iterable[Tensor], *, keep_values: bool = True) -> None:
        """Without their values, they come back as zeros. Those that are elsewhere, or mapped from a file, stay."""
        leaving = {}
        for storage, tensor in by_storage(tensors).items():
            if tensor.device == self._device and storage.resizable() and storage not in self._away:
                # A copy that does not block goes to pinned memory, which torch keeps for the next time.
                copies = (piece.to("cpu", non_blocking=True, copy=True) for piece in _pieces(tensor))
                leaving[storage] = _Away(tensor.data, storage.nbytes(), list(copies) if keep_values else None)
        self._synchronize()
        for storage in leaving:
            storage.resize_(0)
        self._away |= leaving

    def restore(self) -> None:
        for storage, away in self._away.items():
            storage.resize_(away.size)
            for place, piece in enumerate(_pieces(away.tensor)):
                if away.pieces is None:
                    piece.zero_()
                else:
                    piece.copy_(away.pieces[place], non_blocking=True)
        self._synchronize()
        self._away = {}

    def _synchronize(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize()
