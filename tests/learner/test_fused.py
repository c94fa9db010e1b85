"""What is handed to the GPU's kernels. Doubles stand in for them; `benchmarks.gpu` runs the real ones."""

import collections
import functools

import pytest
import torch
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaMLP

from groupwise.learner.batching.inputs import filler
from groupwise.learner.batching.packing import lay_out
from groupwise.learner.learner import Learner
from groupwise.learner.memory.worst_case import GroupShape, made_up_groups
from groupwise.learner.model import attention, compiling, fusion
from groupwise.learner.model.flash_calls import SEQUENCE_PADDING, FlashCalls
from groupwise.learner.step import train_on_groups
from groupwise.models.loading import load_model
from groupwise.records.datum import Datum
from tests.support import reference
from tests.support.emulation import kernels as emulated
from tests.support.families import FAMILIES
from tests.support.ranks import probe_config, read_all
from tests.support.tiny import BATCH, make_batch, make_branching_group, make_config

pytestmark = pytest.mark.usefixtures("one_rank")


@pytest.fixture
def flash_calls(monkeypatch):
    """Gives the flash kernel a CPU version, and collects each forward call's queries, keys and reach."""
    calls, library = [], torch.library.Library("aten", "IMPL")

    def forward(query, key, *arguments, **options):
        calls.append((len(query), len(key), options["window_size_right"]))
        return emulated.ragged_flash(query, key, *arguments, **options)

    library.impl("_flash_attention_forward", forward, "CPU")
    library.impl("_flash_attention_backward", emulated.ragged_flash_backward, "CPU")
    monkeypatch.setattr(attention, "can_fuse", lambda *_: True)
    yield calls
    library._destroy()


def check_gradient(folder, batch=make_batch, **sections):
    config = probe_config(folder, **sections)
    learner = Learner(config)
    train_on_groups(learner, batch(config))
    expected = reference.loss_and_gradient(reference.load(folder), batch(config), config)[1]
    reference.assert_same_tensors(read_all(learner, "exp_avg"), expected)
    return learner


def uneven_batch(config):
    """Long prompts with short completions, the reverse, and branches."""
    shapes = [(300, (9, 2, 30, 1, 17), (1.0, 0.0, 0.5, 0.2, 0.9)), (200, (2, 2), (1.0, 0.0)), *BATCH]
    return [*make_batch(config, shapes), make_branching_group(config)]


@pytest.mark.parametrize("name", ["llama", "qwen2", "granite", "gpt-oss", "DeepSeek-V3"])
def test_ragged_layout_gives_the_plain_gradient(models, families, flash_calls, name):
    """Qwen2 has a window here, and gpt-oss sinks too."""
    assert check_gradient(families(name) if name in FAMILIES else models(name), uneven_batch).paths.fused
    assert {after for *_, after in flash_calls} == {0, -1}, "both causal calls, and calls to a prompt alone"


@pytest.mark.parametrize(("prompt", "completion", "keys"), [(600, 5, 600 + 32 * 4 + 600), (3, 600, 3 + 32 * 602)])
def test_prompts_keys_are_copied_only_while_that_is_the_lesser_work(prompt, completion, keys):
    [group] = made_up_groups((GroupShape(prompt, (completion,) * 32),))
    piece = Datum(group.rollout.request.prompt.token_ids, group.rollout.completions, group.scores.advantages)
    layout = lay_out([piece], torch.device("cpu"), shared=True).layout
    calls = FlashCalls(layout, None)
    starts = [call.extents[1] for call in (*calls.causal, *calls.to_prompts)]
    assert sum(each[-1] for each in starts) == keys
    assert max(each[-1] + SEQUENCE_PADDING * (len(each) - 1) for each in starts) <= 2 * layout.tokens


def test_kernel_that_fails_gives_way_to_blocks_with_a_notice(models, monkeypatch):
    monkeypatch.setattr(attention, "can_fuse", lambda *_: True)  # the real kernel has no CPU build
    paths = check_gradient(models()).paths
    assert (paths.shared, paths.fused, "fused attention kernel cannot be used" in paths.notices[0]) == (
        True,
        False,
        True,
    )


