"""Nothing outside a query's own keys reaches its result."""

import pytest
import torch

from tests.support.accuracy import FLOAT_FORMATS, FORMATS, assert_same
from tests.support.batch import Batch, assert_mean_positions, ramp


def nan_tokens(batch, count):
    return [torch.full_like(x, torch.nan) for x in batch.tokens(count)]


@pytest.mark.parametrize("kv_dtype", FORMATS)
@pytest.mark.emulated
def test_unused_slots_and_free_blocks_may_hold_nan(backend, kv_dtype):
    batch = ramp(backend, 5, kv_dtype, max_tokens=256)
    seq = batch.seqs[0]
    batch.append(seq, *nan_tokens(batch, 200))
    batch.cache.truncate(seq, 5)
    block = batch.cache.view([seq], [1]).block_table[0, 0].item()
    for pool in batch.cache.storage(0)[:2]:
        nan = torch.nan if pool.is_floating_point() else 0xFF
        pool[:block], pool[block + 1 :] = nan, nan
        if pool.is_floating_point():
            pool[block, 5:] = nan
    assert_mean_positions(batch, [2.0])
    assert_mean_positions(batch, [0.0, 0.5, 1.0, 1.5, 2.0])


@pytest.mark.parametrize("kv_dtype", FORMATS)
@pytest.mark.parametrize("count", [1, 40])
@pytest.mark.parametrize("head_dim", [20, 64, 80])
def test_other_heads_and_sequences_may_hold_nan(backend, kv_dtype, count, head_dim):
    batch = Batch(backend, kv_dtype=kv_dtype, head_dim=head_dim)
    (k, v), q = batch.tokens(75), batch.queries(count)

    def between(neighbour, neighbours_q):
        """Both batches have the same shape, by which a GPU splits the keys."""
        seqs = [batch.add(*neighbour), batch.add(k, v), batch.add(*neighbour)]
        queries = torch.cat([neighbours_q, q, neighbours_q])
        results = batch.cache.attend(0, batch.cache.view(seqs, [count] * 3), queries, return_lse=True)
        return [x[count:-count, :2] for x in results]

    expected = between(batch.tokens(50), q)
    k[:, 1], v[:, 1], q[:, 2:] = torch.nan, torch.nan, torch.nan
    assert_same(between(nan_tokens(batch, 50), torch.full_like(q, torch.nan)), expected)


@pytest.mark.parametrize("kv_dtype", FORMATS)
@pytest.mark.parametrize("kept", [0, 40])
def test_freed_tokens_never_show_through_slots_reserved_and_not_written(backend, kv_dtype, kept):
    def leftovers(secret):
        torch.manual_seed(0)
        batch = Batch(backend, [kept], kv_dtype, max_tokens=256)
        owner = batch.cache.fork(batch.seqs[0])
        batch.append(owner, *(x * secret for x in batch.tokens(150)))
        heir = batch.cache.fork(owner, kept)
        batch.cache.free(owner)
        step = batch.cache.extend([heir], [150])
        return batch.cache.get(0, heir), batch.cache.attend(0, step, batch.queries(150))

    assert_same(leftovers(1.0), leftovers(-3.0))


@pytest.mark.parametrize("kv_dtype", [*FLOAT_FORMATS, "q8_0", "q4_1"])
def test_keys_left_out_of_visible_are_not_read(backend, kv_dtype):
    batch = Batch(backend, kv_dtype=kv_dtype)
    (k, v), q = batch.tokens(200), batch.queries(1)
    visible = torch.arange(1, 200, 2, dtype=torch.int32)[None, None]
    expected = batch.attend(batch.add(k, v), q, visible=visible)
    k[::2], v[::2] = torch.nan, torch.nan
    assert_same(batch.attend(batch.add(k, v), q, visible=visible), expected)


@pytest.mark.parametrize("kv_dtype", FLOAT_FORMATS)
@pytest.mark.parametrize("count", [1, 40])
@pytest.mark.emulated
def test_a_nan_that_a_query_does_see_is_not_hidden(backend, kv_dtype, count):
    batch = Batch(backend, kv_dtype=kv_dtype)
    k, v = batch.tokens(100)
    k[17, 0, 3] = torch.nan
    out, _ = batch.attend(batch.add(k, v), batch.queries(count))
    assert out[:, :2].isnan().all()
    assert out[:, 2:].isfinite().all()
