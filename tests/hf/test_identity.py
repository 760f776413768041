"""Keys are reused only by the model that computed them, by every route."""

import copy

import peft
import pytest
import torch
from peft.helpers import rescale_adapter_scale

import kvstore
from kvstore.hf import PagedCache, Scheduler, generate_batch
from tests.hf.models import assert_close, assert_same_run, build, count_tokens, left_padded, patched, run, tokens
from tests.hf.test_scheduler import alone, drain

TEXT = tokens(1, 80)
DYNAMIC = {"max_position_embeddings": 32, "rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}}


def lora(seed, *targets, **settings):
    torch.manual_seed(seed)
    targets = list(targets or ("q_proj", "v_proj"))
    return peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False, **settings)


def with_adapter(model):
    return peft.get_peft_model(model, lora(1)).eval()


def with_second_adapter(model):
    model = peft.get_peft_model(model, lora(1, "q_proj"))
    model.add_adapter("second", lora(2, "v_proj"))
    model.set_adapter("second")
    return model.eval()


def quantize_with_torchao(model):
    quantization = pytest.importorskip("torchao.quantization")
    quantization.quantize_(model, quantization.Int8WeightOnlyConfig())


def quantize_dynamically(model):
    torch.ao.quantization.quantize_dynamic(model, {torch.nn.Linear}, inplace=True)


def projection(model):
    return model.model.layers[0].self_attn.v_proj


def optimizer_step(model):
    projection(model).weight.grad = torch.ones_like(projection(model).weight)
    torch.optim.SGD(model.parameters(), lr=0.1).step()


def load_other_weights(model):
    model.load_state_dict(build("llama", seed=1).state_dict())


def write_one_value(model):
    projection(model).weight[3, 5] += 1


def flip_signs(model):
    """An even number of flips, outside the first column, leaves a plain sum of the words and a sample as they were."""
    model.model.layers[0].mlp.up_proj.weight[:, 1:16:2].neg_()


def with_tuned_norms(model):
    model = peft.get_peft_model(model, peft.LNTuningConfig(target_modules=["input_layernorm"])).eval()
    for name, weight in model.named_parameters():
        weight.data.mul_(2 if "ln_tuning" in name else 1)
    return model


def rescale(model):
    model.open_context = rescale_adapter_scale(model, 0.2)
    model.open_context.__enter__()


def repack(model):
    weight = projection(model).weight()
    projection(model).set_weight_bias(
        torch.quantize_per_tensor(-weight.dequantize(), weight.q_scale(), 0, weight.dtype), None
    )


# What is done before the cache is filled, and what after. Each returns the model, or None for the same one.
CHANGES = {
    "load_state_dict": (None, load_other_weights),
    "an optimizer step": (None, optimizer_step),
    "one value": (None, write_one_value),
    "signs": (None, flip_signs),
    "norms disabled": (with_tuned_norms, lambda model: model.base_model.disable_adapter_layers()),
    "through .data": (None, lambda model: projection(model).weight.data.neg_() is None or None),
    "frequencies": (None, lambda model: model.model.rotary_emb.inv_freq.mul_(0.5) is None or None),
    "dtype": (lambda model: model.half(), lambda model: model.float()),
    "adapter added": (None, with_adapter),
    "adapter merged": (None, lambda model: with_adapter(model).merge_and_unload()),
    "adapter unloaded": (with_adapter, lambda model: model.unload()),
    "adapter swapped": (with_adapter, lambda model: peft.get_peft_model(model.unload(), lora(2)).eval()),
    "adapter switched": (with_second_adapter, lambda model: model.set_adapter("default")),
    "adapter rescaled": (with_second_adapter, rescale),
    "torchao": (None, quantize_with_torchao),
    "dynamic quantization": (None, quantize_dynamically),
    "packed weights": (quantize_dynamically, repack),
}


def applied(change, model):
    return (change and change(model)) or model


@pytest.fixture(params=CHANGES)
def change(request):
    """A patched model, and a function that changes it and returns it."""
    before, after = CHANGES[request.param]
    model = applied(before, patched("llama"))
    with torch.no_grad():
        yield model, lambda: applied(after, model)


def test_generate_reads_a_changed_models_prompt_again(change):
    model, apply = change
    cache = PagedCache(model).prefill(model, TEXT[:, :70])
    model = apply()
    assert_same_run(run(model, TEXT, cache=cache), run(model, TEXT))


@pytest.mark.parametrize("count", [1, 10])
def test_a_plain_pass_reads_a_changed_models_tokens_again(change, count):
    model, apply = change
    cache = model(TEXT[:, :70]).cache
    model = apply()
    expected = model(TEXT[:, 70 : 70 + count], cache=model(TEXT[:, :70]).cache).logits
    assert_close(model(TEXT[:, 70 : 70 + count], cache=cache).logits, expected)
    assert cache.token_ids == TEXT[:, : 70 + count].tolist()


