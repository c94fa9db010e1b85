"""The environment variables that actors are started with."""

import pytest

from groupwise.services.cluster.actor_env import actor_environment
from tests.support.tiny import make_config


@pytest.mark.parametrize("value", [None, "0", "1"])
def test_nccl_cumem_is_left_alone_unless_the_user_sets_it_and_then_both_sides_get_it(monkeypatch, value):
    monkeypatch.delenv("NCCL_CUMEM_ENABLE", raising=False)
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")  # which may differ between nodes
    if value is not None:
        monkeypatch.setenv("NCCL_CUMEM_ENABLE", value)
    for role in ("learner", "rollout"):
        env = actor_environment(make_config(device="cuda"), role, 8)
        nccl = {name: setting for name, setting in env.items() if "NCCL" in name}
        assert nccl == ({} if value is None else {"NCCL_CUMEM_ENABLE": value})
