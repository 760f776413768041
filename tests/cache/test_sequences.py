"""Sequences, steps and blocks: what belongs to whom."""

import pytest
import torch

import kvstore
from tests.support.accuracy import FLOAT_DTYPES, FORMATS, assert_attention, assert_same
from tests.support.batch import Batch


def test_a_step_describes_its_sequences(backend):
    batch = Batch(backend, [30, 0])
    step = batch.cache.extend(batch.seqs, [5, 1])
    assert step.cache_seqlens.tolist() == [35, 1]
    assert step.cu_seqlens_q.tolist() == [0, 5, 6]
    assert len({*step.block_table[0, :2].tolist(), step.block_table[1, 0].item()}) == 3
    for tensor in (step.block_table, step.cache_seqlens, step.cu_seqlens_q):
        assert (tensor.dtype, tensor.device.type) == (torch.int32, backend.device)


def test_a_view_adds_nothing(default_backend):
    batch = Batch(default_backend, [32])
    before = batch.cache.stats()
    assert batch.cache.view(batch.seqs, [4]).cache_seqlens.tolist() == [32]
    assert batch.cache.stats() == before


def test_sequence_ids_are_never_reused():
    cache, ids = kvstore.KVCache(1, 1, 8), set()
    for _ in range(20):
        seq = cache.new_sequence()
        child = cache.fork(seq)
        ids |= {seq, child}
        cache.free(seq)
        cache.free(child)
    assert len(ids) == 40


def test_stats_count_blocks_bytes_and_tokens(default_backend):
    stats = Batch(default_backend, [33, 5], "bf16", layers=3, v_head_dim=32, max_tokens=320).cache.stats()
    assert (stats.used_blocks, stats.free_blocks, stats.sequences, stats.tokens) == (3, 7, 2, 38)
    assert stats.block_bytes == 3 * 32 * 2 * (64 + 32) * 2
    assert stats.used_bytes == 3 * stats.block_bytes
    assert Batch(default_backend, [1]).cache.stats().free_blocks is None


def test_extend_is_all_or_nothing(default_backend):
    batch = Batch(default_backend, [32, 32, 32], max_tokens=5 * 32)
    before, stored = batch.cache.stats(), batch.stored()
    with pytest.raises(kvstore.CacheFullError):
        batch.cache.extend(batch.seqs, [1, 1, 1])
    assert batch.cache.stats() == before
    assert_same(batch.stored(), stored)
    assert batch.cache.extend(batch.seqs[:2], [1, 1]).cache_seqlens.tolist() == [33, 33]


def test_a_copy_on_write_that_does_not_fit_changes_nothing(default_backend):
    batch = Batch(default_backend, [40], max_tokens=64)
    batch.seqs.append(batch.cache.fork(batch.seqs[0]))
    stored = batch.stored()
    with pytest.raises(kvstore.CacheFullError):
        batch.cache.extend(batch.seqs[1:], [1])
    with pytest.raises(kvstore.CacheFullError):
        batch.cache.overwrite(0, batch.seqs[1], 0, *batch.tokens(1))
    assert_same(batch.stored(), stored)


def test_the_last_owner_of_a_shared_block_needs_no_copy(default_backend):
    batch = Batch(default_backend, [40], max_tokens=96)
    batch.cache.extend([batch.seqs[0], batch.cache.fork(batch.seqs[0])], [1, 1])
    assert batch.cache.stats().used_blocks == 3


@pytest.mark.parametrize("kv_dtype", FORMATS)
def test_a_fork_shares_blocks_and_copies_one_on_its_first_write(backend, kv_dtype):
    batch = Batch(backend, [100], kv_dtype, layers=2)
    cache, (parent,), before = batch.cache, batch.seqs, batch.stored(1)
    child = cache.fork(parent, 70)
    assert (cache.length(child), cache.stats().used_blocks) == (70, 4)
    batch.append(child, *batch.tokens(10))
    assert cache.stats().used_blocks == 5
    assert_same(batch.stored(1), before)
    cache.free(parent)
    assert cache.stats().used_blocks == 3
    assert_same(cache.get(1, child, stop=70), tuple(x[:70] for x in before[0]))


