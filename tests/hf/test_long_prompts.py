"""A patched model's long prompts: in chunks, and under `prefill_mass`."""

import copy

import pytest
import torch

import kvstore
from kvstore import Sparse
from kvstore.hf import PagedCache, Scheduler
from kvstore.hf.step import inputs
from tests.hf.models import assert_close, assert_same_run, build, count_tokens, left_padded, patched, run, stock, tokens
from tests.hf.test_scheduler import alone, drain

SPARSE = Sparse(1.0, dense_layers=0, prefill_mass=0.6)  # of two layers, only the first one's choice reaches the logits
PROMPT = tokens(1, 1500)


@pytest.fixture
def short_passes(monkeypatch):
    monkeypatch.setattr(inputs, "MOST_PASS_SLOTS", 100)


@pytest.fixture(scope="module")
def model():
    return patched("llama", sparse=SPARSE)


@pytest.fixture(scope="module")
def expected(model):
    return run(model, PROMPT)


def test_generate_reads_a_long_prompt_in_passes_but_a_plain_call_is_one():
    model = patched("llama")
    counts = count_tokens(model)
    run(model, tokens(1, 5000), max_new_tokens=1)
    with torch.no_grad():
        model(tokens(1, 2100), logits_to_keep=1)
        model(tokens(1, 2100))
    assert counts == [2048, 2048, 904, 2048, 52, 2100]


@pytest.mark.parametrize("family", ["llama", "gemma2", "deepseek_v3", "lfm2", "qwen3_next", "jamba", "falcon_h1"])
def test_passes_change_nothing(short_passes, family):
    prompts = left_padded([250, 90, 170])
    assert_same_run(run(patched(family), **prompts), run(stock(family), **prompts))


@pytest.mark.parametrize("kind", ["dynamic", "longrope"])
def test_every_pass_has_the_frequencies_of_the_whole_prompt(short_passes, kind):
    factors = {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8, "original_max_position_embeddings": 150}
    rope = {"rope_type": kind, "rope_theta": 100.0, "factor": 2.0, **(factors if kind == "longrope" else {})}
    reference = build("llama", rope_parameters=rope, max_position_embeddings=150 if kind == "dynamic" else 300)
    model = kvstore.patch(copy.deepcopy(reference))
    counts = count_tokens(model)
    assert_same_run(run(model, tokens(1, 250)), run(reference, tokens(1, 250)))
    assert counts[:3] == [100, 100, 50]


def test_the_prompt_is_sparse_and_decoding_is_dense(expected):
    assert (expected.logits[0] - run(stock("llama"), PROMPT).logits[0]).abs().max() > 1e-3
    stats = expected.cache.stats()
    assert stats.read_share == 1.0 and 0.7 < stats.prompt_read_share < 0.95


def test_only_whole_tiles_before_the_last_128_tokens_are_sparse():
    counts = []

    def count(cache, layer, step, q, **options):
        counts.append((cache.select(layer, step, q, **options)[:, 0] >= 0).sum(1))

    run(
        patched("llama", sparse=Sparse(1.0, dense_layers=1, prefill_mass=0.6), on_attend=count),
        PROMPT,
        max_new_tokens=1,
    )
    is_dense = torch.stack(counts) == torch.arange(1, 1501)
    assert is_dense[0].all(), "the first layer is dense"
    assert is_dense[1, :640].all() and not is_dense[1, 1280:1344].any() and is_dense[1, 1344:].all()


@pytest.mark.parametrize("chunk_tokens", [1, 100, 640])
def test_prefill_cuts_at_tiles(model, expected, chunk_tokens):
    cache = PagedCache(model).prefill(model, PROMPT, chunk_tokens=chunk_tokens)
    assert cache.stats().prompt_read_share == expected.cache.stats().prompt_read_share
    assert_same_run(run(model, PROMPT, cache=cache), expected)


def test_generate_cuts_at_tiles_after_left_padding(model, expected, short_passes):
    assert_same_run(run(model, PROMPT), expected)
    padded = torch.nn.functional.pad(PROMPT, (13, 0))
    assert_close(run(model, padded, attention_mask=(padded != 0).long()).logits, expected.logits)


@torch.no_grad()
def test_a_call_in_passes_is_one_prompt_even_if_the_last_has_one_token(monkeypatch):
    monkeypatch.setattr(inputs, "MOST_PASS_SLOTS", 256)
    model, ids = patched("llama", sparse=Sparse(400, dense_layers=0, prefill_mass=0.6)), tokens(1, 1281)
    whole, counts = model(ids).logits[:, -1:], count_tokens(model)
    assert_close(model(ids, logits_to_keep=1).logits, whole)
    assert counts == [256] * 5 + [1]


def test_each_row_of_a_batch_has_its_own_tiles(model, expected):
    prompts = left_padded([1537, 1500])
    prompts["input_ids"][1, -1500:] = PROMPT
    assert_close(torch.stack(run(model, **prompts).logits)[:, 1:], torch.stack(expected.logits))


def test_the_end_of_a_shorter_prompt_is_read_again_densely(model):
    cache, counts = PagedCache(model).prefill(model, PROMPT), count_tokens(model)
    assert_same_run(run(model, PROMPT[:, :1152], cache=cache), run(model, PROMPT[:, :1152]))
    assert counts[0] == 128


@pytest.mark.parametrize("chunk_tokens", [10, 300])
def test_the_scheduler_cuts_and_shares_at_tiles(model, chunk_tokens):
    prompts = [PROMPT[0].tolist(), PROMPT[0, :1190].tolist() + tokens(200, seed=1).tolist(), PROMPT[0, :1100].tolist()]
    scheduler, logits = Scheduler(model, chunk_tokens=chunk_tokens), []
    for prompt in prompts:
        scheduler.add(prompt, 3)
    with model.lm_head.register_forward_hook(lambda _, __, out: logits.extend(out[0])):
        answers = drain(scheduler)
    assert answers == [alone(model, prompt, max_new_tokens=3) for prompt in prompts]
    assert scheduler.stats().shared_tokens == 1152 + 960
    for prompt in prompts:
        first = run(model, torch.tensor([prompt]), max_new_tokens=1).logits[0]
        assert (torch.stack(logits) - first).abs().amax(1).min() < 2e-4


@pytest.mark.parametrize("family", ["gemma2", "deepseek_v3", "lfm2"])
def test_other_families_skip_tiles_and_are_stock_at_a_mass_of_1(family):
    whole = patched(family, sparse=Sparse(1.0, dense_layers=0, prefill_mass=1.0))
    assert_same_run(run(whole, PROMPT), run(stock(family), PROMPT))
    found = run(patched(family, sparse=Sparse(400, dense_layers=0, prefill_mass=0.6), kv_dtype="q8_0"), PROMPT)
    assert found.cache.stats().prompt_read_share < 0.95 and found.cache.stats().read_share < 0.3


@pytest.mark.parametrize("mass", [0, 1.5, float("nan")])
def test_the_mass_is_a_share(mass):
    with pytest.raises(ValueError, match="prefill_mass"):
        Sparse(prefill_mass=mass)
