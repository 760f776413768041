"""One sampler for all requests: each gets the distribution that `generate` would draw from, by its own seed."""

import math
import threading
import time
from collections import Counter

import numpy as np
import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

import kvstore
from kvstore.engine.sampler import Sample, Sampler, Sampling
from kvstore.engine.tokens import Tokens
from kvstore.hf import PagedCache, Scheduler, generate_batch
from tests.hf.models import VOCABULARY, assert_close, build, patched, stock, tokens, twins
from tests.hf.test_scheduler import PROMPTS, STOPS, alone, drain


def drawn(scores, samplings):
    samples, sampler = [Sample([0], own, scores.shape[1]) for own in samplings], Sampler(scores.shape[1])
    tensors = {name: torch.from_numpy(np.ascontiguousarray(x)) for name, x in sampler.prepare(samples).items()}
    return sampler.choose(samples, scores.expand(len(samples), -1).clone(), tensors)[0]


WARPERS = {
    "temperature": transformers.TemperatureLogitsWarper,
    "top_k": transformers.TopKLogitsWarper,
    "top_p": transformers.TopPLogitsWarper,
    "min_p": transformers.MinPLogitsWarper,
}


@pytest.mark.parametrize(
    "options",
    [{}, {"top_k": 7}, {"top_k": 900}, {"top_p": 0.8}, {"top_p": 0.0}, {"top_k": 12, "top_p": 0.7}, {"min_p": 0.1}],
    ids=str,
)
def test_tokens_are_drawn_from_the_distribution_that_transformers_warpers_leave(options):
    options, draws = {"temperature": 0.7, **options}, 8000
    scores = expected = 2 * torch.randn(1, 300, generator=torch.Generator().manual_seed(0))
    for name, value in options.items():
        expected = WARPERS[name](value)(None, expected)
    shares = expected.softmax(1)[0]
    counts = drawn(scores, [Sampling(9, seed=seed, **options) for seed in range(draws)]).bincount(minlength=300)
    assert not counts[shares == 0].any() and counts[shares > 20 / draws].all()
    assert ((counts - draws * shares).abs() <= 4.5 * (draws * shares * (1 - shares)).sqrt() + 2).all()


def test_ties_with_the_last_of_top_k_stay():
    scores = torch.tensor([[3.0, 2, 2, 2, 1, 0] + [-1] * 50])
    assert set(drawn(scores, [Sampling(9, temperature=5, top_k=3, seed=n) for n in range(200)]).tolist()) == {
        0,
        1,
        2,
        3,
    }


SAMPLED = [
    {"top_k": 0},
    {"top_k": 0, "top_p": 0.6, "temperature": 1.5},
    {"top_k": 5, "repetition_penalty": 1.5},
    {"top_k": 40, "min_p": 0.05, "frequency_penalty": 1.0},
    {"typical_p": 0.5},
]


@pytest.mark.parametrize("family", ["llama", "lfm2"])
def test_a_sample_depends_on_its_seed_and_on_no_other_request(family):
    requests = [(own, {"do_sample": True, "seed": n, **SAMPLED[n]}) for n, own in enumerate(PROMPTS)]
    model, scheduler = twins(family)[1], Scheduler(patched(family, max_tokens=224), chunk_tokens=16)
    expected = [generate_batch(model, [prompt], 70, **options)[0] for prompt, options in requests]
    for prompt, options in requests:
        scheduler.add(prompt, 70, **options)
    assert drain(scheduler) == expected
    assert scheduler.stats().preemptions
    assert generate_batch(model, PROMPTS[:1], 70, do_sample=True, top_k=0, seed=9)[0] != expected[0]
    assert len(set(expected[0])) > 15


def test_without_a_seed_torchs_own_decides():
    answers = []
    for seed in (0, 0, 1):
        torch.manual_seed(seed)
        answers.append(generate_batch(twins("llama")[1], PROMPTS[:1] * 2, 20, do_sample=True))
    assert answers[0] == answers[1] != answers[2] and answers[0][0] != answers[0][1]


