"""The arguments and the operator that serve a patched model's planned step."""

import pytest
import torch

import kvstore
from tests.support.accuracy import assert_attention, assert_same
from tests.support.batch import Batch
from tests.support.op_calls import ops

pytestmark = pytest.mark.emulated


def attend(batch, step, q, **arguments):
    paging = step.block_table, step.cache_seqlens, step.cu_seqlens_q
    return ops.attend(q, *batch.cache.storage(0)[:2], *paging, *batch.cache.formats, batch.v_head_dim, **arguments)


@pytest.mark.parametrize("kv_dtype", ["f32", "bf16", "q8_0"])
def test_each_query_sees_from_its_own_first_key(backend, kv_dtype):
    batch, counts = Batch(backend, [300, 150], kv_dtype), [100, 1]
    firsts = torch.cat([torch.randint(260, (100,)).sort().values, torch.tensor([70])]).int()
    q = batch.queries(101)
    out, lse = attend(batch, batch.cache.view(batch.seqs, counts), q, query_first_keys=firsts, window=200)
    mask = torch.arange(300) >= firsts[:, None, None]
    assert_attention(out, lse, q, batch.stored(), counts, kv_dtype, mask=mask, window=200)


@pytest.mark.parametrize("firsts", [[3, 2], [-1, 0]])
def test_first_keys_that_fall_are_refused(default_backend, firsts):
    batch = Batch(default_backend, [30])
    with pytest.raises((RuntimeError, ValueError), match="query_first_keys"):
        attend(batch, batch.cache.view(batch.seqs, [2]), batch.queries(2), query_first_keys=torch.tensor(firsts).int())


@pytest.mark.parametrize(
    "options", [{}, {"window": 50}, {"exact_tokens": 9}, {"v_from_k": True, "v_head_dim": 32}], ids=str
)
@pytest.mark.parametrize("kv_dtype", ["bf16", "rot4"])
def test_the_fused_decode_is_update_and_attend(backend, kv_dtype, options):
    batch = Batch(backend, [400, 31, 0], kv_dtype, **options)
    cache, q, (k, v) = batch.cache, batch.queries(3), batch.tokens(3)
    twins = [cache.fork(seq) for seq in batch.seqs]
    cache.update(0, step := cache.extend(twins, [1] * 3), k, v)
    expected = cache.attend(0, step, q, scale=0.2)
    as_in_a_model = (None if x is None else x[:, :, None] for x in (q, k, v))
    assert_same(cache.pool.decode(0, cache.extend(batch.seqs, [1] * 3), *as_in_a_model, 0.2)[:, 0], expected)
    assert_same(cache.get(0, batch.seqs[1]), cache.get(0, twins[1]))


def test_the_fused_decode_keeps_summaries_up_to_date(backend):
    batch = Batch(backend, [31], sparse=kvstore.Sparse(selector="mean"))
    cache, (k, v) = batch.cache, batch.tokens(1)
    cache.update(0, cache.extend([twin := cache.fork(batch.seqs[0])], [1]), k, v)
    cache.pool.decode(0, cache.extend(batch.seqs, [1]), *(x[:, :, None] for x in (batch.queries(1), k, v)), 0.2)
    blocks = cache.view([batch.seqs[0], twin], [0, 0]).block_table[:, 0].tolist()
    assert blocks[0] != blocks[1]
    assert_same(*cache.storage(0).summaries[blocks])
