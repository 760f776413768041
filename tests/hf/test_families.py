"""Every family, in every way of generating, gives the stock eager result."""

import copy

import pytest
import torch

import kvstore
from kvstore.hf import PagedCache
from tests.hf.models import (
    DECODERS,
    HYBRIDS,
    IMAGE_TOKEN,
    INDEXERS,
    SEQ2SEQ,
    assert_close,
    assert_same_run,
    build,
    build_vision,
    left_padded,
    patched,
    run,
    tokens,
    twins,
)

decoders = pytest.mark.parametrize("family", DECODERS)
seq2seq = pytest.mark.parametrize("family", SEQ2SEQ)
MODES = {
    "greedy": {},
    "sampling": {"do_sample": True, "num_return_sequences": 2},
    "beams": {"num_beams": 3, "num_return_sequences": 2},
    "chunked": {"prefill_chunk_size": 5},
}


@decoders
@torch.no_grad()
def test_a_plain_call_gives_the_stock_logits_and_hidden_states(family):
    found, expected = (model(tokens(2, 37), output_hidden_states=True) for model in reversed(twins(family)))
    assert isinstance(found.cache, PagedCache)
    assert_close(found.logits, expected.logits)
    assert_close(found.hidden_states, expected.hidden_states)


@decoders
@torch.no_grad()
def test_padding_on_either_side_leaves_the_stock_logits_at_real_tokens(family):
    inputs = left_padded([21, 4, 13])
    inputs["attention_mask"][0, -3:] = 0
    real = inputs["attention_mask"].bool()
    reference, model = twins(family)
    found = model(**inputs)
    assert_close(found.logits[real], reference(**inputs).logits[real])
    assert found.cache.stats().tokens == 18 + 4 + 13


@decoders
@pytest.mark.parametrize("mode", MODES)
def test_generate_on_a_padded_batch(family, mode):
    reference, model = twins(family)
    inputs = {**left_padded([19, 7]), **MODES[mode]}
    assert_same_run(run(model, **inputs), run(reference, **{**inputs, "prefill_chunk_size": None}))


@pytest.mark.parametrize("options", [{}, {"use_cache": False}, {"num_beams": 2}, {"prompt_lookup_num_tokens": 2}])
def test_generate_refuses_to_continue_padding(options):
    inputs = {"input_ids": tokens(1, 4), "attention_mask": torch.tensor([[1, 1, 1, 0]])}
    with pytest.raises(kvstore.UnsupportedModelError, match=r"row 0 .* padding_side"):
        run(twins("llama")[1], **inputs, **options)


@decoders
def test_prompt_lookup_and_assisted_decoding(family):
    reference, model = twins(family)
    prompt = tokens(1, 6).repeat(1, 3)
    expected = run(reference, prompt, max_new_tokens=10)
    assert_same_run(run(model, prompt, max_new_tokens=10, prompt_lookup_num_tokens=3), expected)
    for assistant in (twins("llama")[1], copy.deepcopy(model)):  # nearly all drafts rejected; all accepted
        assert_same_run(run(model, prompt, max_new_tokens=10, assistant_model=assistant), expected)


@decoders
def test_padded_multi_turn_chat_on_a_reused_cache(family):
    reference, model = twins(family)
    first, second = left_padded([11, 5]), left_padded([2, 6], seed=1)
    turn = run(model, **first, max_new_tokens=3)
    answered = torch.ones(2, 3, dtype=torch.long)
    chat = {
        "input_ids": torch.cat((turn.sequences, second["input_ids"]), 1),
        "attention_mask": torch.cat((first["attention_mask"], answered, second["attention_mask"]), 1),
    }
    assert_same_run(run(model, **chat, cache=turn.cache), run(reference, **chat))


@decoders
def test_deep_copies_of_a_prefilled_cache_answer_different_questions(family):
    reference, model = twins(family)
    document = tokens(1, 40)
    with torch.inference_mode():
        cache = PagedCache(model).prefill(model, document, chunk_tokens=16)
    for seed in (1, 2):
        prompt = torch.cat((document, tokens(1, 4, seed=seed)), 1)
        assert_same_run(run(model, prompt, past_key_values=copy.deepcopy(cache)), run(reference, prompt))
    assert cache.token_ids == document.tolist()
    assert_same_run(run(model, prompt, past_key_values=cache), run(reference, prompt))


@decoders
def test_conversion_from_and_to_the_stock_cache_continues_alike(family):
    reference, model = twins(family)
    inputs = left_padded([20, 20 if family in INDEXERS else 14])
    expected = run(reference, **inputs)
    head = {name: value[:, :-3] for name, value in inputs.items()}
    converted = PagedCache.from_dynamic(run(reference, **head, max_new_tokens=1).cache, model)
    assert converted.token_ids is None
    assert_same_run(run(model, **inputs, cache=converted), expected)
    exported, theirs = (
        run(model, **head, max_new_tokens=1).cache.to_dynamic(),
        run(reference, **head, max_new_tokens=1).cache,
    )
    assert_same_run(run(reference, **inputs, cache=exported), run(reference, **inputs, cache=theirs))


