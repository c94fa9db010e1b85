import asyncio

import pytest

from tests.support.tiny import make_config


def test_process_group_is_set_up_before_deepspeed_and_without_a_device(tmp_path, monkeypatch):
    """The hang that this prevents needs NCCL, so only the order can be checked on a CPU."""
    import ray
    import torch.distributed as dist

    from groupwise import actor
    from groupwise.learner import learner
    from groupwise.learner.actor import LearnerActor

    calls = []

    def start_deepspeed(*_):
        calls.append("deepspeed")
        raise InterruptedError

    for variable in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "DS_ACCELERATOR"):
        monkeypatch.setenv(variable, "restored afterwards")
    monkeypatch.setattr(actor, "send_output_to", lambda _: None)
    monkeypatch.setattr(ray.util, "get_node_ip_address", lambda: "127.0.0.1")
    monkeypatch.setattr(
        dist, "init_process_group", lambda backend, **kwargs: calls.append((backend, "device_id" in kwargs))
    )
    monkeypatch.setattr(learner, "Learner", start_deepspeed)
    shell = LearnerActor(tmp_path, make_config(device="cuda"), 0)
    with pytest.raises(InterruptedError):
        asyncio.run(shell.start(asyncio.run(shell.open_rendezvous()), 1, None))
    assert calls == [("nccl", False), "deepspeed"]
