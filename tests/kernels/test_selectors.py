"""What each selector chooses, and the summaries that it chooses from."""

import pytest
import torch

import kvstore
from tests.support import block_rules, reference
from tests.support.accuracy import FORMATS, assert_same
from tests.support.batch import Batch
from tests.support.block_rules import BLOCK_SELECTORS
from tests.support.retrieval import GRANULARITIES, SELECTORS, chosen, decode_step, key_lists, small_sparse, sparse_batch


def whole_numbers(*shape, largest=3):
    """With these every score is exact in any precision, and ties are common."""
    return torch.randint(-largest, largest + 1, shape).float()


def check_rule(backend, sparse, count=3, length=800, block_size=32):
    batch = Batch(backend, kv_dtype="bf16", heads=6, head_dim=20, sparse=sparse, block_size=block_size)
    k, q, importance = whole_numbers(length, 2, 20), whole_numbers(count, 6, 20), whole_numbers(length, 6).abs()
    seq = batch.add(k, k)
    batch.cache.set_importance(0, seq, importance)
    lists = key_lists(batch.cache.select(0, decode_step(batch, [count]), q))
    for i, end in enumerate(range(length - count + 1, length + 1)):
        assert lists[i] == block_rules.choose(q[i], k[:end], importance[:end], sparse, block_size)


@pytest.mark.parametrize("selector", BLOCK_SELECTORS)
@pytest.mark.parametrize("granularity", GRANULARITIES)
@pytest.mark.emulated
def test_block_selectors_follow_their_rule(backend, selector, granularity):
    check_rule(backend, small_sparse(300, selector=selector, granularity=granularity))
    aligned = small_sparse(384, selector=selector, granularity=granularity, sink_tokens=64, local_tokens=64, anchors=3)
    check_rule(backend, aligned, count=1, length=1280, block_size=64)


@pytest.mark.parametrize("selector", ["minmax", "max", "strided", "important"])
def test_a_blocks_anchors_stop_at_the_querys_position(backend, selector):
    check_rule(backend, small_sparse(300, selector=selector, local_tokens=1), count=40)


@pytest.mark.parametrize("granularity", GRANULARITIES)
def test_preselected_blocks_come_before_the_scored_ones(backend, granularity):
    check_rule(backend, small_sparse(300, selector="minmax", granularity=granularity, preselect=3))


@pytest.mark.parametrize("selector", SELECTORS)
def test_equal_scores_go_to_the_later_position(backend, selector):
    batch = sparse_batch(backend, budget=132, local_tokens=32, selector=selector)
    seq = batch.add(*batch.tokens(640))
    assert chosen(batch, seq, torch.zeros(1, 4, 64)) == [[*range(4), *range(512, 640)]] * 2


@pytest.mark.parametrize("selector", BLOCK_SELECTORS)
@pytest.mark.parametrize("kv_dtype", ["f32", "bf16", "q4_0", "rot4"])
def test_anchors_come_from_the_stored_keys(backend, selector, kv_dtype):
    batch = sparse_batch(backend, [70, 0], kv_dtype, selector=selector)
    for count in (1, 1, 40, 24):
        batch.append(batch.seqs[1], *batch.tokens(count))
    for seq, (k, _) in zip(batch.seqs, batch.stored(), strict=True):
        importance = torch.rand(len(k), 4)
        batch.cache.set_importance(0, seq, importance)
        expected = block_rules.all_anchors(k, importance, small_sparse(selector=selector), 32)
        torch.testing.assert_close(batch.cache.anchors(0, seq).float(), expected, rtol=2**-7, atol=1e-5)


def test_set_anchors_holds_until_the_block_is_written(backend):
    batch = sparse_batch(backend, [640], selector="mean", budget=76)
    cache, (seq,), q = batch.cache, batch.seqs, torch.ones(1, 4, 64)
    fork, original = cache.fork(seq), cache.anchors(0, seq)
    planted = original.clone()
    planted[7] = 2.0
    cache.set_anchors(0, seq, planted)
    batch.append(seq, *batch.tokens(1))
    assert all(set(range(224, 256)) <= set(keys) for keys in chosen(batch, seq, q))
    assert_same(cache.anchors(0, seq)[:20], planted)
    assert_same(cache.anchors(0, fork), original)
    cache.overwrite(0, seq, 230, *cache.get(0, seq, 230, 231))
    assert_same(cache.anchors(0, seq)[:20], original)


def test_a_sketch_has_no_anchors(default_backend):
    batch = sparse_batch(default_backend, [64], selector="sketch")
    with pytest.raises(ValueError, match="sketch"):
        batch.cache.anchors(0, batch.seqs[0])
    with pytest.raises(ValueError, match="sketch"):
        batch.cache.set_anchors(0, batch.seqs[0], torch.zeros(2, 4, 2, 64))


@pytest.mark.parametrize("selector", SELECTORS)
@pytest.mark.parametrize("kv_dtype", ["bf16", "rot4"])
def test_a_key_truncated_away_leaves_no_trace(backend, selector, kv_dtype):
    batch = sparse_batch(backend, kv_dtype=kv_dtype, selector=selector)
    (k, v), q = batch.tokens(900), batch.queries(1)
    seq = batch.add(k[:328], v[:328])
    batch.append(seq, 50 * q[:, ::2], v[:1])
    batch.cache.truncate(seq, 328)
    if selector != "sketch":
        assert_same(batch.cache.anchors(0, seq), batch.cache.anchors(0, batch.add(k[:328], v[:328])))
    batch.append(seq, k[328:], v[328:])
    fresh = batch.add(k, v)
    assert chosen(batch, seq, q) == chosen(batch, fresh, q)
    if selector != "sketch":
        assert_same(batch.cache.anchors(0, seq), batch.cache.anchors(0, fresh))


