"""A GPU's kind of pool, on a stand-in for the driver: in place, or a region at a time where nothing can be mapped."""

import gc
import weakref

import pytest
import torch

import kvstore
from kvstore.blocks.device import DevicePool
from kvstore.native import memory
from kvstore.native.selfcheck import HOST
from tests.backends.cuda import fake_driver
from tests.backends.cuda.fake_driver import PAGE_BYTES
from tests.support.accuracy import assert_same
from tests.support.backends import DEFAULT
from tests.support.batch import Batch

LAYERS, REGIONS = 3, 6
BLOCK_BYTES = REGIONS * 32 * 2 * 64 * 4  # in f32
ROOM_BLOCKS = 1000


class TorchMemory:
    """Counts what copied regions hold of torch's allocator, which has as much room as the driver."""

    def __init__(self, monkeypatch):
        self.held_bytes = self.peak_bytes = 0
        allocate = memory.CopiedRegion._allocate

        def counted(region, size_bytes):
            if self.held_bytes + size_bytes > ROOM_BLOCKS * BLOCK_BYTES:
                raise torch.OutOfMemoryError
            tensor = allocate(region, size_bytes).fill_(0xFF)
            self.add(size_bytes)
            weakref.finalize(tensor.untyped_storage(), self.add, -size_bytes)
            return tensor

        monkeypatch.setattr(memory.CopiedRegion, "_allocate", counted)

    def add(self, size_bytes):
        self.held_bytes += size_bytes
        self.peak_bytes = max(self.peak_bytes, self.held_bytes)

    def used_bytes(self):
        return self.held_bytes


@pytest.fixture(params=["mapped", "copied"])
def gpu(request, monkeypatch):
    """Caches on the CPU get such a pool. It yields what counts their memory."""
    monkeypatch.setattr(kvstore.placement, "Pool", lambda geometry: DevicePool(geometry, HOST))
    with fake_driver.active(ROOM_BLOCKS * BLOCK_BYTES, maps=request.param == "mapped") as driver:
        yield driver if request.param == "mapped" else TorchMemory(monkeypatch)


mapped, copied = (pytest.mark.parametrize("gpu", [kind], indirect=True) for kind in ("mapped", "copied"))


def batch_of(*lengths, **options):
    return Batch(DEFAULT, lengths, **{"kv_dtype": "f32", "layers": LAYERS, **options})


def test_growing_keeps_forks_and_forgets_what_was_freed(gpu):
    batch = batch_of(70)
    cache, (seq,), (before,) = batch.cache, batch.seqs, batch.stored(1)
    fork, (k, v) = cache.fork(seq), batch.tokens(5000)
    batch.append(fork, k, v)
    assert_same(cache.get(1, seq), before)
    assert_same(cache.get(1, fork), (torch.cat([before[0], k]), torch.cat([before[1], v])))
    cache.free(fork)
    cache.extend([seq], [9000])
    assert not any(x.any() for x in cache.get(1, seq, 70))


def test_the_peak_is_never_a_second_pool(gpu):
    batch = batch_of(32)
    for _ in range(23):
        batch.cache.extend(batch.seqs, [32 * 32])
    needed = batch.cache.stats().used_bytes
    one_region = 0 if isinstance(gpu, fake_driver.Driver) else needed // REGIONS
    assert needed <= gpu.used_bytes() <= gpu.peak_bytes <= needed * 9 // 8 + one_region + REGIONS * PAGE_BYTES


@mapped
def test_no_address_changes_and_a_held_shape_outlives_growing_and_shrinking(gpu):
    batch = batch_of(70)
    pool = batch.cache.pool
    addresses = [part.data_ptr() for layer in pool.parts for part in layer]
    pool.hold_shape()
    held = pool.storage[2].k_pool
    assert len(held) == ROOM_BLOCKS and gpu.used_bytes() < 100 * BLOCK_BYTES
    for _ in range(2):
        batch.add(*batch.tokens(20_000))
        batch.check([1, 1])
        batch.cache.free(batch.seqs.pop())
    assert pool.blocks == 3 and pool.storage[2].k_pool is held
    assert addresses == [part.data_ptr() for layer in pool.parts for part in layer]
    assert len(batch.cache.storage(2).k_pool.clone()) == 3, "a caller gets only what has pages"


