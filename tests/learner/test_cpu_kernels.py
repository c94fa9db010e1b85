"""The CPU's own attention and norm, against plain autograd in float64."""

import pytest
import torch

from groupwise.learner.learner import Learner
from groupwise.learner.model import cpu_kernels
from tests.support.ranks import probe_config, read_all
from tests.support.tiny import make_batch


def outputs_and_gradients(function, inputs, dtype):
    variables = [each.to(dtype).requires_grad_() for each in inputs]
    output = function(*variables)
    slope = torch.arange(output.numel()).cos().view(output.shape).bfloat16().to(dtype)
    return [output, *torch.autograd.grad(output, variables, slope)]


def assert_near(found, expected, tolerance):
    errors = [((ours - plain).norm() / plain.norm()).item() for ours, plain in zip(found, expected, strict=True)]
    assert max(errors) < tolerance, errors


@pytest.mark.parametrize("scores_at_once", [2**19, 2 * 40 * 56 * 2], ids=["whole", "in chunks"])
def test_attention_and_its_gradients_are_the_plain_ones(monkeypatch, scores_at_once):
    monkeypatch.setattr(cpu_kernels, "_SCORES_AT_ONCE", scores_at_once)
    generator = torch.Generator().manual_seed(0)
    # Scores of up to 40, which rounding to bfloat16 would move by a tenth.
    inputs = [(3 * torch.randn(5, 2, tokens, 32, generator=generator)).bfloat16() for tokens in (40, 56, 56)]
    hidden = torch.arange(56) > torch.arange(40)[:, None] + 4 * torch.arange(5)[:, None, None, None]
    bias = torch.zeros(hidden.shape).masked_fill(hidden, -torch.inf)
    precision = torch.backends.mkldnn.matmul.fp32_precision

    found = outputs_and_gradients(lambda *each: cpu_kernels.attention(*each, bias, 0.2), inputs, torch.float32)
    expected = outputs_and_gradients(lambda q, k, v: (0.2 * q @ k.mT + bias).softmax(-1) @ v, inputs, torch.float64)
    assert_near(found, expected, 8e-3)
    assert torch.backends.mkldnn.matmul.fp32_precision == precision


@pytest.mark.parametrize("offset", [0.0, 1.0])
@pytest.mark.parametrize("size", [1e-3, 30.0], ids=["epsilon counts", "large"])
def test_norm_and_its_gradients_are_the_plain_ones(offset, size):
    def plain(states, weight):
        normed = states.double() * torch.rsqrt(states.double().square().mean(-1, keepdim=True) + 1e-6)
        return (normed * (weight.double() + offset)).to(states.dtype)

    generator = torch.Generator().manual_seed(0)
    states = size * (1 + torch.randn(1, 3, 900, 8, generator=generator).transpose(1, 2))
    inputs = [states.bfloat16(), torch.randn(8, generator=generator).bfloat16()]
    found = outputs_and_gradients(
        lambda *each: cpu_kernels.rms_norm(*each, plain, 1e-6, offset), inputs, torch.bfloat16
    )
    assert_near(found, outputs_and_gradients(plain, inputs, torch.float64), 8e-3)


@pytest.mark.usefixtures("one_rank")
@pytest.mark.parametrize(("name", "norms"), [("Qwen3", 9), ("Gemma 3, text only", 13)])
def test_learner_uses_both_in_bfloat16_and_its_gradient_is_that_of_float32(families, monkeypatch, name, norms):
    def gradient(dtype):
        config = probe_config(families(name), model={"dtype": dtype}, learner={"zero_stage": 1})
        learner = Learner(config, horizon=1)
        calls.clear()
        learner.step(make_batch(config))
        return torch.cat([torch.as_tensor(each).flatten() for each in read_all(learner, "exp_avg").values()])

    def counted(kernel):
        def call(*args):
            calls.append((kernel.__name__, id(args[1])))
            return kernel(*args)

        return call

    calls = []
    for kernel in (cpu_kernels.attention, cpu_kernels.rms_norm):
        monkeypatch.setattr(cpu_kernels, kernel.__name__, counted(kernel))
    expected = gradient("float32")
    assert not calls
    assert_near([gradient("bfloat16")], [expected], 0.05)
    assert len({call for call in calls if call[0] == "rms_norm"}) == norms
    assert "attention" in dict(calls)
