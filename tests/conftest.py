import functools
import os
from pathlib import Path

import pytest
from hypothesis import settings

from tests.support import ranks, tiny
from tests.support.needs import SHARED, require

os.environ.update(GLOO_SOCKET_IFNAME="lo", VLLM_HOST_IP="127.0.0.1", VLLM_NO_USAGE_STATS="1", DS_ACCELERATOR="cpu")
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", HF_HUB_DISABLE_TELEMETRY="1")
for variable in ("RAY_ADDRESS", "GROUPWISE_RUNS_DIR"):
    os.environ.pop(variable, None)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """A folder for each architecture, made when first asked for."""
    root = tmp_path_factory.mktemp("models")
    return functools.cache(lambda name="llama", seed=0: tiny.make_model(root / f"{name}-{seed}", name, seed))


@pytest.fixture(scope="session")
def one_rank(tmp_path_factory):
    ranks.join_group(tmp_path_factory.mktemp("rank") / "store", 0, 1)


@pytest.fixture(scope="session")
def two_ranks(tmp_path_factory):
    pair = ranks.TwoRanks(tmp_path_factory.mktemp("ranks") / "store")
    yield pair
    pair.close()


@pytest.fixture(scope="session")
def gsm8k():
    folder = Path(os.environ.get("GSM8K_DIR") or SHARED / "data" / "gsm8k")
    return require(folder, "set GSM8K_DIR")
