"""`exact_tokens` in the kernels: each query reads its own window, and the first tokens, from their copies."""

import pytest
import torch

import kvstore
from tests.support import reference
from tests.support.accuracy import QUANTIZED_FORMATS, assert_attention, assert_same, relative_rms
from tests.support.batch import Batch, ExactBatch
from tests.support.random_options import NAMES, RandomOptions


@pytest.mark.emulated
@pytest.mark.parametrize("kv_dtype", [*QUANTIZED_FORMATS, ("bf16", "rot2"), ("rot3", "f32"), ("rot4", "rot2")], ids=str)
def test_every_format_in_decode_and_prefill(backend, kv_dtype):
    batch = ExactBatch(backend, [330, 3, 0, 150], kv_dtype)
    batch.check([1, 3, 0, 150])
    batch.check([2, 1, 0, 90], precise=True)


def test_the_window_is_the_querys_own(backend):
    """Rotated values hold no constant well, so a key whose value is read exactly shows in the output."""
    batch = Batch(backend, [], "rot2", heads=1, kv_heads=1, exact_tokens=10)
    k, v = batch.tokens(100)
    seq = batch.add(k, v)
    for key, first_inexact_query in ((3, 100), (4, 14), (50, 60), (89, 99), (90, 100)):
        out, _ = batch.attend(seq, batch.queries(100), mask=torch.arange(100) == key)
        is_exact = (out - v[key]).abs().amax((1, 2)) < 1e-4
        assert is_exact.nonzero().flatten().tolist() == list(range(key, first_inexact_query))


@pytest.mark.parametrize("name", NAMES)
def test_each_option(backend, name):
    for seed, exact_tokens in enumerate([1, 3, 70]):
        batch, counts = ExactBatch(backend, [330, 70, 150], exact_tokens=exact_tokens), [1, 4, 45]
        names = [name, "precise", *(["alibi_slopes", "relative_kv"] if name == "positions" else [])]
        batch.check(counts, **RandomOptions(batch, counts, seed).draw(names))


@pytest.mark.parametrize(
    "options",
    [
        {"head_dim": 96, "v_head_dim": 64, "v_from_k": True, "kv_heads": 1},
        {"head_dim": 59, "v_head_dim": 7, "block_size": 256},
        {"heads": 2, "kv_heads": 1, "head_dim": 32, "exact_tokens": 5000},
    ],
    ids=str,
)
def test_shapes_and_split_keys(backend, options):
    batch = ExactBatch(backend, [4500, 40], "rot3", **options)
    batch.check([1, 40])
    batch.check([3, 50], precise=True)


@pytest.mark.emulated
@pytest.mark.parametrize("exact_tokens", [1, 20, 70])
@pytest.mark.parametrize("new_tokens", [9, 40, 100, 140])
def test_no_key_is_read_from_both_pools(backend, new_tokens, exact_tokens):
    """Zero queries weigh all keys alike, so the LSE counts them. Short neighbours make a GPU cut the rows finely."""
    batch, counts = ExactBatch(backend, [1] * 7 + [200], exact_tokens=exact_tokens), [1] * 7 + [new_tokens]
    _, lse = batch.check(counts, torch.zeros_like(batch.queries(sum(counts), torch.float32)))
    keys = torch.arange(201.0 - new_tokens, 201)[:, None].expand_as(lse[7:])
    torch.testing.assert_close(lse[7:].exp(), keys, rtol=0, atol=0.4)


def test_a_hidden_nan_spoils_neither_part(backend):
    batch = ExactBatch(backend)
    k, v = batch.tokens(200)
    k[[50, 195]] = torch.nan
    seq, q = batch.add(k, v), batch.queries(1)
    assert batch.attend(seq, q, mask=k[:, 0, 0].isfinite())[0].isfinite().all()
    for key in (50, 195):
        assert batch.attend(seq, q, mask=k[:, 0, 0].isfinite() | (torch.arange(200) == key))[0].isnan().all()


@pytest.mark.parametrize("selector", ["sketch", "minmax"])
def test_retrieved_keys(backend, selector):
    sparse = kvstore.Sparse(128, sink_tokens=2, local_tokens=8, dense_layers=0, selector=selector, compensate=False)
    batch = ExactBatch(backend, [700, 300], exact_tokens=100, sparse=sparse)
    step, q = batch.cache.view(batch.seqs, [1, 1]), batch.queries(2)
    chosen = batch.cache.select(0, step, q)
    assert (chosen >= 0).sum(-1).max() <= 128
    assert_same(batch.cache.attend(0, step, q, return_lse=True), batch.check([1, 1], q, visible=chosen))


def test_sparse_prefill_skips_no_exact_key(backend, cpu_only):
    sparse = kvstore.Sparse(1.0, dense_layers=0, prefill_mass=0.3)
    batch = ExactBatch(backend, [1600], heads=2, kv_heads=1, head_dim=32, exact_tokens=700, sparse=sparse)
    step, q = batch.cache.view([0], [192]), batch.queries(192)
    chosen = batch.cache.select(0, step, q)
    assert (chosen[-1] >= 0).sum() < 1400
    assert torch.isin(torch.arange(900, 1600), chosen[-1]).all()
    out, lse = batch.cache.attend(0, step, q, return_lse=True)
    assert_attention(out, lse, q, batch.stored(), [192], "rot2", exact=[batch.copies(0)], visible=chosen)


def test_importance_sums_to_one_for_each_query(backend):
    batch = ExactBatch(backend, [200], sparse=kvstore.Sparse(selector="important"))
    batch.cache.observe(0, batch.cache.view([0], [5]), 3 * batch.queries(5))
    torch.testing.assert_close(batch.cache.importance(0, 0).sum(0), torch.full((4,), 5.0), rtol=0.02, atol=0)


def test_a_sequence_within_the_window_loses_nothing(backend):
    batch = Batch(backend, [], "rot2", exact_tokens=128)
    (k, v), q = batch.tokens(132), batch.queries(132)
    assert relative_rms(batch.attend(batch.add(k, v), q)[0], reference.attention(q, k, v)[0]) < 1e-5


@pytest.mark.emulated
@pytest.mark.parametrize("head_dim", [64, 128])
@pytest.mark.parametrize(("dtype", "huge"), [(torch.float16, 6e4), (torch.bfloat16, 1.25e5), (torch.float32, 1.25e5)])
def test_copies_keep_the_range_of_their_tokens(backend, dtype, huge, head_dim):
    batch = Batch(backend, [], "rot4", exact_tokens=128, head_dim=head_dim)
    (k, v), q = (x.to(dtype) for x in batch.tokens(200)), batch.queries(200, torch.float32)
    v[0, :, 5], v[195, :, 9] = -huge, huge
    seq, expected = batch.add(k, v), reference.attention(q, k, v)[0]
    for count in (1, 200):  # all else is small beside those two values, but their weights depend on rounded keys
        assert relative_rms(batch.attend(seq, q[-count:])[0], expected[-count:]) < 0.05
