"""A saved sequence goes on as the original does, in any cache of the same geometry."""

import json

import pytest
import torch

import kvstore
from kvstore.files.sequence import encode_description
from tests.support.accuracy import FORMATS, assert_same
from tests.support.batch import Batch

SPARSE = {"sink_tokens": 4, "local_tokens": 16, "dense_layers": 0}


def moved(source, seq, target):
    target.seqs.append(target.cache.import_sequence(source.cache.export_sequence(seq)))
    return target.seqs[-1]


def assert_go_on_alike(first, second, counts=(1, 1, 40, 1)):
    for count in counts:
        (k, v), q = first.tokens(count), first.queries(count)
        outs = [
            batch.cache.attend(batch.layers - 1, batch.append(batch.seqs[-1], k, v), q, return_lse=True)
            for batch in (first, second)
        ]
        assert_same(*outs)


@pytest.mark.parametrize("kv_dtype", [*FORMATS, ("rot4", "f16")])
@pytest.mark.parametrize("length", [0, 1, 32, 301])
def test_a_loaded_sequence_continues_bit_for_bit(backend, tmp_path, kv_dtype, length):
    shape = {"head_dim": 80, "v_head_dim": 33, "layers": 2}
    source, target = Batch(backend, [length], kv_dtype, **shape), Batch(backend, [70], kv_dtype, **shape)
    source.cache.save(tmp_path / "cache", source.seqs[0])
    target.seqs.append(target.cache.load(tmp_path / "cache"))
    assert target.cache.length(target.seqs[1]) == length
    assert_go_on_alike(source, target)
    assert_same(target.stored(1)[1], source.stored(1)[0])


@pytest.mark.parametrize("kv_dtype", ["bf16", "q5_1", "rot4"])
def test_a_latent_cache_saves_its_keys_alone(backend, kv_dtype):
    source, target = (Batch(backend, n, kv_dtype, head_dim=96, v_head_dim=64, v_from_k=True) for n in ([77], []))
    assert "values" not in source.cache.export_sequence(source.seqs[0])
    moved(source, source.seqs[0], target)
    assert_go_on_alike(source, target)


@pytest.mark.parametrize("kv_dtype", ["f16", "q4_1", "rot4"])
@pytest.mark.parametrize("length", [1, 33, 257, 300])
def test_the_file_depends_on_the_tokens_alone(backend, default_backend, tmp_path, kv_dtype, length):
    plain = Batch(backend, [], kv_dtype)
    k, v = plain.tokens(400)
    k[256] = torch.nan  # so that key 257 sets a centre
    plain.cache.save(tmp_path / "plain", plain.add(k[:length], v[:length]))
    for block_size in (32, 64, 256):
        other = Batch(backend, [0, 5], kv_dtype, block_size=block_size, sparse=kvstore.Sparse(selector="minmax"))
        for start in range(0, 400, 100):  # scatters the blocks
            other.append(other.seqs[0], k[start : start + 100], v[start : start + 100])
            other.append(other.seqs[1], *other.tokens(60))
        other.cache.save(tmp_path / "other", other.cache.fork(other.seqs[0], length))
        assert (tmp_path / "other").read_bytes() == (tmp_path / "plain").read_bytes()


@pytest.mark.parametrize("selector", ["sketch", "minmax", "strided"])
@pytest.mark.parametrize("block_size", [32, 128])
def test_summaries_are_made_again_for_the_loading_cache(backend, selector, block_size):
    source = Batch(backend, [], "rot4", block_size=64, sparse=kvstore.Sparse(selector="mean"))
    options = {"block_size": block_size, "sparse": kvstore.Sparse(160, selector=selector, **SPARSE)}
    fresh, loaded = Batch(backend, [], "rot4", **options), Batch(backend, [], "rot4", **options)
    tokens = source.tokens(500)
    fresh.add(*tokens)
    moved(source, source.add(*tokens), loaded)
    assert_same(loaded.cache.storage(0).summaries[:16], fresh.cache.storage(0).summaries[:16])
    assert_go_on_alike(fresh, loaded)


@pytest.mark.parametrize("granularity", ["layer", "q_head"])
def test_importance_and_reused_choices_are_kept(backend, tmp_path, granularity):
    sparse = kvstore.Sparse(128, reuse_tokens=8, preselect=1, granularity=granularity, **SPARSE)
    source, target = Batch(backend, [400], sparse=sparse), Batch(backend, [], sparse=sparse)
    source.cache.observe(0, source.cache.view(source.seqs, [4]), source.queries(4))
    source.cache.attend(0, source.append(source.seqs[0], *source.tokens(1)), source.queries(1))
    source.cache.save(tmp_path / "cache", source.seqs[0])
    target.seqs.append(target.cache.load(tmp_path / "cache"))
    assert_same(target.cache.importance(0, target.seqs[0]), source.cache.importance(0, source.seqs[0]))
    assert_go_on_alike(source, target, [1] * 10)


