"""The learner's part of a checkpoint.

Tensors are saved whole and by name, as safetensors, so that any number of ranks and any ZeRO
stage can read them back. Each rank writes its share of the files.
"""

import json
import math
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from groupwise.config.parallel_dims import ParallelDims
from groupwise.errors import InputError
from groupwise.learner.checkpoint.tensor_files import BackgroundWriter, spare_host_memory
from groupwise.learner.model.policy import CRITIC
from groupwise.rundir.migrations import upgraded_tensor_name

_FILE_BYTES = 2**30
_RANKS_PER_NODE = 8
_STATE = "learner.json"
_OPTIMIZER_STATES = ("weights", "exp_avg", "exp_avg_sq")


Parameters = dict[str, nn.Parameter]


def trained(model: nn.Module) -> Parameters:
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def _copy(
    writer: BackgroundWriter, kind: str, tensors: Iterable[tuple[str, Tensor]], file_bytes: int, dims: ParallelDims
) -> None:
    held: dict[str, Tensor] = {}
    number = size = 0
    for name, tensor in tensors:
        if number % dims.world_size == dims.rank:
            held[name] = tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        size += tensor.nbytes
        if size >= file_bytes:
            if held:
                writer.add(f"{kind}-{number:05d}.safetensors", held)
            held, number, size = {}, number + 1, 0
    if held:
        writer.add(f"{kind}-{number:05d}.safetensors", held)


def begin_save(
    folder: Path,
    parameters: Parameters,
    engine: Any,
    reference: Iterable[tuple[str, Tensor]],
    state: dict[str, Any],
    on_progress: Callable[[], None],
) -> BackgroundWriter:
    """Returns once this rank has copied its share to the host, while that is being written."""

    def read(kind: str) -> Iterator[tuple[str, Tensor]]:
        for name, parameter in parameters.items():
            on_progress()
            yield name, engine.read(parameter, kind)

    dims, ranks = engine.dims, engine.dims.world_size
    writer = BackgroundWriter(folder, spare_host_memory(min(ranks, _RANKS_PER_NODE)), on_progress)
    file_bytes = min(_FILE_BYTES, math.ceil(4 * engine.count_weights(parameters.values()) / ranks))
    for kind in _OPTIMIZER_STATES if state["updates"] else ("weights",):
        _copy(writer, kind, read(kind), file_bytes, dims)
    _copy(writer, "reference", reference, file_bytes, dims)
    if dims.rank == 0:
        (folder / _STATE).write_text(json.dumps(state))
    return writer


def read_state(folder: Path) -> dict[str, Any]:
    state: dict[str, Any] = json.loads((folder / _STATE).read_text())
    return state


def _read(model: Any, folder: Path, kind: str, wanted: Parameters) -> Iterator[tuple[nn.Parameter, Tensor]]:
    """Yields each parameter with its stored value. A critic may be missing or extra."""
    parameters = dict(wanted)
    for path in sorted(folder.glob(f"{kind}-*.safetensors")):
        try:
            with safe_open(path, "pt") as file:
                for stored in file.keys():  # noqa: SIM118 (not a dict)
                    name = upgraded_tensor_name(model, stored, wanted)
                    if name and (name in wanted or not name.startswith(CRITIC)):
                        yield parameters.pop(name), file.get_tensor(stored)
        except (SafetensorError, KeyError) as error:
            raise InputError(f"{path} is damaged, or of another model ({error}); use --from-step to go back") from None
    if missing := [name for name in parameters if not name.startswith(CRITIC)]:
        raise InputError(f"{folder} lacks the {kind} of {missing[0]}; use --from-step to go back")


def load_weights(model: Any, parameters: Parameters, folder: Path, kind: str) -> None:
    """Loads one kind of a checkpoint's tensors into a model that is not sharded yet."""
    for parameter, value in _read(model, folder, kind, parameters):
        parameter.data.copy_(value)


def load_optimizer(model: Any, parameters: Parameters, engine: Any, folder: Path, updates: int) -> None:
    for kind in _OPTIMIZER_STATES if updates else ("weights",):
        for parameter, value in _read(model, folder, kind, parameters):
            engine.write(parameter, kind, value)
    engine.updates = updates
