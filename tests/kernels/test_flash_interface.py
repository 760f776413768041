"""The rest of flash-attn 2's functions, and those of version 3."""

import inspect
import itertools
import random
import warnings

import pytest
import torch

import kvstore
from kvstore import flash_attn_3
from tests.kernels.test_flash import DTYPES, ints, small_call
from tests.support import reference
from tests.support.accuracy import assert_same
from tests.support.flash_cases import FEATURES, assert_matches, check_with_kvcache, random_call, rotated

OPTIONS = [{}, {"causal": True, "softmax_scale": 0.3}, {"window_size": (9, 4), "softcap": 2.0}]
options = pytest.mark.parametrize("options", OPTIONS, ids=str)


def close(found, expected):
    torch.testing.assert_close(found, expected.to(found.dtype), atol=2e-5, rtol=2e-5)


def test_the_signatures_are_flash_attns():
    def names(function):
        return " ".join(inspect.signature(function).parameters)

    rest = " dropout_p softmax_scale causal window_size softcap alibi_slopes deterministic return_attn_probs"
    lengths = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"
    assert names(kvstore.flash_attn_func) == "q k v" + rest
    assert names(kvstore.flash_attn_qkvpacked_func) == "qkv" + rest
    assert names(kvstore.flash_attn_kvpacked_func) == "q kv" + rest
    assert names(kvstore.flash_attn_varlen_qkvpacked_func) == "qkv cu_seqlens max_seqlen" + rest
    assert names(kvstore.flash_attn_varlen_kvpacked_func) == f"q kv {lengths}" + rest
    rest = (
        " softmax_scale causal qv q_descale k_descale v_descale window_size attention_chunk softcap num_splits pack_gqa"
        " deterministic sm_margin return_attn_probs"
    )
    assert names(flash_attn_3.flash_attn_func) == "q k v" + rest
    assert names(flash_attn_3.flash_attn_varlen_func) == f"q k v {lengths} seqused_q seqused_k" + rest
    assert names(flash_attn_3.flash_attn_with_kvcache) == (
        "q k_cache v_cache k v qv rotary_cos rotary_sin cache_seqlens cache_batch_idx cache_leftpad page_table"
        " cu_seqlens_q cu_seqlens_k_new max_seqlen_q rotary_seqlens q_descale k_descale v_descale softmax_scale causal"
        " window_size attention_chunk softcap rotary_interleaved scheduler_metadata num_splits pack_gqa sm_margin"
        " return_softmax_lse"
    )
    assert names(flash_attn_3.flash_attn_qkvpacked_func) == (
        "qkv softmax_scale causal q_descale k_descale v_descale window_size attention_chunk softcap deterministic"
        " num_heads_q sm_margin return_attn_probs"
    )
    assert names(flash_attn_3.flash_attn_combine) == "out_partial lse_partial out out_dtype"
    assert names(flash_attn_3.get_scheduler_metadata) == (
        "batch_size max_seqlen_q max_seqlen_k num_heads_q num_heads_kv headdim cache_seqlens qkv_dtype headdim_v"
        " cu_seqlens_q cu_seqlens_k_new cache_leftpad page_size max_seqlen_k_new causal window_size attention_chunk"
        " has_softcap num_splits pack_gqa sm_margin"
    )


@options
@pytest.mark.parametrize(("queries", "keys"), [(70, 70), (5, 130), (40, 9), (3, 0)])
def test_a_batch_in_both_versions(backend, options, queries, keys):
    q, kv = torch.randn(2, queries, 6, 40).bfloat16(), torch.randn(2, keys, 2, 3, 40).bfloat16()
    k, v = kv.unbind(2)
    out, lse, probabilities = kvstore.flash_attn_func(q, k, v, **options, return_attn_probs=True)
    assert_matches(out.flatten(0, 1), lse.transpose(1, 2).flatten(0, 1), list(zip(q, k, v, strict=True)), options)
    assert not probabilities.numel()
    assert_same(kvstore.flash_attn_kvpacked_func(q, kv, **options), out)
    found = flash_attn_3.flash_attn_func(q, k, v, **options, return_attn_probs=True)
    assert_same(found, (out, lse.where(lse.isfinite(), -lse)))


