"""Creates the engine that a config names. Only that one is imported."""

from groupwise.config.planned import PlannedConfig
from groupwise.rollout.engines.protocol import Engine
from groupwise.runtime.imports import collector_paused


def create_engine(config: PlannedConfig) -> Engine:
    if config.rollout.engine == "vllm":
        with collector_paused():
            from groupwise.rollout.engines.vllm.engine import VllmEngine
        return VllmEngine(config)
    with collector_paused():
        from groupwise.rollout.engines.transformers.engine import TransformersEngine
    return TransformersEngine(config)
