"""Continuous batching gives each request what it gets alone."""

import pytest
import torch
import transformers

import kvstore
from kvstore import CacheFullError, UnsupportedModelError
from kvstore.hf import PagedCache, Scheduler, generate_batch
from tests.hf.models import DECODERS, LATER_HYBRIDS, assert_close, build, patched, run, stock, tokens, twins
from tests.hf.test_reuse import adapted, count_tokens

PROMPTS = [tokens(length, seed=length).tolist() for length in (40, 1, 75, 9, 31)]
STOPS = list(range(3, 12))
OPTIONS = [
    {"max_new_tokens": 40, "repetition_penalty": 1.3},
    {"max_new_tokens": 30, "do_sample": True, "top_k": 20, "temperature": 0.8, "seed": 5},
    {"max_new_tokens": 25, "num_beams": 3},
    {"max_new_tokens": 50, "eos_token_id": STOPS, "min_new_tokens": 4},
    {"max_new_tokens": 20, "num_beams": 2, "eos_token_id": STOPS, "length_penalty": 2.0},
]


def alone(model, prompt, seed=0, **options):
    torch.manual_seed(seed)
    return model.generate(torch.tensor([prompt]), **options)[0, len(prompt) :].tolist()


def drain(scheduler, results=None):
    results = {} if results is None else results
    while len(scheduler):
        for request, new, _ in scheduler.step():
            results.setdefault(request, []).extend(new)
    return [results[request] for request in sorted(results)]


@pytest.mark.parametrize("family", [name for name in DECODERS | LATER_HYBRIDS if name != "llama4_text"])
def test_generate_batch_gives_each_prompt_its_stock_tokens(family):
    reference, model = twins(family)
    limits = [3, 8, 1, 6, 5]
    expected = [alone(reference, prompt, max_new_tokens=limit) for prompt, limit in zip(PROMPTS, limits, strict=True)]
    assert generate_batch(model, PROMPTS, max_new_tokens=limits) == expected


@pytest.mark.parametrize("family", ["llama", "gemma2", "qwen3_5_text", "jamba"])
def test_mixed_requests_also_under_preemption(family):
    expected = [alone(stock(family), prompt, **options) for prompt, options in zip(PROMPTS, OPTIONS, strict=True)]
    expected[1] = generate_batch(twins(family)[1], PROMPTS[1:2], **OPTIONS[1])[0]  # its random numbers are its own
    for max_tokens in (None, 320):
        scheduler = Scheduler(patched(family, max_tokens=max_tokens), chunk_tokens=16)
        for prompt, options in zip(PROMPTS, OPTIONS, strict=True):
            scheduler.add(prompt, **options)
        assert drain(scheduler) == expected
        assert (scheduler.stats().preemptions > 0) == (max_tokens is not None)
        assert scheduler.stats().used_bytes == 0


@pytest.mark.parametrize(
    "options",
    [{}, {"early_stopping": True}, {"early_stopping": "never"}, {"length_penalty": -1.0}, {"do_sample": True}],
)
def test_beams_follow_generate(options):
    reference, model = twins("llama")
    options = {"num_beams": 3, "eos_token_id": STOPS[:5], "max_new_tokens": 15, "seed": 3, **options}
    assert generate_batch(model, PROMPTS, **options) == [alone(reference, prompt, **options) for prompt in PROMPTS]


def test_a_preempted_beam_search_resumes():
    scheduler = Scheduler(patched("llama", max_tokens=288), chunk_tokens=16)
    options = [{"max_new_tokens": 150}, {"max_new_tokens": 50, "num_beams": 3}]
    for prompt, own in zip(PROMPTS[::2], options, strict=False):
        scheduler.add(prompt, **own)
    assert drain(scheduler) == [alone(stock("llama"), p, **own) for p, own in zip(PROMPTS[::2], options, strict=False)]
    assert scheduler.stats().preemptions > 0


def test_a_long_prompt_is_read_in_chunks_beside_running_decodes():
    model = patched("llama")
    counts, scheduler = count_tokens(model), Scheduler(model, chunk_tokens=32)
    first = scheduler.add(PROMPTS[3], max_new_tokens=10)
    scheduler.step()
    second = scheduler.add(PROMPTS[2], max_new_tokens=1)
    news = [[(request, finished) for request, _, finished in scheduler.step()] for _ in range(3)]
    assert counts == [9, 33, 33, 12]
    assert news == [[(first, False)], [(first, False)], [(first, False), (second, True)]]
    scheduler.cancel(first)
    assert (len(scheduler), scheduler.step(), scheduler.stats().used_bytes) == (0, [], 0)
    with pytest.raises(KeyError, match="request 0"):
        scheduler.cancel(first)


