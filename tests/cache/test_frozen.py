"""Frozen prefixes, from which any cache of a pool can go on."""

import pytest
import torch

import kvstore
from kvstore.cache import cache_beside


def append(cache, seq, keys):
    cache.update(0, cache.extend([seq], [len(keys)]), keys, keys)


def test_a_frozen_prefix_outlives_its_sequence_and_counts_toward_no_cap():
    first, keys = kvstore.KVCache(1, 1, 8, kv_dtype="f32", max_tokens=128), torch.randn(100, 1, 8)
    append(first, seq := first.new_sequence(), keys)
    frozen = first.sequences.freeze(first.sequences.find(seq), 70)
    first.free(seq)
    assert (first.sequences.used, first.pool.allocator.used) == (0, 3)

    borrowers = [cache_beside(first, 96) for _ in range(2)]
    seqs = [cache.sequences.borrow(frozen, 66).id for cache in borrowers]
    endings = torch.randn(2, 30, 1, 8)
    for cache, seq, ending in zip(borrowers, seqs, endings, strict=True):
        append(cache, seq, ending)
    for cache, seq, ending in zip(borrowers, seqs, endings, strict=True):
        assert torch.equal(cache.get(0, seq)[0], torch.cat([keys[:66], ending]))
        assert cache.sequences.used == 3
        with pytest.raises(kvstore.CacheFullError):
            cache.extend([seq], [1])
    assert first.pool.allocator.used == 5  # each has its own copy of the third block

    for cache, seq in zip(borrowers, seqs, strict=True):
        cache.free(seq)
    first.sequences.unpin(frozen)
    assert first.pool.allocator.used == 0


def test_a_frozen_prefix_keeps_only_what_its_window_needs():
    cache = kvstore.KVCache(1, 1, 8, kv_dtype="f32", window=64)
    append(cache, seq := cache.new_sequence(), torch.randn(1000, 1, 8))
    sequences = cache.sequences
    frozen = sequences.freeze(sequences.find(seq), 900)
    assert sequences.released_tokens(frozen) == range(576)  # 900 - 63 - 256, in whole blocks
    assert sequences.earliest(frozen) == 576 + 63
    assert sequences.needed_blocks(900) == (range(0), range(26, 29))
