"""The originals of a refined cache: where they lie, their files, and what is refused."""

import errno
import json
import os
import weakref
from pathlib import Path

import pytest
import safetensors
import torch

import kvstore
from tests.support.accuracy import assert_same

SAVED = Path(__file__).parents[1] / "saved" / "format3-rot4-rot2.safetensors"


def make(**options):
    return kvstore.KVCache(2, 2, 64, **{"kv_dtype": ("rot4", "rot2"), "refine": True, "exact_tokens": 16, **options})


def tokens(count, dtype=torch.bfloat16):
    """From integers, so that every torch makes the same ones."""
    whole = torch.arange(2 * 2 * count * 2 * 64).square() % 1009 - 504
    return (whole / 256).to(dtype).view(count, 2, 2, 2, 64).permute(1, 2, 0, 3, 4)  # [layers, keys and values, ...]


def fill(cache, given, seq=None, chunk=100):
    seq = cache.new_sequence() if seq is None else seq
    for part in given.split(chunk, 2):
        step = cache.extend([seq], [part.shape[2]])
        for layer, pair in enumerate(part):
            cache.update(layer, step, *pair)
    return seq


def decode(cache, seq):
    q = 3 * torch.randn(1, 4, 64, generator=torch.Generator().manual_seed(1))
    return [cache.attend(layer, cache.view([seq], [1]), q) for layer in range(2)]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("max_tokens", [None, 3000])
def test_a_file_gives_the_same_bits_and_holds_the_originals_alone(tmp_path, dtype, max_tokens):
    caches, given = [make(max_tokens=max_tokens), make(max_tokens=max_tokens, offload=tmp_path)], tokens(2500, dtype)
    assert_same(*(decode(cache, fill(cache, given)) for cache in caches))
    assert caches[0].stats() == caches[1].stats()
    assert caches[1].stats().original_bytes == 79 * 32 * given[:, :, 0].nbytes
    assert caches[1].stats().used_bytes == 79 * make(refine=False).stats().block_bytes
    if (maps := Path("/proc/self/maps")).exists():
        lines = [line.split()[0].split("-") for line in maps.read_text().splitlines() if str(tmp_path) in line]
        for exact in (False, True):
            address = caches[1].storage(0, exact=exact).k_pool.data_ptr()
            assert any(int(start, 16) <= address < int(stop, 16) for start, stop in lines) == exact


def test_asking_a_file_for_the_heavy_keys_changes_no_bit(tmp_path, monkeypatch):
    cache = make(offload=tmp_path)
    warm = decode(cache, seq := fill(cache, tokens(2500)))
    monkeypatch.setattr(cache.pool.originals, "_new_pages", lambda: 1)
    assert cache.pool.originals.should_fetch(cache.view([seq], [1]))
    assert_same(decode(cache, seq), warm)