def test_presence_and_frequency_count_the_answer_alone_and_a_bias_is_added():
    reference, model = twins("llama")

    def expected(prompt, presence, frequency, bias):
        def penalize(ids, scores):
            counts = ids[0, len(prompt) :].bincount(minlength=VOCABULARY)
            return scores - presence * (counts > 0) - frequency * counts + bias * (torch.arange(VOCABULARY) == 5)

        return alone(reference, prompt, max_new_tokens=40, logits_processor=[penalize], repetition_penalty=1.1)

    scheduler, cases = Scheduler(model, chunk_tokens=16), [(0.7, 0, 0), (0, 0.4, 0), (-1, 0.3, 0), (0, 0, 2), (0, 1, 9)]
    for prompt, (presence, frequency, bias) in zip(PROMPTS, cases, strict=True):
        own = {"presence_penalty": presence, "frequency_penalty": frequency, "logit_bias": {5: bias}}
        scheduler.add(prompt, 40, repetition_penalty=1.1, **own)
    assert drain(scheduler) == [expected(prompt, *case) for prompt, case in zip(PROMPTS, cases, strict=True)]


@pytest.mark.parametrize(
    "options",
    [
        {"no_repeat_ngram_size": 1, "repetition_penalty": 1.4},
        {"sequence_bias": [[[9], 3.0]], "repetition_penalty": 3.0},
        {"suppress_tokens": [9, 47], "forced_eos_token_id": 4, "eos_token_id": 4, "min_new_tokens": 30},
        {"min_length": 60, "min_new_tokens": 1, "eos_token_id": STOPS},
        {"min_length": 48, "eos_token_id": STOPS},
        {"stopping_criteria": [lambda ids, _: ids[:, -1] > 70]},
    ],
    ids=lambda options: ", ".join(options),
)
def test_other_options_act_as_in_generate(options):
    reference, model = twins("llama")
    expected = [alone(reference, prompt, max_new_tokens=20, **options) for prompt in PROMPTS]
    assert generate_batch(model, PROMPTS, 20, **options) == expected


def test_max_time_counts_from_the_start_and_not_from_the_queue(monkeypatch):
    now, scheduler = [0.0], Scheduler(twins("llama")[1])
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    scheduler.add(PROMPTS[0], 20, max_time=2.5)
    scheduler.add(PROMPTS[0], 20, max_time=2.5, num_beams=2)
    now[0], counts = 100.0, Counter()
    while scheduler:
        counts.update({request: len(new) for request, new, _ in scheduler.step()})
        now[0] += 1
    assert counts[0] == 4 and counts[1] in (4, 5)  # the second waits a step for the first's block


def test_several_sequences_have_consecutive_numbers_and_share_their_prompt():
    (reference, model), prompt = twins("llama"), tokens(100).tolist()
    scheduler = Scheduler(model)
    assert [scheduler.add(prompt, 12, do_sample=True, seed=3, num_return_sequences=3) for _ in range(2)] == [0, 3]
    answers = drain(scheduler)
    assert answers[:3] == answers[3:] and len(set(map(tuple, answers))) == 3
    assert answers[0] == generate_batch(model, [prompt], 12, do_sample=True, seed=3)[0]
    assert scheduler.stats().shared_tokens == 5 * 96
    options = {"max_new_tokens": 8, "num_beams": 3, "num_return_sequences": 2}
    assert (
        generate_batch(model, [prompt], **options)
        == reference.generate(torch.tensor([prompt]), **options)[:, 100:].tolist()
    )