@pytest.mark.parametrize("selector", SELECTORS)
def test_summaries_follow_an_overwrite_and_leave_a_fork_alone(backend, selector):
    batch = sparse_batch(backend, [2000], selector=selector, budget=110)
    (seq,), q = batch.seqs, batch.queries(1)
    fork, before = batch.cache.fork(seq), chosen(batch, seq, q)
    block = next(b for b in range(2, 50) if all(32 * b + 31 not in keys for keys in before))
    batch.cache.overwrite(0, seq, 32 * block + 24, 20 * q[:, ::2].expand(8, 2, 64), torch.zeros(8, 2, 64))
    assert all(32 * block + 31 in keys for keys in chosen(batch, seq, q))
    assert chosen(batch, fork, q) == before


@pytest.mark.parametrize("selector", ["sketch", "minmax"])
def test_a_loud_head_does_not_take_the_whole_budget(backend, selector):
    batch = sparse_batch(backend, selector=selector, budget=300)
    (k, v), q = batch.tokens(4000), batch.queries(1)
    k[1234] = 4 * q[0, 1::2]
    q[:, ::2] *= 100
    assert all(1234 in keys for keys in chosen(batch, batch.add(k, v), q))


@pytest.mark.parametrize("kv_dtype", FORMATS)
@pytest.mark.parametrize("head_dim", [59, 256])
@pytest.mark.emulated
def test_auto_finds_a_matching_key_in_any_format_and_head_size(backend, kv_dtype, head_dim):
    batch = Batch(backend, kv_dtype=kv_dtype, head_dim=head_dim, sparse=small_sparse())
    (k, v), q = batch.tokens(1500), batch.queries(1)
    k[777] = 2 * q[0, ::2]
    assert all(777 in keys for keys in chosen(batch, batch.add(k, v), q))


@pytest.mark.parametrize(("kv_dtype", "offset"), [("bf16", 0), ("f16", 200), ("q8_0", 0), ("rot4", 0), ("rot4", 200)])
def test_auto_finds_64_keys_scattered_among_131072(backend, kv_dtype, offset):
    sparse = kvstore.Sparse(4096, dense_layers=0)
    batch = Batch(backend, kv_dtype=kv_dtype, kv_heads=1, head_dim=128, v_head_dim=1, sparse=sparse)
    (k, v), q = batch.tokens(131_072), batch.queries(1, torch.float32)
    q *= 128**0.5 / q.norm(dim=-1, keepdim=True)
    needles = torch.randperm(131_072)[: 4 * 64].view(4, 64)  # Each of the four query heads has its own.
    k[needles] = 1.1 * q[0, :, None, None]
    k[..., [3, 40, 77, 120]] += offset
    (keys,) = chosen(batch, batch.add(k, v), q)
    assert torch.isin(needles, torch.tensor(keys)).float().mean(1).min() >= 0.95
    assert batch.cache.recall(0, decode_step(batch, [1]), q).min() >= 0.95


def test_the_default_summaries_add_at_most_8_percent():
    plain, sparse = (kvstore.KVCache(1, 8, 128, sparse=each) for each in (None, kvstore.Sparse(dense_layers=0)))
    assert 1 < sparse.stats().block_bytes / plain.stats().block_bytes <= 1.08


@pytest.mark.parametrize("with_options", [False, True])
@pytest.mark.emulated
def test_observe_adds_the_queries_attention_to_each_keys_importance(backend, with_options):
    batch = sparse_batch(backend, [300, 50], selector="important")
    q, options = (
        batch.queries(21),
        {"window": 100, "softcap": 2.0, "sink_logits": torch.randn(4)} if with_options else {},
    )
    for _ in range(2):
        batch.cache.observe(0, batch.cache.view(batch.seqs, [20, 1]), q, **options)
    for seq, queries, (k, _) in zip(batch.seqs, q.split([20, 1]), batch.stored(), strict=True):
        expected = 2 * reference.weights(queries, k, **options)[0].sum(0).T
        torch.testing.assert_close(batch.cache.importance(0, seq), expected.float())


def test_importance_belongs_to_the_sequence(default_backend):
    batch = sparse_batch(default_backend, [100], selector="important")
    cache, (seq,), values = batch.cache, batch.seqs, torch.rand(100, 4)
    cache.set_importance(0, seq, values)
    fork = cache.fork(seq, 70)
    cache.observe(0, cache.view([seq], [1]), batch.queries(1))
    assert_same(cache.importance(0, fork), values[:70])
    cache.truncate(fork, 50)
    batch.append(fork, *batch.tokens(10))
    assert_same(cache.importance(0, fork), torch.cat([values[:50], torch.zeros(10, 4)]))


def test_a_forks_importance_does_not_move_its_parents_anchors(backend):
    batch = sparse_batch(backend, [800], selector="important")
    cache, (seq,), q = batch.cache, batch.seqs, batch.queries(1)
    cache.set_importance(0, seq, torch.rand(800, 4))
    before, fork = chosen(batch, seq, q), cache.fork(seq)
    cache.set_importance(0, fork, torch.rand(800, 4))
    assert chosen(batch, fork, q) != before
    assert chosen(batch, seq, q) == before
