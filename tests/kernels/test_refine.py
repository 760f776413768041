"""`refine` in the kernels: exact tokens, heavy keys and prompts are read from the originals."""

import pytest
import torch

import kvstore
from tests.support import reference
from tests.support.accuracy import QUANTIZED_FORMATS, assert_attention, assert_same, relative_rms
from tests.support.batch import Batch
from tests.support.random_options import NAMES, RandomOptions
from tests.support.refine_rule import RefinedBatch


@pytest.mark.emulated
@pytest.mark.parametrize("kv_dtype", [*QUANTIZED_FORMATS, ("bf16", "rot2"), ("rot3", "f32"), ("rot4", "rot2")], ids=str)
def test_every_format_follows_the_rule(backend, cpu_only, kv_dtype):
    batch = RefinedBatch(backend, [330, 3, 0, 150], kv_dtype)
    batch.check([1, 3, 0, 40], precise=True)
    batch.check([2, 1, 0, 90], decode=[True, True, True, False], precise=True)


@pytest.mark.parametrize("name", NAMES)
def test_each_option_follows_the_rule(backend, cpu_only, name):
    for seed, exact_tokens in enumerate([0, 3, 70]):
        batch, counts = RefinedBatch(backend, [330, 70, 150], exact_tokens=exact_tokens), [1, 4, 45]
        names = [name, "precise", *(["alibi_slopes", "relative_kv"] if name == "positions" else [])]
        batch.check(counts, **RandomOptions(batch, counts, seed).draw(names))


@pytest.mark.parametrize(
    "options",
    [
        {"head_dim": 96, "v_head_dim": 64, "v_from_k": True, "kv_heads": 1},
        {"head_dim": 59, "v_head_dim": 7, "block_size": 256},
        {"heads": 16, "kv_heads": 1, "head_dim": 32, "refine": True},
    ],
    ids=str,
)
def test_shapes_and_stretches(backend, cpu_only, options):
    RefinedBatch(backend, [16_500, 40], "rot3", **options).check([2, 3], precise=True)


@pytest.mark.emulated
@pytest.mark.parametrize("kv_dtype", QUANTIZED_FORMATS)
@pytest.mark.parametrize("head_dim", [64, 128])
def test_heavy_keys_take_most_of_the_error_away(backend, kv_dtype, head_dim):
    """A few keys in the middle of the text hold nearly all of each query's attention."""
    plain, refined = (Batch(backend, [], kv_dtype, head_dim=head_dim, refine=refine) for refine in (False, True))
    (k, v), q = plain.tokens(2500), plain.queries(1)
    k[[300, 1111, 2100, 2101]] += 14 / head_dim**0.5 * q[0].unflatten(0, (2, 2)).sum(1)
    true = reference.attention(q, k, v)[0]
    before, after = (relative_rms(batch.attend(batch.add(k, v), q)[0], true) for batch in (plain, refined))
    assert after < before / 20


@pytest.mark.emulated
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_a_prompt_reads_the_originals_beside_a_decoding_query(backend, dtype):
    batch = Batch(backend, [], "rot2", refine=True)
    given = [tuple(x.to(dtype) for x in batch.tokens(length)) for length in (200, 300)]
    seqs, q = [batch.add(*pair) for pair in given], batch.queries(71, dtype)
    out, lse = batch.cache.attend(0, batch.cache.view(seqs, [1, 70]), q, return_lse=True)
    name = {torch.bfloat16: "bf16", torch.float16: "f16", torch.float32: "f32"}[dtype]
    assert_attention(out[1:], lse[1:], q[1:], given[1:], [70], name)
    assert_same(batch.cache.get(0, seqs[0], dtype=dtype, originals=True), given[0])
    assert batch.cache.stats().original_bytes == (7 + 10) * 32 * 2 * 2 * 64 * dtype.itemsize


def test_no_key_is_read_twice_or_left_out(backend):
    """Zero queries weigh all keys alike, so the LSE counts them. The first tile's keys are all heavy."""
    batch = Batch(backend, [2300], "rot4", refine=True, exact_tokens=9)
    step = batch.cache.view(batch.seqs, [5], decode=[True])
    _, lse = batch.cache.attend(0, step, torch.zeros(5, 4, 64), return_lse=True)
    torch.testing.assert_close(lse.exp(), torch.arange(2296.0, 2301)[:, None].expand_as(lse), rtol=0, atol=0.4)


