"""On a CPU a sequence's result has the same bits whatever the threads, the batch and the place of its blocks."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import kvstore
from tests.support.accuracy import INTEGER_RMS_ERROR, assert_same, relative_rms
from tests.support.batch import Batch

SETTINGS = pytest.mark.parametrize(
    ("kv_dtype", "sparse"), [("f32", None), ("bf16", None), ("q4_0", None), ("rot4", None), ("bf16", 512)]
)


pytestmark = pytest.mark.usefixtures("cpu_only")  # identical bits are promised on CPUs only


def empty_batch(backend, kv_dtype, budget):
    sparse = budget and kvstore.Sparse(budget, dense_layers=0)
    return Batch(backend, kv_dtype=kv_dtype, heads=3, kv_heads=1, sparse=sparse)


@SETTINGS
@pytest.mark.native
def test_the_thread_count_changes_no_bit(backend, restore_threads, kv_dtype, sparse):
    batch = empty_batch(backend, kv_dtype, sparse)
    tokens, q = batch.tokens(9000), batch.queries(40)
    results = []
    for threads in (1, 2, 5):
        torch.set_num_threads(threads)
        seq = batch.add(*tokens)
        results.append([batch.cache.get(0, seq), *(batch.attend(seq, q[:count]) for count in (1, 3, 40))])
    assert_same(results[1], results[0])
    assert_same(results[2], results[0])


@SETTINGS
@pytest.mark.parametrize("count", [1, 3, 40])
def test_the_rest_of_the_batch_changes_no_bit(backend, kv_dtype, sparse, count):
    batch = empty_batch(backend, kv_dtype, sparse)
    seqs = [batch.add(*batch.tokens(length)) for length in (100, 3000, 7000)]
    q = batch.queries(70 + count + 1)
    out, lse = batch.cache.attend(0, batch.cache.view(seqs, [70, count, 1]), q, return_lse=True)
    assert_same((out[70:-1], lse[70:-1]), batch.attend(seqs[1], q[70:-1]))


@SETTINGS
def test_the_place_of_the_blocks_changes_no_bit(backend, kv_dtype, sparse):
    batch = empty_batch(backend, kv_dtype, sparse)
    k, v = batch.tokens(1500)
    in_order, scattered, filler = batch.add(k, v), batch.cache.new_sequence(), batch.cache.new_sequence()
    for start in range(0, 1500, 100):
        batch.append(filler, *batch.tokens(70))
        batch.append(scattered, k[start : start + 100], v[start : start + 100])
        batch.cache.truncate(filler, start // 4)
    for q in (batch.queries(1), batch.queries(40)):
        assert_same(batch.attend(scattered, q), batch.attend(in_order, q))


@pytest.mark.parametrize("kv_dtype", ["rot4", "q4_0", ("q8_0", "q5_1"), ("rot3", "rot2")], ids=str)
@pytest.mark.parametrize(
    ("own", "options"),
    [
        ({}, {}),
        ({"window": 200}, {}),
        ({"window": 150, "sink_tokens": 4}, {}),
        ({"window": 300, "sink_tokens": 70, "exact_tokens": 20}, {}),
        ({"exact_tokens": 50}, {}),
        ({}, {"window": 30, "sink_tokens": 2}),
    ],
    ids=str,
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_where_a_prompt_is_cut_changes_no_rounding(backend, kv_dtype, own, options, dtype):
    # Only long chunks go through AMX's matrix registers, so there the accuracy promise is all that holds.
    most = INTEGER_RMS_ERROR if "amx" in backend.name else 1e-3
    whole, chunked = (Batch(backend, [0], kv_dtype, kv_heads=1, **own) for _ in range(2))
    (k, v), q = whole.tokens(600), whole.queries(600, dtype)
    expected = whole.cache.attend(0, whole.append(0, k, v), q, **options)
    for part in torch.arange(600).split([1, 2, 250, 77, 1, 1, 3, 4, 261]):
        found = chunked.cache.attend(0, chunked.append(0, k[part], v[part]), q[part], **options)
        assert relative_rms(found, expected[part]) < most


@pytest.mark.native
def test_separate_caches_run_in_separate_threads(backend):
    def decode(batch, k, v, q):
        steps = (batch.append(batch.seqs[0], k[i, None], v[i, None]) for i in range(30))
        return [batch.cache.attend(0, step, q) for step in steps]

    def work():
        torch.manual_seed(0)
        batches = [Batch(backend, [700], kv_dtype) for kv_dtype in ("bf16", "q8_0", "rot4", "bf16")]
        return [(batch, *batch.tokens(30), batch.queries(1)) for batch in batches]

    expected = [decode(*job) for job in work()]
    with ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(lambda job: decode(*job), work())), expected)