@pytest.mark.parametrize("family", ["llama", "gemma2", "lfm2", "nemotron_h"])
def test_equal_prefixes_are_read_and_stored_once(family):
    reference, model = twins(family)
    prompts = [tokens(200).tolist() + tokens(3, seed=seed).tolist() for seed in (1, 2, 3)]
    scheduler = Scheduler(model, chunk_tokens=64)
    for prompt in prompts:
        scheduler.add(prompt, max_new_tokens=5)
    assert drain(scheduler) == [alone(reference, prompt, max_new_tokens=5) for prompt in prompts]
    assert (scheduler.stats().shared_tokens, scheduler.stats().read_tokens) == (2 * 192, 3 * 207 - 2 * 192)


def test_a_prefix_read_under_another_adapter_is_not_shared():
    reference, model = adapted(), kvstore.patch(adapted())
    scheduler = Scheduler(model)
    scheduler.add(PROMPTS[2], max_new_tokens=20)
    scheduler.step()
    for each in (reference, model):
        each.set_adapter("two")
    scheduler.add(PROMPTS[2], max_new_tokens=8)
    assert drain(scheduler)[1] == alone(reference, PROMPTS[2], max_new_tokens=8)
    assert scheduler.stats().shared_tokens == 0


def test_streamed_requests():
    model = patched("llama", streaming=kvstore.Streaming(12, 3))
    assert generate_batch(model, PROMPTS, 12) == [alone(model, prompt, max_new_tokens=12) for prompt in PROMPTS]


@pytest.mark.parametrize("family", ["llama", "falcon_h1"])
@pytest.mark.parametrize("place", ["forward", "processor"])
def test_an_interrupted_step_loses_nothing(place, family):
    calls = iter(range(1000))

    def interrupt(_, scores, *__, **___):
        if next(calls) == 7:
            raise KeyboardInterrupt
        return scores if place == "processor" else None

    scheduler = Scheduler(patched(family, on_attend=interrupt if place == "forward" else None))
    results, processors = {}, [lambda ids, scores: interrupt(ids, scores)] if place == "processor" else None
    for prompt in PROMPTS:
        scheduler.add(prompt, max_new_tokens=6, logits_processor=processors)
    with pytest.raises(KeyboardInterrupt):
        drain(scheduler, results)
    assert drain(scheduler, results) == [alone(stock(family), prompt, max_new_tokens=6) for prompt in PROMPTS]
    assert scheduler.stats().used_bytes == 0


def test_a_request_that_cannot_fit_is_named():
    scheduler = Scheduler(patched("llama", max_tokens=64))
    with pytest.raises(CacheFullError, match="75 tokens, but max_tokens is 64"):
        scheduler.add(PROMPTS[2], max_new_tokens=1)
    scheduler.add(PROMPTS[0], max_new_tokens=40)
    with pytest.raises(CacheFullError, match="request 0"):
        drain(scheduler)


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([], {"max_new_tokens": 1}, "empty"),
        ([[3]], {"max_new_tokens": 1}, "one list"),
        ([3], {}, "needs max_new_tokens"),
        ([3], {"max_new_tokens": 0}, "max_new_tokens"),
        ([3], {"max_new_tokens": 1, "temprature": 2.0}, "temprature"),
        ([3], {"max_new_tokens": 1, "prompt_lookup_num_tokens": 2}, "prompt_lookup_num_tokens"),
        ([3], {"max_new_tokens": 1, "top_logprobs": 98}, "top_logprobs is 98"),
    ],
)
def test_a_bad_request_is_refused_when_added(prompt, options, message):
    scheduler = Scheduler(twins("llama")[1])
    with pytest.raises(ValueError, match=message):
        scheduler.add(prompt, **options)
    assert len(scheduler) == 0


@pytest.mark.parametrize("family", ["t5", "llama4_text"])
def test_a_model_that_cannot_be_packed_is_refused(family):
    with pytest.raises(UnsupportedModelError, match=r"(?i)schedule"):
        generate_batch(twins(family)[1], PROMPTS, 2)


def test_lengths_may_come_as_a_tensor_or_in_a_generation_config():
    model, prompts = twins("llama")[1], [[3, 4], [5, 6, 7]]
    expected = generate_batch(model, prompts, [4, 3])
    assert generate_batch(model, prompts, torch.tensor([4, 3])) == expected
    config = transformers.GenerationConfig(max_length=6)
    assert generate_batch(model, prompts, generation_config=config) == expected


