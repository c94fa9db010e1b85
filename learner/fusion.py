"""On a GPU, a model's norms, rotary embedding and gated activation each run as one compiled kernel.

On a CPU in bfloat16, norms get a quicker backward pass. A kind of layer is replaced only if the kernel gives
that layer's own output and gradients, on the device.
"""

import copy
import functools
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from groupwise.config.planned import PlannedConfig
from groupwise.learner import cpu_kernels
from groupwise.learner.deepspeed_compat import full_shape
from groupwise.learner.kernels import fused, gated, rms_norm
from groupwise.routing import expert_blocks
from groupwise.transformers_compat import forward_with_rotary, rotary_function

logger = logging.getLogger(__name__)

_FUSED_ON = ("cuda",)
_TOLERANCE = {torch.float32: 1e-5, torch.bfloat16: 2e-2}  # relative to a tensor's norm
_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
_ACTIVATIONS: tuple[Callable[..., Tensor], ...] = (
    functional.silu,
    functools.partial(functional.gelu, approximate="tanh"),
)

Function = Callable[..., Any]


@dataclass(frozen=True)
class _Candidate:
    """A way to compute a kind of layer. `own` and `ours` take tensors of these shapes."""

    own: Function
    ours: Function
    shapes: Sequence[tuple[int, ...]]
    forward: Callable[[Any], Function]  # the new one of a layer of that kind
    constants: int = 0  # how many of the last tensors need no gradient


def _norms(module: Any) -> Iterator[_Candidate]:
    def own(states: Tensor, weight: Tensor) -> Tensor:
        twin = copy.copy(module)
        vars(twin)["weight"] = weight
        output: Tensor = type(module).forward(twin, states)
        return output

    def candidate(offset: float) -> _Candidate:
        def ours(states: Tensor, weight: Tensor) -> Tensor:
            if states.device.type not in _FUSED_ON:
                return cpu_kernels.rms_norm(states, weight, own, _epsilon(module) or 0.0, offset)
            rows = states.reshape(-1, states.shape[-1])
            return fused(rms_norm, (rows, weight), (_epsilon(module), offset))[0].view(states.shape)

        width = full_shape(module.weight)[0]
        return _Candidate(own, ours, [(1, 7, width), (width,)], lambda each: lambda states: ours(states, each.weight))

    return map(candidate, (0.0, 1.0))  # some families store the weight less 1


def _epsilon(norm: Any) -> float | None:
    return getattr(norm, "variance_epsilon", getattr(norm, "eps", None))


def _gated_mlps(module: Any) -> Iterator[_Candidate]:
    def own(gate: Tensor, up: Tensor) -> Tensor:
        twin = copy.copy(module)
        vars(twin).update(zip(_PROJECTIONS, (lambda _: gate, lambda _: up, lambda states: states), strict=True))
        output: Tensor = type(module).forward(twin, gate)
        return output

    def candidate(activation: Function) -> _Candidate:
        def ours(gate: Tensor, up: Tensor) -> Tensor:
            return fused(gated, (gate, up), (activation,))[0]

        def forward(mlp: Any) -> Function:
            return lambda states: mlp.down_proj(ours(mlp.gate_proj(states), mlp.up_proj(states)))

        return _Candidate(own, ours, [(1, 7, 96)] * 2, forward)

    return map(candidate, _ACTIVATIONS)


def _rotaries(module: Any) -> Iterator[_Candidate]:
    own = rotary_function(module)
    assert own is not None

    def ours(*args: Any, **options: Any) -> Any:
        return fused(own, args[:2], args[2:]) if len(args) == 4 and not options else own(*args, **options)

    for width in (32, 16):  # some families keep each angle once
        shapes = [(1, 4, 7, 32), (1, 2, 7, 32), (1, 7, width), (1, 7, width)]
        yield _Candidate(own, ours, shapes, functools.partial(forward_with_rotary, function=ours), constants=2)


def _kind(module: Any) -> tuple[Callable[[Any], Iterator[_Candidate]], tuple[Any, ...]] | None:
    """Its candidates, and what it has in common with the layers that compute alike."""
    weight = getattr(module, "weight", None)
    if type(module).__name__.endswith("RMSNorm") and isinstance(weight, nn.Parameter) and _epsilon(module):
        return _norms, (type(module), _epsilon(module), full_shape(weight))
    if {name for name, _ in module.named_children()} == {*_PROJECTIONS, "act_fn"}:
        settings = (value for value in vars(module).values() if isinstance(value, float))
        return _gated_mlps, (type(module), type(module.act_fn), *settings)
    return (_rotaries, (type(module),)) if rotary_function(module) else None


def _agrees(candidate: _Candidate, device: torch.device, dtype: torch.dtype) -> bool:
    generator = torch.Generator().manual_seed(0)
    inputs = [(3 * torch.randn(shape, generator=generator)).to(device, dtype) for shape in candidate.shapes]
    variables = [each.requires_grad_() for each in inputs[: len(inputs) - candidate.constants]]

    def results(function: Function) -> list[Tensor]:
        outputs = [found] if isinstance(found := function(*inputs), Tensor) else list(found)
        slopes = [torch.arange(each.numel(), device=device).cos().view(each.shape).to(each.dtype) for each in outputs]
        return [*outputs, *torch.autograd.grad(outputs, variables, slopes)]

    try:
        return all(
            ours.dtype == own.dtype and (ours - own).float().norm() <= _TOLERANCE[dtype] * own.float().norm()
            for own, ours in zip(results(candidate.own), results(candidate.ours), strict=True)
        )
    except Exception:  # whatever an unusual layer or the compiler raises, the layer's own code is the answer
        logger.exception("a fused kernel failed its self-check")
        return False


def fuse(model: Any, config: PlannedConfig, device: torch.device) -> tuple[str, ...]:
    """Returns notices."""
    dtype, compiles = getattr(torch, config.model.dtype), device.type in _FUSED_ON
    possible = os.getenv("TORCHDYNAMO_DISABLE") != "1" if compiles else dtype == torch.bfloat16
    if config.learner.kernels == "plain" or not possible:
        return ()
    # Router replay watches every call in a block of experts, which a compiled kernel would have to trace.
    with_experts = {each for block in expert_blocks(model).values() for each in block.modules()}
    chosen: dict[tuple[Any, ...], _Candidate | None] = {}
    for module in model.get_decoder().modules():
        if module not in with_experts and (kind := _kind(module)) and (compiles or kind[0] is _norms):
            candidates, key = kind
            if key not in chosen:
                chosen[key] = next((each for each in candidates(module) if _agrees(each, device, dtype)), None)
            if candidate := chosen[key]:
                module.forward = candidate.forward(module)
    left = sorted({key[0].__name__ for key, candidate in chosen.items() if compiles and not candidate})
    return (f"No fused kernel passed the self-check for {', '.join(left)}; the model's own code runs.",) if left else ()