@options
def test_the_packed_forms(backend, options):
    qkv, starts, options = torch.randn(2, 30, 3, 4, 32), ints(0, 11, 11, 60), {**options, "alibi_slopes": torch.rand(4)}
    out, lse, _ = kvstore.flash_attn_qkvpacked_func(qkv, **options, return_attn_probs=True)
    assert_matches(out.flatten(0, 1), lse.transpose(1, 2).flatten(0, 1), [row.unbind(1) for row in qkv], options)
    qkv = qkv.flatten(0, 1)
    out, lse, _ = kvstore.flash_attn_varlen_qkvpacked_func(qkv, starts, 49, **options, return_attn_probs=True)
    assert_matches(out, lse.T, [row.unbind(1) for row in qkv.split([11, 0, 49])], options)
    assert_same(kvstore.flash_attn_varlen_kvpacked_func(qkv[:, 0], qkv[:, 1:], starts, starts, 49, 49, **options), out)


@options
@pytest.mark.parametrize("kv_heads", [4, 2])
def test_version_3_takes_qkv_in_both_packings(default_backend, options, kv_heads):
    q, (k, v) = torch.randn(2, 30, 4, 32), torch.randn(2, 2, 30, kv_heads, 32)
    qkv, heads = (torch.stack([q, k, v], 2), None) if kv_heads == 4 else (torch.cat([q, k, v], 2), 4)
    out, lse = flash_attn_3.flash_attn_qkvpacked_func(qkv, **options, num_heads_q=heads, return_attn_probs=True)
    assert_matches(out.flatten(0, 1), lse.transpose(1, 2).flatten(0, 1), list(zip(q, k, v, strict=True)), options)


@pytest.mark.parametrize("heads", [None, 0, 5, 8])
def test_a_wrong_count_of_packed_query_heads_is_named(heads):
    with pytest.raises(RuntimeError, match="num_heads_q"):
        flash_attn_3.flash_attn_qkvpacked_func(torch.zeros(1, 3, 8, 32), num_heads_q=heads)


