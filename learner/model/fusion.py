"""On a GPU, a model's norms, rotary embedding and gated activation each run as one compiled kernel.

A kind of layer is replaced only if the kernel gives that layer's own output and gradients, on the device.
"""

import copy
import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.nn import functional

from groupwise.config.schema import Config
from groupwise.learner.model import compiling
from groupwise.learner.model.kernels import fused, gated, rms_norm, rotary
from groupwise.models.routing import expert_blocks
from groupwise.models.transformers_compat import forward_with_rotary, rotary_function

logger = logging.getLogger(__name__)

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
    scales: tuple[float, ...] = (3.0,)  # of the random inputs, with one comparison for each


def _norms(module: Any) -> Iterator[_Candidate]:
    def own(states: Tensor, weight: Tensor) -> Tensor:
        clone = copy.copy(module)
        vars(clone)["weight"] = weight
        output: Tensor = type(module).forward(clone, states)
        return output

    def candidate(offset: float) -> _Candidate:
        def ours(states: Tensor, weight: Tensor) -> Tensor:
            rows = states.reshape(-1, states.shape[-1])
            return fused(rms_norm, (rows,), (weight,), (_epsilon(module), offset))[0].view(states.shape)

        width = len(module.weight)
        return _Candidate(own, ours, [(1, 7, width), (width,)], lambda norm: lambda states: ours(states, norm.weight))

    return map(candidate, (0.0, 1.0))  # some families store the weight less 1


def _epsilon(norm: Any) -> float | None:
    return getattr(norm, "variance_epsilon", getattr(norm, "eps", None))


def _gated_mlps(module: Any) -> Iterator[_Candidate]:
    def own(gate: Tensor, up: Tensor) -> Tensor:
        clone = copy.copy(module)
        vars(clone).update(zip(_PROJECTIONS, (lambda _: gate, lambda _: up, lambda states: states), strict=True))
        output: Tensor = type(module).forward(clone, gate)
        return output

    def candidate(activation: Function) -> _Candidate:
        def ours(gate: Tensor, up: Tensor) -> Tensor:
            return fused(gated, (gate.flatten(0, -2), up.flatten(0, -2)), constants=(activation,))[0].view(gate.shape)

        def forward(mlp: Any) -> Function:
            return lambda states: mlp.down_proj(ours(mlp.gate_proj(states), mlp.up_proj(states)))

        # Small inputs tell activations apart, and large ones show a layer that clamps.
        shape = (1, 7, getattr(module.gate_proj, "out_features", 96))
        return _Candidate(own, ours, [shape, shape], forward, scales=(3.0, 90.0))

    return map(candidate, _ACTIVATIONS)


