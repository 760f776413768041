"""`kv_dtype` and `offload` under `patch`."""

import copy

import psutil
import pytest
import torch
from transformers import DynamicCache

import kvstore
from tests.hf.models import DECODERS, assert_same_run, build, left_padded, patched, run, stock, tokens

FORMATS = ["f16", "bf16", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "rot4", "rot3", "rot2", ("q8_0", "rot4")]


class Stored(DynamicCache):
    """A stock cache that answers with the given keys and values."""

    def __init__(self, layer):
        super().__init__()
        self.states = layer.keys[:], layer.values[:]

    def update(self, *_args, **_kwargs):
        return self.states


@pytest.mark.parametrize("kv_dtype", FORMATS, ids=str)
@pytest.mark.parametrize("family", ["llama", "deepseek_v3"])
@torch.no_grad()
def test_attention_reads_the_stored_values(family, kv_dtype):
    reference, text = build(family, num_hidden_layers=1), tokens(2, 70)
    if family == "deepseek_v3" and isinstance(kv_dtype, tuple):
        with pytest.raises(ValueError, match="one format"):
            kvstore.patch(reference, kv_dtype=kv_dtype)
        return
    found = kvstore.patch(copy.deepcopy(reference), kv_dtype=kv_dtype, exact_tokens=0)(text)
    expected, exact = reference(text, cache=Stored(found.cache.layers[0])).logits, reference(text).logits
    assert (found.logits - expected).norm() < 0.02 * expected.norm()
    assert not torch.equal(expected, exact)
    if "4" in str(kv_dtype):  # what four bits lose is far more than the kernels' own rounding
        assert (found.logits - expected).norm() < 0.25 * (exact - expected).norm()


@pytest.mark.parametrize(("kv_dtype", "default"), [("auto", 0), ("q8_0", 0), ("q5_1", 128), (("f16", "rot2"), 128)])
def test_exact_tokens_are_on_below_8_bits(kv_dtype, default):
    for given, expected in ((None, default), (0, 0), (7, 0 if kv_dtype == "auto" else 7)):
        seen = set()
        model = patched(
            "llama",
            kv_dtype=kv_dtype,
            exact_tokens=given,
            on_attend=lambda cache, *_, seen=seen, **__: seen.add(cache.exact_tokens),
        )
        model(tokens(1, 3))
        assert seen == {expected}


@pytest.mark.parametrize("family", DECODERS)
def test_two_bits_lose_nothing_within_the_exact_tokens(family):
    inputs = {**left_padded([70, 7]), "num_beams": 2}
    found, expected = run(patched(family, kv_dtype="rot2"), **inputs), run(patched(family), **inputs)
    assert found.sequences.tolist() == expected.sequences.tolist()
    torch.testing.assert_close(found.logits, expected.logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("options", [{}, {"streaming": kvstore.Streaming(40, 6)}, {"compile": True}], ids=str)
@torch.no_grad()
def test_decoding_past_the_exact_tokens_equals_one_pass(options):
    model = patched("llama", kv_dtype="q4_0", exact_tokens=9, **options)
    found = run(model, tokens(1, 60))
    steps = torch.stack(found.logits, 1)
    whole, exact = (
        each(found.sequences[:, :-1]).logits[:, 59:]
        for each in (model, patched("llama", streaming=options.get("streaming")))
    )
    assert (steps - whole).norm() < 0.25 * (exact - whole).norm()


def test_a_cache_keeps_its_exact_tokens():
    model = patched("llama", kv_dtype="rot4")
    cache = model(tokens(1, 3)).cache
    with pytest.raises(ValueError, match="exact_tokens=None, not 0"):
        kvstore.patch(model, kv_dtype="rot4", exact_tokens=0)(tokens(1, 1), cache=cache)


@pytest.mark.parametrize("family", DECODERS)
def test_every_family_speculates_in_rot4_as_it_decodes(family):
    model, prompt = patched(family, kv_dtype="rot4", exact_tokens=5), tokens(1, 6).repeat(1, 3)
    found, expected = run(model, prompt, prompt_lookup_num_tokens=3), run(model, prompt)
    assert found.sequences.tolist() == expected.sequences.tolist()


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_blocks_in_a_folder(family, tmp_path):
    model, inputs = patched(family, offload=tmp_path), {**left_padded([70, 7]), "num_beams": 2}
    found = run(model, **inputs)
    assert_same_run(found, run(stock(family), **inputs))
    assert any(str(tmp_path) in region.path for region in psutil.Process().memory_maps())
    with pytest.raises(ValueError, match="offload"):
        kvstore.patch(model, offload=tmp_path / "missing")
