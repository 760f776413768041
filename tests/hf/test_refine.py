"""`refine` under `patch`."""

import pytest
import torch

import kvstore
from kvstore.hf import PagedCache, Scheduler
from tests.hf.models import DECODERS, assert_close, assert_same_run, build, left_padded, patched, run, stock, tokens
from tests.hf.test_scheduler import drain

ALL_HEAVY = {"kv_dtype": "rot2", "exact_tokens": 2, "refine": 1e-12}
REFINED = {"kv_dtype": "rot2", "exact_tokens": 2, "refine": 0.1}


@pytest.mark.parametrize("family", DECODERS)
def test_two_bits_lose_nothing_if_every_key_is_heavy(family):
    inputs = {**left_padded([70, 7]), "num_beams": 2}
    assert_same_run(run(patched(family, **ALL_HEAVY), **inputs), run(stock(family), **inputs))


@torch.no_grad()
def test_a_prompt_is_exact_and_decoding_is_between_exact_and_plain():
    text = tokens(1, 200)

    def logits(**options):
        model = patched("llama", **options)
        cache = PagedCache(model).prefill(model, text[:, :150])
        return cache, model(text[:, 150:], cache=cache).logits

    (exact_cache, exact), (_, plain) = logits(), logits(**REFINED | {"refine": False})
    cache, refined = logits(**REFINED | {"refine": True})
    assert 0 < (refined - exact).norm() < (plain - exact).norm() / 1.5
    assert_close(cache.layers[-1].keys[:, :, :150], exact_cache.layers[-1].keys[:, :, :150])
    assert cache.stats().original_bytes == exact_cache.stats().used_bytes


def test_the_scheduler_and_a_folder_give_what_generate_does(tmp_path):
    model, prompts = patched("llama", **REFINED), [tokens(length, seed=length).tolist() for length in (150, 9, 80)]
    alone = [run(model, torch.tensor([prompt])).sequences[0, len(prompt) :].tolist() for prompt in prompts]
    for options in ({}, {"offload": tmp_path}):
        scheduler = Scheduler(patched("llama", **REFINED, **options), chunk_tokens=64)
        for prompt in prompts:
            scheduler.add(prompt, max_new_tokens=6)
        assert drain(scheduler) == alone


def test_a_directory_holds_the_originals_and_serves_no_other_setting(tmp_path):
    text, runs, hits = tokens(1, 150), [], []
    for options in (REFINED, REFINED, REFINED | {"refine": False}):
        prefixes = kvstore.PrefixCache(2**26, directory=tmp_path)
        runs.append(run(patched("llama", **options, prefix_cache=prefixes), text))
        assert prefixes.flush()
        hits.append(prefixes.stats().hit_tokens)
    assert hits == [0, 128, 0]
    assert_same_run(runs[1], runs[0])


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "deepseek_v3"])
def test_a_saved_cache_goes_on_alike(tmp_path, family):
    model, text = patched(family, **REFINED), tokens(1, 150).repeat(2, 1)
    cache = PagedCache(model).prefill(model, text[:1, :140])
    cache.batch_repeat_interleave(2)
    cache.save(tmp_path / "saved")
    assert_same_run(run(model, text, cache=PagedCache.load(tmp_path / "saved", model)), run(model, text))


def test_drafted_tokens_decode_even_in_the_prompts_pass():
    model, text = patched("llama", **REFINED), tokens(1, 40).repeat(1, 5)
    assert torch.equal(run(model, text, prompt_lookup_num_tokens=4).sequences, run(model, text).sequences)


def test_a_prefix_cache_gives_no_decoded_keys_to_a_prompt():
    model = patched("llama", **REFINED, prefix_cache=(prefixes := kvstore.PrefixCache(2**26)))
    chat = torch.cat([run(model, tokens(1, 300), max_new_tokens=40).sequences, tokens(1, 5)], 1)
    assert_same_run(run(model, chat), run(patched("llama", **REFINED), chat))
    assert prefixes.stats().hit_tokens == 300


def test_a_stock_cache_of_another_dtype_widens_no_originals():
    model = kvstore.patch(build("llama").bfloat16(), **REFINED)
    cache = PagedCache(model).prefill(model, tokens(1, 40))
    before = cache.stats()
    PagedCache.from_dynamic(stock("llama")(tokens(1, 5), use_cache=True).cache, model)
    assert cache.stats() == before


@torch.no_grad()
def test_a_decoders_first_token_reads_the_encoders_originals():
    inputs = {"input_ids": tokens(1, 200), "decoder_input_ids": tokens(1, 1)}
    assert_close(patched("t5", **REFINED)(**inputs).logits, stock("t5")(**inputs).logits)


def test_what_has_no_originals_is_refused(tmp_path):
    model, text = patched("llama", kv_dtype="rot4"), tokens(1, 40)
    (cache := PagedCache(model).prefill(model, text)).save(tmp_path / "saved")
    kvstore.patch(model, kv_dtype="rot4", refine=True)
    with pytest.raises(ValueError, match="saved without refine"):
        PagedCache.load(tmp_path / "saved", model)
    with pytest.raises(ValueError, match="made with refine=False"):
        model(text, cache=cache)
    with pytest.raises(ValueError, match="refine needs a quantized kv_dtype"):
        kvstore.patch(model, refine=True)
    with pytest.raises(ValueError, match="sparse budget"):
        kvstore.patch(model, kv_dtype="rot4", refine=True, sparse=kvstore.Sparse(512))


@pytest.mark.slow
def test_compiled_steps_give_the_eager_logits():
    text = tokens(1, 150)
    assert_same_run(run(patched("llama", **REFINED, compile=True), text), run(patched("llama", **REFINED), text))
