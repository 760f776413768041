"""Patching and unpatching, what is refused, and what a failed pass leaves behind."""

import copy
import gc
import inspect
import pickle
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import accelerate
import pytest
import torch
import transformers
from transformers import DynamicCache, StaticCache

import kvstore
from kvstore import UnsupportedModelError
from kvstore.hf import PagedCache
from tests.hf.models import assert_close, assert_same_run, build, left_padded, patched, run, stock, tokens, twins


def attributes(model):
    return [(name, sorted(vars(module))) for name, module in model.named_modules()]


def test_importing_kvstore_leaves_transformers_alone():
    code = "import sys, kvstore; kvstore.Streaming(); assert 'transformers' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("family", ["llama", "deepseek_v3"])
def test_unpatch_restores_the_stock_model(family):
    model = build(family)
    before, expected, signature = attributes(model), run(model, tokens(1, 9)), inspect.signature(model.forward)
    assert kvstore.patch(model, kv_dtype="q4_0", streaming=kvstore.Streaming(4, 1)) is model
    assert inspect.signature(model.forward) == signature
    assert kvstore.unpatch(kvstore.unpatch(model)) is model
    found = run(model, tokens(1, 9))
    assert (attributes(model), model.config._attn_implementation) == (before, "eager")
    assert type(found.cache) is DynamicCache
    assert torch.equal(torch.stack(found.logits), torch.stack(expected.logits))


def test_patching_again_replaces_the_options_unless_they_are_refused():
    seen = []
    model = patched("llama", kv_dtype="q8_0", on_attend=lambda cache, *_, **__: seen.append(cache.formats))
    with pytest.raises(ValueError, match="q3"):
        kvstore.patch(model, kv_dtype="q3")
    old = model(tokens(1, 3)).cache
    assert seen == [("q8_0", "q8_0")] * 2
    kvstore.patch(model)
    assert_same_run(run(model, tokens(1, 9)), run(stock("llama"), tokens(1, 9)))
    assert len(seen) == 2
    with pytest.raises(ValueError, match="made with kv_dtype='q8_0'"):
        model(tokens(1, 1), cache=old)


def test_a_model_with_the_same_config_object_stays_stock():
    model = build("llama")
    other = type(model)(model.config).eval()
    assert other.config is model.config
    expected = other(tokens(1, 9)).logits
    kvstore.patch(model)
    assert torch.equal(other(tokens(1, 9)).logits, expected)


def test_a_deep_copy_of_a_patched_model_is_patched_and_separate():
    model = patched("llama")
    twin = copy.deepcopy(model)
    kvstore.unpatch(model).lm_head.weight.data.zero_()
    found = run(twin, tokens(1, 9))
    assert isinstance(found.cache, PagedCache)
    assert_same_run(found, run(stock("llama"), tokens(1, 9)))


def test_auto_follows_the_model_to_another_dtype():
    seen = []
    model = patched("llama", on_attend=lambda cache, *_, **__: seen.append(cache.formats[0]))
    assert model.to(torch.bfloat16)(tokens(1, 3)).logits.dtype == torch.bfloat16
    assert seen == ["bf16"] * 2


@pytest.mark.parametrize("family", ["bloom", "mpt", "jetmoe", "mamba", "minimax"])
def test_a_model_outside_the_attention_interface_is_refused_and_left_as_it_was(family):
    model = build(family, **({"kv_channels": 8} if family == "jetmoe" else {}))
    before, config = attributes(model), model.config
    with pytest.raises(UnsupportedModelError, match=type(model).__name__):
        kvstore.patch(model)
    assert attributes(model) == before
    assert model.config is config and config._attn_implementation == "eager"


def test_attention_with_arithmetic_of_its_own_is_refused(monkeypatch):
    module = transformers.models.llama.modeling_llama
    eager = module.eager_attention_forward
    monkeypatch.setattr(module, "eager_attention_forward", lambda m, q, *rest, **kw: eager(m, 1.1 * q, *rest, **kw))
    with pytest.raises(UnsupportedModelError, match="a way of its own"):
        kvstore.patch(build("llama"))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"block_size": 48}, ValueError, "block_size"),
        ({"sparse": 4096}, TypeError, "kvstore.Sparse"),
        ({"streaming": True}, TypeError, "kvstore.Streaming"),
        ({"on_attend": 3}, TypeError, "on_attend"),
        ({"sparse": kvstore.Sparse(), "streaming": kvstore.Streaming()}, ValueError, "exclude"),
    ],
)
def test_bad_options_leave_the_model_unpatched(options, error, message):
    model = build("llama")
    with pytest.raises(error, match=message):
        kvstore.patch(model, **options)
    with pytest.raises(ValueError, match="not patched"):
        PagedCache(model)


