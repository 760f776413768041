"""The CUDA kernels store the CPU's bytes and choose its keys."""

import itertools

import pytest
import torch

from tests.support.accuracy import FORMATS, assert_same
from tests.support.backends import DEFAULT
from tests.support.batch import Batch
from tests.support.op_calls import ints, ops, valid_calls
from tests.support.retrieval import SELECTORS, chosen, small_sparse


def on_both(gpu, run, *tensors):
    """Return what `run(backend, *tensors)` gives on the GPU, and on the CPU."""
    expected = run(DEFAULT, *tensors)
    with gpu.active():
        return run(gpu, *(x.to(gpu.device) for x in tensors)), expected


def stored_bytes(backend, k, v, **options):
    batch = Batch(backend, head_dim=k.shape[-1], max_tokens=640, block_size=64, **options)
    seq = batch.cache.new_sequence()
    for start, stop in itertools.pairwise([0, 1, 2, 31, 33, 250, 259, 560]):
        batch.append(seq, k[start:stop], v[start:stop])
    batch.cache.overwrite(0, seq, 20, v[:50], k[:50])
    return [x.contiguous().view(torch.uint8).cpu() for x in batch.cache.storage(0) if x is not None]


@pytest.mark.parametrize("kv_dtype", FORMATS)
@pytest.mark.parametrize("head_dim", [20, 80])
def test_pools_hold_the_same_bytes(gpu, kv_dtype, head_dim):
    k, v = torch.randn(2, 560, 2, head_dim).bfloat16() + 3
    assert_same(*on_both(gpu, lambda *call: stored_bytes(*call, kv_dtype=kv_dtype), k, v))


@pytest.mark.parametrize("odd", [torch.nan, 1e30])
def test_rot4_centres_pass_over_the_same_keys(gpu, odd):
    k, v = torch.randn(2, 560, 2, 64)
    k[[0, 1, 96, 256, *range(288, 320), 512], 0, 7] = odd
    assert_same(*on_both(gpu, lambda *call: stored_bytes(*call, kv_dtype="rot4"), k, v))


@pytest.mark.parametrize("selector", SELECTORS)
@pytest.mark.parametrize("kv_dtype", ["bf16", "rot4"])
def test_summaries_hold_the_same_bytes(gpu, selector, kv_dtype):
    options = {"kv_dtype": kv_dtype, "sparse": small_sparse(selector=selector)}
    assert_same(*on_both(gpu, lambda *call: stored_bytes(*call, **options), *torch.randn(2, 560, 2, 80)))


@pytest.mark.parametrize("selector", ["sketch", "mean"])
def test_summaries_made_anew_hold_the_same_bytes(gpu, selector):
    call = valid_calls("q8_0", selector)["update"]

    def summarize(_, k_pool, summaries, table, lengths):
        summaries = torch.zeros_like(summaries)
        ops._summarize(k_pool, summaries, table, lengths, selector, 4, "q8_0", 40)
        return summaries.cpu()

    assert_same(*on_both(gpu, summarize, *map(call.get, ("k_pool", "summaries", "block_table", "cache_seqlens"))))


def choice(backend, k, q, sparse, **options):
    batch = Batch(backend, kv_dtype="bf16", kv_heads=k.shape[1], head_dim=k.shape[2], sparse=sparse, **options)
    seq = batch.add(k[:-1], k[:-1])
    batch.append(seq, k[-1:], k[-1:])  # A window releases blocks behind a step's first query.
    return chosen(batch, seq, q)


@pytest.mark.parametrize("fields", [{}, {"top_p": 0.5}, {"granularity": "layer"}], ids=str)
@pytest.mark.parametrize("options", [{}, {"window": 900, "sink_tokens": 40}], ids=str)
def test_a_block_selector_chooses_the_same_keys(gpu, fields, options):
    k, q = torch.randint(-3, 4, (2500, 2, 32)).float(), torch.randint(-3, 4, (1, 20, 32)).float()
    sparse = small_sparse(700, selector="minmax", **fields)
    actual, expected = on_both(gpu, lambda *call: choice(*call, sparse, **options), k, q)
    assert actual == expected


@pytest.mark.parametrize("budget", [300, 6000])
def test_sketches_choose_nearly_the_same_keys(gpu, budget):
    """The CPU rounds its tables to five bits, which reorders keys near the threshold."""
    k, q = torch.randn(20_000, 1, 32) + 5, torch.randn(1, 3, 32)
    (actual,), (expected,) = on_both(gpu, lambda *call: choice(*call, small_sparse(budget)), k, q)
    assert len(actual) == budget
    assert len({*actual} & {*expected}) >= 0.85 * budget


@pytest.mark.parametrize("budget", [300, 6000])
def test_thousands_of_equal_scores_go_to_the_later_keys(gpu, budget):
    with gpu.active():
        (keys,) = choice(gpu, torch.randn(20_000, 1, 32), torch.zeros(1, 2, 32), small_sparse(budget))
    assert keys == [*range(4), *range(20_004 - budget, 20_000)]


def test_select_takes_more_tokens_than_its_workspace_holds_in_several_rounds(gpu):
    call = valid_calls("bf16", "sketch")["update"]

    def select(columns):
        table = torch.nn.functional.pad(call["block_table"], (0, columns - 5))
        tensors = [q, call["k_pool"], call["summaries"], table, call["cache_seqlens"], ints(0, 5, 7)]
        return ops.select(*(x.to(gpu.device) for x in tensors), "sketch", 2, 60, 60, keep_sink=2, keep_local=8)

    q = torch.randn(7, 4, 40)
    with gpu.active():
        assert_same(select(2**17), select(5))  # 70 MB a token.


@pytest.mark.parametrize("offset", [0, 3000])
def test_heads_that_take_turns_get_as_many_keys_whatever_their_scores(gpu, offset):
    """Six heads look at a channel each. Their keys are planted by strength, and one head has only ties."""
    k, q = torch.zeros(20_000, 1, 32), torch.zeros(1, 6, 32)
    places = (100 + torch.randperm(15_000))[: 5 * 400].view(5, 400)
    for head, loudness in enumerate([0.1, 1, 1, 10, 100]):
        k[places[head], 0, head], q[0, head, head] = torch.linspace(20, 4, 400), loudness
    k[..., 31], q[0, :5, 31] = offset, 1
    with gpu.active():
        (keys,) = choice(gpu, k.to(gpu.device), q.to(gpu.device), small_sparse(44 + 6 * 200, compensate=False))
    assert len(keys) == 44 + 6 * 200
    assert all(170 <= count <= 230 for count in torch.isin(places, torch.tensor(keys)).sum(1).tolist())
    assert 170 <= sum(key >= 19_000 for key in keys) - 40 <= 230


@pytest.mark.parametrize("top_p", [0.5, 0.9])
def test_top_p_takes_about_as_many_keys(gpu, top_p):
    k, q = torch.randn(9000, 1, 32), 3 * torch.randn(1, 1, 32)
    (actual,), (expected,) = on_both(gpu, lambda *call: choice(*call, small_sparse(4000, top_p=top_p)), k, q)
    assert 44 < len(actual) < 4000
    assert len(actual) == pytest.approx(len(expected), rel=0.1)