def test_combined_splits_are_attention_over_all_their_keys(default_backend):
    q, (k, v) = torch.randn(2, 5, 4, 32), torch.randn(2, 2, 50, 2, 32)
    splits = (slice(20), slice(0), slice(20, 50))
    parts = [flash_attn_3.flash_attn_func(q, k[:, own], v[:, own], return_attn_probs=True) for own in splits]
    outs, lses = (torch.stack(each) for each in zip(*parts, strict=True))
    lses = lses.transpose(2, 3)
    out, lse = flash_attn_3.flash_attn_combine(outs, lses)
    assert_matches(out.flatten(0, 1), lse.flatten(0, 1), list(zip(q, k, v, strict=True)), {})
    assert_same(flash_attn_3.flash_attn_combine(outs, lses, out_dtype=torch.bfloat16)[0], out.bfloat16())
    given = torch.empty_like(out, dtype=torch.float16)
    assert flash_attn_3.flash_attn_combine(outs, lses, given, torch.float16)[0] is given
    assert_same(given, out.half())
    for name, wrong in (("lse_partial", lses[1:]), ("out", given[1:]), ("out_dtype", torch.int32)):
        with pytest.raises(RuntimeError, match=f"^{name} "):
            flash_attn_3.flash_attn_combine(**{"out_partial": outs, "lse_partial": lses, name: wrong})


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(("rows", "padding"), [([3, 0], None), (None, [19, 3]), ([2, 1], [0, 16])])
def test_pages_with_rows_and_left_padding(default_backend, rows, padding, compiled):
    table, (k_cache, v_cache) = torch.randperm(24, dtype=torch.int32).view(4, 6), torch.randn(2, 24, 8, 2, 32)
    q, (k, v), past, sequences = torch.randn(2, 3, 4, 32), torch.randn(2, 2, 3, 2, 32), ints(40, 22), []
    for seq, (row, first) in enumerate(zip(rows or [0, 1], padding or [0, 0], strict=True)):
        old_k, old_v = (x[table[row]].flatten(0, 1)[first : past[seq]] for x in (k_cache, v_cache))
        sequences.append((q[seq], torch.cat([old_k, k[seq]]), torch.cat([old_v, v[seq]])))
        table[row, : first // 8] = -1
    call = {"cache_batch_idx": rows and ints(*rows), "cache_leftpad": padding and ints(*padding), "causal": True}
    call |= {"cache_seqlens": past, "page_table": table if rows else table[:2], "return_softmax_lse": True}
    call["scheduler_metadata"] = flash_attn_3.get_scheduler_metadata(2, 3, 48, 4, 2, 32, past, page_size=8)
    attend = flash_attn_3.flash_attn_with_kvcache
    attend = torch.compile(attend, fullgraph=True, backend="aot_eager") if compiled else attend
    out, lse, *_ = attend(q, k_cache, v_cache, k, v, **call)
    assert_matches(out.flatten(0, 1), lse.transpose(1, 2).flatten(0, 1), sequences, {"causal": True})
    assert_same(v_cache[table[(rows or [0])[0], 5], :3], v[0])
    for wrong in (-1, 4):
        before = k_cache.clone()
        with pytest.raises((RuntimeError, ValueError), match="is -1" if compiled else "cache_batch_idx"):
            attend(q, k_cache, v_cache, -k, v, **call | {"cache_batch_idx": ints(0, wrong), "page_table": table})
        assert_same(k_cache, before)


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("layout", ["plain", "paged"])
@pytest.mark.parametrize("append", ["none", "plain"])
def test_a_call_of_known_shapes_skips_the_checks_and_gives_the_same_bits(monkeypatch, version, layout, append):
    def function(block_table=None, **call):
        if version == 2:
            return kvstore.flash_attn_with_kvcache(**call, block_table=block_table)
        return flash_attn_3.flash_attn_with_kvcache(**call, page_table=block_table)

    call = small_call(layout, append)
    for scoring in [*OPTIONS, {"causal": False}, {"softmax_scale": 0.0}]:
        function(**call | scoring)
        call |= {name: torch.randn_like(call[name]) for name in "qkv" if name in call}
        call["cache_seqlens"] = torch.randint(3, 97, (2,), dtype=torch.int32)
        caches = {name: call[name].clone() for name in ("k_cache", "v_cache")}
        expected = function(**call | scoring | caches, return_softmax_lse=True)[0]
        with monkeypatch.context() as context:
            context.delattr("kvstore.flash.checks.caches")
            assert_same((function(**call | scoring), call["k_cache"], call["v_cache"]), (expected, *caches.values()))


def test_a_window_in_a_tensor_may_change_between_calls():
    call, window = small_call(append="none") | {"cache_seqlens": ints(90, 50)}, torch.tensor([4, 0])
    for given in (window, tuple(window)):
        for left in (4, 20):
            window[0] = left
            found = kvstore.flash_attn_with_kvcache(**call, window_size=given)
            assert_same(found, kvstore.flash_attn_with_kvcache(**call, window_size=(left, 0)))


def as_version_2(block_table=None, return_softmax_lse=True, **call):
    out, lse, *_ = flash_attn_3.flash_attn_with_kvcache(**call, page_table=block_table, return_softmax_lse=True)
    return out, lse.where(lse.isfinite(), -lse)


def test_version_3_appends_and_attends_as_version_2_does(default_backend):
    for features, dtype in zip((each for each in FEATURES if not each.alibi), itertools.cycle(DTYPES)):
        check_with_kvcache(as_version_2, random_call(32, 3, 20, 60, features, dtype))


@options
def test_packed_queries_and_new_tokens_on_pages(backend, options):
    counts, added, past, turned = [1, 0, 20, 3], [1, 2, 20, 0], ints(40, 5, 0, 9), ints(3, 0, 50, 7)
    table, (k_cache, v_cache) = torch.randperm(24, dtype=torch.int32).view(4, 6), torch.randn(2, 24, 8, 2, 32)
    q, (k, v), angles = torch.randn(24, 4, 32), torch.randn(2, 23, 2, 32), 6 * torch.rand(80, 8)
    rotary, sequences = {"rotary_cos": angles.cos(), "rotary_sin": angles.sin()}, []
    for row, (own_q, own_k, own_v) in enumerate(zip(q.split(counts), k.split(added), v.split(added), strict=True)):
        old_k, old_v = (x[table[row]].flatten(0, 1)[: past[row]] for x in (k_cache, v_cache))
        own_q = rotated(own_q, turned[row] + bool(options) * torch.arange(len(own_q)), rotary)
        own_k = rotated(own_k, turned[row] + torch.arange(len(own_k)), rotary)
        sequences.append((own_q, torch.cat([old_k, own_k]), torch.cat([old_v, own_v])))
    starts = {"cu_seqlens_q": ints(0, 1, 1, 21, 24), "cu_seqlens_k_new": ints(0, 1, 3, 23, 23)}
    call = {"cache_seqlens": past, "page_table": table, "rotary_seqlens": turned, **starts, **rotary, **options}
    out, lse, *_ = flash_attn_3.flash_attn_with_kvcache(q, k_cache, v_cache, k, v, **call, return_softmax_lse=True)
    assert_matches(out, lse.T, sequences, options)
    assert_same(v_cache[table[1, 0], 5:7], v[1:3])


@options
def test_only_the_used_queries_and_keys_count(backend, options):
    q, (k, v) = torch.randn(30, 4, 32), torch.randn(2, 50, 2, 32)
    k[17:20], q[4:10] = torch.nan, torch.nan
    lengths = ints(0, 10, 12, 30), ints(0, 20, 25, 50), 18, 25, ints(4, 0, 15), ints(17, 5, 25)
    out, lse = flash_attn_3.flash_attn_varlen_func(q, k, v, *lengths, **options, return_attn_probs=True)
    used = torch.tensor([*range(4), *range(12, 27)])
    assert_matches(out[used], lse.T[used], [(q[:4], k[:17], v[:17]), (q[12:27], k[25:], v[25:])], options)
    assert not out[4:12].any() and not out[27:].any()


@pytest.mark.parametrize("layout", ["values first", "keys first", "apart"])
def test_qv_meets_the_values(backend, layout):
    cache, table = torch.randn(30, 16, 1, 96), torch.randperm(30, dtype=torch.int32)[:10].view(2, 5)
    k, v = cache.split([32, 64], -1) if layout == "keys first" else cache.split([64, 32], -1)[::-1]
    k, q, qv, lengths = (
        k.clone() if layout == "apart" else k,
        torch.randn(2, 3, 8, 32),
        torch.randn(2, 3, 8, 64),
        [70, 9],
    )
    table[1, 1:] = -1
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        call = {"qv": qv, "cache_seqlens": ints(*lengths), "page_table": table, "causal": True, "softcap": 3.0}
        out = flash_attn_3.flash_attn_with_kvcache(q, k, v, **call)
    assert ["copies the cache" in str(each.message) for each in caught] == [True] * (layout == "apart")
    for row, length in enumerate(lengths):
        own_k, own_v = (x[table[row]].flatten(0, 1)[None, :length] for x in (k, v))
        joined = torch.cat([q[row], qv[row]], -1), torch.cat([own_k, own_v], -1)[0], own_v[0]
        close(out[row], reference.attention(*joined, softcap=3.0)[0])
        close(
            flash_attn_3.flash_attn_func(q[row, None], own_k, own_v, None, True, qv[row, None], softcap=3.0)[0],
            out[row],
        )


def test_a_query_sees_only_its_chunk(backend):
    q, (k, v), rng = torch.randn(2, 90, 2, 32), torch.randn(2, 2, 200, 2, 32), random.Random(0)
    lengths, padding = [200, rng.randrange(120, 200)], [0, 7]
    call = {"cache_seqlens": ints(*lengths), "cache_leftpad": ints(*padding), "causal": True, "attention_chunk": 25}
    for row, out in enumerate(flash_attn_3.flash_attn_with_kvcache(q, k, v, **call)):
        own_k, own_v = (x[row, padding[row] : lengths[row]] for x in (k, v))
        p, j = reference.positions(90, len(own_k))
        close(out, reference.attention(q[row], own_k, own_v, mask=(j // 25 == p[:, None] // 25)[:, None])[0])


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("k_descale", torch.ones(2, 3)),
        ("attention_chunk", -1),
        ("qv", torch.zeros(2, 3, 6, 31)),
        ("rotary_seqlens", ints(-1, 0)),
        ("page_table", torch.zeros(2, 4)),
        ("cu_seqlens_q", ints(0, 4, 7)),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_version_3_refuses_by_name_before_it_writes(default_backend, name, value):
    call = small_call(append="rotary") | {name: value}
    call["q"], before = call["q"].flatten(0, int(name == "cu_seqlens_q")), call["k_cache"].clone()
    with pytest.raises(RuntimeError, match=name):
        flash_attn_3.flash_attn_with_kvcache(**call)
    assert_same(call["k_cache"], before)


def test_the_new_functions_compile_whole(default_backend):
    def both(q, k, v, starts):
        packed = (x.flatten(0, 1) for x in (q, k, v))
        third = flash_attn_3.flash_attn_varlen_func(*packed, starts, starts, 9, 9, starts[1:] // 3, qv=q.flatten(0, 1))
        return kvstore.flash_attn_func(q, k, v, causal=True), third

    inputs = *torch.randn(3, 2, 9, 2, 32), ints(0, 9, 18)
    assert_same(torch.compile(both, fullgraph=True, backend="aot_eager")(*inputs), both(*inputs))