def test_requests_that_cannot_be_honoured_are_refused_by_name():
    model, ids = patched("gpt2"), tokens(1, 4)
    for name, call in {
        "output_attentions": lambda: model(ids, output_attentions=True),
        "cache_implementation": lambda: run(model, ids, cache_implementation="static"),
        "StaticCache": lambda: model(ids, past_key_values=StaticCache(model.config, 16)),
        "packed": lambda: model(ids, position_ids=torch.tensor([[0, 1, 0, 1]]), use_cache=False),
        "return_token_timestamps": lambda: twins("whisper")[1].generate(None, return_token_timestamps=True),
        "model.eval": lambda: model.train()(ids),
    }.items():
        with pytest.raises(UnsupportedModelError, match=name):
            call()
    model.eval().set_attn_implementation("sdpa")
    with pytest.raises(UnsupportedModelError, match="'sdpa' after"):
        model(ids)


def test_inputs_that_do_not_fit_the_cache_are_refused():
    model = twins("llama")[1]
    cache = model(**left_padded([5, 3])).cache
    for message, inputs in {
        "has 3 rows, but the cache has 2": {"input_ids": tokens(3, 1)},
        "needs its attention_mask": {"input_ids": tokens(2, 1)},
        "must cover": {"input_ids": tokens(2, 1), "attention_mask": torch.ones(2, 1)},
        "were padding": {"input_ids": tokens(2, 1), "attention_mask": torch.ones(2, 6)},
        "at least one token": {"input_ids": tokens(2, 0)},
    }.items():
        with pytest.raises(ValueError, match=message):
            model(**inputs, cache=cache)
    with pytest.raises(ValueError, match="another model"):
        twins("qwen3")[1](tokens(2, 1), cache=cache)
    assert cache.stats().tokens == 8


def test_calls_in_every_stock_form():
    reference, model = twins("gpt2")
    ids = tokens(2, 9)
    expected = reference(ids).logits
    assert_close(model.forward(ids, None, torch.ones(2, 9)).logits, expected)
    assert_close(model(inputs_embeds=model.get_input_embeddings()(ids)).logits, expected)
    assert_close(model.transformer(ids)[0], reference.transformer(ids)[0])
    assert model(ids, use_cache=False).cache is None
    assert_close(model(ids, use_cache=False, return_dict=False), (expected,))
    assert_same_run(run(model, ids, use_cache=False), run(reference, ids))
    embedded = {"inputs_embeds": model.get_input_embeddings()(ids).detach(), "num_beams": 2}
    assert_same_run(run(model, **embedded), run(reference, **embedded))
    with torch.autocast("cpu", dtype=torch.bfloat16):
        assert twins("llama")[1](ids).logits.dtype == torch.bfloat16


@pytest.mark.parametrize("family", ["llama", "mistral"])
@pytest.mark.parametrize("additive", [False, True])
def test_a_4d_mask_is_followed(family, additive):
    reference, model = twins(family)
    visible = (torch.rand(2, 1, 20, 20) < 0.5) | torch.eye(20, dtype=torch.bool)
    bias = torch.zeros(visible.shape).masked_fill(~visible, torch.finfo(torch.float32).min)
    found = model(tokens(2, 20), attention_mask=bias if additive else visible)
    assert_close(found.logits, reference(tokens(2, 20), attention_mask=bias).logits)


def test_a_dynamic_cache_that_is_passed_in_becomes_a_paged_one():
    reference, model = twins("llama")
    ids, cache = tokens(1, 9), DynamicCache()
    model(ids[:, :5], past_key_values=cache)
    assert isinstance(cache, PagedCache) and cache.get_seq_length() == 5
    assert_close(model(ids[:, 5:], past_key_values=cache).logits, reference(ids).logits[:, 5:])
    assert_close(cache.layers[1].keys[:], reference(ids).cache.layers[1].keys)


def test_backward_raises():
    logits = twins("llama")[1](tokens(1, 4)).logits
    with pytest.raises(RuntimeError, match=r"(?i)backward|inference"):
        logits.sum().backward()


def test_a_dropped_copy_gives_its_blocks_back():
    model = twins("llama")[1]
    cache = PagedCache(model).prefill(model, tokens(1, 64))
    used, twin = cache.stats().used_bytes, copy.deepcopy(cache)
    assert cache.stats().used_bytes == used
    model(tokens(1, 64), cache=twin)
    assert cache.stats().used_bytes == 2 * used
    del twin
    gc.collect()
    assert cache.stats().used_bytes == used


