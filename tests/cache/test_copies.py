"""The copies of `exact_tokens` follow their sequences: chunks, forks, truncation, overwriting, windows and files."""

import itertools
import json
import random

import pytest
import torch
from safetensors import safe_open

import kvstore
from tests.support.accuracy import FLOAT_DTYPES, assert_attention, assert_same
from tests.support.batch import Batch, ExactBatch

SMALL = {"heads": 2, "kv_heads": 1, "head_dim": 32}


def version_of(path):
    with safe_open(path, "pt") as file:
        return json.loads(file.metadata()["kvstore"])["version"]


class History:
    """Random calls, and which copies the documented rule keeps through them."""

    def __init__(self, batch, seed):
        self.batch, self.cache, self.rng = batch, batch.cache, random.Random(seed)

    def append(self, seq):
        batch, size, count = self.batch, self.cache.block_size, self.rng.choice([1, 1, 5, 64, 333])
        gap, kept = (
            batch.gaps.get(seq, range(0)),
            (self.cache.length(seq) - batch.exact_tokens + 1 - 256) // size * size,
        )
        if kept > size:
            batch.gaps[seq] = range(min(gap.start, size) if gap else size, max(gap.stop, kept))
        batch.append(seq, *batch.tokens(count))
        batch.check([count * (other == seq) for other in batch.seqs], precise=True)

    def _cut(self, seq, source, length):
        gap = self.batch.gaps.get(source, range(0))
        self.batch.gaps[seq] = range(gap.start, min(gap.stop, length)) or range(0)
        self.batch.given[seq] = [x[:length] for x in self.batch.copies(source)[:2]]

    def _length(self, seq):
        return max(self.cache.length(seq) - self.rng.choice([0, 1, 30, 256, 400, 700]), 0)

    def truncate(self, seq):
        self._cut(seq, seq, length := self._length(seq))
        self.cache.truncate(seq, length)

    def fork(self, seq):
        self.batch.seqs.append(child := self.cache.fork(seq, length := self._length(seq)))
        self._cut(child, seq, length)
        if len(self.batch.seqs) > 3:
            self.cache.free(self.batch.seqs.pop(self.rng.randrange(3)))

    def overwrite(self, seq):
        start = self._length(seq)
        if count := self.rng.randint(0, self.cache.length(seq) - start):
            tokens = self.batch.tokens(count)
            self.cache.overwrite(0, seq, start, *tokens)
            self.batch.note(seq, start, *tokens)


@pytest.mark.parametrize(("seed", "block_size", "exact_tokens"), [(0, 32, 20), (1, 32, 128), (2, 64, 1), (3, 256, 50)])
def test_any_history(default_backend, seed, block_size, exact_tokens):
    batch = ExactBatch(default_backend, [0], block_size=block_size, exact_tokens=exact_tokens, **SMALL)
    history = History(batch, seed)
    for _ in range(150):
        call = history.rng.choice([*[history.append] * 5, history.truncate, history.fork, history.overwrite])
        call(history.rng.choice(batch.seqs))
        batch.check([min(batch.cache.length(seq), 2) for seq in batch.seqs], precise=True)
    for seq in batch.seqs:
        batch.cache.free(seq)
    assert batch.cache.stats().used_bytes == 0


def test_chunks_change_nothing(backend):
    whole, chunked = (Batch(backend, [0], "rot2", exact_tokens=40, **SMALL) for _ in range(2))
    (k, v), q = whole.tokens(900), whole.queries(900)
    expected = whole.cache.attend(0, whole.append(0, k, v), q, precise=True)
    for part in torch.arange(900).split([1, 2, 400, 31, 1, 465]):
        found = chunked.cache.attend(0, chunked.append(0, k[part], v[part]), q[part], precise=True)
        torch.testing.assert_close(found, expected[part])


