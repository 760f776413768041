"""A saved `PagedCache` goes on bit for bit, and only in the model that made it."""

import pytest
import torch
import transformers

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


@pytest.mark.parametrize(
    ("family", "options"),
    [("llama", {}), ("llama", {"kv_dtype": "rot4"}), ("gemma2", {}), ("llama", {"streaming": Streaming(100, 3)})],
)
@pytest.mark.parametrize("block_size", [32, 128])
@torch.no_grad()
def test_rows_that_share_blocks_are_saved_once_and_share_them_again(family, options, block_size, path):
    model, other = patched(family, **options), patched(family, block_size=block_size, **options)
    cache = PagedCache(model).prefill(model, tokens(1, 700), chunk_tokens=64)
    for count in (40, 27):  # a tree of rows, whose last forks are whole copies
        cache.batch_repeat_interleave(2)
        model(tokens(len(cache.token_ids), count, seed=count), cache=cache)
    cache.batch_select_indices(torch.tensor([3, 0, 1, 2, 0, 3]))
    cache.save(path)
    loaded = PagedCache.load(path, other)
    assert path.stat().st_size < cache.stats().used_bytes + 6 * 767 * 12 + 20_000
    assert loaded.stats().used_bytes <= cache.stats().used_bytes * (1 if block_size == 32 else 1.6)
    assert torch.equal(other(tokens(6, 3), cache=loaded).logits, model(tokens(6, 3), cache=cache).logits)


def test_saved_beams_load_under_the_cap_that_they_were_made_under(path):
    model = patched("llama", max_tokens=512)
    cache = run(model, tokens(1, 300), num_beams=4).cache
    cache.save(path)
    assert PagedCache.load(path, model).stats() == cache.stats()


def test_a_difference_in_the_config_or_the_dtype_is_named(path):
    model = twins("llama")[1]
    PagedCache(model).prefill(model, tokens(1, 40)).save(path)
    other = kvstore.patch(build("llama", rms_norm_eps=1e-3))
    with pytest.raises(ValueError, match=r"rms_norm_eps = 1e-06, but this model's has 0.001"):
        PagedCache.load(path, other)
    assert PagedCache.load(path, other, check_config=False).get_seq_length() == 40
    with pytest.raises(ValueError, match=r"dtype torch.float32, but the model has torch.bfloat16"):
        PagedCache.load(path, patched("llama").bfloat16())


@pytest.mark.parametrize("newer_saves", [False, True])
def test_a_setting_that_one_side_lacks_counts_unless_it_has_its_default(newer_saves, path, monkeypatch):
    model, to_dict = patched("llama"), transformers.LlamaConfig.to_dict

    def as_version(value, work):
        """`value` is that of a setting whose default is 7, or None in a version that has no such setting."""
        with monkeypatch.context() as version:
            added = {id(model.config): value}
            if value is not None:
                version.setattr(
                    transformers.LlamaConfig, "to_dict", lambda c: {**to_dict(c), "new": added.get(id(c), 7)}
                )
            return work()

    def save_and_load(value):
        as_version(value if newer_saves else None, lambda: PagedCache(model).prefill(model, tokens(9)).save(path))
        return as_version(None if newer_saves else value, lambda: PagedCache.load(path, model))

    assert save_and_load(7).get_seq_length() == 9
    with pytest.raises(ValueError, match="new = "):
        save_and_load(8)
