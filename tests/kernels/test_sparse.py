"""Sparse attention reads exactly what `select` chooses, when and where `Sparse` says."""

import numpy as np
import pytest
import torch

import kvstore
from kvstore.blocks import pool
from tests.support import reference
from tests.support.accuracy import FORMATS, assert_attention, assert_same
from tests.support.batch import Batch
from tests.support.random_options import NAMES, RandomOptions
from tests.support.retrieval import (
    GRANULARITIES,
    SELECTORS,
    chosen,
    decode_step,
    key_lists,
    reading,
    small_sparse,
    sparse_batch,
)

TWO_KINDS = pytest.mark.parametrize("selector", ["sketch", "minmax"])


def check_sparse(batch, step, counts, layer=0, **options):
    """Assert that `attend` equals the reference over the selected keys, and return those."""
    q = batch.queries(sum(counts))
    read = reading(batch.cache, layer, step, q, **options)
    out, lse = batch.cache.attend(layer, step, q, return_lse=True, **options)
    assert_attention(out, lse, q, batch.stored(layer), counts, batch.kv_dtype, **options | read)
    return key_lists(read["visible"])


@pytest.mark.parametrize("selector", SELECTORS)
@pytest.mark.parametrize("granularity", GRANULARITIES)
def test_attend_reads_exactly_the_selected_keys(backend, selector, granularity):
    batch = sparse_batch(backend, [1000, 333], selector=selector, granularity=granularity)
    lists = check_sparse(batch, decode_step(batch, [1, 3]), [1, 3])
    for token, p in zip(lists, [999, 330, 331, 332], strict=True):
        assert len(token) == {"layer": 1, "kv_head": 2, "q_head": 4}[granularity]
        for keys in token:
            assert 200 - 32 < len(keys) <= 200
            assert (keys[:4], keys[-40:]) == ([0, 1, 2, 3], [*range(p - 39, p + 1)])


@TWO_KINDS
@pytest.mark.parametrize("kv_dtype", [*FORMATS, ("q8_0", "rot4")], ids=str)
def test_retrieval_in_every_format(backend, selector, kv_dtype):
    batch = sparse_batch(backend, [700], kv_dtype, selector=selector)
    assert len(check_sparse(batch, decode_step(batch, [1]), [1])[0][0]) <= 200


@TWO_KINDS
def test_retrieval_in_a_latent_cache(backend, selector):
    shape = {"heads": 16, "kv_heads": 1, "head_dim": 576, "v_head_dim": 512, "v_from_k": True}
    batch = Batch(backend, [700], "bf16", sparse=small_sparse(selector=selector), **shape)
    assert len(check_sparse(batch, decode_step(batch, [1]), [1])[0][0]) <= 200


@TWO_KINDS
@pytest.mark.parametrize("name", [name for name in NAMES if name not in ("rope", "visible")])
def test_options_apply_and_no_hidden_key_is_chosen(backend, selector, name):
    batch, counts = sparse_batch(backend, [900, 500], selector=selector, granularity="q_head"), [1, 5]
    options = RandomOptions(batch, counts).draw([name, "alibi_slopes"] if name == "positions" else [name])
    lists = iter(check_sparse(batch, decode_step(batch, counts), counts, **options))
    for (q, own), (k, _) in zip(
        reference.per_sequence(batch.queries(6), [900, 500], counts, options), batch.stored(), strict=True
    ):
        rule = {key: own[key] for key in ("causal", "window", "sink_tokens", "mask", "tree_mask") if key in own}
        for seen in reference.seen_keys(len(q), 4, len(k), **rule):
            assert all(seen[head, keys].all() for head, keys in enumerate(next(lists)))


@TWO_KINDS
def test_the_budget_is_not_spent_on_hidden_keys(backend, selector):
    batch = sparse_batch(backend, [2000], selector=selector)
    for options in ({"window": 400}, {"mask": torch.arange(2000) >= 1600}):
        assert all(160 < len(keys) <= 200 for keys in chosen(batch, batch.seqs[0], batch.queries(1), **options))


def test_rope_is_refused_with_retrieval(default_backend):
    batch = sparse_batch(default_backend, [500])
    with pytest.raises(ValueError, match="rope"):
        batch.attend(batch.seqs[0], batch.queries(1), **RandomOptions(batch, [1]).rope())


