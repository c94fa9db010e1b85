"""Log-probs over what top-p and top-k kept, and the float32 head."""

import pytest

from groupwise.learner.batching.packing import lay_out
from groupwise.learner.model import head
from groupwise.learner.model.policy import Policy
from groupwise.models.loading import load_model
from groupwise.records.datum import Datum
from tests.support import devices, reference
from tests.support.ranks import probe_config, train
from tests.support.tiny import make_batch, make_branching_group

pytestmark = [pytest.mark.device, pytest.mark.usefixtures("one_rank")]


@pytest.mark.parametrize("kind", ["plain", "auto"])
def test_loss_and_gradient_are_those_of_the_renormalised_policy(models, monkeypatch, kind):
    monkeypatch.setitem(head._CHUNK_LOGITS, devices.kind(), 7 * 264)
    monkeypatch.setitem(head._SOFTMAX_LOGITS, devices.kind(), 3 * 264)
    sections = {"sampling": {"top_p": 0.9}, "objective": {"entropy_coef": 0.05}, "learner": {"head": kind}}
    config = probe_config(models("gemma2"), **sections)
    batch = [*make_batch(config), make_branching_group(config)]
    outcome = train(config, [batch])
    loss, gradient = reference.loss_and_gradient(reference.load(models("gemma2")), batch, config)
    assert outcome.metrics[0]["loss"] == pytest.approx(loss, abs=1e-5)
    assert 0 < outcome.metrics[0]["sampling/frac_capped"] < 1
    reference.assert_same_tensors(outcome.gradient, gradient)


@pytest.mark.parametrize("chunked", [False, True])
def test_float32_head_does_not_round_the_logits_of_a_bfloat16_model(models, chunked):
    def error(float32_head):
        config = probe_config(models("llama_tied"), model={"dtype": "bfloat16", "float32_head": float32_head})
        model, group = load_model(config.model).to(devices.device()), make_batch(config)[0]
        piece = Datum(group.rollout.request.prompt.token_ids, group.rollout.completions, group.scores.advantages)
        batch = lay_out([piece], devices.device(), shared=False)
        logprobs = Policy(model, 1.0, chunked=chunked)(batch).logprobs
        logprobs.sum().backward()
        assert model.lm_head.weight.grad.abs().sum() > 0
        hidden = model.model(batch.input_ids).last_hidden_state.flatten(0, 1)[batch.predictors]
        exact = (hidden.double() @ model.lm_head.weight.double().T).log_softmax(-1).gather(1, batch.targets[:, None])
        return (logprobs - exact[:, 0]).abs().max()

    assert error(True) < 1e-5 < 1e-3 < error(False)
