"""Caches that store less: windows that release blocks, and latent attention."""

import pytest
import torch

from tests.support.accuracy import FORMATS, assert_attention, assert_same, relative_rms
from tests.support.batch import Batch, assert_mean_positions, ramp
from tests.support.random_options import RandomOptions

RELEASED = pytest.raises((ValueError, IndexError), match="released")


def windowed(backend, length, kv_dtype="f32", **options):
    batch = Batch(backend, [0], kv_dtype, window=100, sink_tokens=4, **options)
    for _ in range(length // 50):
        batch.append(batch.seqs[0], *batch.tokens(50))
    return batch


def test_the_caches_window_is_the_default_of_attend(backend):
    batch = ramp(backend, 10, "f32", window=4, sink_tokens=2)
    out, _ = batch.attend(batch.seqs[0], torch.zeros(1, 4, 64))
    torch.testing.assert_close(out, torch.full_like(out, 31 / 6))
    assert_mean_positions(batch, [8.5], window=2, sink_tokens=0)


@pytest.mark.parametrize("kv_dtype", ["f32", "q4_0", "rot4"])
@pytest.mark.parametrize(("window", "sink_tokens", "block_size"), [(1, 0, 32), (100, 4, 32), (70, 70, 64)])
def test_releasing_blocks_changes_no_result(backend, kv_dtype, window, sink_tokens, block_size):
    rule = {"window": window, "sink_tokens": sink_tokens}
    batch, whole = Batch(backend, [0, 0], kv_dtype, block_size=block_size, **rule), Batch(backend, [0, 0], kv_dtype)
    for counts in [(500, 1), (1, 30), (1, 1), (300, 1), (40, 600), (1, 1), (3, 40)]:
        tokens, q = batch.tokens(sum(counts)), batch.queries(sum(counts))
        whole.cache.update(0, whole.cache.extend(whole.seqs, counts), *tokens)
        step = batch.cache.extend(batch.seqs, counts)
        batch.cache.update(0, step, *tokens)
        assert_attention(*batch.cache.attend(0, step, q, return_lse=True), q, whole.stored(), counts, kv_dtype, **rule)
    assert batch.cache.stats().used_blocks * block_size < whole.cache.stats().tokens


@pytest.mark.parametrize("name", ["bool_mask", "tree_mask", "visible", "alibi_slopes", "relative_bias", "rope"])
def test_options_keep_absolute_positions_after_blocks_are_released(backend, name):
    rule = {"window": 100, "sink_tokens": 4}
    batch, whole = Batch(backend, [0], **rule), Batch(backend, [0])
    for count in (900, 5):
        tokens = batch.tokens(count)
        whole.append(whole.seqs[0], *tokens)
        step = batch.append(batch.seqs[0], *tokens)
    q, options = batch.queries(5), RandomOptions(whole, [5]).draw([name])
    if name == "visible":  # Listing a released key is an error.
        options["visible"].masked_fill_((options["visible"] >= 32) & (options["visible"] < 600), -1)
    out, lse = batch.cache.attend(0, step, q, return_lse=True, **options)
    assert_attention(out, lse, q, whole.stored(), [5], "f32", **rule, **options)


def test_a_million_tokens_leave_a_windowed_cache_the_same_size(default_backend):
    batch = Batch(default_backend, [0], "bf16", kv_heads=1, head_dim=8, window=1020, sink_tokens=4)
    tokens, sizes = batch.tokens(1024), set()
    for chunk in range(1024):
        step = batch.append(batch.seqs[0], *tokens)
        if chunk >= 4:
            sizes.add((batch.cache.stats().used_bytes, step.block_table.shape, len(batch.cache.storage(0).k_pool)))
    assert batch.cache.length(batch.seqs[0]) == 2**20
    assert len(sizes) == 1
    assert batch.cache.stats().used_blocks <= (1020 + 256 + 1024) // 32 + 3


@pytest.mark.parametrize("kv_dtype", ["f32", "rot4"])
def test_a_windowed_sequence_can_roll_back_256_tokens(backend, kv_dtype):
    batch = windowed(backend, 1000, kv_dtype)
    cache, (seq,), q = batch.cache, batch.seqs, batch.queries(1)
    expected = batch.attend(seq, q)
    for count in (255, 1):
        batch.append(seq, *batch.tokens(count))
    assert_same(batch.attend(cache.fork(seq, 1000), q), expected)
    cache.truncate(seq, 1000)
    assert_same(batch.attend(seq, q), expected)


def test_released_tokens_cannot_be_reached(default_backend):
    batch = windowed(default_backend, 1000)
    cache, (seq,) = batch.cache, batch.seqs
    before = cache.stats(), cache.get(0, seq, 0, 4), cache.get(0, seq, 700)
    for reach in [
        lambda: cache.get(0, seq),
        lambda: batch.attend(seq, batch.queries(1), visible=torch.tensor([[[300]]], dtype=torch.int32)),
        lambda: cache.get(0, seq, 300, 310),
        lambda: cache.truncate(seq, 300),
        lambda: cache.fork(seq, 300),
        lambda: cache.overwrite(0, seq, 300, *batch.tokens(1)),
        lambda: batch.attend(seq, batch.queries(600)),
    ]:
        with RELEASED:
            reach()
    for wider in ({"window": 900}, {"sink_tokens": 200}):
        with pytest.raises((ValueError, IndexError), match=r"released|window|sink_tokens"):
            batch.attend(seq, batch.queries(1), **wider)
    assert cache.stats() == before[0]
    assert_same((cache.get(0, seq, 0, 4), cache.get(0, seq, 700)), before[1:])


def test_a_fork_keeps_the_blocks_that_its_parent_releases(default_backend):
    batch = windowed(default_backend, 200)
    fork = batch.cache.fork(batch.seqs[0])
    before = batch.cache.get(0, fork)
    for _ in range(30):
        batch.append(batch.seqs[0], *batch.tokens(50))
    assert_same(batch.cache.get(0, fork), before)
    batch.cache.free(fork)
    batch.cache.free(batch.seqs[0])
    assert batch.cache.stats().used_blocks == 0


@pytest.mark.parametrize("kv_dtype", FORMATS)
@pytest.mark.parametrize(("heads", "head_dim", "v_head_dim"), [(128, 576, 512), (5, 80, 48), (2, 64, 64)])
def test_latent_values_are_the_first_channels_of_the_keys(backend, kv_dtype, heads, head_dim, v_head_dim):
    shape = {"heads": heads, "kv_heads": 1, "head_dim": head_dim, "v_head_dim": v_head_dim}
    batch = Batch(backend, [0, 40], kv_dtype, v_from_k=True, **shape)
    written = batch.tokens(300)[0] + 2
    batch.append(batch.seqs[0], written, None)
    k, v = batch.stored()[0]
    assert relative_rms(k, written) < 0.2
    assert_same(v, k[..., :v_head_dim])
    batch.check([1, 9])


def test_latent_values_take_no_memory(default_backend):
    cache = default_backend.cache(1, 1, 576, v_head_dim=512, v_from_k=True, kv_dtype="bf16")
    assert cache.stats().block_bytes == 32 * 576 * 2
    assert cache.storage(0).v_pool is None


@pytest.mark.parametrize("order", [1, -1], ids=["fork first", "parent first"])
def test_a_full_pool_lets_a_fork_write_the_block_that_its_parent_releases(default_backend, order):
    cache = default_backend.cache(1, 1, 8, kv_dtype="f32", window=8, max_tokens=320)
    parent, k = cache.new_sequence(), torch.randn(300, 1, 8)
    cache.update(0, cache.extend([parent], [300]), k, k)
    fork = cache.fork(parent, 5)
    cache.update(0, cache.extend([fork, parent][::order], [1, 1]), k[[5, 5]], k[[5, 5]])
    assert_same(cache.get(0, fork)[0], k[:6])
    assert cache.stats().used_blocks == 10


@pytest.mark.parametrize("kv_dtype", ["f32", "rot4"])
def test_a_narrow_window_goes_on_from_every_length_that_it_can_be_cut_to(default_backend, kv_dtype):
    cache = default_backend.cache(1, 1, 32, kv_dtype=kv_dtype, window=8)
    seq, k = cache.new_sequence(), torch.randn(341, 1, 32)
    for part in k.split(340):
        cache.update(0, cache.extend([seq], [len(part)]), part, part)
    for length in range(60, 110):
        try:
            fork = cache.fork(seq, length)
        except ValueError:
            assert length < 340 - 256
            continue
        cache.update(0, cache.extend([fork], [1]), k[length, None], k[length, None])
        assert_same(cache.get(0, fork, length), cache.get(0, seq, length, length + 1))