@pytest.mark.parametrize("kv_dtype", FORMATS)
def test_overwrite_changes_one_layer_of_one_sequence(backend, kv_dtype):
    batch = Batch(backend, [100], kv_dtype, layers=2)
    cache, (seq,), (before,) = batch.cache, batch.seqs, batch.stored()
    fork, new = cache.fork(seq), batch.tokens(41)
    cache.overwrite(1, seq, 25, *new)
    assert_same(cache.get(0, seq), before)
    assert_same(cache.get(1, fork), before)
    for after, old, written in zip(cache.get(1, seq), before, new, strict=True):
        assert_same((after[:25], after[66:]), (old[:25], old[66:]))
        assert (after[25:66] - written).norm() < {"rot3": 0.25, "rot2": 0.45}.get(kv_dtype, 0.2) * written.norm()


@pytest.mark.parametrize("kv_dtype", ["f32", "q4_1", "rot4"])
@pytest.mark.parametrize("dtype", FLOAT_DTYPES.values())
def test_get_returns_any_range_in_any_dtype(backend, kv_dtype, dtype):
    batch = Batch(backend, [100], kv_dtype)
    (whole,) = batch.stored()
    for start, stop in [(0, 1), (31, 33), (45, 100), (70, 70), (100, 100)]:
        assert_same(
            batch.cache.get(0, batch.seqs[0], start, stop, dtype), tuple(x[start:stop].to(dtype) for x in whole)
        )


def test_the_pool_grows_without_moving(default_backend):
    batch = Batch(default_backend, [1], "bf16", layers=2)
    addresses = [batch.cache.storage(layer).k_pool.data_ptr() for layer in range(2)]
    for _ in range(10):
        batch.append(batch.seqs[0], *batch.tokens(5000))
    assert [batch.cache.storage(layer).k_pool.data_ptr() for layer in range(2)] == addresses


def test_a_step_outlives_the_growth_of_the_pool(backend):
    batch = Batch(backend, [0])
    step, tokens = batch.cache.extend(batch.seqs, [10]), batch.tokens(10)
    batch.add(*batch.tokens(5000))
    batch.cache.update(0, step, *tokens)
    assert_same(batch.stored()[0], tokens)


@pytest.mark.parametrize("kv_dtype", ["bf16", "rot4"])
def test_a_static_step_keeps_its_addresses_and_its_unused_rows_do_nothing(backend, kv_dtype):
    batch = Batch(backend, [40, 5, 70], kv_dtype, max_tokens=1024)
    cache, step = batch.cache, batch.cache.static_step(4, 8, 256)

    def layout():
        return [(x.data_ptr(), x.shape) for x in (step.block_table, step.cache_seqlens, step.cu_seqlens_q)]

    first_layout = layout()
    for rows, counts in [([0, 1, 2], [1, 6, 1]), ([2], [3]), ([1, 0], [1, 1])]:
        seqs, used = [batch.seqs[row] for row in rows], sum(counts)
        before, (k, v), q = batch.stored(), batch.tokens(8), batch.queries(8)
        k[used:], v[used:], q[used:] = torch.nan, torch.nan, torch.nan
        assert cache.extend(seqs, counts, out=step) is step
        cache.update(0, step, k, v)
        out, lse = cache.attend(0, step, q, return_lse=True)
        assert_attention(out[:used], lse[:used], q[:used], [cache.get(0, seq) for seq in seqs], counts, kv_dtype)
        assert not out[used:].any()
        assert_same([cache.get(0, seq, stop=len(old[0])) for seq, old in zip(batch.seqs, before, strict=True)], before)
    assert layout() == first_layout