def _rotaries(module: Any) -> Iterator[_Candidate]:
    own = rotary_function(module)
    assert own is not None

    def ours(*args: Any, **options: Any) -> Any:
        if len(args) != 4 or options or [tensor.ndim for tensor in args] != [4, 4, 3, 3]:
            return own(*args, **options)
        batch, _, tokens, _ = args[0].shape
        states = (tensor.transpose(1, 2).flatten(0, 1) for tensor in args[:2])
        angles = (tensor.expand(batch, tokens, -1).flatten(0, 1) for tensor in args[2:])
        turned = fused(rotary, (*states, *angles), constants=(own,))
        return tuple(tensor.unflatten(0, (batch, tokens)).transpose(1, 2) for tensor in turned)

    # With the layer's own sizes, where it shows them, the kernel that is checked is the one that will run.
    size, settings = getattr(module, "head_dim", 32), getattr(module, "config", None)
    heads = getattr(settings, "num_attention_heads", 4)
    key_heads = heads // getattr(module, "num_key_value_groups", 1)
    for width in (size, size // 2):  # some families keep each angle once
        shapes = [(2, heads, 7, size), (2, key_heads, 7, size), (1, 7, width), (1, 7, width)]
        yield _Candidate(own, ours, shapes, functools.partial(forward_with_rotary, function=ours), constants=2)


def _kind(module: Any) -> tuple[Callable[[Any], Iterator[_Candidate]], tuple[Any, ...]] | None:
    """Its candidates, and what it has in common with the layers that compute alike."""
    weight = getattr(module, "weight", None)
    if type(module).__name__.endswith("RMSNorm") and isinstance(weight, nn.Parameter) and _epsilon(module):
        return _norms, (type(module), _epsilon(module), weight.shape)
    if {name for name, _ in module.named_children()} == {*_PROJECTIONS, "act_fn"}:
        settings = (value for value in vars(module).values() if isinstance(value, int | float))
        return _gated_mlps, (type(module), type(module.act_fn), *settings)
    return (_rotaries, (type(module),)) if rotary_function(module) else None


def _is_close(ours: Tensor, own: Tensor) -> bool:
    return bool((ours - own).float().norm() <= _TOLERANCE[own.dtype] * own.float().norm())


def _agrees(candidate: _Candidate, device: torch.device, dtype: torch.dtype) -> bool:
    return all(_agrees_at(scale, candidate, device, dtype) for scale in candidate.scales)


def _agrees_at(scale: float, candidate: _Candidate, device: torch.device, dtype: torch.dtype) -> bool:
    generator = torch.Generator().manual_seed(0)
    inputs = [(scale * torch.randn(shape, generator=generator)).to(device, dtype) for shape in candidate.shapes]
    variables = [tensor.requires_grad_() for tensor in inputs[: len(inputs) - candidate.constants]]

    def results(function: Function) -> list[Tensor]:
        outputs = [found] if isinstance(found := function(*inputs), Tensor) else list(found)
        grad_outputs = [
            torch.arange(output.numel(), device=device).cos().view(output.shape).to(output.dtype) for output in outputs
        ]
        return [*outputs, *torch.autograd.grad(outputs, variables, grad_outputs)]

    try:
        expected = results(candidate.own)
    except Exception:  # the layer does not take such inputs, as with the wrong width of rotary angles
        return False
    try:
        return all(
            ours.dtype == own.dtype and _is_close(ours, own)
            for own, ours in zip(expected, results(candidate.ours), strict=True)
        )
    except Exception:  # whatever the kernel or the compiler raises, the layer's own code is the answer
        logger.exception("a fused kernel failed its self-check")
        return False


def _replace(model: Any, config: Config, passes: Callable[[_Candidate], bool]) -> list[str]:
    """Gives each layer the first of its candidates that passes. Returns the kinds of layer that have none."""
    if config.learner.kernels == "plain" or not compiling.compiles_on(config.device):
        return []
    # Router replay watches every call in a block of experts, which a compiled kernel would have to trace.
    with_experts = {module for block in expert_blocks(model).values() for module in block.modules()}
    chosen: dict[tuple[Any, ...], _Candidate | None] = {}
    for module in model.get_decoder().modules():
        if module not in with_experts and (kind := _kind(module)):
            candidates, key = kind
            if key not in chosen:
                chosen[key] = next(filter(passes, candidates(module)), None)
            if candidate := chosen[key]:
                module.forward = candidate.forward(module)
    return sorted({key[0].__name__ for key, candidate in chosen.items() if not candidate})


def fuse(model: Any, config: Config, device: torch.device) -> tuple[str, ...]:
    """Installs the kernels that pass their self-check, and returns notices. Call it before the model is sharded."""
    left = _replace(model, config, lambda candidate: _agrees(candidate, device, getattr(torch, config.model.dtype)))
    return (f"No fused kernel passed the self-check for {', '.join(left)}; the model's own code runs.",) if left else ()


def fuse_as_expected(model: Any, config: Config) -> None:
    """For a plan: replaces the layers whose kernels are right on the CPU, without compiling them."""
    with mock.patch.object(compiling, "run_compiled", lambda function, rows, others: function(*rows, *others)):
        _replace(model, config, lambda candidate: _agrees(candidate, torch.device("cpu"), torch.float32))