def test_copies_count_as_bytes_but_not_as_tokens(default_backend):
    plain, batch = (Batch(default_backend, [0], "rot4", exact_tokens=count, max_tokens=4096) for count in (0, 128))
    for _ in range(128):
        tokens = plain.tokens(32)
        plain.append(0, *tokens), batch.append(0, *tokens)
    assert_same(batch.stored(), plain.stored())
    assert batch.cache.stats().free_blocks == 0
    copy_block_bytes = 32 * 2 * 64 * 2 * torch.float32.itemsize
    assert (
        batch.cache.stats().used_bytes - plain.cache.stats().used_bytes
        == (1 + (128 + 256) // 32 + 1) * copy_block_bytes
    )
    before = batch.cache.stats()
    with pytest.raises(kvstore.CacheFullError):
        batch.cache.extend([0], [1])
    assert batch.cache.stats() == before


@pytest.mark.parametrize(("first", "second"), list(itertools.product(FLOAT_DTYPES.values(), repeat=2)), ids=str)
@pytest.mark.filterwarnings("ignore:kvstore.*were clipped")
@pytest.mark.parametrize("route", ["update", "overwrite", "load"])
def test_copies_have_the_dtype_of_their_tokens_and_widen_for_another(default_backend, tmp_path, first, second, route):
    batch, other = (Batch(default_backend, [], "q4_0", exact_tokens=20, **SMALL) for _ in range(2))
    tokens = [[x.to(dtype) for x in batch.tokens(3)] for dtype in (first, second)]
    for _, v in tokens:
        v[0, 0, :2] = torch.tensor([min(torch.finfo(v.dtype).max, 1e9), 1 + torch.finfo(v.dtype).eps])
    batch.add(*tokens[0])
    assert batch.cache.storage(0, exact=True).v_pool.dtype == first
    if route == "update":
        batch.add(*tokens[1])
    elif route == "overwrite":
        batch.cache.overwrite(0, batch.add(*tokens[0]), 0, *tokens[1])
    else:
        other.cache.save(tmp_path / "saved", other.add(*tokens[1]))
        batch.cache.load(tmp_path / "saved")
    assert batch.cache.storage(0, exact=True).v_pool.dtype == (first if first == second else torch.float32)
    for seq, (_, v) in enumerate(tokens):
        out, _ = batch.attend(seq, batch.queries(1), mask=torch.arange(3) == 0)
        assert_same(out[0, 0], v[0, 0].float())


def test_saved_copies_that_fit_do_not_widen_the_pool(default_backend):
    batch, other = (Batch(default_backend, [], "rot2", exact_tokens=20, **SMALL) for _ in range(2))
    k, v = (x.clamp(0.5, 2).bfloat16() for x in batch.tokens(30))
    seq, q = batch.add(k, v), batch.queries(1)
    loaded = batch.cache.import_sequence(other.cache.export_sequence(other.add(k.half(), v.half())))
    assert batch.cache.storage(0, exact=True).k_pool.dtype == torch.bfloat16
    assert_same(batch.attend(loaded, q), batch.attend(seq, q))


def test_a_graph_refuses_tokens_that_the_copies_would_clip(default_backend):
    batch = Batch(default_backend, [], "rot2", exact_tokens=20, **SMALL)
    step = batch.cache.extend([batch.add(*(x.half() for x in batch.tokens(3)))], [1])
    with pytest.raises(RuntimeError, match="cannot widen"):
        torch.compile(batch.cache.update, fullgraph=True, backend="eager")(
            0, step, *(x.bfloat16() for x in batch.tokens(1))
        )


def test_float_formats_need_no_copies(default_backend):
    assert (
        Batch(default_backend, [70], "bf16", exact_tokens=128).cache.stats()
        == Batch(default_backend, [70], "bf16").cache.stats()
    )


@pytest.mark.parametrize(
    ("value", "error"), [(-1, ValueError), (2**21, ValueError), (1.5, TypeError), (None, TypeError)]
)
def test_a_bad_count_is_named(value, error):
    with pytest.raises(error, match="exact_tokens"):
        kvstore.KVCache(1, 1, 32, kv_dtype="rot4", exact_tokens=value)


@pytest.mark.parametrize("window", [10, 100])
def test_a_window_with_sink_tokens(default_backend, window):
    batch, whole = (
        ExactBatch(default_backend, [0], **SMALL, **more) for more in ({"window": window, "sink_tokens": 6}, {})
    )
    for count in (300, 300, 300, 1):
        tokens, q = batch.tokens(count), batch.queries(count)
        found = batch.cache.attend(0, batch.append(0, *tokens), q, precise=True)
        whole.append(0, *tokens)
        torch.testing.assert_close(found, whole.check([count], q, window=window, sink_tokens=6, precise=True)[0])


def test_blocks_on_disk(default_backend, tmp_path):
    ExactBatch(default_backend, [500], offload=tmp_path).check([30])


def test_a_static_step_in_one_graph(default_backend):
    batch = ExactBatch(default_backend, [500, 2], max_tokens=2048)
    cache, graphs = batch.cache, []
    step = cache.static_step(3, 3, 1024)

    @torch.compile(fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    def layer(q, k, v):
        cache.update(0, step, k, v)
        return cache.attend(0, step, q, return_lse=True)

    for _ in range(40):
        (k, v), q = batch.tokens(3), batch.queries(3)
        for seq in batch.seqs:
            batch.note(seq, cache.length(seq), k[seq, None], v[seq, None])
        cache.extend(batch.seqs, [1, 1], out=step)
        out, lse = layer(q, k, v)
        assert_attention(
            out[:2], lse[:2], q[:2], batch.stored(), [1, 1], "rot2", exact=[batch.copies(seq) for seq in batch.seqs]
        )
    assert len(graphs) == 1


@pytest.mark.parametrize("length", [0, 3, 279, 280, 900])
@pytest.mark.parametrize("options", [{}, {"head_dim": 64, "v_head_dim": 40, "v_from_k": True}], ids=["plain", "latent"])
def test_a_file_keeps_them(backend, tmp_path, length, options):
    source, target = ExactBatch(backend, [length], **options), ExactBatch(backend, block_size=128, **options)
    source.cache.save(tmp_path / "saved", 0)
    target.seqs, target.given = [target.cache.load(tmp_path / "saved")], source.given
    target.cache.save(tmp_path / "again", 0)
    assert (tmp_path / "again").read_bytes() == (tmp_path / "saved").read_bytes()
    assert version_of(tmp_path / "saved") == 2
    target.cache.truncate(0, max(length - 256, 0))
    target.append(0, *target.tokens(5))
    target.check([5], precise=True)


def test_files_pass_between_caches_with_and_without_them(default_backend, tmp_path):
    plain, batch = Batch(default_backend, [], "rot2"), ExactBatch(default_backend)
    tokens = plain.tokens(100)
    plain.cache.save(tmp_path / "plain", plain.add(*tokens))
    assert version_of(tmp_path / "plain") == 1
    batch.seqs, batch.gaps = [batch.cache.load(tmp_path / "plain")], {0: range(100)}
    batch.note(0, 0, *tokens)
    batch.append(0, *(more := batch.tokens(30)))
    batch.check([40], precise=True)
    batch.cache.save(tmp_path / "exact", 0)
    plain.append(0, *more)
    assert_same(plain.cache.get(0, plain.cache.load(tmp_path / "exact")), plain.cache.get(0, 0))


@pytest.mark.parametrize(
    ("name", "value"),
    [("exact_gap", torch.tensor([4, 999])), ("exact_gap", torch.tensor([4, 9])), ("exact_values", torch.zeros(1))],
)
def test_damaged_copies_are_refused(default_backend, name, value):
    cache = ExactBatch(default_backend, [400]).cache
    before = cache.stats()
    with pytest.raises(kvstore.CorruptFileError, match="exact_"):
        cache.import_sequence(cache.export_sequence(0) | {name: value})
    assert cache.stats() == before