def test_a_full_disk_raises_and_changes_nothing(tmp_path, monkeypatch):
    cache = make(offload=tmp_path)
    before = decode(cache, seq := fill(cache, tokens(300))), cache.stats()

    def refuse(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patched:
        patched.setattr("kvstore.blocks.disk._allocate", refuse)
        with pytest.raises(kvstore.CacheFullError, match="cannot grow"):
            cache.extend([seq], [100_000])
    assert_same(decode(cache, seq), before[0])
    assert cache.stats() == before[1]
    assert cache.length(fill(cache, tokens(20_000), seq, 20_000)) == 20_300


def test_a_recycled_block_has_no_originals_of_its_last_holder():
    cache = make()
    cache.free(fill(cache, tokens(100)))
    cache.truncate(cut := fill(cache, tokens(20)), 5)
    cache.extend([cut, new := cache.new_sequence()], [10, 64])
    assert not any(x.any() for x in (*cache.get(0, cut, 5, originals=True), *cache.get(1, new, originals=True)))


def test_tokens_of_another_dtype_widen_the_originals(tmp_path):
    cache, first, later = make(offload=tmp_path, max_tokens=128), tokens(40), torch.randn(2, 2, 30, 2, 64)
    seq = fill(cache, later, fill(cache, first))
    assert_same(cache.get(1, seq, originals=True), tuple(torch.cat([first.float(), later], 2)[1]))


@pytest.mark.parametrize("options", [{}, {"window": 100, "sink_tokens": 4}, {"window": 100}], ids=str)
def test_a_file_holds_the_originals(tmp_path, options):
    cache = make(**options)
    cache.save(path := tmp_path / "saved", seq := fill(cache, tokens(900)))
    with safetensors.safe_open(path, "pt") as file:
        assert json.loads(file.metadata()["kvstore"])["version"] == 3
    for other in (make(block_size=64, **options), make(offload=tmp_path, **options)):
        assert_same(decode(other, other.load(path)), decode(cache, seq))
    plain = make(refine=False, **options)
    assert_same(decode(plain, plain.load(path)), decode(plain, fill(plain, tokens(900))))


def test_a_float_format_has_originals_too_and_its_file_serves_exact_tokens(tmp_path):
    cache, plain = make(kv_dtype=("f16", "rot4")), make(kv_dtype=("f16", "rot4"), refine=False)
    seq = fill(cache, given := torch.randn(2, 2, 400, 2, 64))
    assert_same(cache.get(1, seq, originals=True), tuple(given[1]))
    cache.save(tmp_path / "saved", seq)
    assert_same(decode(plain, plain.load(tmp_path / "saved")), decode(plain, fill(plain, given)))


def test_a_sequence_that_is_empty_or_does_not_fit_widens_nothing():
    cache, wide = make(max_tokens=128), make()
    cache.import_sequence(wide.export_sequence(wide.new_sequence()))
    fill(cache, tokens(32))
    with pytest.raises(kvstore.CacheFullError):
        cache.import_sequence(wide.export_sequence(fill(wide, torch.randn(2, 2, 300, 2, 64))))
    assert cache.stats().original_bytes == tokens(32).nbytes


def test_the_first_tokens_get_the_room_of_the_file_that_waited_for_them(tmp_path, monkeypatch):
    cache = make(offload=tmp_path, max_tokens=128)
    waiting, allocate = weakref.ref(cache.pool.originals._file), kvstore.blocks.disk._allocate
    monkeypatch.setattr("kvstore.blocks.disk._allocate", lambda *room: waiting() or allocate(*room) or freed.append(1))
    freed = []
    fill(cache, tokens(32, torch.float16))
    assert len(freed) == 4


def test_a_file_without_originals_is_refused(tmp_path):
    plain, cache = make(refine=False), make()
    plain.save(tmp_path / "saved", fill(plain, tokens(50)))
    with pytest.raises(ValueError, match="saved without refine, so it has no originals"):
        cache.load(tmp_path / "saved")
    assert cache.stats().sequences == 0


def test_the_kept_file_of_version_3_opens_whole_and_is_written_alike(tmp_path):
    cache = make()
    seq = cache.load(SAVED)
    for layer, pair in enumerate(tokens(40)):
        assert_same(cache.get(layer, seq, dtype=torch.bfloat16, originals=True), tuple(pair))
    cache.save(tmp_path / "saved", fill(cache, tokens(40)))
    assert (tmp_path / "saved").read_bytes() == SAVED.read_bytes()


def test_a_static_step_compiles_once():
    cache, eager = make(max_tokens=1024), make()
    seq, twin, step = fill(cache, tokens(300)), fill(eager, tokens(300)), cache.static_step(2, 4, 512)

    def layer(own, own_step, q, k, v):
        own.update(0, own_step, k, v)
        return own.attend(0, own_step, q)

    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    with torch._dynamo.config.patch(recompile_limit=1):
        for count in (1, 3, 1):
            q, k, v = 3 * torch.randn(4, 4, 64), *torch.randn(2, 4, 2, 64).bfloat16()
            found = compiled(cache, cache.extend([seq], [count], out=step), q, k, v)[:count]
            assert_same(found, layer(eager, eager.extend([twin], [count]), q[:count], k[:count], v[:count]))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"kv_dtype": "bf16"}, ValueError, "refine needs a quantized kv_dtype, such as 'rot4'"),
        ({"sparse": kvstore.Sparse(4096)}, ValueError, "sparse budget of 4096. Use sparse with"),
        ({"refine": 1.5}, ValueError, "share of attention between 0 and 1"),
        ({"refine": float("nan")}, ValueError, "refine"),
        ({"refine": "yes"}, TypeError, "refine"),
        ({"offload": "/no/such/folder"}, ValueError, "a directory that exists"),
    ],
    ids=str,
)
def test_what_cannot_be_refined_is_refused(options, error, message):
    with pytest.raises(error, match=message):
        make(**options)