@decoders
def test_quantized_beams_score_as_their_tokens_do_alone(family):
    model = patched(family, kv_dtype="q8_0")
    prompt = tokens(1, 12)
    beams = run(model, prompt, num_beams=4, num_return_sequences=4, output_scores=True, length_penalty=0.0)
    with torch.no_grad():
        alone = model(beams.sequences).logits[:, 11:-1].log_softmax(-1)
    # A key that lands on the other side of a rounding step moves a score by about 0.01; a wrong beam, by 1 and more.
    totals = alone.gather(2, beams.sequences[:, 12:, None]).sum((1, 2))
    torch.testing.assert_close(beams.sequences_scores, totals, atol=0.15, rtol=0)


def encoder_inputs(family, rows=2):
    if family == "t5":
        return {name: value.flip(1) for name, value in left_padded([9, 4][:rows]).items()}
    return {"input_features": torch.randn(rows, 8, 20, generator=torch.Generator().manual_seed(0))}


@seq2seq
@torch.no_grad()
def test_encoder_decoder_logits_and_loss(family):
    reference, model = twins(family)
    inputs = {**encoder_inputs(family), "labels": tokens(2, 14)}
    found, expected = model(**inputs), reference(**inputs)
    assert_close((found.logits, found.loss), (expected.logits, expected.loss))
    assert isinstance(found.cache.self_attention_cache, PagedCache)


@seq2seq
@pytest.mark.parametrize("mode", ["greedy", "sampling", "beams", "assisted"])
def test_encoder_decoder_generate(family, mode):
    reference, model = twins(family)
    inputs = {**encoder_inputs(family, 1 if mode == "assisted" else 2), **MODES.get(mode, {})}
    extra = {"assistant_model": build(family, seed=1)} if mode == "assisted" else {}
    found, expected = run(model, **inputs, **extra), run(reference, **inputs)
    assert found.sequences.tolist() == expected.sequences.tolist()
    assert_close(found.logits, expected.logits)


@seq2seq
@torch.no_grad()
def test_encoder_decoder_caches_copy_and_convert(family):
    reference, model = twins(family)
    inputs, ids = encoder_inputs(family), tokens(2, 6)
    expected = reference(**inputs, decoder_input_ids=ids).logits[:, 4:]
    own = PagedCache(model)
    cache = model(**inputs, decoder_input_ids=ids[:, :4], past_key_values=own).cache
    theirs = reference(**inputs, decoder_input_ids=ids[:, :4]).cache
    for reader, given in [
        (model, copy.deepcopy(cache)),
        (reference, own.to_dynamic()),
        (model, PagedCache.from_dynamic(theirs, model)),
        (model, theirs),
        (model, own),
    ]:
        assert_close(reader(**inputs, decoder_input_ids=ids[:, 4:], cache=given).logits, expected)


@pytest.mark.parametrize(("family", "settings"), [("mistral", {}), ("llama4_text", {"no_rope_layers": [1, 1]})])
def test_windowed_layers_release_their_old_blocks(family, settings):
    model = kvstore.patch(build(family, **settings))
    cache, text = PagedCache(model), tokens(1, 1536)
    used = cache.prefill(model, text[:, :512], chunk_tokens=64).stats().used_bytes
    assert cache.prefill(model, text, chunk_tokens=64).stats().used_bytes == used


def test_deepseek_stores_latents_only():
    seen = []
    model = patched("deepseek_v3", on_attend=lambda cache, layer, step, q, **_: seen.append(q.shape))
    used = PagedCache(model).prefill(model, tokens(1, 64)).stats().used_bytes
    assert seen == [(64, 4, 32 + 8)] * 2
    latents, expanded = 2 * 64 * (32 + 8) * 4, 2 * 64 * 4 * (24 + 12) * 4
    assert latents <= used < expanded / 2


@pytest.mark.parametrize("family", HYBRIDS)
def test_a_hybrid_rolls_back(family):
    reference, model = twins(family)
    document = tokens(1, 20)
    cache = PagedCache(model).prefill(model, document)
    assert_same_run(run(model, document[:, :15], cache=cache), run(reference, document[:, :15]))
    longer, other = torch.cat((document, tokens(1, 3)), 1), tokens(2, 9, seed=5)
    assert_same_run(run(model, longer, cache=cache), run(reference, longer))
    assert_same_run(run(model, other, cache=cache), run(reference, other))


def test_an_image_sees_itself_both_ways_in_gemma_3():
    reference = build_vision("gemma3")
    inputs = left_padded([20, 15])
    inputs["input_ids"][:, 10:14] = IMAGE_TOKEN
    inputs |= {"token_type_ids": (inputs["input_ids"] == IMAGE_TOKEN).long(), "pixel_values": torch.randn(2, 3, 8, 8)}
    inputs |= {"suppress_tokens": [IMAGE_TOKEN], "num_beams": 2}
    assert_same_run(run(kvstore.patch(copy.deepcopy(reference)), **inputs), run(reference, **inputs))
