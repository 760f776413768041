"""The flash-attn drop-in."""

import inspect
import itertools
import random

import pytest
import torch

from kvstore import flash_attn_varlen_func, flash_attn_with_kvcache
from tests.support.accuracy import assert_same
from tests.support.flash_cases import (
    FEATURES,
    HEAD_DIMS,
    KV_HEADS,
    LENGTHS,
    Features,
    assert_matches,
    check_with_kvcache,
    random_call,
)

DTYPES = (torch.float16, torch.bfloat16, torch.float32)


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def small_call(layout="plain", append="plain", dtype=torch.float32):
    return random_call(32, 3, 3, 100, Features(layout, append, causal=True), dtype)


@pytest.mark.parametrize(("queries", "slots"), LENGTHS)
def test_a_sample_of_flash_attns_grid(backend, queries, slots):
    rng = random.Random(f"{backend.name} {queries} {slots}")
    for head_dim in rng.sample(HEAD_DIMS, 2 if slots > 2048 else 6):
        call = random_call(head_dim, rng.choice(KV_HEADS), queries, slots, rng.choice(FEATURES), rng.choice(DTYPES))
        check_with_kvcache(flash_attn_with_kvcache, call)


def test_every_combination_of_features(default_backend):
    for features, dtype in zip(FEATURES, itertools.cycle(DTYPES)):
        check_with_kvcache(flash_attn_with_kvcache, random_call(32, 3, 20, 60, features, dtype))


@pytest.mark.slow
@pytest.mark.parametrize(("queries", "slots"), LENGTHS)
@pytest.mark.parametrize("kv_heads", KV_HEADS)
@pytest.mark.parametrize("head_dim", HEAD_DIMS)
def test_all_of_flash_attns_grid(default_backend, head_dim, kv_heads, queries, slots):
    rng = random.Random(f"{head_dim} {kv_heads} {queries} {slots}")
    for features in FEATURES:
        call = random_call(head_dim, kv_heads, queries, slots, features, rng.choice(DTYPES[:2]))
        check_with_kvcache(flash_attn_with_kvcache, call)


def test_the_signatures_are_flash_attns():
    assert " ".join(inspect.signature(flash_attn_with_kvcache).parameters) == (
        "q k_cache v_cache k v rotary_cos rotary_sin cache_seqlens cache_batch_idx cache_leftpad block_table "
        "softmax_scale causal window_size softcap rotary_interleaved alibi_slopes num_splits return_softmax_lse"
    )
    assert " ".join(inspect.signature(flash_attn_varlen_func).parameters) == (
        "q k v cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k dropout_p softmax_scale causal window_size softcap "
        "alibi_slopes deterministic return_attn_probs block_table"
    )


@pytest.mark.parametrize(
    ("options", "means"),
    [
        ({"window_size": (4, 0)}, [6.0, 7.0]),
        ({"window_size": torch.tensor([4, 0])}, [6.0, 7.0]),
        ({"window_size": (0, 1)}, [8.5, 9.0]),
        ({"window_size": (0, 1), "causal": True}, [8.0, 9.0]),
        ({"window_size": (2**40, -1)}, [4.5, 4.5]),
        ({"cache_seqlens": 4, "causal": True}, [1.0, 1.5]),
    ],
    ids=str,
)
def test_windows_are_inclusive_and_align_to_the_last_key(backend, options, means):
    v = torch.arange(10.0)[None, :, None, None].expand(1, 10, 1, 8)
    out = flash_attn_with_kvcache(torch.zeros(1, 2, 1, 8), torch.zeros(1, 10, 1, 8), v, **options)
    torch.testing.assert_close(out[0, :, 0, 0], torch.tensor(means))


def test_a_query_before_the_first_key_gives_zeros_and_an_lse_of_plus_infinity(backend):
    q, cache = torch.randn(2, 3, 1, 8), torch.randn(2, 10, 1, 8)
    out, lse = flash_attn_with_kvcache(q, cache, cache, cache_seqlens=ints(0, 2), causal=True, return_softmax_lse=True)
    assert (lse == torch.inf).flatten().tolist() == [True, True, True, True, False, False]
    assert not out.flatten(0, 1)[:4].any()


def test_scale_softcap_and_slopes_for_the_whole_batch(backend):
    modifiers = {"softmax_scale": 0.4, "softcap": 2.0, "alibi_slopes": torch.rand(6), "num_splits": 3}
    check_with_kvcache(flash_attn_with_kvcache, small_call() | modifiers)


