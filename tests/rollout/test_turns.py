"""One device and a LoRA adapter, with both engines. vLLM is the real one, whose sleep frees nothing on a CPU."""

import asyncio

import pytest

from groupwise.rollout.engines.factory import create_engine
from tests.support import devices
from tests.support.sync import Pair
from tests.support.tiny import make_config

pytestmark = [pytest.mark.device, pytest.mark.usefixtures("one_rank")]


@pytest.mark.parametrize("engine", ["transformers", pytest.param("vllm", marks=devices.vllm_marks())])
def test_sleeping_engine_samples_nothing_and_wakes_with_the_new_adapter(models, engine):
    rollout = {"engine": engine, "colocate": True}
    config = make_config(models("llama_tied"), rollout=rollout, lora={"rank": 4}, optimizer={"lr": 0.01})
    pair = Pair(config, create_engine(config))

    async def scenario():
        await pair.engine.sleep()
        await pair.connect()
        await pair.publish()
        rollouts = await pair.sample()
        for _ in range(2):
            await pair.engine.sleep()
            await pair.engine.sleep()
            if engine == "transformers":  # the base model waits in host memory
                assert all(each.is_cpu for each in pair.engine._model.parameters())
            waiting = pair.start()
            pair.train(rollouts)
            assert pair.gaps(rollouts).mean() > 0.1, "the update is large"
            assert not (await asyncio.wait(waiting, timeout=0.3))[0]
            await pair.publish()
            rollouts = await asyncio.gather(*waiting)
            assert pair.gaps(rollouts).max() < 1e-4

    try:
        asyncio.run(scenario())
    finally:
        pair.engine.close()
