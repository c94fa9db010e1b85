"""The plan's estimate against the live bytes of real DeepSpeed steps, on an emulated GPU.

The models have their published widths and fewer layers. `benchmarks.plan` has whole ones, and more settings.
"""

import pytest

from tests.support.hollow_step import HollowLearners

pytestmark = pytest.mark.slow

LORA = {"rank": 16}


@pytest.fixture(scope="module")
def learners():
    with HollowLearners() as processes:
        yield processes


@pytest.mark.parametrize(
    ("model", "layers", "tokens", "stage", "recompute", "lora"),
    [
        ("Qwen3-8B", 6, 4096, 2, False, {}),
        ("Qwen3-8B", 6, 32768, 1, True, LORA),
        ("Qwen3-30B-A3B", 5, 4096, 1, False, {}),
        ("Qwen3-30B-A3B", 5, 32768, 3, True, {}),
        ("Qwen3.5-4B", 5, 4096, 3, True, {}),
        ("Qwen3.5-4B", 4, 32768, 1, False, LORA),
    ],
)
def test_estimate_is_never_below_the_real_peak_and_at_most_15_percent_above(
    learners, tmp_path, model, layers, tokens, stage, recompute, lora
):
    learner = {"workers": 8, "zero_stage": stage, "gradient_checkpointing": recompute}
    planned, real = learners.compare(tmp_path, model, tokens, layers, tokens == 4096, learner=learner, lora=lora)
    assert real <= planned <= 1.15 * real
