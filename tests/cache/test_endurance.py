"""Very large pools, and long runs."""

import copy
import gc
import sys
from contextlib import suppress
from itertools import count

import psutil
import pytest
import torch

import kvstore
from tests.hf.models import left_padded, patched, tokens
from tests.support.accuracy import assert_same
from tests.support.batch import Batch


@pytest.mark.native
@pytest.mark.parametrize(("kv_dtype", "selector"), [("bf16", "strided"), ("q8_0", "minmax"), ("rot4", "sketch")])
def test_blocks_past_four_gigabytes_serve_like_the_first(backend, kv_dtype, selector, tmp_path):
    if backend.device != "cpu":
        pytest.skip("only the host leaves unwritten blocks without memory")
    sparse = kvstore.Sparse(400, selector=selector, dense_layers=0)
    near = Batch(backend, kv_dtype=kv_dtype, heads=8, kv_heads=8, head_dim=128, sparse=sparse)
    skipped_blocks = 2**32 // min(part[0].nbytes for part in near.cache.storage(0)) + 1
    try:
        far = copy.copy(near)
        far.cache = backend.cache(1, 8, 128, kv_dtype=kv_dtype, sparse=sparse, max_tokens=32 * skipped_blocks + 4096)
    except kvstore.CacheFullError as error:
        pytest.skip(f"this machine grants too few addresses: {error}")
    far.cache.extend([far.cache.new_sequence()], [32 * skipped_blocks])  # never written, so they take no memory
    (k, v), q = near.tokens(1000), near.queries(20)

    def results(batch):
        cache, seq = batch.cache, batch.add(k, v)
        fork = cache.fork(seq, 900)
        step = batch.append(fork, k[:1], v[:1])
        cache.observe(0, step, q[:1])
        cache.save(tmp_path / "saved", fork)
        loaded = cache.load(tmp_path / "saved")
        found = [cache.get(0, seq), cache.select(0, step, q[:1]), cache.importance(0, loaded)]
        found += [batch.attend(loaded, q), batch.attend(loaded, q[:1]), batch.attend(fork, q[:1], sparse=False)]
        return found, int(step.block_table.min())

    (found, first_block), (expected, _) = results(far), results(near)
    assert all(first_block * part[0].nbytes > 2**32 for part in far.cache.storage(0))
    assert_same(found, expected)


def assert_flat_memory(work, rounds):
    """After a warm-up, `rounds` calls keep less than one Python object in two, and less than 4 MiB in all."""

    def memory_after(calls):
        for _ in range(calls):
            work()
        gc.collect()
        return sys.getallocatedblocks(), psutil.Process().memory_info().rss

    (objects, resident_bytes), (objects_after, resident_bytes_after) = memory_after(rounds // 4), memory_after(rounds)
    assert objects_after - objects < rounds / 2
    assert resident_bytes_after - resident_bytes < 4 * 2**20


@pytest.mark.slow
@pytest.mark.parametrize("on_disk", [False, True])
def test_memory_stays_flat_while_sequences_come_and_go(default_backend, on_disk, tmp_path):
    sparse = kvstore.Sparse(100, sink_tokens=4, local_tokens=16, dense_layers=0, reuse_tokens=4, reuse_layers=2)
    options = {"sparse": sparse, "max_tokens": 2048, "offload": tmp_path if on_disk else None}
    batch = Batch(default_backend, [600], ("rot4", "q8_0"), layers=2, **options)
    cache, (document,), (k, v), q, numbers = batch.cache, batch.seqs, batch.tokens(40), batch.queries(1), count()

    def request():
        number = next(numbers)
        seq = cache.fork(document, 300 + number % 300)
        batch.append(seq, k, v)
        for _ in range(3):
            step = batch.append(seq, k[:1], v[:1])
            cache.attend(0, step, q), cache.attend(1, step, q)
        cache.observe(0, step, q)
        cache.overwrite(0, seq, number % 250, k, v)
        cache.truncate(seq, 290)
        twin = cache.import_sequence(cache.export_sequence(seq))
        with suppress(kvstore.CacheFullError):
            cache.extend([seq], [4096])
        with suppress(ValueError):
            cache.attend(0, cache.view([seq], [1]), q, mask=torch.ones(7))
        cache.free(seq), cache.free(twin)

    assert_flat_memory(request, 10_000)
    assert cache.stats().used_blocks == 19  # the document's 600 tokens


@pytest.mark.slow
def test_memory_stays_flat_while_a_model_serves_requests():
    model, inputs, prompts = patched("gemma2", kv_dtype="q8_0"), left_padded([40, 23]), tokens(4, 40).tolist()
    kept, scheduler, numbers = kvstore.hf.PagedCache(model), kvstore.hf.Scheduler(model), count()

    def requests():
        prompt = prompts[next(numbers) % len(prompts)]
        model.generate(**inputs, max_new_tokens=3, num_beams=2)  # makes and drops a cache of its own
        model.generate(torch.tensor([prompts[0][:20] + prompt]), max_new_tokens=3, cache=kept)
        copy.deepcopy(kept)
        scheduler.add(prompt, 3), scheduler.add(prompt, 2, num_beams=2)
        while scheduler:
            scheduler.step()

    assert_flat_memory(requests, 1000)
    kept.reset()
    assert (kept.stats().used_bytes, scheduler.stats().used_bytes) == (0, 0)
