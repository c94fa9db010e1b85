"""Decoding without copies, against a plain pass over the whole sequence."""

import pytest
import torch
import transformers

from groupwise.rollout.engines.transformers.decoding import SPARE_TOKENS, preallocate_cache, share_key_heads

PROMPT, LENGTH = 5, 5 + SPARE_TOKENS + 10


@pytest.mark.parametrize("padding", [0, 3])
@pytest.mark.parametrize("key_heads", [2, 6])
@torch.inference_mode()
def test_logits_are_those_of_a_plain_pass_and_the_cache_seldom_moves(key_heads, padding):
    torch.manual_seed(0)
    config = transformers.Qwen2Config(
        vocab_size=50,
        hidden_size=48,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=6,
        num_key_value_heads=key_heads,
        initializer_range=0.3,
        use_sliding_window=True,
        sliding_window=8,
        layer_types=["full_attention", "sliding_attention"],
    )
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    ids, mask = torch.randint(50, (2, LENGTH)), torch.ones(2, LENGTH, dtype=torch.long)
    mask[0, :padding] = 0
    expected = model(ids, attention_mask=mask).logits

    share_key_heads()
    model.set_attn_implementation("sdpa")
    cache = model(ids[:, :PROMPT], attention_mask=mask[:, :PROMPT], use_cache=True).past_key_values
    preallocate_cache(cache)
    moves = 0
    for place in range(PROMPT, LENGTH):
        before = cache.layers[0].keys
        logits = model(ids[:, place, None], attention_mask=mask[:, : place + 1], past_key_values=cache).logits
        torch.testing.assert_close(logits[:, 0], expected[:, place], atol=1e-4, rtol=0)
        moves += cache.layers[0].keys.data_ptr() != before.data_ptr()
    assert moves == 2
