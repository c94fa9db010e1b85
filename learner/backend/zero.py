"""DeepSpeed, behind one interface that behaves alike at every ZeRO stage and dtype."""

import math
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any, Literal

import deepspeed
import torch
import torch.distributed as dist
from deepspeed import utils as fragments
from torch import Tensor, nn

from groupwise.config.planned import PlannedConfig
from groupwise.errors import RunError
from groupwise.learner.backend import deepspeed_compat, zero_buffers
from groupwise.learner.backend.deepspeed_compat import GuardedAdamW, own_shard
from groupwise.learner.backend.process_group import current_dims

deepspeed_compat.skip_compiling_shared_memory_op()

State = Literal["weights", "exp_avg", "exp_avg_sq"]


def _settings(config: PlannedConfig) -> dict[str, Any]:
    stage = config.learner.zero_stage
    settings: dict[str, Any] = {
        "train_micro_batch_size_per_gpu": 1,
        "managed_gradient_accumulation": False,
        "gradient_clipping": config.optimizer.max_grad_norm if stage else 0.0,
        "communication_data_type": "fp32",
        "zero_optimization": {
            "stage": stage,
            "overlap_comm": config.learner.overlap,
            "reduce_bucket_size": zero_buffers.REDUCE_BUCKET,
            "use_multi_rank_bucket_allreduce": False,  # reduce each shard to its owner, for half of the traffic
            "sub_group_size": zero_buffers.STEP_GROUP,
            "stage3_max_live_parameters": zero_buffers.PREFETCH,
            "stage3_max_reuse_distance": 0,  # or up to a billion weights stay gathered beside all the activations
        },
        "timers": {"throughput": {"enabled": False}},  # it waits for the GPU in every forward pass
    }
    if config.learner.offload_optimizer:
        settings["zero_optimization"]["offload_optimizer"] = {"device": "cpu", "pin_memory": config.device == "cuda"}
        settings["zero_force_ds_cpu_optimizer"] = False
    if config.model.dtype == "bfloat16":
        # Without the immediate update, stage 1 adds every earlier micro-batch again at each backward pass.
        settings["bf16"] = {"enabled": True, "immediate_grad_update": True}
        settings["data_types"] = {"grad_accum_dtype": "fp32"}
    return settings


def _move_buffers(module: nn.Module, device: torch.device) -> None:
    for buffer in module.buffers():
        buffer.data = buffer.data.to(device)


def _partition(module: nn.Module, settings: dict[str, Any], device: torch.device) -> None:
    """Shards rank 0's weights tensor by tensor, so that no device and no other rank ever holds the whole model."""
    parameters = dict(module.named_parameters())
    described: list[Any] = [{name: (parameter.shape, parameter.dtype) for name, parameter in parameters.items()}]
    described.append({name: buffer.cpu() for name, buffer in module.named_buffers()})
    dist.broadcast_object_list(described)
    kinds, buffers = described
    if different := kinds.keys() ^ parameters.keys():
        raise RunError(f"the ranks built different models: only some have {min(different)}; use learner.zero_stage 2")
    for name, buffer in module.named_buffers():
        buffer.data = buffers[name].to(device)

    deepspeed.init_distributed(dist.get_backend(), dist_init_required=False)
    options = {"config_dict_or_path": settings, "dtype": next(iter(kinds.values()))[1]}
    sharding = deepspeed.zero.Init(**options)
    for name, (shape, dtype) in kinds.items():
        if (parameter := parameters[name]).is_meta:
            room = torch.empty(shape, dtype=dtype, device=device)
            torch.utils.swap_tensors(parameter, nn.Parameter(room, parameter.requires_grad))
            del room
        deepspeed_compat.shard_parameter(sharding, parameter)
    deepspeed.zero.Init(module=module, **options)


def frozen(module: nn.Module, config: PlannedConfig, device: torch.device) -> nn.Module:
    """A model for forward passes only, sharded when the trained one is."""
    module.requires_grad_(False)
    offload = config.learner.offload_reference
    if not config.learner.parallel_dims().shards_weights:
        _move_buffers(module, device)
        return module if offload else module.to(device)
    settings = _settings(config)
    if offload:
        settings["zero_optimization"]["offload_param"] = {"device": "cpu", "pin_memory": config.device == "cuda"}
    _partition(module, settings, device)
    engine: nn.Module = deepspeed.initialize(model=module, config=settings, dist_init_required=False)[0]
    return engine


def whole(parameters: list[nn.Parameter]) -> AbstractContextManager[None]:
    """Gathers them for a while, if they are sharded. Every rank must then enter it."""
    context: AbstractContextManager[None] = deepspeed.zero.GatheredParameters(parameters)
    return context


