"""Every name that groupwise uses and vLLM does not export. `tests/test_private_names.py` fails when one goes.

What only vLLM's workers need is imported late, so that the actor's process does not load the model's layers.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from vllm.inputs import mm_input, tokens_input
from vllm.multimodal.inputs import MultiModalFieldConfig, MultiModalKwargsItems, PlaceholderRange
from vllm.platforms import current_platform
from vllm.sampling_params import RequestOutputKind
from vllm.usage.usage_lib import UsageContext
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.metrics.loggers import StatLoggerBase

__all__ = [
    "AsyncLLM",
    "MultiModalFieldConfig",
    "MultiModalKwargsItems",
    "PlaceholderRange",
    "RequestOutputKind",
    "StatLoggerBase",
    "UsageContext",
    "current_platform",
    "mm_input",
    "reloading",
    "tokens_input",
]


@contextlib.contextmanager
def reloading(worker: Any) -> Iterator[Any]:
    """Yields a worker's model, whose `load_weights` meanwhile takes a checkpoint's tensors as if for the first time."""
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.model_loader.reload import finalize_layerwise_reload, initialize_layerwise_reload

    model = worker.model_runner.get_model()
    with set_current_vllm_config(worker.vllm_config), torch.no_grad():
        initialize_layerwise_reload(model)
        try:
            yield model
        finally:  # also after a failure, so that the next update starts from whole layers
            finalize_layerwise_reload(model, worker.vllm_config.model_config)
        if worker.device.type == "cpu":
            _repack(model)
        else:
            torch.cuda.synchronize()


def _repack(model: torch.nn.Module) -> None:
    """On a CPU, heads and experts compute from a packed layout, which vLLM's reload does not make again."""
    from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

    for module in model.modules():
        method: Any = getattr(module, "quant_method", None)
        if isinstance(module, ParallelLMHead):  # a tied one keeps its old copy when the embedding is replaced
            method.process_weights_after_loading(module)
        elif hasattr(module, "w13_weight"):
            method.moe_kernel.fused_experts.process_weights_after_loading(module)