@pytest.mark.parametrize("selector", SELECTORS)
def test_sequences_within_the_budget_are_dense(backend, selector):
    batch = sparse_batch(backend, [199, 200, 201, 30, 0], selector=selector)
    lists = check_sparse(batch, decode_step(batch, [1] * 5), [1] * 5)
    assert [lists[row] for row in (0, 1, 3, 4)] == [[[*range(length)]] * 2 for length in (199, 200, 30, 0)]
    assert all(len(keys) <= 200 for keys in lists[2])


@TWO_KINDS
def test_each_flagged_query_chooses_as_if_it_came_alone(backend, selector):
    batch = sparse_batch(backend, [260], selector=selector, budget=220)
    q = batch.queries(50)
    together = key_lists(batch.cache.select(0, decode_step(batch, [50]), q))
    assert together == [chosen(batch, batch.cache.fork(batch.seqs[0], 211 + i), q[i, None]) for i in range(50)]


def test_only_flagged_sequences_past_the_dense_layers_are_sparse(backend):
    batch = sparse_batch(backend, [500, 500], layers=2, dense_layers=1)

    def keys_read(layer, counts, **flags):
        lists = check_sparse(batch, batch.cache.view(batch.seqs, counts, **flags), counts, layer)
        return [len(token[0]) if len(token[0]) > 200 else "sparse" for token in lists]

    assert keys_read(0, [1, 2]) == [500, 499, 500]
    assert keys_read(1, [1, 2]) == ["sparse", 499, 500]
    assert keys_read(1, [1, 2], decode=[False, True]) == [500, "sparse", "sparse"]


def test_one_call_can_be_dense_or_take_another_budget(backend):
    batch = sparse_batch(backend, [900], selector="minmax")
    (seq,), q = batch.seqs, batch.queries(1)
    assert_attention(*batch.attend(seq, q, sparse=False), q, batch.stored(), [1], "f32")
    wider = small_sparse(500, selector="minmax")
    step = decode_step(batch, [1])
    visible = batch.cache.select(0, step, q, sparse=wider)
    assert 468 < len(key_lists(visible)[0][0]) <= 500
    assert_attention(*batch.attend(seq, q, sparse=wider), q, batch.stored(), [1], "f32", visible=visible)
    with pytest.raises(ValueError, match="selector"):
        batch.attend(seq, q, sparse=small_sparse(selector="mean"))


def test_a_cache_without_summaries_refuses_retrieval(default_backend):
    batch = Batch(default_backend, [500])
    with pytest.raises(ValueError, match="sparse"):
        batch.attend(batch.seqs[0], batch.queries(1), sparse=small_sparse())


@TWO_KINDS
@pytest.mark.parametrize(("share", "budget"), [(0.25, 500), (0.001, 4 + 40 + 32), (1.0, 2000)])
def test_a_float_budget_is_a_share_of_the_length(backend, selector, share, budget):
    batch = sparse_batch(backend, [2000], selector=selector, budget=share)
    assert all(budget - 32 < len(keys) <= budget for keys in chosen(batch, batch.seqs[0], batch.queries(1)))


@TWO_KINDS
def test_top_p_stops_early_only_when_attention_is_peaked(backend, selector):
    batch = sparse_batch(backend, selector=selector, budget=1000, top_p=0.9, granularity="q_head")
    (k, v), q = batch.tokens(4000), batch.queries(1)
    k[1234, 0], q[0, 1] = 5 * q[0, 0], 0
    peaked, flat, *_ = chosen(batch, batch.add(k, v), q)
    assert 1234 in peaked
    assert len(peaked) < 200
    assert 968 < len(flat) <= 1000


@pytest.mark.parametrize("key", [0, 3990])
def test_top_p_counts_the_mass_of_sink_and_local_tokens(backend, key):
    batch = sparse_batch(backend, budget=1000, top_p=0.9, granularity="q_head")
    (k, v), q = batch.tokens(4000), batch.queries(1)
    k[key, 0] = 200 * q[0, 0] / q[0, 0].norm()
    assert len(chosen(batch, batch.add(k, v), q)[0]) == 44


def test_a_sketch_reads_preselected_blocks_too(backend):
    batch = sparse_batch(backend, [2000], selector="sketch", preselect=2)
    importance = torch.zeros(2000, 4)
    importance[[330, 1000]] = 1
    batch.cache.set_importance(0, batch.seqs[0], importance)
    for keys in chosen(batch, batch.seqs[0], batch.queries(1)):
        assert {*range(320, 352), *range(992, 1024)} <= set(keys)
        assert len(keys) <= 200