@pytest.mark.parametrize("order", [(0, 2, 1, 3), (1, 0, 2, 3), (0, 2, 3, 1)], ids=["heads", "slots", "channels"])
@pytest.mark.parametrize("layout", ["plain", "paged"])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.emulated
def test_caches_with_any_strides_are_written_in_place(backend, order, layout, dtype):
    call = small_call(layout, dtype=dtype)
    for name in ("q", "k", "v", "k_cache", "v_cache"):
        call[name] = call[name].permute(order).contiguous().permute(*map(order.index, range(4)))
    check_with_kvcache(flash_attn_with_kvcache, call)


def test_padding_and_pages_beyond_the_used_length_are_ignored(backend):
    q, cache, new = torch.randn(1, 1, 2, 8), torch.randn(4, 16, 2, 8), torch.randn(1, 1, 2, 8)
    clean, garbage = (
        flash_attn_with_kvcache(q, cache, cache, new, new, cache_seqlens=31, block_table=ints(2, 0, *rest)[None])
        for rest in [(1, 3), (-1, 2**31 - 1)]
    )
    assert_same(garbage, clean)
    expected = flash_attn_with_kvcache(q, cache[:1, 5:11], cache[:1, 5:11])
    cache[:, :5], cache[:, 11:] = torch.nan, torch.nan
    torch.testing.assert_close(
        flash_attn_with_kvcache(q, cache, cache, cache_seqlens=11, cache_leftpad=ints(5)), expected
    )


WRONG_ARGUMENTS = [
    ("block_table|cache_seqlens", lambda: {"block_table": ints([0], [1]), "cache_seqlens": ints(5, 98)}),
    (r"block_table\[1, 0\] is -1", lambda: {"block_table": ints([0, 0], [-1, 1]), "cache_seqlens": ints(5, 120)}),
    (r"block_table\[1, 0\] is 2", lambda: {"block_table": ints([0, 0], [2, 1]), "cache_seqlens": ints(5, 120)}),
    ("cache_seqlens", lambda: {"cache_seqlens": ints(5, 98)}),
    ("cache_seqlens", lambda: {"cache_seqlens": ints(5, -1)}),
    ("cache_seqlens", lambda: {"cache_seqlens": ints(5, 2**31 - 1)}),
    ("cache_seqlens", lambda: {"cache_seqlens": torch.tensor([5, 5])}),
    ("cache_seqlens", lambda: {"cache_seqlens": None}),
    ("cache_batch_idx", lambda: {"cache_batch_idx": ints(0, 2)}),
    ("cache_leftpad", lambda: {"cache_leftpad": ints(0, -1)}),
    ("cache_leftpad", lambda: {"cache_leftpad": ints(0, 101)}),
    ("cache_leftpad", lambda: {"cache_leftpad": ints(0, 0), "block_table": ints([0], [1])}),
    (r"\bv\b", lambda: {"v": None}),
    (r"\bv\b", lambda: {"v": torch.ones(2, 3, 3, 31)}),
    ("v_cache", lambda: {"v_cache": torch.ones(2, 50, 3, 32)}),
    (r"\bq\b", lambda: {"q": torch.ones(2, 3, 4, 32)}),
    (r"\bq\b", lambda: {"q": torch.ones(2, 3, 6, 32, dtype=torch.float64)}),
    ("v_cache", lambda: {"v_cache": torch.ones(2, 100, 3, 32, dtype=torch.float64)}),
    ("cache_seqlens", lambda: {"cache_seqlens": ints(5)}),
    ("cache_seqlens", lambda: {"cache_seqlens": ints(5, 5).short()}),
    ("alibi_slopes", lambda: {"alibi_slopes": torch.ones(5)}),
    ("softcap", lambda: {"softcap": -1.0}),
    ("softmax_scale", lambda: {"softmax_scale": 1e300}),
    ("window_size", lambda: {"window_size": (1, 2, 3)}),
    ("rotary_sin", lambda: {"rotary_cos": torch.ones(100, 8)}),
    ("rotary_cos", lambda: {"rotary_cos": torch.ones(2, 8), "rotary_sin": torch.ones(2, 8)}),
    ("rotary_cos", lambda: {"rotary_cos": torch.ones(100, 17), "rotary_sin": torch.ones(100, 17)}),
    (
        "need k and v",
        lambda: {"rotary_cos": torch.ones(100, 8), "rotary_sin": torch.ones(100, 8), "k": None, "v": None},
    ),
]


