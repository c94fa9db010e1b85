"""Creates the engine that a config names. Only that one is imported."""

from collections.abc import Callable

from groupwise.config.planned import PlannedConfig, PlannedRolloutConfig
from groupwise.rollout.engines.protocol import Engine
from groupwise.runtime.imports import collector_paused


def engine_class(rollout: PlannedRolloutConfig) -> Callable[[PlannedConfig], Engine]:
    with collector_paused():
        if rollout.engine == "vllm":
            from groupwise.rollout.engines.vllm.engine import VllmEngine

            return VllmEngine
        from groupwise.rollout.engines.transformers.engine import TransformersEngine

        return TransformersEngine


def create_engine(config: PlannedConfig) -> Engine:
    return engine_class(config.rollout)(config)