def test_copies_of_one_cache_answer_in_several_threads():
    reference, model = twins("llama")
    cache = PagedCache(model).prefill(model, tokens(1, 40))
    prompts, found = [torch.cat((tokens(1, 40), tokens(1, 3, seed=seed)), 1) for seed in (1, 2, 3)], {}

    def answer(number):
        found[number] = run(model, prompts[number], cache=copy.deepcopy(cache))

    threads = [threading.Thread(target=answer, args=(number,)) for number in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for number, prompt in enumerate(prompts):
        assert_same_run(found[number], run(reference, prompt))


def test_a_model_with_layers_on_disk(tmp_path):
    model = build("deepseek_v3")
    places = dict.fromkeys(["model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"], "cpu")
    accelerate.dispatch_model(model, {**places, "model.layers.1": "disk"}, offload_dir=tmp_path)
    assert_same_run(run(kvstore.patch(model), tokens(2, 9)), run(stock("deepseek_v3"), tokens(2, 9)))


def test_a_patched_model_can_be_saved_and_pickled(tmp_path):
    model, expected = kvstore.patch(build("llama")), run(stock("llama"), tokens(1, 9))
    model.save_pretrained(tmp_path)
    assert type(run(type(model).from_pretrained(tmp_path), tokens(1, 9)).cache) is DynamicCache
    found = run(pickle.loads(pickle.dumps(model)), tokens(1, 9))
    assert isinstance(found.cache, PagedCache)
    assert_same_run(found, expected)


@pytest.mark.parametrize("streaming", [None, kvstore.Streaming(4, 2)], ids=["plain", "streaming"])
def test_bookkeeping_ignores_the_default_device(streaming):
    model, inputs = patched("llama", streaming=streaming), left_padded([4, 9])
    expected = model(**inputs).logits
    with torch.device("meta"):
        found = model(**inputs).logits
    assert torch.equal(found, expected)


@pytest.mark.parametrize("name", ["_prefill", "_get_candidate_generator", "_prepare_position_ids_for_generation"])
def test_a_missing_hook_target_is_refused_by_name(name, monkeypatch):
    model = build("llama")
    monkeypatch.delattr(transformers.GenerationMixin, name)
    with pytest.raises(UnsupportedModelError, match=name):
        kvstore.patch(model)


@pytest.mark.parametrize("length", [18, 19, 21])
def test_generate_refuses_a_mask_that_fits_neither_the_new_tokens_nor_all(length):
    model = twins("llama")[1]
    cache = PagedCache(model).prefill(model, tokens(1, 19))
    with pytest.raises(ValueError, match=f"attention_mask has {length} slots"):
        run(model, tokens(1, 1), attention_mask=torch.ones(1, length, dtype=torch.long), cache=cache)
    assert cache.get_seq_length() == 19


@pytest.mark.parametrize("option", ["return_flash_attn_kwargs", "return_seq_idx"])
def test_texts_from_a_flattening_collator_are_refused(option):
    reference, model = twins("llama")
    collate = transformers.DataCollatorWithFlattening(**{option: True})
    with pytest.raises(UnsupportedModelError, match="packed into one row"):
        model(**collate([{"input_ids": [3, 4, 5]}, {"input_ids": [6, 7]}]))
    assert_close(model(**collate([{"input_ids": [3, 4, 5]}])).logits, reference(torch.tensor([[3, 4, 5]])).logits)


@torch.no_grad()
def test_a_layers_keys_read_as_a_stock_caches_and_refuse_to_be_edited():
    theirs, ours = (model(tokens(2, 20)).cache for model in twins("gemma2"))
    for own, other in zip(ours.layers, theirs.layers, strict=True):
        assert own.keys.shape == other.keys.shape
        assert_close((own.keys, own.values[1, :, -3:] * 2), (other.keys, other.values[1, :, -3:] * 2))
    values = ours.layers[1].values
    for edit in (
        lambda: values[:, :, :5].zero_(),
        lambda: values.__setitem__(0, 1.0),
        lambda: values.data.__imul__(2),
        lambda: torch.neg(values, out=values),
        lambda: values.unbind()[0].copy_(theirs.layers[1].values[1]),
        lambda: torch.nn.init.normal_(values),
        lambda: values.numpy().fill(0),
    ):
        with pytest.raises(ValueError, match=r"cannot be edited|read-only"):
            edit()
    assert not values.clone().zero_().any()


def test_threads_may_be_the_first_to_use_a_model_after_a_cast():
    model, start = patched("llama").to(torch.bfloat16), threading.Barrier(4)

    def answer(_):
        start.wait()
        return model.generate(tokens(1, 8), max_new_tokens=3).tolist()

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(answer, range(4))) == [model.generate(tokens(1, 8), max_new_tokens=3).tolist()] * 4
