"""Endless generation: the first tokens and a moving window, at positions counted inside the cache."""

import copy

import pytest
import torch

import kvstore
from kvstore import Streaming, UnsupportedModelError
from kvstore.hf import PagedCache
from tests.hf.models import assert_close, assert_same_run, build, build_vision, left_padded, patched, run, stock, tokens

STREAM = Streaming(window=12, sink_tokens=3)
ONE_LAYER = {
    "llama": {},
    "mistral": {"sliding_window": 64},
    "gpt_neox": {},  # turns a quarter of each head
    "cohere": {},  # turns neighbouring channels
    "gemma3_text": {"layer_types": ["full_attention"]},
    "gpt_oss": {"layer_types": ["full_attention"]},
    "deepseek_v3": {},
    "smollm3": {"no_rope_layers": [0], "num_key_value_heads": 2},  # turns nothing
}


@pytest.mark.parametrize("family", ONE_LAYER)
@pytest.mark.parametrize("chunk", [1, 25])
@torch.no_grad()
def test_each_token_sees_the_sinks_and_its_window_as_one_short_text(family, chunk):
    """With one layer a key depends on its token alone, so the stock model on that short text is the exact answer."""
    reference = build(family, num_hidden_layers=1, **ONE_LAYER[family])
    model, text = kvstore.patch(copy.deepcopy(reference), streaming=STREAM), tokens(1, 50)
    cache = PagedCache(model)
    found = torch.cat([model(part, cache=cache).logits for part in text.split(chunk, dim=1)], dim=1)
    assert_close(found[:, :15], reference(text[:, :15]).logits)
    windows = torch.stack([torch.cat((text[0, :3], text[0, end - 11 : end + 1])) for end in range(15, 50)])
    assert_close(found[0, 15:], reference(windows).logits[:, -1])


@pytest.mark.parametrize("family", ["llama", "gemma3n_text", "lfm2"])
def test_a_padded_row_streams_as_it_does_alone(family):
    model, inputs = patched(family, streaming=STREAM), left_padded([30, 9])
    together, alone = (
        run(model, **inputs, max_new_tokens=20),
        run(model, inputs["input_ids"][1:, 21:], max_new_tokens=20),
    )
    assert_close(torch.stack(together.logits)[:, 1:], torch.stack(alone.logits))


def test_a_stream_is_the_stock_model_until_it_is_full():
    model = patched("gemma3_text", streaming=Streaming(28, 4))
    assert_same_run(run(model, tokens(2, 26)), run(stock("gemma3_text"), tokens(2, 26)))


@torch.no_grad()
def test_position_ten_million_is_as_exact_as_position_two_thousand():
    reference, text = build("llama", num_hidden_layers=1), tokens(1, 40)
    model = kvstore.patch(copy.deepcopy(reference), streaming=STREAM)
    expected = reference(torch.cat((text[:, :3], text[:, -12:]), 1)).logits[:, -1]

    def error(position):
        positions = torch.cat((torch.arange(3), position + torch.arange(37)))[None]
        return (model(text, position_ids=positions).logits[:, -1] - expected).abs().max()

    assert error(10_000_000) <= 2 * error(2000) + 1e-6 < 1e-4


@torch.no_grad()
def test_q4_0_keys_are_never_encoded_again_through_100_windows():
    caches = []
    options = {
        "kv_dtype": "q4_0",
        "streaming": Streaming(32, 4),
        "on_attend": lambda cache, *_, **__: caches.append(cache),
    }
    model = kvstore.patch(build("llama", num_hidden_layers=1, head_dim=32), **options)
    cache, period = PagedCache(model), tokens(1, 32)
    logits, used, previous = [], [], None
    for turn in range(100):
        logits.append(model(period, cache=cache).logits)
        used.append(cache.stats().used_bytes)
        seq = cache.runner.rows[0].tables[0].id
        sinks, latest = caches[0].get(0, seq, 0, 4)[0], caches[0].get(0, seq, 32 * turn)[0]
        if previous is not None:
            assert torch.equal(sinks, previous[0])
            assert torch.equal(caches[0].get(0, seq, 32 * turn - 32, 32 * turn)[0], previous[1])
        previous = sinks, latest
    assert len(set(used[15:])) == 1
    exact = kvstore.patch(model, streaming=Streaming(32, 4))(period.repeat(1, 3)).logits[:, -32:]
    errors = torch.stack([(found - exact).norm() for found in logits[2:]])
    assert errors[-30:].mean() < 1.25 * errors[:30].mean()


@pytest.mark.parametrize("family", ["gpt2", "t5", "llama4_text", "jamba"])
def test_a_model_whose_positions_are_more_than_a_rotation_is_refused(family):
    with pytest.raises(UnsupportedModelError, match="streaming"):
        patched(family, streaming=STREAM)


@pytest.mark.parametrize(("fields", "error"), [((0, 4), ValueError), ((8, -1), ValueError), ((8.0, 4), TypeError)])
def test_streaming_checks_its_fields(fields, error):
    with pytest.raises(error, match=r"window|sink_tokens"):
        Streaming(*fields)


def test_a_stream_speculates_and_rolls_back_as_it_decodes():
    model, prompt = patched("llama", streaming=STREAM), tokens(1, 10).repeat(1, 40)
    expected = run(model, prompt, max_new_tokens=12)
    cache = PagedCache(model).prefill(model, prompt, chunk_tokens=64)
    assert_same_run(run(model, prompt, max_new_tokens=12, prompt_lookup_num_tokens=4, cache=cache), expected)


def test_a_model_that_rotates_by_several_axes_is_refused_for_streaming():
    with pytest.raises(UnsupportedModelError, match="streaming"):
        kvstore.patch(build_vision("qwen2_vl"), streaming=STREAM)
