"""vLLM sends no usage statistics, whoever starts it."""

import pytest

from groupwise import InputError
from tests.support import devices
from tests.support.tiny import make_config


@pytest.mark.slow
@pytest.mark.skipif(devices.lacks_vllm(), reason="this GPU machine has no vLLM for its CPU")
def test_engine_switches_usage_statistics_off_before_it_starts_anything(monkeypatch):
    from vllm import envs

    from groupwise.rollout.engines.vllm.engine import VllmEngine

    monkeypatch.setenv("VLLM_NO_USAGE_STATS", "0")
    with pytest.raises(InputError, match="the installed vLLM runs on"):
        VllmEngine(make_config(device="cuda"))
    assert envs.environment_variables["VLLM_NO_USAGE_STATS"]()
