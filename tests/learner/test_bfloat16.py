"""The gradient in bfloat16, for families with norms on their queries and keys."""

import pytest
import torch

from groupwise.learner.learner import Learner
from groupwise.learner.step import train_on_groups
from tests.support.ranks import probe_config, read_all
from tests.support.tiny import make_batch


@pytest.mark.usefixtures("one_rank")
@pytest.mark.parametrize("name", ["Qwen3", "Gemma 3, text only"])
def test_gradient_in_bfloat16_is_that_of_float32(families, name):
    def gradient(dtype):
        config = probe_config(families(name), model={"dtype": dtype}, learner={"zero_stage": 1})
        learner = Learner(config)
        train_on_groups(learner, make_batch(config))
        return torch.cat([torch.as_tensor(moment).flatten() for moment in read_all(learner, "exp_avg").values()])

    expected = gradient("float32")
    assert (gradient("bfloat16") - expected).norm() < 0.05 * expected.norm()