def test_set_anchors_are_kept_where_the_blocks_and_selector_are_the_same(backend):
    minmax = kvstore.Sparse(selector="minmax")
    source = Batch(backend, [100], head_dim=40, sparse=minmax)
    source.cache.set_anchors(0, source.seqs[0], torch.randn(4, 2, 2, 40))
    fork = source.cache.fork(source.seqs[0], 70)
    assert source.cache.export_sequence(fork)["anchor_blocks.0"].tolist() == [0, 1], "the third tells of later tokens"
    same = Batch(backend, [9], head_dim=40, sparse=minmax)
    assert_same(same.cache.anchors(0, moved(source, fork, same)), source.cache.anchors(0, fork))
    for options in ({"sparse": minmax, "block_size": 64}, {"sparse": kvstore.Sparse(selector="strided", anchors=2)}):
        other = Batch(backend, head_dim=40, **options)
        fresh = other.add(*source.cache.get(0, fork))
        assert_same(other.cache.anchors(0, moved(source, fork, other)), other.cache.anchors(0, fresh))


def windowed(backend, tokens, **options):
    batch = Batch(backend, [0], "rot4", window=50, **options)
    for k, v in zip(*(part.split(100) for part in tokens), strict=True):
        batch.append(batch.seqs[0], k, v)
    return batch


@pytest.mark.parametrize("length", [500, 1000])
@pytest.mark.parametrize("sink_tokens", [0, 4])
@pytest.mark.parametrize("sizes", [(32, 32), (32, 256), (256, 32), (64, 128)])
def test_a_released_window_moves_between_block_sizes(default_backend, length, sink_tokens, sizes):
    tokens = Batch(default_backend).tokens(length)
    source, fresh = (windowed(default_backend, tokens, sink_tokens=sink_tokens, block_size=size) for size in sizes)
    target, back = (
        Batch(default_backend, [], "rot4", window=50, sink_tokens=sink_tokens, block_size=n) for n in sizes[::-1]
    )
    moved(target, moved(source, source.seqs[0], target), back)
    assert_go_on_alike(fresh, target, (1, 300, 1, 1))
    assert_go_on_alike(source, back, (1, 300, 1, 1))
    assert target.cache.stats().used_blocks == fresh.cache.stats().used_blocks
    target.cache.free(target.seqs[0])
    assert target.cache.stats().used_blocks == 0


def test_tokens_missing_from_a_larger_sink_block_are_never_read(default_backend):
    source = windowed(default_backend, Batch(default_backend).tokens(500), sink_tokens=4)
    target = Batch(default_backend, [], "rot4", window=50, sink_tokens=4, block_size=256)
    seq, q = target.cache.fork(moved(source, source.seqs[0], target)), target.queries(1)
    for read in (
        lambda: target.cache.get(0, seq, 0, 40),
        lambda: target.cache.truncate(seq, 40),
        lambda: target.attend(seq, q, sink_tokens=40),
        lambda: target.attend(seq, q, window=500),
        lambda: target.attend(seq, q, visible=torch.tensor([[[499, 40]]])),
    ):
        with pytest.raises(ValueError, match=r"32 to 255.* were released"):
            read()
    target.cache.truncate(seq, 32)
    target.append(seq, *target.tokens(20))
    assert_same(target.cache.get(0, seq)[0][:32], source.cache.get(0, source.seqs[0], 0, 32)[0])


@pytest.mark.parametrize("options", [{}, {"window": 450}, {"window": 50, "sink_tokens": 1}])
def test_a_cache_that_needs_released_tokens_refuses_them(default_backend, options):
    source = windowed(default_backend, Batch(default_backend).tokens(500))
    with pytest.raises(ValueError, match="0 to 63 of 500 were released"):
        moved(source, source.seqs[0], Batch(default_backend, [], "rot4", **options))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"layers": 2}, ValueError, "num_layers = 1, but this cache has 2"),
        ({"kv_heads": 1}, ValueError, "num_kv_heads = 2"),
        ({"head_dim": 32}, ValueError, "head_dim = 64"),
        ({"v_head_dim": 32}, ValueError, "v_head_dim = 64"),
        ({"v_from_k": True}, ValueError, "v_from_k = False"),
        ({"kv_dtype": ("f32", "q8_0")}, ValueError, "kv_dtype"),
        ({"max_tokens": 128}, kvstore.CacheFullError, "4 more blocks"),
    ],
)
def test_a_refused_load_changes_nothing(default_backend, options, error, message):
    source, target = Batch(default_backend, [100]), Batch(default_backend, [10], **options)
    stats, stored = target.cache.stats(), target.stored()
    with pytest.raises(error, match=message):
        moved(source, source.seqs[0], target)
    assert target.cache.stats() == stats
    assert_same(target.stored(), stored)


def test_tensors_that_contradict_their_description_are_refused(default_backend):
    batch = Batch(default_backend, [300], "rot4", sparse=kvstore.Sparse(64, selector="max", reuse_tokens=4, **SPARSE))
    cache, seq = batch.cache, batch.seqs[0]
    cache.set_importance(0, seq, torch.rand(300, 2))
    cache.set_anchors(0, seq, cache.anchors(0, seq))
    batch.attend(seq, batch.queries(1))
    whole, stats = cache.export_sequence(seq), cache.stats()
    described = json.loads(whole["description"].numpy().tobytes())
    changes = [{name: whole[name].double()} for name in whole] + [{name: whole[name][None]} for name in whole]
    changes += [{"keys": None}, {"choice.0": None}, {"choice.0": whole["choice.0"] + 300}]
    changes += [
        {"description": encode_description({**described, name: value})}
        for name in ("length", "released", "choices")
        for value in (2**31 - 1, -1, None, "1", [32, 0], [1, 2], [{}])
    ]
    for change in changes:
        with pytest.raises(kvstore.CorruptFileError):
            cache.import_sequence({**whole, **change})
    assert cache.stats() == stats