@pytest.mark.parametrize("family", ["llama", "gemma2", "lfm2"])
@pytest.mark.parametrize(("first", "new"), [(0, 0), (1, 2), (70, 0), (99, 2), (100, 1)])
def test_a_prompts_log_probabilities_whatever_was_cached(family, first, new):
    model, prompt = patched(family, prefix_cache=kvstore.PrefixCache(1e8)), tokens(100).tolist()
    generate_batch(model, [prompt], 1)
    expected = stock(family)(torch.tensor([prompt])).logits[0, :-1].log_softmax(-1)[max(first - 1, 0) :]
    for cache in (None, PagedCache(model).prefill(model, prompt)):
        scheduler, answers = Scheduler(model, chunk_tokens=32), [Tokens() for _ in range(2)]
        scheduler.add(PROMPTS[0], 3, top_logprobs=5)
        scheduler.add(prompt, new, prompt_logprobs=first, top_logprobs=2, cache=cache)
        while scheduler:
            for request, own, _ in scheduler.step():
                answers[request].join(own)
        found, best = answers[1].prompt_logprobs, answers[1].prompt_top_logprobs
        assert (len(answers[1]), len(found), answers[0].prompt_logprobs) == (new, 100 - first, [])
        assert first or math.isnan(found.pop(0)) and best.pop(0) == {}  # noqa: RUF021
        assert_close(torch.tensor(found), expected[range(len(found)), prompt[max(first, 1) :]])
        assert [list(own) for own in best] == expected.topk(2).indices.tolist()
        assert family == "lfm2" or answers[1].cached_tokens == max(first - 1, 0)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"use_mtp": True}, ValueError, "use_mtp"),
        ({"logit_bias": {97: 1}}, ValueError, "logit_bias is 97"),
        ({"logit_bias": {3: math.nan}}, ValueError, "finite"),
        ({"logit_bias": [3]}, TypeError, "logit_bias"),
        ({"presence_penalty": 1, "num_beams": 2}, ValueError, "beam search"),
        ({"do_sample": True, "temperature": 0.0}, ValueError, "temperature"),
        ({"num_return_sequences": 2}, ValueError, "num_return_sequences"),
        ({"prompt_logprobs": 3}, ValueError, "prompt_logprobs is 3"),
        ({"cache_salt": 3}, TypeError, "cache_salt"),
    ],
)
def test_bad_options_are_named(options, error, message):
    with pytest.raises(error, match=message):
        Scheduler(twins("llama")[1]).add([3, 4], 1, **options)