@TWO_KINDS
def test_recall_is_the_chosen_share_of_the_dense_mass(backend, selector):
    batch = sparse_batch(backend, [900], selector=selector)
    step, q, ((k, v),) = decode_step(batch, [2]), batch.queries(2), batch.stored()
    visible = batch.cache.select(0, step, q, softcap=3.0)
    mass = reference.weights(q, k, softcap=3.0)[0]
    expected = (mass * reference.seen_keys(2, 4, 900, visible=visible)).sum(-1).float()
    torch.testing.assert_close(batch.cache.recall(0, step, q, softcap=3.0), expected)
    plain = Batch(backend)
    plain_step = plain.cache.view([plain.add(k, v)], [2])
    torch.testing.assert_close(plain.cache.recall(0, plain_step, q, softcap=3.0, visible=visible), expected)


def decode_one(batch, seq, layers=(0,)):
    """Append a token and attend with a new query; return for each layer the keys that the first KV head read."""
    step, read = batch.append(seq, *batch.tokens(1)), []
    for layer in layers:
        q = batch.queries(1)
        visible = batch.cache.select(layer, step, q)
        out, lse = batch.cache.attend(layer, step, q, return_lse=True)
        assert_attention(out, lse, q, [batch.cache.get(layer, seq)], [1], "f32", visible=visible)
        read.append(key_lists(visible)[0][0])
    return read


def distant(keys):
    """The keys that were retrieved rather than local, in a sequence of about 2,000 tokens."""
    return [key for key in keys if key < 1900]


@TWO_KINDS
def test_a_choice_is_reused_across_tokens_while_the_local_ones_move(backend, selector):
    batch = sparse_batch(backend, [2000], selector=selector, reuse_tokens=4)
    reads = [decode_one(batch, batch.seqs[0])[0] for _ in range(9)]
    assert [distant(reads[i]) == distant(reads[i + 1]) for i in range(8)] == [True, True, True, False] * 2
    for p, keys in enumerate(reads, start=2000):
        assert keys[-40:] == [*range(p - 39, p + 1)]
        assert len(keys) <= 200


@TWO_KINDS
def test_a_choice_is_reused_across_layers_counted_from_the_dense_ones(backend, selector):
    batch = sparse_batch(backend, [2000], selector=selector, layers=5, dense_layers=1, reuse_layers=2)
    dense, first, second, third, fourth = decode_one(batch, batch.seqs[0], range(5))
    assert len(dense) == 2001
    assert first == second != third == fourth


@TWO_KINDS
def test_a_reused_choice_goes_to_a_fork_and_is_dropped_by_a_change_below_it(backend, selector):
    batch = sparse_batch(backend, [2000], selector=selector, reuse_tokens=16)
    cache, (seq,) = batch.cache, batch.seqs
    (first,) = decode_one(batch, seq)
    inherits, truncated, overwritten = (cache.fork(seq) for _ in range(3))
    cache.truncate(truncated, 1999)
    batch.append(truncated, *batch.tokens(2))
    cache.overwrite(0, overwritten, 500, *batch.tokens(1))
    kept = [distant(decode_one(batch, each)[0]) == distant(first) for each in (inherits, truncated, overwritten, seq)]
    assert kept == [True, False, False, True]


@TWO_KINDS
def test_select_and_recall_leave_no_choice_behind(backend, selector):
    batch = sparse_batch(backend, [2001], selector=selector, reuse_tokens=16)
    (seq,), q = batch.seqs, batch.queries(1)
    untouched = batch.cache.fork(seq)
    batch.cache.select(0, batch.cache.view([seq], [1]), -q)
    batch.cache.recall(0, batch.cache.view([seq], [1]), -q)
    assert_same(batch.attend(seq, q), batch.attend(untouched, q))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
def test_retrieval_ignores_the_default_dtype(default_backend, dtype):
    cache = default_backend.cache(1, 1, 32, sparse=kvstore.Sparse(399, dense_layers=0, preselect=1))
    seqs, k = [cache.new_sequence(), cache.new_sequence()], torch.randn(1000, 1, 32)
    cache.update(0, cache.extend(seqs, [500, 500]), k, k)
    cache.observe(0, cache.view(seqs[1:], [1]), k[:1])
    step = cache.view(seqs, [1, 1])
    expected = cache.attend(0, step, k[:2])
    torch.set_default_dtype(dtype)
    try:
        found = cache.attend(0, step, k[:2])
    finally:
        torch.set_default_dtype(torch.float32)
    assert_same(found, expected)
    assert cache.read_counts() == (4 * 399, 4 * 500)