def test_a_running_request_goes_on_as_the_changed_model_would(change):
    model, apply = change
    scheduler, prompt = Scheduler(model), TEXT[0].tolist()
    scheduler.add(prompt, 6)
    ((_, first, _),) = scheduler.step()
    model = apply()
    assert drain(scheduler) == generate_batch(model, [prompt + first], 5)


def test_a_file_loads_only_into_the_model_that_computed_its_keys(change, tmp_path, request):
    model, apply = change
    cache = PagedCache(model).prefill(model, TEXT)
    model = apply()
    cache.save(tmp_path / "old")
    if "frequencies" not in request.node.name:  # they are made from the config, and differ in the last bit by device
        with pytest.raises(ValueError, match=r"weights|adapters|dtype"):
            PagedCache.load(tmp_path / "old", model)
    PagedCache(model).prefill(model, TEXT[:, :70]).save(tmp_path / "new")
    counts = count_tokens(model)
    run(model, TEXT, cache=PagedCache.load(tmp_path / "new", model))
    assert counts[0] == 10


@torch.no_grad()
def test_a_change_that_is_taken_back_costs_nothing():
    model = with_adapter(patched("llama"))
    counts, cache = count_tokens(model), PagedCache(model).prefill(model, TEXT[:, :70])
    with model.disable_adapter():
        model(TEXT)
    model.load_state_dict(copy.deepcopy(model.state_dict()))
    counts.clear()
    run(model, TEXT, cache=cache)
    assert counts[0] == 10


@pytest.mark.parametrize("by_generate", [False, True])
@torch.no_grad()
def test_padded_rows_are_read_again_at_the_positions_that_they_had(by_generate):
    model, inputs = patched("gpt2"), left_padded([9, 4])

    def filled():
        return PagedCache(model).prefill(model, **inputs) if by_generate else model(**inputs).cache

    cache = filled()
    model.load_state_dict(build("gpt2", seed=1).state_dict())
    more = {
        "input_ids": tokens(2, 1),
        "attention_mask": torch.nn.functional.pad(inputs["attention_mask"], (0, 1), value=1),
    }
    assert_close(model(**more, cache=cache).logits, model(**more, cache=filled()).logits)


@torch.no_grad()
def test_stale_keys_without_ids_raise_and_stay():
    model = patched("llama")
    cache = model(inputs_embeds=torch.randn(1, 5, 32)).cache
    load_other_weights(model)
    with pytest.raises(ValueError, match="weights changed"):
        model(TEXT[:, :1], cache=cache)
    assert cache.get_seq_length() == 5


@pytest.mark.parametrize("back_within", [False, True])
def test_weights_that_change_during_generate_leave_keys_that_match_no_model(back_within):
    model = patched("llama")
    original = copy.deepcopy(model.state_dict())

    def change(ids, scores):
        if ids.shape[1] == 12:
            load_other_weights(model)
        if ids.shape[1] == 14 and back_within:
            model.load_state_dict(original)
        return scores

    turn = run(model, TEXT[:, :10], logits_processor=[change])
    model.load_state_dict(original)
    assert_same_run(run(model, turn.sequences, cache=turn.cache), run(model, turn.sequences))


@torch.no_grad()
def test_a_small_write_through_data_is_found_before_saving(tmp_path):
    model = patched("llama")
    cache = model(TEXT).cache
    projection(model).weight.data[0, 0] += 1
    with pytest.raises(ValueError, match=r"\.data"):
        cache.save(tmp_path / "saved")


# The same values in another layout. What lies in the gaps is no part of the weight, and is never written.
LAYOUTS = {
    "contiguous": torch.clone,
    "transposed": lambda weight: weight.T.contiguous().T,
    "the first columns": lambda weight: torch.nn.functional.pad(weight, (0, 999))[:, : weight.shape[1]],
    "every 100th value": lambda weight: torch.nn.functional.pad(weight[..., None], (0, 99))[..., 0],
    "one row for all": lambda weight: weight[:1].clone().expand_as(weight),
}


def negate(weight):
    (weight.data if weight.stride(0) else weight.data[0]).neg_()


def replace_one_value(weight):
    """Other memory in the same layout, which differs only where no sample is taken."""
    storage = weight.untyped_storage().clone()
    weight.data = weight.new_empty(0).set_(storage, 0, weight.shape, weight.stride())
    weight.data[0, 0] += 1


def transpose(weight):
    weight.data = weight.data.T


@pytest.mark.parametrize("write", [negate, replace_one_value, transpose])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("device", ["cpu", *["cuda"] * torch.cuda.is_available()])
@torch.no_grad()
def test_a_write_through_data_is_seen_in_any_layout(device, layout, write):
    model, text = patched("llama").to(device), TEXT.to(device)
    weight = projection(model).weight
    weight.data = LAYOUTS[layout](weight.data)
    cache = PagedCache(model).prefill(model, text[:, :70])
    write(weight)
    assert_same_run(run(model, text, cache=cache), run(model, text))


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr], ids=str)
@torch.no_grad()
def test_a_write_through_data_is_seen_in_a_sparse_weight(layout):
    model = patched("llama")
    weight = projection(model).weight = torch.nn.Parameter(projection(model).weight.to_sparse(layout=layout))
    cache = PagedCache(model).prefill(model, TEXT[:, :70])
    weight.data.values().neg_()
    assert_same_run(run(model, TEXT, cache=cache), run(model, TEXT))


