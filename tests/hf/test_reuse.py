"""One cached document, many questions: roll-back, prefill, adapters and shared blocks."""

import copy

import peft
import pytest
import torch

import kvstore
from kvstore.hf import PagedCache
from kvstore.hf.reuse.prefixes import Prompt
from tests.hf.models import (
    assert_close,
    assert_same_run,
    build,
    count_tokens,
    left_padded,
    patched,
    prompt_tokens,
    run,
    stock,
    tokens,
    twins,
)

DOCUMENT = tokens(1, 70)


def asked(seed, length=5):
    return torch.cat((DOCUMENT, tokens(1, length, seed=seed)), 1)


@pytest.mark.parametrize(("family", "kv_dtype"), [("llama", "auto"), ("gemma2", "auto"), ("llama", "f16")])
def test_every_later_prompt_gets_what_a_fresh_cache_gives(family, kv_dtype):
    model = patched(family, kv_dtype=kv_dtype)
    counts, cache = count_tokens(model), PagedCache(model).prefill(model, DOCUMENT)
    for prompt, options, fed in [
        (asked(1), {}, 5),
        (asked(2), {}, 5),
        (DOCUMENT, {}, 1),
        (asked(3, 9), {"prefill_chunk_size": 4}, 4),
        (asked(4), {"num_beams": 3}, 5),
        (torch.cat((asked(5), asked(6))), {}, 10),
        (asked(7), {"prompt_lookup_num_tokens": 2}, None),
        (tokens(1, 50, seed=8), {}, 50),
    ]:
        counts.clear()
        found = run(model, prompt, cache=cache, **options)
        assert counts[0] == fed if fed else counts[0] <= 5 + 2
        assert found.sequences.tolist() == run(model, prompt, **options).sequences.tolist()
        if kv_dtype == "auto":
            assert_same_run(found, run(stock(family), prompt, **options))


def test_token_ids_follow_every_change():
    model, inputs = twins("llama")[1], left_padded([6, 3])
    cache = PagedCache(model)
    assert cache.token_ids == []
    first, second = inputs["input_ids"][0].tolist(), inputs["input_ids"][1, 3:].tolist()
    assert cache.prefill(model, **inputs).token_ids == [first, second]
    cache.batch_repeat_interleave(2)
    cache.batch_select_indices(torch.tensor([3, 0, 1]))
    cache.reorder_cache(torch.tensor([1, 0, 0]))
    cache.crop(torch.tensor(0))
    assert cache.token_ids == [first, second, second]
    cache.crop(torch.tensor(-4))
    assert (cache.token_ids, cache.get_seq_length(), cache.stats().tokens) == ([first[:2], [], []], 2, 2)
    with pytest.raises(ValueError, match="0 or negative"):
        cache.crop(1)
    assert model(inputs_embeds=torch.zeros(1, 2, 32)).cache.token_ids is None


def test_a_cache_without_ids_is_not_rolled_back_blindly():
    reference, model = twins("llama")
    cache = PagedCache.from_dynamic(reference(DOCUMENT).cache, model)
    with pytest.raises(ValueError, match="cannot tell what they share"):
        run(model, DOCUMENT[:, :50], cache=cache)


def test_prefill_resumes_after_an_interrupt_and_computes_no_logits():
    model = patched("llama")
    counts, cache = count_tokens(model), PagedCache(model)

    def interrupt(*_):
        if len(counts) == 3:
            raise KeyboardInterrupt

    with model.lm_head.register_forward_hook(lambda *_: pytest.fail("logits were computed")):
        with model.model.norm.register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
            cache.prefill(model, DOCUMENT, chunk_tokens=16)
        cache.prefill(model, DOCUMENT[0].tolist(), chunk_tokens=16)
    assert counts == [16, 16, 16, 16, 16, 6]
    assert_same_run(run(model, asked(1), cache=cache), run(stock("llama"), asked(1)))


@pytest.mark.parametrize(
    ("ids", "error", "message"),
    [
        ([], ValueError, "empty"),
        ([5, 97], ValueError, "holds 97"),
        ([0.5], TypeError, "float"),
        ("hi", TypeError, "str"),
    ],
)
def test_prefill_names_bad_ids(ids, error, message):
    model = twins("llama")[1]
    with pytest.raises(error, match=message):
        PagedCache(model).prefill(model, ids)


def test_long_rope_keys_are_not_reused_across_its_switch():
    factors = {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "original_max_position_embeddings": 32}
    rope = {"rope_type": "longrope", "rope_theta": 100.0, **factors}
    reference = build("phi3", sliding_window=None, original_max_position_embeddings=32, rope_parameters=rope)
    model = kvstore.patch(copy.deepcopy(reference))
    cache = PagedCache(model).prefill(model, DOCUMENT, chunk_tokens=16)
    for prompt in (asked(1), DOCUMENT[:, :10], DOCUMENT[:, :30]):
        assert_same_run(run(model, prompt, cache=cache), run(reference, prompt))


@pytest.mark.parametrize("options", [{"num_beams": 4}, {"do_sample": True, "num_return_sequences": 4}])
def test_beams_and_samples_share_the_prompt_at_every_step(options):
    peaks = []
    model = patched("llama", on_attend=lambda cache, *_, **__: peaks.append(cache.stats().used_bytes))
    run(model, tokens(1, 4096), max_new_tokens=40, **options)
    many = max(peaks)
    peaks.clear()
    run(model, tokens(1, 4096), max_new_tokens=40)
    assert many < 1.2 * max(peaks)


def adapted(family="llama", targets=("q_proj", "k_proj", "v_proj"), patch_first=False):
    base = build(family)
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=4, target_modules=list(targets), init_lora_weights=False)
    model = peft.get_peft_model(kvstore.patch(base) if patch_first else base, config, adapter_name="one")
    model.add_adapter("two", copy.deepcopy(config))
    return model.eval()