@pytest.mark.parametrize(("message", "make"), WRONG_ARGUMENTS, ids=[message for message, _ in WRONG_ARGUMENTS])
def test_a_wrong_argument_is_named_and_leaves_both_caches_unchanged(default_backend, message, make):
    flash_attn_with_kvcache(**(call := small_call()))  # so that these shapes have come before
    call |= make()
    before = call["k_cache"].clone(), call["v_cache"].clone()
    with pytest.raises((ValueError, TypeError, IndexError), match=message):
        flash_attn_with_kvcache(**call)
    assert_same((call["k_cache"], call["v_cache"]), before)


def test_the_forward_pass_works_with_gradients_and_the_backward_pass_raises(default_backend):
    call = small_call(append="rotary")
    for name in "qkv":
        call[name].requires_grad_()
    out = flash_attn_with_kvcache(**call)
    assert not call["k_cache"].requires_grad
    with pytest.raises(RuntimeError, match=r"(?i)inference|backward"):
        out.sum().backward()


def starts(counts):
    return ints(0, *itertools.accumulate(counts))


@pytest.mark.parametrize("paged", [False, True])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "options",
    [{}, {"causal": True}, {"window_size": (20, 5), "softcap": 3.0}, {"causal": True, "alibi_slopes": (5, 6)}],
    ids=["full", "causal", "window", "alibi"],
)
def test_varlen_attends_within_each_sequence(backend, paged, dtype, options):
    counts, lengths = [70, 1, 0, 30, 4], [70, 300, 9, 20, 0]
    options = {name: 0.3 * torch.rand(value) if name == "alibi_slopes" else value for name, value in options.items()}
    q, (k, v) = torch.randn(sum(counts), 6, 40).to(dtype), torch.randn(2, sum(lengths), 2, 40).to(dtype)
    sequences = list(zip(q.split(counts), k.split(lengths), v.split(lengths), strict=True))
    if paged:
        options["block_table"] = table = torch.randperm(100, dtype=torch.int32).view(5, 20)
        k, v = torch.full((2, 100, 16, 2, 40), torch.nan, dtype=dtype)
        for pages, (_, keys, values) in zip(table, sequences, strict=True):
            slots = pages[torch.arange(len(keys)) // 16], torch.arange(len(keys)) % 16
            k[slots], v[slots] = keys, values
    arguments = (q, k, v, starts(counts), starts(lengths), 70, 300)
    out, lse, probabilities = flash_attn_varlen_func(*arguments, **options, return_attn_probs=True)
    assert_matches(out, lse.T, sequences, options)
    assert probabilities.numel() == 0
    assert_same(flash_attn_varlen_func(*arguments, **options), out)


def test_varlen_without_any_key_gives_zeros(backend):
    q, k = torch.randn(3, 2, 8), torch.randn(0, 2, 8)
    assert_same(flash_attn_varlen_func(q, k, k, ints(0, 3), ints(0, 0), 3, 0), torch.zeros_like(q))


@pytest.mark.parametrize(
    "wrong",
    [
        {"dropout_p": 0.1},
        {"cu_seqlens_k": ints(0, 3, 7)},
        {"cu_seqlens_k": ints(0, 4, 3)},
        {"cu_seqlens_k": ints(0, 6)},
        {"cu_seqlens_q": ints(0, 3, 7)},
    ],
    ids=str,
)
def test_varlen_names_a_wrong_argument(default_backend, wrong):
    x = torch.randn(6, 2, 8)
    call = {"cu_seqlens_q": ints(0, 3, 6), "cu_seqlens_k": ints(0, 3, 6), "max_seqlen_q": 3, "max_seqlen_k": 3} | wrong
    with pytest.raises(ValueError, match=next(iter(wrong))):
        flash_attn_varlen_func(x, x, x, **call)


def test_an_overrun_of_the_block_table_names_it_and_is_a_runtime_error_too():
    k_cache, v_cache = torch.zeros(2, 4, 16, 1, 8)
    q, k, v = torch.randn(3, 1, 1, 1, 8)
    table = torch.tensor([[0, 1]], dtype=torch.int32)
    for error in (RuntimeError, ValueError):
        with pytest.raises(error, match="block_table has 2 pages of 16 slots"):
            flash_attn_with_kvcache(q, k_cache, v_cache, k, v, cache_seqlens=32, block_table=table)
    assert not k_cache.any()