def test_threads_neighbours_and_chunks_change_no_bit(backend, cpu_only, restore_threads):
    batch = RefinedBatch(backend, [9000, 500], "rot4", refine=True)
    q = batch.queries(3)

    def attend(seqs, counts, queries):
        return batch.cache.attend(0, batch.cache.view(seqs, counts, decode=[True] * len(seqs)), queries)

    results = []
    for threads in (1, 2, 5):
        torch.set_num_threads(threads)
        results += [attend(batch.seqs, [2, 1], q)[:2], attend(batch.seqs[:1], [2], q[:2])]
    for result in results[1:]:
        assert_same(result, results[0])
    apart = [attend([batch.cache.fork(batch.seqs[0], 8999 + n)], [1], q[n : n + 1]) for n in (0, 1)]
    torch.testing.assert_close(torch.cat(apart), results[0], rtol=0, atol=1e-5)


def test_forks_truncation_and_overwriting_carry_the_originals(backend, cpu_only):
    batch = RefinedBatch(backend, [700], "rot3")
    cache, parent = batch.cache, batch.seqs[0]
    batch.seqs.append(child := cache.fork(parent, 333))
    batch.given[child] = batch.given[parent]
    batch.append(child, *batch.tokens(50))
    cache.truncate(parent, 130)  # far behind its exact tokens, which a window of copies could not go back to
    batch.append(parent, *batch.tokens(3))
    cache.overwrite(0, child, 10, *(new := batch.tokens(40)))
    batch.note(child, 10, *new)
    batch.check([1, 2], precise=True)
    for seq in batch.seqs:
        assert_same(cache.get(0, seq, originals=True), tuple(batch.copies(seq)[:2]))


@pytest.mark.parametrize("sink_tokens", [0, 2, 40])
def test_a_window_releases_the_originals_with_the_codes(backend, sink_tokens):
    batch = Batch(backend, [], "rot2", refine=1e-9, window=100, sink_tokens=sink_tokens)
    (k, v), seq = batch.tokens(900), batch.cache.new_sequence()
    for start in range(0, 900, 100):
        batch.append(seq, k[start : start + 100], v[start : start + 100])
    assert batch.cache.stats().used_blocks == -(-sink_tokens // 32) + 29 - (800 - 99 - 256) // 32
    for count in (1, 30):
        q = batch.queries(count)
        assert_attention(*batch.attend(seq, q), q, [(k, v)], [count], "f32", window=100, sink_tokens=sink_tokens)


def test_sparse_prefill_reads_the_originals(backend, cpu_only):
    sparse = kvstore.Sparse(1.0, prefill_mass=0.5, dense_layers=0)
    exact, refined = Batch(backend, [], "f32", sparse=sparse), Batch(backend, [], "rot2", sparse=sparse, refine=True)
    (k, v), q = exact.tokens(2048), exact.queries(256)
    assert_same(*(batch.attend(batch.add(k, v), q) for batch in (refined, exact)))
    read, dense = refined.cache.retrieval.counts[2:].tolist()
    assert read < dense


def test_the_operator_refuses_refine_without_originals(backend):
    cache = Batch(backend, [50], "rot4", exact_tokens=8).cache
    step, (k_pool, v_pool, _) = cache.view([0], [1]), cache.storage(0)
    paging = step.block_table, step.cache_seqlens, step.cu_seqlens_q
    with pytest.raises((ValueError, RuntimeError), match="refine needs the originals"):
        torch.ops.kvstore.attend(torch.randn(1, 4, 64), k_pool, v_pool, *paging, "rot4", "rot4", 64, refine=0.01)


@pytest.mark.parametrize(("first_end", "exact_tokens"), [(0, 999), (950, 4)])
def test_the_blocks_between_exact_keys_are_checked(backend, cpu_only, first_end, exact_tokens):
    cache = Batch(backend, [1000], "rot4", refine=True).cache
    step, (k, v, _) = cache.view([0], [1]), cache.storage(0, exact=True)
    step.block_table[0, 1:25] = 2**30
    arguments = *cache.storage(0)[:2], step.block_table, step.cache_seqlens, step.cu_seqlens_q, "rot4", "rot4", 64
    exact = {
        "exact_bounds": torch.tensor([[first_end, 0, 0]]).int(),
        "exact_tokens": torch.tensor([exact_tokens]).int(),
    }
    with pytest.raises((ValueError, RuntimeError), match=r"block_table\[0, 1\] is"):
        torch.ops.kvstore.attend(
            torch.randn(1, 4, 64),
            *arguments,
            window=100,
            sink_tokens=4,
            exact_k_pool=k,
            exact_v_pool=v,
            refine=0.01,
            **exact,
        )