@pytest.fixture
def kernels_run(monkeypatch):
    """Compiles on a CPU, and counts the calls of each kernel. Each must be traced whole."""
    calls, run = collections.Counter(), compiling.run_compiled

    def counting(function, *arguments):
        calls[function.__name__] += 1
        with torch._dynamo.config.patch(suppress_errors=False):
            return run(function, *arguments)

    monkeypatch.setattr(compiling, "_COMPILES_ON", ("cpu",))
    monkeypatch.setattr(compiling, "run_compiled", counting)
    monkeypatch.setattr(compiling, "_compiled", functools.cache(compiling._compiled.__wrapped__))
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, fullgraph=True, backend="aot_eager"))
    return calls


@pytest.mark.parametrize(
    ("name", "settings"),
    [("llama", {"sampling": {"top_p": 0.9}}), ("gemma2", {"objective": {"entropy_coef": 0.1}})],
)
def test_head_is_traced_whole_and_gives_the_plain_gradient(models, kernels_run, name, settings):
    assert check_gradient(models(name), learner={"kernels": "plain"}, **settings).paths.chunked
    assert kernels_run.keys() == {"_statistics", "_gradient"}


@pytest.mark.parametrize(
    ("name", "norms", "settings"),
    [
        ("Qwen3", 4, {"zero_stage": 3, "gradient_checkpointing": True}),
        ("Gemma 3, text only", 6, {"zero_stage": 1, "packing": "plain"}),
    ],
)
def test_norms_rotary_embedding_and_gates_are_fused_and_give_the_plain_gradient(
    families, kernels_run, name, norms, settings
):
    learner = check_gradient(families(name), learner=settings)
    assert not learner.notices
    kernels_run.clear()
    with torch.no_grad():
        learner.engine(lay_out([filler()], learner.device, shared=learner.paths.shared))
    assert kernels_run == {"rms_norm": 2 * norms + 1, "gated": 2, "rotary": 2, "_statistics": 1}


def test_kernel_that_computes_something_else_is_not_used(models, monkeypatch):
    monkeypatch.setattr(compiling, "_COMPILES_ON", ("cpu",))
    monkeypatch.setattr(compiling, "run_compiled", lambda function, rows, others: function(*rows, *others))
    monkeypatch.setattr(fusion, "gated", lambda gate, up, activation: (activation(up) * gate,))
    assert "self-check for LlamaMLP; the model's own code runs" in check_gradient(models()).notices[0]


@pytest.fixture
def uncompiled(monkeypatch):
    monkeypatch.setattr(compiling, "_COMPILES_ON", ("cpu",))
    monkeypatch.setattr(compiling, "run_compiled", lambda function, rows, others: function(*rows, *others))


class ClampedMLP(LlamaMLP):
    """As transformers' `Step3p7MLP`, whose limit differs by layer."""

    limit = None

    def forward(self, states):
        gate, up = self.act_fn(self.gate_proj(states)), self.up_proj(states)
        if self.limit:
            gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
        return self.down_proj(gate * up)


@pytest.mark.usefixtures("uncompiled")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("activation", ["silu", "gelu_pytorch_tanh", "gelu_new"])
@pytest.mark.parametrize("limit", [16, 16.0])
def test_mlp_that_clamps_large_values_keeps_its_own_code(dtype, activation, limit):
    settings = LlamaConfig(hidden_size=32, intermediate_size=96, num_attention_heads=4, hidden_act=activation)
    model = torch.nn.Sequential(ClampedMLP(settings), ClampedMLP(settings))
    model.get_decoder, model[1].limit = lambda: model, limit
    fusion.fuse(model, make_config(model={"dtype": dtype}), torch.device("cpu"))
    assert ["forward" in vars(mlp) for mlp in model] == [True, False]


@pytest.mark.usefixtures("uncompiled")
def test_only_an_error_in_our_kernel_is_logged(families, monkeypatch, caplog):
    """gpt-oss keeps each angle once, so its own rotary function refuses the first width that is tried."""
    config = make_config(families("gpt-oss"))
    monkeypatch.setattr(fusion.logger, "handlers", [caplog.handler])
    assert (fusion.fuse(load_model(config.model), config, torch.device("cpu")), caplog.text) == ((), "")
    monkeypatch.setattr(fusion, "rotary", lambda *_: 1 / 0)
    assert "GptOssAttention" in fusion.fuse(load_model(config.model), config, torch.device("cpu"))[0]
    assert "ZeroDivisionError" in caplog.text
