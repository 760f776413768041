"""`compensate`: the choice by estimated shares, and the mass of the skipped keys, against their rule in float64."""

import dataclasses

import pytest
import torch

import kvstore
from tests.support import reference, sketch_rule
from tests.support.accuracy import assert_attention, assert_same, relative_rms
from tests.support.batch import Batch, ExactBatch
from tests.support.retrieval import GRANULARITIES, chosen, decode_step, reading, small_sparse, sparse_batch

# Queries meet the signs in 5 bits on a CPU, and a GPU keeps scores in bins. Both err by about 0.04 of a unit score.
MERIT_ERROR, FLOOR_ERROR = 0.25, 0.04


def uneven_batch(backend, length, sparse, kv_dtype="f32", head_dim=64, heads=8):
    """Neighbouring keys are alike, heads differ in loudness, and the first has a sink that holds most of its mass."""
    batch = Batch(backend, kv_dtype=kv_dtype, heads=heads, head_dim=head_dim, sparse=sparse)
    (k, v), q = batch.tokens(length), batch.queries(1, torch.float32)
    k += 0.5 * batch.tokens(length // 32 + 1)[0].repeat_interleave(32, 0)[:length] + 1
    q *= torch.linspace(0.6, 1.2, heads)[:, None]
    k[0, 0] += 12 * head_dim**0.5 * q[0, 0] / q[0, 0].square().sum()
    batch.add(k, v)
    return batch, q


def check_rule(batch, q, seq=0, **options):
    cache, step = batch.cache, decode_step(batch, [1], [seq])
    read, (k, v), sparse = reading(cache, 0, step, q, **options), cache.get(0, seq), cache.sparse
    visible = read["visible"]
    expected = sketch_rule.floors(q, k, sparse, visible, **options)
    torch.testing.assert_close(read["floors"][0, :, 0], expected, rtol=0, atol=FLOOR_ERROR)
    assert (read["floors"][0, :, 1:] == torch.tensor([sparse.sink_tokens, len(k) - sparse.local_tokens])).all()
    result = cache.attend(0, step, q, return_lse=True, **options)
    assert_attention(*result, q, [(k, v)], [1], batch.kv_dtype, **read, **options)
    if sparse.top_p or sparse.preselect:
        return
    merits = sketch_rule.merits(q, k, sparse, visible.shape[1], **options)
    listed = reference.seen_keys(1, len(merits), len(k), visible=visible)[0]
    assert (listed.sum(1) == sparse.budget).all()
    for own, taken in zip(merits, listed, strict=True):
        cut = own[~own.isnan()].topk(int((taken & ~own.isnan()).sum())).values[-1]
        assert not (own[taken] < cut - MERIT_ERROR).any() and not (own[~taken] > cut + MERIT_ERROR).any()


@pytest.mark.emulated
@pytest.mark.parametrize("granularity", GRANULARITIES)
@pytest.mark.parametrize(("length", "budget"), [(1003, 200), (9000, 400)])
@pytest.mark.parametrize("head_dim", [64, 128])
def test_the_choice_and_the_floors_follow_their_rule(backend, granularity, length, budget, head_dim):
    check_rule(*uneven_batch(backend, length, small_sparse(budget, granularity=granularity), "f32", head_dim))


@pytest.mark.parametrize(("kv_dtype", "heads"), [("bf16", 8), ("f16", 2), ("q8_0", 6), ("rot4", 20)])
def test_the_rule_holds_in_other_formats_and_groups(backend, kv_dtype, heads):
    check_rule(*uneven_batch(backend, 6000, small_sparse(400), kv_dtype, 128, heads))


@pytest.mark.parametrize("name", ["softcap", "alibi_slopes", "mask", "window"])
def test_options_apply_to_the_estimates(backend, name):
    batch, q = uneven_batch(backend, 6000, small_sparse(400))
    options = {"softcap": 2.0, "alibi_slopes": torch.rand(8) / 1000, "mask": torch.rand(1, 8, 6000) < 0.7}
    check_rule(batch, q, **{name: options.get(name, 3000)})


@pytest.mark.parametrize("settings", [{"top_p": 0.3}, {"preselect": 3}], ids=str)
def test_other_ways_to_choose_get_their_floors_too(backend, settings):
    batch, q = uneven_batch(backend, 6000, small_sparse(600, **settings))
    batch.cache.set_importance(0, 0, torch.rand(6000, 8))
    check_rule(batch, q)


def test_top_p_stops_at_the_same_keys_either_way(backend):
    batch, q = uneven_batch(backend, 3000, sparse := small_sparse(1500, top_p=0.4))
    step, plain = decode_step(batch, [1]), dataclasses.replace(sparse, compensate=False)
    assert_same(batch.cache.select(0, step, q), batch.cache.select(0, step, q, sparse=plain))


def test_heads_that_agree_fill_the_budget_from_a_second_scan(backend):
    """The best keys lie only in tiles that the sample reads, so that it sets every threshold too high."""
    batch = sparse_batch(backend, budget=1044)
    (k, v), q = batch.tokens(40_000), batch.queries(1)[:, ::2].repeat_interleave(2, 1)
    every = 1250 // 64
    k[every // 2 * 64 :: every * 64] += q[0, ::2] / 2
    for offset in range(1, 8):
        k[every // 2 * 64 + offset :: every * 64] += q[0, ::2] / 2
    batch.add(k, v)
    check_rule(batch, q)


@pytest.mark.parametrize("head_dim", [64, 128])
def test_flat_attention_gets_its_whole_mass_back(backend, head_dim):
    batch = Batch(backend, [5000], "bf16", head_dim=head_dim, sparse=small_sparse())
    _, lse = batch.attend(0, torch.zeros_like(batch.queries(1)))
    torch.testing.assert_close(lse.exp(), torch.full_like(lse, 5000), rtol=1e-3, atol=0)


def test_it_brings_the_output_closer_to_dense_attention(backend):
    """Far values differ from the local ones, which retrieval alone gives too much weight."""
    batch = sparse_batch(backend)
    (k, v), q = batch.tokens(4000), batch.queries(1)
    v[:-40] += 3
    seq = batch.add(k, v)
    dense = reference.attention(0.3 * q, k, v)[0]
    errors = [
        relative_rms(batch.attend(seq, 0.3 * q, sparse=small_sparse(compensate=on))[0], dense) for on in (True, False)
    ]
    assert errors[0] < errors[1] / 3


@pytest.mark.parametrize(
    "settings", [{"compensate": False}, {"selector": "minmax"}, {"reuse_tokens": 2}, {"reuse_layers": 2}], ids=str
)
def test_without_it_or_without_estimates_a_query_reads_its_list_alone(backend, settings):
    batch = sparse_batch(backend, [2000], **settings)
    q = batch.queries(1)
    visible = batch.cache.select(0, decode_step(batch, [1]), q)
    compare = torch.testing.assert_close if backend.cuda_kernels else assert_same  # a GPU cuts lists by their width
    compare(batch.attend(0, q), batch.attend(0, q, visible=visible))


@pytest.mark.parametrize("hidden", [-torch.inf, torch.finfo(torch.float32).min, -10_000.0])
def test_a_key_that_is_hidden_from_one_head_gets_none_of_its_mass(backend, hidden):
    batch = sparse_batch(backend)
    (k, v), q, mask = batch.tokens(2000), batch.queries(1), torch.zeros(1, 4, 2000)
    k[777], v[777], mask[0, 0, 777] = 2 * q[0, 1], 1e6, hidden
    out, _ = batch.attend(batch.add(k, v), q, mask=mask)
    assert out[0, 0].abs().max() < 5 and out[0, 1].min() > 1e5


@pytest.mark.parametrize("hidden", [torch.finfo(torch.float32).min, -10_000.0])
def test_a_finite_mask_gets_as_much_mass_back_as_a_boolean_one(backend, hidden):
    batch = sparse_batch(backend, [4000], budget=600)
    q, seen = batch.queries(1), torch.rand(1, 4, 4000) < 0.25
    seen[..., -1] = True
    lses = [batch.attend(0, q, mask=mask)[1] for mask in (seen, torch.where(seen, 0, hidden))]
    torch.testing.assert_close(*lses, rtol=0, atol=FLOOR_ERROR)


def test_a_head_that_a_huge_mask_hides_all_from_leaves_the_budget_to_the_others(backend):
    batch = sparse_batch(backend)
    (k, v), q, mask = batch.tokens(4000), batch.queries(1), torch.zeros(1, 4, 4000)
    k[1000, 0], mask[0, 1] = 6 * len(k[0, 0]) ** 0.5 * q[0, 0] / q[0, 0].square().sum(), -1e9
    assert 1000 in chosen(batch, batch.add(k, v), q, mask=mask)[0]


@pytest.mark.parametrize("length", [8192, 8195, 9220])
def test_a_tree_that_is_a_chain_chooses_as_the_chain_does(backend, cpu_only, length):
    batch = sparse_batch(backend, [length], budget=1024)
    q, step = batch.queries(8), decode_step(batch, [8])
    chain, tree = (reading(batch.cache, 0, step, q, tree_mask=x) for x in (None, torch.ones(8, 8).tril().bool()))
    assert_same(tree["visible"], chain["visible"])
    torch.testing.assert_close(tree["floors"][..., 0], chain["floors"][..., 0], rtol=0, atol=1e-3)


def test_retrieved_keys_that_are_read_from_exact_copies_get_their_part(backend):
    batch = ExactBatch(backend, [700, 300], exact_tokens=200, sparse=small_sparse(128, sink_tokens=2, local_tokens=8))
    step, q = decode_step(batch, [1, 1]), batch.queries(2)
    options = {**reading(batch.cache, 0, step, q), "exact": [batch.copies(seq) for seq in batch.seqs]}
    result = batch.cache.attend(0, step, q, return_lse=True)
    assert_attention(*result, q, batch.stored(), [1, 1], batch.kv_dtype, **options)


@pytest.mark.parametrize("head_dim", [64, 128])
def test_forks_truncation_and_chunks_change_no_floor(backend, head_dim):
    batch = Batch(backend, head_dim=head_dim, sparse=small_sparse(400))
    cache, (k, v), q = batch.cache, batch.tokens(6100), batch.queries(3)
    whole, chunked = batch.add(k[:6003], v[:6003]), batch.add(k[:77], v[:77])
    batch.append(chunked, k[77:], v[77:])
    fork = cache.fork(chunked, 6003)
    cache.truncate(chunked, 6003)
    together = reading(cache, 0, decode_step(batch, [3], [whole]), q)
    for seq in (fork, chunked):
        assert_same(reading(cache, 0, decode_step(batch, [3], [seq]), q), together)
    for i in range(3):
        alone = reading(cache, 0, decode_step(batch, [1], [cache.fork(whole, 6001 + i)]), q[i, None])
        assert_same(alone, {name: x[i, None] for name, x in together.items()})
    check_rule(batch, q[2:], fork)


@pytest.mark.native
@pytest.mark.parametrize("granularity", GRANULARITIES)
def test_any_number_of_threads_gives_the_same_bits(backend, cpu_only, restore_threads, granularity):
    batch, q = uneven_batch(backend, 70_000, small_sparse(1000, granularity=granularity), "bf16", 32)
    results = []
    for threads in (1, 2, 5):
        torch.set_num_threads(threads)
        results.append(batch.attend(0, q))
    assert_same(results[1], results[0])
    assert_same(results[2], results[0])


def test_the_setting_is_a_bool():
    assert kvstore.Sparse().compensate is True
    with pytest.raises(TypeError, match="compensate"):
        kvstore.Sparse(compensate="no")