class Operators(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.count += 1
        return operator(*args, **kwargs or {})


def test_a_decode_step_has_as_many_operators_for_many_requests_as_for_few():
    counts = []
    for requests in (8, 256):
        scheduler = Scheduler(twins("llama")[1], chunk_tokens=4096)
        for n in range(requests):
            own = {"top_k": 20 * (n % 2), "top_p": 0.9, "temperature": 0.5 + n / 100, "repetition_penalty": 1.1}
            scheduler.add(tokens(5, seed=n), 9, do_sample=True, seed=n, **own)
        scheduler.step()
        with Operators() as operators:
            assert len(scheduler.step()) == requests
        counts.append(operators.count)
    assert counts[0] == counts[1]


def test_decodes_short_chunks_and_prompts_are_attended_apart(monkeypatch):
    scheduler, steps, attend = Scheduler(patched("llama")), [], kvstore.blocks.pool.Pool.attend
    prompts = [tokens(length, seed=length).tolist() for length in (5, 6, 300, 20, 30)]
    for prompt in prompts[:2]:
        scheduler.add(prompt, 4)
    results = {request: new for request, new, _ in scheduler.step()}
    for prompt in prompts[2:]:
        scheduler.add(prompt, 4)

    def spy(pool, layer, step, *rest):
        steps.append(step.cu_seqlens_q.diff().tolist())
        return attend(pool, layer, step, *rest)

    monkeypatch.setattr(kvstore.blocks.pool.Pool, "attend", spy)
    assert drain(scheduler, results) == [alone(stock("llama"), prompt, max_new_tokens=4) for prompt in prompts]
    assert steps == [[1, 1], [20, 30], [300]] * 2


@pytest.mark.parametrize(("length", "steps"), [(16, 1), (32, 2)])
def test_a_short_request_starts_at_once_behind_a_long_one_which_does_not_starve(length, steps):
    scheduler, waits = Scheduler(twins("llama")[1], chunk_tokens=32), []
    scheduler.add(tokens(640), 1)
    while True:
        short, finished = scheduler.add(tokens(length, seed=len(waits) + 1), 1), []
        waits.append(0)
        while short not in finished:
            finished += [request for request, _, _ in scheduler.step()]
            waits[-1] += 1
        if 0 in finished:
            break
    assert max(waits[:-2]) == steps and sum(waits) <= 2 * 20 + 2


def test_other_threads_add_cancel_and_ask_without_waiting_for_a_step():
    model, inside, leave = twins("llama")[1], threading.Event(), threading.Event()

    def pause(ids, scores):
        inside.set()
        assert leave.wait(60)
        return scores

    scheduler, results = Scheduler(model), {}
    scheduler.add(PROMPTS[0], 3, logits_processor=[pause])
    cancelled = scheduler.add(PROMPTS[1], 3)
    stepper = threading.Thread(target=drain, args=(scheduler, results))
    stepper.start()
    assert inside.wait(60)
    scheduler.add(PROMPTS[2], 3)
    scheduler.cancel(cancelled)
    scheduler.cancel(scheduler.add(PROMPTS[3], 3))
    assert scheduler.stats().used_bytes > 0 and len(scheduler) == 2
    leave.set()
    stepper.join()
    assert results == {n: alone(stock("llama"), PROMPTS[n], max_new_tokens=3) for n in (0, 2)}
    assert scheduler.stats().used_bytes == 0


def test_a_penalty_goes_by_the_width_of_the_logits_and_not_by_the_config():
    reference = build("llama")
    reference.lm_head = torch.nn.Linear(32, 128, bias=False).requires_grad_(False)
    reference.lm_head.weight[VOCABULARY:] = 0
    expected = [alone(reference, prompt, max_new_tokens=20, repetition_penalty=2.0) for prompt in PROMPTS]
    assert generate_batch(kvstore.patch(reference), PROMPTS, 20, repetition_penalty=2.0) == expected


def test_a_request_that_is_cancelled_in_its_last_step_holds_up_none_that_share_its_prompt():
    scheduler, prompt = Scheduler(twins("llama")[1], max_running=1), tokens(70).tolist()
    scheduler.add(prompt, 1, logits_processor=[lambda _, scores: scheduler.cancel(0) or scores])
    scheduler.add(prompt, 2)
    assert drain(scheduler) == [alone(stock("llama"), prompt, max_new_tokens=2)]


def test_neither_a_neighbours_stop_token_nor_the_grad_mode_changes_a_request():
    scheduler, options = Scheduler(twins("llama")[1]), {"repetition_penalty": 1.01, "logit_bias": {96: 50}}
    scheduler.add(PROMPTS[1], 4, **options)
    scheduler.add(PROMPTS[3], 4, eos_token_id=-1, min_new_tokens=4)
    with torch.inference_mode():
        results = {request: new for request, new, _ in scheduler.step()}
    assert drain(scheduler, results)[0] == [96] * 4


@torch.no_grad()
def test_a_prompt_is_scored_by_one_model():
    model, prompt, other = patched("llama"), tokens(100), build("llama", seed=1)
    (scheduler := Scheduler(model, chunk_tokens=64)).add(prompt, 0, prompt_logprobs=1)
    assert scheduler.step() == []
    model.load_state_dict(other.state_dict())
    ((_, found, _),) = scheduler.step() + scheduler.step()
    assert_close(
        torch.tensor(found.prompt_logprobs), other(prompt[None]).logits[0].log_softmax(1)[range(99), prompt[1:]]
    )
