"""A saved `PagedCache` goes on bit for bit, and only in the model that made it."""

import pytest
import torch

import kvstore
from kvstore import CorruptFileError, Sparse, Streaming
from kvstore.hf import PagedCache
from tests.hf.models import assert_same_run, build, left_padded, patched, run, stock, tokens, twins
from tests.hf.test_reuse import adapted


@pytest.fixture
def path(tmp_path):
    return tmp_path / "document.kv"


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"kv_dtype": ("q8_0", "rot4")}),
        ("llama", {"sparse": Sparse(80, sink_tokens=4, local_tokens=8, dense_layers=0, selector="important")}),
        ("llama", {"streaming": Streaming(12, 3)}),
        *((family, {}) for family in ("gemma3n_text", "deepseek_v3", "lfm2", "qwen3_next", "falcon_h1")),
    ],
)
def test_a_loaded_cache_continues_bit_for_bit(family, options, path):
    model, inputs = patched(family, **options), left_padded([420, 390])
    cache = PagedCache(model).prefill(model, **{name: value[:, :-5] for name, value in inputs.items()}, chunk_tokens=64)
    cache.save(path)
    other = patched(family, **options)
    loaded = PagedCache.load(path, other)
    assert loaded.token_ids == cache.token_ids
    found, expected = run(other, **inputs, cache=loaded), run(model, **inputs, cache=cache)
    assert torch.equal(torch.stack(found.logits), torch.stack(expected.logits))


def test_an_encoder_decoder_cache_keeps_its_cross_attention(path):
    model = twins("t5")[1]
    cache = PagedCache(model)
    model(tokens(1, 9), decoder_input_ids=tokens(1, 4), cache=cache)
    cache.save(path)
    other_text = {"input_ids": tokens(1, 9, seed=1), "decoder_input_ids": tokens(1, 2)}
    assert torch.equal(
        model(**other_text, cache=PagedCache.load(path, model)).logits, model(**other_text, cache=cache).logits
    )


def test_block_size_and_sparse_may_differ_and_a_cache_may_be_empty(path):
    model, text = twins("llama")[1], tokens(1, 90)
    other = patched("llama", block_size=128, sparse=Sparse())
    for cache in (PagedCache(model), PagedCache(model).prefill(model, text)):
        cache.save(path)
        assert_same_run(run(other, text, cache=PagedCache.load(path, other)), run(stock("llama"), text))


def test_another_model_is_refused(path):
    model = twins("llama")[1]
    PagedCache(model).prefill(model, tokens(1, 40)).save(path)
    retrained = patched("llama")
    retrained.model.layers[0].mlp.up_proj.weight.data[7, 3] += 1e-3
    for message, other in {
        "its config": kvstore.patch(build("llama", rms_norm_eps=1e-3)),
        "its weights": retrained,
        "adapters": kvstore.patch(adapted()),
        "kv_dtype.*f32.*q8_0": patched("llama", kv_dtype="q8_0"),
        "streaming": patched("llama", streaming=Streaming()),
    }.items():
        with pytest.raises(ValueError, match=message):
            PagedCache.load(path, other)


@pytest.mark.parametrize("damage", ["empty", "truncated", "flipped"])
def test_a_damaged_file_is_refused(damage, path):
    model = twins("llama")[1]
    PagedCache(model).prefill(model, tokens(1, 40)).save(path)
    data = bytearray(path.read_bytes())
    data[-100] ^= 4
    path.write_bytes({"empty": b"", "truncated": data[:-200], "flipped": data}[damage])
    with pytest.raises(CorruptFileError):
        PagedCache.load(path, model)