def test_numpy_values_serve_as_settings_and_flags(default_backend, tmp_path):
    assert type(kvstore.Sparse(np.float32(0.25)).budget) is float
    assert kvstore.Streaming(np.int8(127), np.int8(4)).span == 131
    settings = {"sink_tokens": np.int8(100), "reuse_tokens": np.int32(4), "top_p": np.float32(1)}
    sparse = kvstore.Sparse(np.int64(400), dense_layers=0, **settings)
    cache = default_backend.cache(1, 1, 32, v_from_k=np.False_, sparse=sparse)
    seq, k = cache.new_sequence(), torch.randn(500, 1, 32)
    cache.update(0, cache.extend([seq], [500]), k, k)
    step = cache.view([seq], [2], decode=[np.True_])
    found = cache.attend(0, step, k[:2], scale=np.float32(0.125), softcap=np.int64(30), causal=np.True_)
    assert cache.read_counts() == (2 * 400, 499 + 500)
    assert_same(found, cache.attend(0, step, k[:2], scale=0.125, softcap=30.0))
    cache.save(tmp_path / "saved", seq)
    assert cache.length(cache.load(tmp_path / "saved")) == 500


def test_overwriting_in_the_middle_of_a_step_drops_that_sequences_choice(backend):
    batch = sparse_batch(backend, [2000, 2000, 2000], layers=2, reuse_layers=2)
    cache, q, step = batch.cache, batch.queries(3), decode_step(batch, [1, 1, 1])
    own = key_lists(cache.select(1, step, -q))
    cache.attend(0, step, q)
    followed = key_lists(cache.select(1, step, -q))
    assert all(a != b for a, b in zip(own, followed, strict=True))
    cache.overwrite(0, batch.seqs[1], 500, *batch.tokens(1))
    cache.overwrite(1, batch.seqs[2], 500, *batch.tokens(1))  # these keys had no part in the choice
    assert key_lists(cache.select(1, step, -q)) == [followed[0], own[1], followed[2]]


@pytest.mark.parametrize("heads", [2, 8])
@pytest.mark.parametrize(("reuse", "layer"), [({"reuse_tokens": 16}, 0), ({"reuse_layers": 2}, 1)], ids=str)
def test_a_choice_for_each_head_is_not_reused_by_another_number_of_heads(default_backend, reuse, layer, heads):
    batch = sparse_batch(default_backend, [2001], layers=2, granularity="q_head", **reuse)
    (seq,), q = batch.seqs, torch.randn(1, heads, 64)
    for _ in range(2):
        step = batch.append(seq, *batch.tokens(1))
        batch.cache.attend(0, step, batch.queries(1))
    afresh = batch.cache.select(layer, step, q, sparse=small_sparse(granularity="q_head", compensate=False))
    assert_same(batch.cache.select(layer, step, q), afresh)


def test_a_top_p_too_small_for_float32_still_stops_at_once(backend):
    batch = sparse_batch(backend, [2000])
    q = batch.queries(1)
    least, small = (chosen(batch, batch.seqs[0], q, sparse=small_sparse(top_p=top_p)) for top_p in (1e-50, 1e-9))
    assert least == small
    assert len(least[0]) < 100


def test_a_prompt_beside_a_sparse_token_gets_no_list_of_keys(default_backend, monkeypatch):
    batch, counts = sparse_batch(default_backend, [600, 900, 700]), [1, 300, 1]
    q, mask, results, call = batch.queries(302), torch.rand(302, 1, 900) < 0.9, [], pool.call
    monkeypatch.setattr(pool, "call", lambda *args, **more: results.append(call(*args, **more)) or results[-1])
    found = batch.cache.attend(0, batch.cache.view(batch.seqs, counts), q, mask=mask)
    assert [len(result[2]) for result in results if len(result) == 5] == [2]
    rows = zip(batch.seqs, q.split(counts), mask.split(counts), strict=True)
    assert torch.equal(found, torch.cat([batch.attend(seq, own, mask=part)[0] for seq, own, part in rows]))