def gathered(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Each weight, whole, valid until the next. Under ZeRO-3 every rank must run this to its end."""
    for name, parameter in model.named_parameters():
        with whole([parameter]):
            yield name, parameter.data


def copy_weights(source: nn.Module, target: nn.Module) -> None:
    """Between two models that are sharded alike."""
    for origin, copy in zip(source.parameters(), target.parameters(), strict=True):
        own_shard(copy).data.copy_(own_shard(origin).data)
        deepspeed_compat.drop_gathered_copy(copy)


class ZeroEngine:
    """Accumulates gradients over any number of micro-batches, summed over ranks, and applies AdamW."""

    def __init__(
        self, module: nn.Module, config: PlannedConfig, device: torch.device, critic: nn.Module | None = None
    ) -> None:
        """`critic` is a part of the module that has a learning rate of its own."""
        self.dims = current_dims(config.learner)
        self._stage = self.dims.zero_stage
        settings = config.optimizer
        own = list(critic.parameters()) if critic else []
        trained = [
            parameter
            for parameter in module.parameters()
            if parameter.requires_grad and id(parameter) not in map(id, own)
        ]
        matrices = [parameter for parameter in trained if parameter.ndim > 1]
        vectors = [parameter for parameter in trained if parameter.ndim <= 1]
        groups = [{"params": matrices, "weight_decay": settings.weight_decay}, {"params": vectors, "weight_decay": 0.0}]
        groups.append({"params": own, "weight_decay": 0.0, "lr_ratio": config.objective.value_lr_ratio})
        if self.dims.shards_weights:
            _partition(module, _settings(config), device)
        else:
            module.to(device)
        kind = torch.optim.AdamW if self._stage else GuardedAdamW
        self._adam = kind([g for g in groups if g["params"]], settings.lr, settings.betas, settings.eps, fused=True)
        if isinstance(self._adam, GuardedAdamW):
            self._adam.max_norm = settings.max_grad_norm or math.inf
        self._engine = deepspeed.initialize(
            model=module, optimizer=self._adam, config=_settings(config), dist_init_required=False
        )[0]
        if self.dims.world_size == 1 and self._stage == 1 and config.model.dtype == "bfloat16":
            self._engine.enable_backward_allreduce = False  # it would copy the whole gradient twice, to add nothing

    def __call__(self, *inputs: Any) -> Any:
        return self._engine(*inputs)

    def backward(self, loss: Tensor) -> None:
        # DeepSpeed averages over ranks, and each rank's loss is already its share of the whole.
        self._engine.backward(loss * self.dims.world_size, scale_wrt_gas=False)

    def step(self, lr: float) -> float | None:
        """The gradient's norm before clipping, or None if it was not finite and nothing was changed."""
        for group in self._adam.param_groups:
            group["lr"] = lr * group.get("lr_ratio", 1)
        first = self.updates == 0
        self._engine.step()
        if first and self._stage in (1, 2):
            deepspeed_compat.link_moments(self._engine.optimizer)
        return float(self._engine.get_global_grad_norm()) if self._engine.was_step_applied() else None

    @property
    def updates(self) -> int:
        """How many updates AdamW has applied."""
        return max((int(state["step"]) for state in self._adam.state.values() if "step" in state), default=0)

    @updates.setter
    def updates(self, count: int) -> None:
        for state in self._adam.state.values():
            state["step"].fill_(count)

    def optimizer_tensors(self) -> list[Tensor]:
        """This rank's master weights and moments."""
        states = self._adam.state.items()
        return [tensor for weights, state in states for tensor in (weights, state["exp_avg"], state["exp_avg_sq"])]

    def gradient_buffers(self) -> list[Tensor]:
        return deepspeed_compat.gradient_buffers(self._engine.optimizer)

    @staticmethod
    def count_weights(parameters: Iterable[nn.Parameter]) -> int:
        return sum(math.prod(deepspeed_compat.full_shape(parameter)) for parameter in parameters)

    def read(self, parameter: nn.Parameter, state: State) -> Tensor:
        """A float32 master weight or moment, whole. Every rank must call this."""
        value: Tensor
        if state == "weights":
            value = fragments.safe_get_full_fp32_param(parameter) if self._stage else parameter.data
        elif self._stage:
            value = fragments.safe_get_full_optimizer_state(parameter, state)
        else:
            value = self._adam.state[parameter].get(state, torch.zeros_like(parameter))
        return value

    def write(self, parameter: nn.Parameter, state: State, value: Tensor) -> None:
        """Sets a master weight or moment from the whole tensor. Moments exist only after a first update."""
        if self.dims.shards_weights:
            # DeepSpeed slices the value as if the ranks divided it evenly, so hand it this rank's padded shard.
            size = own_shard(parameter).numel()
            shard = value.flatten()[size * self.dims.rank :][:size]
            value = nn.functional.pad(shard, (0, size - len(shard)))
            if state == "weights":
                fragments.safe_set_local_fp32_param(parameter, value)
            else:
                fragments.safe_set_local_optimizer_state(parameter, value, state)
        elif state == "weights" and self._stage:
            fragments.safe_set_full_fp32_param(parameter, value)
        elif self._stage:
            fragments.safe_set_full_optimizer_state(parameter, value, state)
        elif state == "weights":
            parameter.data.copy_(value)
        elif state in self._adam.state[parameter]:
            self._adam.state[parameter][state].copy_(value)