@pytest.mark.parametrize("patch_first", [False, True])
def test_a_prefix_is_not_shared_between_adapters(patch_first):
    reference, model = adapted(), adapted(patch_first=True) if patch_first else kvstore.patch(adapted())
    cache = PagedCache(model).prefill(model, DOCUMENT)
    for name in ("one", "two"):
        for each in (reference, model):
            each.set_adapter(name)
        assert_same_run(run(model, asked(1), past_key_values=cache), run(reference, asked(1)))
    with model.disable_adapter():
        assert_same_run(run(model, asked(1), past_key_values=cache), run(stock("llama"), asked(1)))
    for names in (["one", "two"], ["two", "one"]):
        mixed = {"input_ids": asked(1).repeat(2, 1), "adapter_names": names, "num_beams": 2}
        assert_same_run(run(model, **mixed, past_key_values=cache), run(reference, **mixed))


def test_an_adapter_on_the_latent_projection_is_absorbed():
    reference, model = (adapted("deepseek_v3", ["kv_b_proj"]) for _ in range(2))
    assert_close(kvstore.patch(model)(DOCUMENT).logits, reference(DOCUMENT).logits)


@pytest.mark.parametrize("kind", [peft.PrefixTuningConfig, peft.PromptTuningConfig])
def test_virtual_tokens(kind):
    reference, model = (
        peft.get_peft_model(build("qwen3"), kind(task_type="CAUSAL_LM", num_virtual_tokens=3)).eval() for _ in range(2)
    )
    inputs = left_padded([7, 4])
    assert_same_run(run(kvstore.patch(model), **inputs), run(reference, **inputs))


@pytest.mark.parametrize("given", [0, 1, 2], ids=["no prompt", "prompt", "prompt and mask"])
def test_another_encoder_input_shares_nothing(given):
    (reference, model), ids = twins("t5"), torch.tensor([[1, 5, 6]])
    start = dict([("decoder_input_ids", ids), ("decoder_attention_mask", torch.ones_like(ids))][:given])
    cache, other = run(model, tokens(1, 9), **start).cache, tokens(1, 9, seed=1)
    assert_same_run(run(model, other, cache=cache, **start), run(reference, other, **start))


def test_rows_that_began_at_other_positions_are_read_again():
    (reference, model), inputs = twins("llama"), left_padded([4, 9])
    cache = model(**inputs).cache  # a plain pass counts padding among the positions, and generate does not
    assert_same_run(run(model, cache=cache, **inputs), run(reference, **inputs))
    inputs["position_ids"] = torch.arange(20, 29).repeat(2, 1)
    assert_same_run(run(model, cache=cache, **inputs), run(reference, **inputs))


def test_generate_refuses_a_cache_that_it_is_told_not_to_use():
    model = twins("llama")[1]
    cache = PagedCache(model).prefill(model, DOCUMENT)
    with pytest.raises(ValueError, match="use_cache"):
        run(model, asked(1), cache=cache, use_cache=False)
    assert cache.token_ids == DOCUMENT.tolist()


def padded_questions(lengths):
    texts = [asked(seed, length)[0] for seed, length in enumerate(lengths, 1)]
    ids = torch.nn.utils.rnn.pad_sequence(texts, batch_first=True, padding_side="left")
    return {"input_ids": ids, "attention_mask": (ids != 0).long()}


@pytest.mark.parametrize(("family", "fed"), [("llama", 3 * 4), ("gpt2", 3 * 4), ("gemma2", 3 * 4), ("lfm2", 3 * 74)])
def test_a_document_is_reused_whatever_the_padding(family, fed):
    model, inputs = patched(family), padded_questions([2, 4, 3])
    cache, counts = PagedCache(model).prefill(model, DOCUMENT), count_tokens(model)
    assert_same_run(run(model, **inputs, cache=cache), run(stock(family), **inputs))
    assert prompt_tokens(counts, rows=3) == fed
    counts.clear()  # and back from padded rows to one without padding
    assert_same_run(run(model, asked(9), cache=cache), run(stock(family), asked(9)))
    assert prompt_tokens(counts) == (75 - 68 if family == "lfm2" else 5)  # a checkpoint at slot 70, after 2 of padding


def test_padding_between_tokens_counts_only_for_a_window():
    mask = (torch.arange(75) // 3 != 22).long()[None]
    for family, fed in (("llama", 1), ("mistral", 6)):
        model, prompt = patched(family), asked(1)[mask.bool()][None]
        cache, counts = PagedCache(model).prefill(model, asked(1), attention_mask=mask), count_tokens(model)
        assert_same_run(run(model, prompt, cache=cache), run(stock(family), prompt))
        assert counts[0] == fed


def test_each_of_many_prompts_finds_its_row_in_a_few_comparisons(monkeypatch):
    model, prompts, calls, compare = patched("llama"), tokens(64, 20), [], Prompt.compare
    cache, counts = PagedCache(model).prefill(model, prompts[:, :16]), count_tokens(model)
    monkeypatch.setattr(Prompt, "compare", lambda *args: calls.append(1) or compare(*args))
    prompts = prompts[torch.randperm(64)]
    assert_same_run(run(model, prompts, cache=cache), run(stock("llama"), prompts))
    assert counts[0] == 64 * 4 and len(calls) <= 3 * 64


@pytest.mark.parametrize("family", ["lfm2", "qwen3_next"])
def test_a_hybrid_generates_from_the_prompt_that_it_was_prefilled_with(family):
    reference, model = twins(family)
    cache = PagedCache(model).prefill(model, DOCUMENT)
    assert_same_run(run(model, DOCUMENT, cache=cache), run(reference, DOCUMENT))