def refuse_at(length):
    def processor(ids, scores):
        if ids.shape[1] == length:
            raise ZeroDivisionError("no such luck")
        return scores

    return processor


def drain_with_errors(scheduler):
    results, errors = {}, []
    while len(scheduler):
        try:
            drain(scheduler, results)
        except Exception as error:
            errors.append(error)
    return results, errors


@pytest.mark.parametrize(
    ("prompt", "options", "error"),
    [
        ([4, 5], {"logits_processor": [refuse_at(4)]}, ZeroDivisionError),
        ([4, 5], {"logits_processor": [lambda _, scores: scores * torch.nan], "do_sample": True}, RuntimeError),
        ([4] * 62, {}, IndexError),  # outgrows the model's positions inside a shared pass
    ],
)
def test_a_requests_own_fault_ends_it_alone(prompt, options, error):
    model = kvstore.patch(build("gpt2", n_positions=64))
    scheduler = Scheduler(model)
    for own, more in ((PROMPTS[0], {}), (prompt, options), (PROMPTS[3], {})):
        scheduler.add(own, 8, **more)
    results, (raised,) = drain_with_errors(scheduler)
    assert isinstance(raised, error) and raised.request == 1 and str(raised).startswith("request 1: ")
    assert [results[0], results[2]] == [alone(model, own, max_new_tokens=8) for own in (PROMPTS[0], PROMPTS[3])]
    assert scheduler.stats().used_bytes == 0
    scheduler.cancel(1)


def test_a_fault_of_the_model_ends_no_request():
    model = patched("llama")
    scheduler = Scheduler(model)
    for prompt in PROMPTS:
        scheduler.add(prompt, 3)
    with model.lm_head.register_forward_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError, match=r"^division"):
        scheduler.step()
    assert drain(scheduler) == [alone(stock("llama"), prompt, max_new_tokens=3) for prompt in PROMPTS]


def test_generate_batch_finishes_the_other_prompts_before_it_raises():
    reference, model = twins("llama")
    with pytest.raises(ZeroDivisionError, match="request 1") as raised:
        generate_batch(model, PROMPTS[:3], 4, logits_processor=[refuse_at(2)])
    assert raised.value.results[::2] == [alone(reference, prompt, max_new_tokens=4) for prompt in PROMPTS[:3:2]]


def test_two_requests_that_raise_one_exception_each_get_their_number():
    scheduler, error, found = Scheduler(twins("llama")[1]), ZeroDivisionError("shared"), []

    def refuse(_ids, _scores):
        raise error

    for prompt in PROMPTS[:2]:
        scheduler.add(prompt, 2, logits_processor=[refuse])
    for _ in range(2):
        with pytest.raises(ZeroDivisionError) as raised:
            drain(scheduler) if len(scheduler) else scheduler.step()
        found.append((raised.value.request, str(raised.value)))
    assert sorted(found) == [(0, "request 0: shared"), (1, "request 1: shared")]


@pytest.mark.parametrize(
    "options",
    [{"bad_words_ids": [[500]]}, {"forced_eos_token_id": 500}, {"do_sample": True, "seed": "x"}, {"num_beams": 0}],
    ids=str,
)
def test_options_that_do_not_fit_the_model_are_refused_when_added(options):
    scheduler = Scheduler(twins("llama")[1])
    with pytest.raises(ValueError):
        scheduler.add([3, 4], 1, **options)
    assert len(scheduler) == 0


def test_a_prefix_outlives_the_request_that_read_it():
    reference, model = twins("llama")
    prompts = [tokens(1000).tolist() + tokens(2, seed=seed).tolist() for seed in range(1, 17)]
    scheduler = Scheduler(model, max_running=3)
    for prompt in prompts:
        scheduler.add(prompt, 1)
    assert drain(scheduler)[::5] == [alone(reference, prompt, max_new_tokens=1) for prompt in prompts[::5]]
    assert (scheduler.stats().read_tokens, scheduler.stats().used_bytes) == (1002 + 15 * 10, 0)


def test_late_requests_share_a_hybrids_prefix_from_the_second_on():
    reference, model = twins("lfm2")
    prompts, scheduler = [tokens(70).tolist() + tokens(3, seed=seed).tolist() for seed in (1, 2, 3)], Scheduler(model)
    results, shared = {}, []
    for prompt in prompts:
        scheduler.add(prompt, 12)
        for request, new, _ in scheduler.step() + scheduler.step():
            results.setdefault(request, []).extend(new)
        shared.append(scheduler.stats().shared_tokens)
    assert drain(scheduler, results) == [alone(reference, prompt, max_new_tokens=12) for prompt in prompts]
    assert shared == [0, 0, 64]