def test_an_empty_cache_follows_the_model_to_another_dtype():
    model = patched("llama").bfloat16()
    cache = PagedCache(model)
    model.float()
    assert_same_run(run(model, TEXT, cache=cache), run(model, TEXT))
    assert cache.runner.store.caches[0].formats == ("f32", "f32")


@pytest.mark.parametrize("cached", [20, 60])
@torch.no_grad()
def test_keys_under_dynamic_scaling_serve_only_their_own_length(cached, tmp_path):
    def filled():
        model = kvstore.patch(build("llama", **DYNAMIC))
        PagedCache(model).prefill(model, TEXT[:, :cached]).save(tmp_path / "saved")
        return model, PagedCache.load(tmp_path / "saved", model)

    model, cache = filled()
    assert_same_run(run(model, TEXT, cache=cache), run(build("llama", **DYNAMIC), TEXT))
    model, cache = filled()
    assert_close(model(TEXT[:, cached:], cache=cache).logits, build("llama", **DYNAMIC)(TEXT).logits[:, cached:])


def test_a_prompt_under_dynamic_scaling_is_reused_at_its_own_length():
    model = kvstore.patch(build("llama", **DYNAMIC))
    cache, counts = PagedCache(model).prefill(model, TEXT), count_tokens(model)
    assert_same_run(run(model, TEXT, cache=cache), run(build("llama", **DYNAMIC), TEXT))
    assert counts[0] == 1


def test_an_activated_lora_generates_as_stock_and_is_not_scheduled():
    settings = {"alora_invocation_tokens": [5, 6], "task_type": "CAUSAL_LM"}
    reference, model = (peft.get_peft_model(build("llama"), lora(1, **settings)).eval() for _ in range(2))
    prompt = [*TEXT[0, :10].tolist(), 5, 6, *TEXT[0, 10:30].tolist()]
    cache = PagedCache(kvstore.patch(model)).prefill(model, prompt[:20])
    inputs = {"input_ids": torch.tensor([prompt])}
    assert_same_run(run(model, **inputs, cache=cache), run(reference, **inputs))
    with pytest.raises(kvstore.UnsupportedModelError, match="activated LoRA"):
        generate_batch(model, [prompt], 6)
    with model.disable_adapter():
        assert generate_batch(model, [prompt], 6) == [alone(build("llama"), prompt, max_new_tokens=6)]


@torch.no_grad()
def test_an_activated_lora_is_not_cut_into_chunks():
    text = tokens(1, 700)
    settings = {"alora_invocation_tokens": text[0, 650:654].tolist(), "task_type": "CAUSAL_LM"}
    reference, model = (peft.get_peft_model(build("llama"), lora(1, **settings)).eval() for _ in range(2))
    kvstore.patch(model, streaming=kvstore.Streaming(1020))
    assert_close(model(input_ids=text).logits[:, -1], reference(input_ids=text).logits[:, -1])


@torch.no_grad()
def test_each_row_keeps_the_adapter_that_was_named_for_it():
    reference, model = with_second_adapter(build("llama")), with_second_adapter(patched("llama"))
    cache = model(TEXT[:, :9].repeat(2, 1), adapter_names=["second", "default"]).cache
    cache.batch_select_indices(torch.tensor([1]))
    with pytest.raises(ValueError, match="adapters changed"):
        model(TEXT[:, 9:10], cache=cache, adapter_names=["second"])
    expected = reference(TEXT[:, :10], adapter_names=["default"]).logits[:, 9:]
    assert_close(model(TEXT[:, 9:10], cache=cache, adapter_names=["default"]).logits, expected)


@torch.inference_mode()
def test_a_model_that_was_made_in_inference_mode_is_watched_too():
    model = kvstore.patch(build("llama"))
    cache = PagedCache(model).prefill(model, TEXT[:, :70])
    write_one_value(model)
    assert_same_run(run(model, TEXT, cache=cache), run(model, TEXT))


def test_prefill_refuses_virtual_tokens():
    model = peft.get_peft_model(patched("llama"), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4))
    with pytest.raises(kvstore.UnsupportedModelError, match="virtual tokens"):
        PagedCache(model).prefill(model, TEXT)


@pytest.mark.parametrize("rows", [1, 7, 300])
def test_the_cpu_sums_a_weights_words_as_any_other_device_does(rows):
    words = torch.randint(-(2**31), 2**31, (rows, 1021), dtype=torch.int32)
    expected = torch.cat([words.sum(dim, dtype=torch.int32) for dim in (0, 1)])
    assert kvstore._C.word_sums(words.numpy(), 2) == expected.numpy().tobytes()
