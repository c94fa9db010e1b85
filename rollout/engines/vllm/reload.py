"""Loads new weights into a running vLLM model, and proves that none of its tensors was passed over.

vLLM only logs a layer that an update leaves out, and some of its loaders write where its own reload does not look.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from groupwise.models.loading import some_of
from groupwise.rollout.engines.vllm import vllm_compat
from groupwise.weight_sync.protocol import WeightMismatchError


def reload(worker: Any, tensors: Iterable[tuple[str, Tensor]]) -> None:
    """`tensors` have a checkpoint's names and shapes."""
    with vllm_compat.reloading(worker) as model:
        model.load_weights(tensors)


def reload_and_prove(worker: Any, tensors: Iterable[tuple[str, Tensor]], stored_names: Iterable[str]) -> None:
    """Like `reload`, into memory that is first filled with NaN. Raises if any is left.

    A buffer counts only if the checkpoint has a tensor so called. Others are vLLM's own constants.
    """
    leaves = {name.rpartition(".")[2] for name in stored_names}
    check = _NanCheck(vllm_compat.model_of(worker), leaves)
    with vllm_compat.reloading(worker, check.fill) as model:
        check.begin()
        model.load_weights(tensors)
    if unwritten := check.unwritten():
        raise WeightMismatchError(
            f"a weight update does not reach all of vLLM's model, which would sample with other weights than the "
            f"learner's: {some_of(unwritten)}; set rollout.engine to transformers"
        )


class _NanCheck:
    """Finds the tensors that an update did not write. Layers that vLLM repacks are checked before the repacking."""

    def __init__(self, model: Any, leaves: set[str]) -> None:
        self._leaves = leaves
        self._paths = {module: path for path, module in model.named_modules()}
        self._awaited: set[str] = set()
        self._in_place: dict[str, Tensor] = {}
        self._filling: dict[Any, dict[str, Tensor]] = {}
        self._unwritten: list[str] = []

    def _own(self, module: Any) -> dict[str, Tensor]:
        buffers = module.named_buffers(recurse=False)
        own = dict(module.named_parameters(recurse=False)) | {n: buffer for n, buffer in buffers if n in self._leaves}
        wanted = (name for name, tensor in own.items() if tensor.is_floating_point() and tensor.numel())
        return {f"{self._paths[module]}.{name}".lstrip("."): own[name] for name in wanted}

    def begin(self) -> None:
        """Call when the layers to be built anew are on the meta device."""
        for module in self._paths:
            if vllm_compat.has_only_constants(module):
                continue
            for name, tensor in self._own(module).items():
                if not tensor.is_meta:
                    self._in_place[name] = tensor.data.fill_(torch.nan)
                elif not vllm_compat.shares_embedding(module, self._paths):
                    self._awaited.add(name)

    def fill(self, module: Any) -> None:
        """Call when a layer has just been given memory."""
        for done in [layer for layer in self._filling if not vllm_compat.is_loading(layer)]:
            self._check(self._filling.pop(done))
        if module not in self._filling:
            fresh = {name: tensor for name, tensor in self._own(module).items() if name in self._awaited}
            self._filling[module] = {name: tensor.data.fill_(torch.nan) for name, tensor in fresh.items()}
            self._awaited -= fresh.keys()

    def _check(self, tensors: dict[str, Tensor]) -> None:
        self._unwritten += [name for name, tensor in tensors.items() if tensor.sum(dtype=torch.float32).isnan()]

    def unwritten(self) -> list[str]:
        for tensors in (self._in_place, *self._filling.values()):
            self._check(tensors)
        return sorted({*self._unwritten, *self._awaited})