@pytest.mark.parametrize("origin", ["prefill", "padded", "an earlier patch"])
@pytest.mark.parametrize("family", ["llama", "gemma2", "qwen3_5_text"])
def test_requests_start_from_a_cache_and_leave_it_unchanged(family, origin):
    model, document, padding = patched(family), tokens(150).tolist(), [0] * 3 * (origin == "padded")
    mask = torch.tensor(padding + [1] * 150)
    cache = PagedCache(model).prefill(model, padding + document, attention_mask=mask)
    if origin == "an earlier patch":
        kvstore.patch(model, block_size=64)
    prompts = [document + PROMPTS[3], document + PROMPTS[4], document, document[:142] + PROMPTS[3], PROMPTS[0]]
    before, scheduler = cache.stats(), Scheduler(model)
    for prompt in prompts:
        scheduler.add(prompt, 5, cache=cache, num_beams=len(prompt) % 2 + 1)
    expected = [alone(stock(family), own, max_new_tokens=5, num_beams=len(own) % 2 + 1) for own in prompts]
    assert drain(scheduler) == expected
    assert scheduler.stats().shared_tokens == 150 + 150 + 149 + 142
    assert (cache.stats(), cache.token_ids) == (before, [document])
    assert alone(model, prompts[2], max_new_tokens=5, cache=cache) == expected[2]


def test_a_request_keeps_its_start_through_changes_to_the_cache_and_preemption():
    model, document = patched("lfm2", max_tokens=192), tokens(64).tolist()
    cache, scheduler = PagedCache(model).prefill(model, document), Scheduler(model)
    prompts = [[*document, token] for token in (3, 4)]
    for prompt in prompts:
        scheduler.add(prompt, 80, cache=cache)
    cache.prefill(model, PROMPTS[0])
    assert drain(scheduler) == [alone(stock("lfm2"), prompt, max_new_tokens=80) for prompt in prompts]
    assert (scheduler.stats().preemptions, scheduler.stats().shared_tokens) == (1, 3 * 64)


def test_a_cache_from_other_weights_is_not_used():
    reference, model = adapted(), kvstore.patch(adapted())
    cache, scheduler = PagedCache(model).prefill(model, PROMPTS[2]), Scheduler(model)
    scheduler.add(PROMPTS[2], 5, cache=cache)
    for each in (reference, model):
        each.set_adapter("two")
    scheduler.add(PROMPTS[2], 5, cache=cache)
    assert drain(scheduler) == [alone(reference, PROMPTS[2], max_new_tokens=5)] * 2


def test_a_cache_that_cannot_start_a_request_is_refused():
    model, other = twins("llama")[1], twins("qwen3")[1]
    for cache, error, message in (
        (transformers.DynamicCache(), TypeError, "must be a PagedCache"),
        (PagedCache(model).prefill(model, tokens(2, 5)), ValueError, "has 2 rows"),
        (PagedCache(other), ValueError, "another model"),
    ):
        with pytest.raises(error, match=message):
            generate_batch(model, PROMPTS, 1, cache=cache)


@pytest.mark.parametrize("options", OPTIONS, ids=range(len(OPTIONS)))
def test_logprobs_are_the_models_own_before_any_processor(options):
    reference, model = twins("llama")
    answers = generate_batch(model, PROMPTS[:2], top_logprobs=3, **options)
    assert answers == generate_batch(model, PROMPTS[:2], **options)
    for prompt, answer in zip(PROMPTS, answers, strict=False):
        expected = reference(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
        assert_close(torch.tensor(answer.logprobs), expected[range(len(answer)), answer])
        assert [list(top) for top in answer.top_logprobs] == expected.topk(3).indices.tolist()
        assert_close(torch.tensor([list(top.values()) for top in answer.top_logprobs]), expected.topk(3).values)


def test_logprobs_come_only_on_request():
    reference, model = twins("llama")
    scheduler = Scheduler(model)
    for wanted in (True, False):
        scheduler.add(PROMPTS[3], 1, logprobs=wanted)
    (_, first, _), (_, second, _) = scheduler.step()
    assert_close(
        torch.tensor(first.logprobs), run(reference, torch.tensor(PROMPTS[3:4])).logits[0].log_softmax(-1).amax(-1)
    )
    assert (first.top_logprobs, second.logprobs, second.top_logprobs) == ([{}], [], [])