def test_pages_go_back_once_the_end_is_free_in_whatever_order(gpu):
    batch = batch_of(100, 20_000, 40)
    cache, (first, long, last), before = batch.cache, batch.seqs, batch.stored()[0]
    cache.free(long)
    assert gpu.used_bytes() >= 20_000 // 32 * BLOCK_BYTES
    cache.free(last)
    assert gpu.used_bytes() <= REGIONS * PAGE_BYTES
    assert_same(cache.get(0, first), before)
    batch.seqs = [first]
    batch.add(*batch.tokens(3000))
    batch.check([1, 5])


def test_a_short_rollback_gives_nothing_back(gpu):
    batch = batch_of(20_000)
    before = gpu.used_bytes()
    batch.cache.truncate(batch.seqs[0], 17_000)
    assert gpu.used_bytes() == before


@pytest.mark.parametrize("max_tokens", [None, 10_000])
def test_a_cap_or_a_callers_tensor_keeps_the_pages(gpu, max_tokens):
    batch = batch_of(10_000, max_tokens=max_tokens)
    k_pool, before = max_tokens or batch.cache.storage(0).k_pool, gpu.used_bytes()
    batch.cache.free(batch.seqs[0])
    assert gpu.used_bytes() == before and (max_tokens or k_pool.isfinite().all())


def test_a_static_steps_copies_keep_their_pages(gpu):
    batch = batch_of(kv_dtype="q8_0", max_tokens=10_000, exact_tokens=8)
    seq = batch.add(*(x.bfloat16() for x in batch.tokens(9000)))
    step = batch.cache.static_step(1, 1, 10_000)
    batch.cache.free(seq)
    assert batch.cache.pool.copies.blocks == step.copy_blocks


def test_all_pages_go_with_the_last_tensor(gpu):
    k_pool = batch_of(5000).cache.storage(0).k_pool
    gc.collect()
    assert 0 < gpu.used_bytes() <= k_pool.nbytes + PAGE_BYTES and k_pool.any()
    del k_pool
    assert gpu.used_bytes() == 0 and not getattr(gpu, "__dict__", {}).get("reserved")


@mapped
def test_nothing_is_unmapped_during_a_capture(gpu, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
        batch_of(100)
        gc.collect()
        assert gpu.used_bytes() > 0
    batch_of(100)
    gc.collect()
    assert gpu.used_bytes() == 0 and not gpu.reserved and not gpu.handles


def test_a_full_gpu_gets_a_smaller_pool_and_then_an_error_that_loses_nothing(gpu):
    other, batch = batch_of(max_tokens=32 * 400), batch_of(32 * 100)
    batch.append(batch.seqs[0], *batch.tokens(32 * 460))
    before, used_bytes = batch.stored(2), gpu.used_bytes()
    with pytest.raises(kvstore.CacheFullError, match="no room for a pool of 660 blocks"):
        batch.cache.extend(batch.seqs, [32 * 100])
    assert_same(batch.stored(2), before)
    assert gpu.used_bytes() == used_bytes
    del other
    gc.collect()
    batch.append(batch.seqs[0], *batch.tokens(32 * 100))
    batch.check([1])


def test_a_cap_above_the_gpus_memory_is_refused(gpu):
    with pytest.raises(kvstore.CacheFullError, match="no room"):
        batch_of(max_tokens=2**31)
    assert gpu.used_bytes() == 0


@mapped
def test_torchs_cache_is_emptied_before_giving_up(gpu):
    gpu.cached_bytes = 900 * BLOCK_BYTES
    batch_of(32 * 500).check([1])
    assert gpu.cached_bytes == 0


@copied
def test_tensors_that_are_still_held_survive_a_failure_to_grow(gpu):
    regions = memory.DeviceMemory([BLOCK_BYTES // 2] * 2, HOST)
    held = regions.resize(300, 300)
    with pytest.raises(kvstore.CacheFullError):
        regions.resize(900, 900)
    held[0][5] = 7
    assert regions.resize(301, 301)[0][:7].tolist() == [0, 0, 0, 0, 0, 7, 0]


@copied
def test_pinned_memory_from_torch_moves_only_when_it_doubles(gpu):
    regions, addresses = memory.DeviceMemory([1024, 16], HOST, [True, False]), []
    for blocks in (70, 100, 128, 129):
        tokens = regions.resize(blocks, blocks)[0]
        assert not tokens[70 * 1024 :].any() and tokens[0] == (blocks > 70)
        tokens[: 70 * 1024] = 1
        addresses.append(tokens.data_ptr())
    assert addresses[0] == addresses[1] == addresses[2] != addresses[3]
