"""A wrong argument raises an error that names it, and leaves the cache as it was."""

import copy
import pickle

import pytest
import torch

import kvstore
from tests.support.accuracy import assert_same
from tests.support.batch import Batch
from tests.support.random_options import rope_tables

BAD = (ValueError, TypeError)
OUT_OF_RANGE = (ValueError, IndexError)


@pytest.mark.parametrize(
    ("argument", "value"),
    [
        ("num_layers", 0),
        ("num_layers", 1.5),
        ("num_kv_heads", -1),
        ("head_dim", 0),
        ("head_dim", 577),
        ("v_head_dim", 577),
        ("kv_dtype", "q3_k"),
        ("kv_dtype", torch.int8),
        ("kv_dtype", ("f16", "f16", "f16")),
        ("block_size", 48),
        ("max_tokens", 0),
        ("window", 0),
        ("sink_tokens", -1),
        ("sparse", 4096),
        ("device", "meta"),
    ],
    ids=str,
)
def test_the_constructor_names_a_wrong_argument(argument, value):
    with pytest.raises(BAD, match=argument):
        kvstore.KVCache(**{"num_layers": 1, "num_kv_heads": 2, "head_dim": 64, argument: value})


def test_an_unknown_format_is_named_with_the_known_ones():
    with pytest.raises(ValueError, match=r"q3_k.*q4_0"):
        kvstore.KVCache(1, 1, 64, kv_dtype="q3_k")


@pytest.mark.parametrize("options", [{"v_head_dim": 65}, {"kv_dtype": ("f16", "q8_0")}])
def test_latent_values_must_be_part_of_the_keys(options):
    with pytest.raises(ValueError, match=r"v_from_k|v_head_dim"):
        kvstore.KVCache(1, 1, 64, v_from_k=True, **options)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("budget", 0),
        ("budget", 1.5),
        ("budget", "all"),
        ("sink_tokens", -1),
        ("local_tokens", -1),
        ("top_p", 0.0),
        ("top_p", 1.1),
        ("selector", "best"),
        ("anchors", 0),
        ("granularity", "token"),
        ("dense_layers", -1),
        ("reuse_tokens", 0),
        ("reuse_tokens", 257),
        ("reuse_layers", 0),
        ("preselect", -1),
    ],
)
def test_sparse_names_a_wrong_field(field, value):
    with pytest.raises(BAD, match=field):
        kvstore.Sparse(**{field: value})


@pytest.fixture
def batch(default_backend):
    """Sequences of 40 and 7 tokens, which must come through the test unchanged."""
    batch = Batch(default_backend, [40, 7], layers=2, max_tokens=512)
    stats, stored = batch.cache.stats(), batch.stored()
    yield batch
    assert batch.cache.stats() == stats
    assert_same(batch.stored(), stored)


@pytest.mark.parametrize("method", ["extend", "view"])
@pytest.mark.parametrize(
    ("rows", "counts", "options", "named"),
    [
        ([0, 1], [1], {}, "counts"),
        ([0, 1], [1, -1], {}, "counts"),
        ([0, 1], [1, 1.5], {}, "counts"),
        ([0, 1], [1, 1], {"decode": [True]}, "decode"),
    ],
)
def test_a_step_needs_one_whole_count_for_each_sequence(batch, method, rows, counts, options, named):
    with pytest.raises(BAD, match=named):
        getattr(batch.cache, method)([batch.seqs[row] for row in rows], counts, **options)


def test_a_sequence_cannot_be_extended_twice_in_one_step(batch):
    with pytest.raises(ValueError, match="seq"):
        batch.cache.extend([batch.seqs[0]] * 2, [1, 1])


def test_a_sequence_cannot_outgrow_int32():
    cache = kvstore.KVCache(1, 1, 1)
    with pytest.raises(ValueError, match=r"2147483647|2\^31|2\*\*31"):
        cache.extend([cache.new_sequence()], [2**31])
    assert cache.stats().used_blocks == 0


def test_an_unknown_sequence_is_a_key_error(batch):
    cache, gone = batch.cache, batch.cache.new_sequence()
    cache.free(gone)
    for call in [
        lambda: cache.extend([batch.seqs[0], gone], [100, 1]),
        lambda: cache.view([gone], [1]),
        lambda: cache.get(0, gone),
        lambda: cache.overwrite(0, gone, 0, *batch.tokens(1)),
        lambda: cache.fork(gone),
        lambda: cache.truncate(gone, 0),
        lambda: cache.free(gone),
        lambda: cache.length(gone),
    ]:
        with pytest.raises(KeyError, match=str(gone)):
            call()


@pytest.mark.parametrize("layer", [-1, 2])
def test_a_layer_out_of_range_is_an_index_error(batch, layer):
    cache, seq = batch.cache, batch.seqs[0]
    step = cache.extend([seq], [0])
    for call in [
        lambda: cache.update(layer, step, *batch.tokens(0)),
        lambda: cache.attend(layer, step, batch.queries(0)),
        lambda: cache.get(layer, seq),
        lambda: cache.overwrite(layer, seq, 0, *batch.tokens(1)),
        lambda: cache.storage(layer),
    ]:
        with pytest.raises(IndexError, match=f"layer.*{layer}"):
            call()


@pytest.mark.parametrize("position", [-1, 41])
def test_a_position_out_of_range_is_an_index_error(batch, position):
    cache, seq = batch.cache, batch.seqs[0]
    for call in [
        lambda: cache.get(0, seq, start=position),
        lambda: cache.get(0, seq, stop=position),
        lambda: cache.overwrite(0, seq, position, *batch.tokens(1)),
        lambda: cache.overwrite(0, seq, 39, *batch.tokens(2)),
        lambda: cache.truncate(seq, position),
        lambda: cache.fork(seq, position),
    ]:
        with pytest.raises(IndexError):
            call()


@pytest.mark.parametrize("wrong", ["k", "v"])
@pytest.mark.parametrize(
    "spoil",
    [lambda x: x[:, :1], lambda x: x[..., :63], lambda x: x[1:], lambda x: x[0], torch.Tensor.int, lambda x: None],
    ids=["heads", "channels", "tokens", "rank", "dtype", "missing"],
)
def test_a_wrong_key_or_value_writes_neither(batch, wrong, spoil):
    cache, seq = batch.cache, batch.seqs[0]
    tensors = dict(zip("kv", batch.tokens(3), strict=True))
    tensors[wrong] = spoil(tensors[wrong])
    fork = cache.fork(seq)
    blocks = cache.stats().used_blocks
    with pytest.raises(BAD, match=rf"\b{wrong}\b"):
        cache.overwrite(0, seq, 0, **tensors)
    assert cache.stats().used_blocks == blocks
    step = cache.extend([fork], [3])
    reserved = cache.get(0, fork)
    with pytest.raises(BAD, match=rf"\b{wrong}\b"):
        cache.update(0, step, **tensors)
    assert_same(cache.get(0, fork), reserved)
    cache.free(fork)


def test_a_view_cannot_be_written(batch):
    with pytest.raises(ValueError, match="view"):
        batch.cache.update(0, batch.cache.view(batch.seqs, [1, 1]), *batch.tokens(2))


@pytest.mark.parametrize("change", ["extend", "fork", "truncate", "free"])
def test_a_step_goes_stale_when_one_of_its_sequences_changes(default_backend, change):
    batch = Batch(default_backend, [40, 7, 7])
    step = batch.cache.extend(batch.seqs[:2], [1, 1])

    def apply(seq):
        getattr(batch.cache, change)(*{"extend": ([seq], [1]), "truncate": (seq, 3)}.get(change, (seq,)))

    apply(batch.seqs[2])
    batch.cache.update(0, step, *batch.tokens(2))
    apply(batch.seqs[1])
    with pytest.raises(ValueError, match="stale"):
        batch.cache.update(0, step, *batch.tokens(2))
    with pytest.raises(ValueError, match="stale"):
        batch.cache.attend(0, step, batch.queries(2))


@pytest.mark.parametrize("fullgraph", [False, True])
@pytest.mark.parametrize("static", [False, True])
def test_compiled_code_refuses_a_stale_or_foreign_step_and_writes_nothing(default_backend, static, fullgraph):
    batch, other = (Batch(default_backend, [40, 7], max_tokens=1024) for _ in range(2))
    cache, graphs, tokens = batch.cache, [], batch.tokens(1)
    torch.compiler.reset()
    write = torch.compile(cache.update, fullgraph=fullgraph, backend=lambda graph, _: graphs.append(graph) or graph)
    out = cache.static_step(1, 1, 64) if static else None
    for seq in (0, 1, 0, 1):
        step = cache.extend([seq], [1], out=out)
        cache.fork(1 - seq)
        write(0, step, *tokens)
    assert len(graphs) == 1
    cache.truncate(1, 2)
    batch.append(1, *batch.tokens(20))
    before = batch.stored()
    for wrong in (step, other.cache.extend([1], [1])):
        with pytest.raises(RuntimeError if fullgraph else ValueError, match=r"stale|another cache"):
            write(0, wrong, *tokens)
    assert_same(batch.stored(), before)


def test_another_caches_step_is_refused(batch, default_backend):
    other = Batch(default_backend, [39, 6])
    with pytest.raises(ValueError, match="step"):
        batch.cache.update(0, other.cache.extend(other.seqs, [1, 1]), *batch.tokens(2))


def test_a_static_step_refuses_what_does_not_fit(batch):
    for sizes in [(1, 8, 64), (2, 3, 64), (2, 8, 32)]:
        with pytest.raises(ValueError, match=r"batch|tokens|max_length"):
            batch.cache.extend(batch.seqs, [2, 2], out=batch.cache.static_step(*sizes))
    with pytest.raises(ValueError, match="max_tokens"):
        kvstore.KVCache(1, 1, 8).static_step(1, 1, 32)


def ints(*shape, value=0):
    return torch.full(shape, value, dtype=torch.int32)


WRONG_OPTIONS = [
    ("q", lambda: torch.zeros(2, 4, 64)),
    ("q", lambda: torch.zeros(3, 3, 64)),
    ("q", lambda: torch.zeros(3, 4, 32)),
    ("q", lambda: torch.zeros(3, 256)),
    ("q", lambda: torch.zeros(3, 4, 64, dtype=torch.float64)),
    ("q", lambda: torch.zeros(3, 4, 64, device="meta")),
    ("scale", lambda: float("nan")),
    ("window", lambda: 0),
    ("window", lambda: -1),
    ("sink_tokens", lambda: -1),
    ("softcap", lambda: -1.0),
    ("mask", lambda: torch.ones(3, 4, 39, dtype=torch.bool)),
    ("mask", lambda: torch.ones(2, 4, 40)),
    ("mask", lambda: ints(40)),
    ("tree_mask", lambda: torch.ones(3, 1, dtype=torch.bool)),
    ("tree_mask", lambda: torch.ones(3, 2)),
    ("visible", lambda: ints(3, 3, 1)),
    ("visible", lambda: ints(3, 1, 1, value=7)),
    ("visible", lambda: ints(3, 1, 1, value=-2)),
    ("visible", lambda: torch.zeros(3, 1, 1)),
    ("alibi_slopes", lambda: torch.ones(3)),
    ("alibi_slopes", lambda: torch.ones(3, 4)),
    ("relative_bias", lambda: kvstore.RelativeBias(ints(5, value=8), torch.ones(8, 4))),
    ("relative_bias", lambda: kvstore.RelativeBias(ints(5), torch.ones(8, 3))),
    ("relative_bias", lambda: kvstore.RelativeBias(ints(0), torch.ones(8, 4))),
    ("relative_kv", lambda: kvstore.RelativeKV(torch.ones(5, 1, 63))),
    ("relative_kv", lambda: kvstore.RelativeKV(torch.ones(5, 1, 64), torch.ones(5, 3, 64))),
    ("rope", lambda: kvstore.Rope(*rope_tables(39, 64))),
    ("rope", lambda: kvstore.Rope(*rope_tables(40, 66))),
    ("q_positions", lambda: ints(2)),
    ("k_positions", lambda: ints(2, 39)),
    ("sink_logits", lambda: torch.ones(2)),
    ("dropout", lambda: 0.1),
]


@pytest.mark.parametrize(("name", "make"), WRONG_OPTIONS, ids=[name for name, _ in WRONG_OPTIONS])
def test_attend_names_a_wrong_argument(batch, name, make):
    step = batch.cache.view(batch.seqs, [2, 1])
    named = {"relative_bias": "bias", "relative_kv": "relative"}.get(name, rf"\b{name}")
    with pytest.raises((*BAD, IndexError), match=named):
        batch.cache.attend(0, step, **{"q": batch.queries(3), name: make()})


@pytest.mark.parametrize("position", [-1, 40])
def test_a_position_outside_the_rope_tables_is_refused(batch, position):
    step, rope = batch.cache.view(batch.seqs, [2, 1]), kvstore.Rope(*rope_tables(40, 64))
    for options in ({"q_positions": ints(3, value=position)}, {"k_positions": ints(2, 40, value=position)}):
        with pytest.raises(OUT_OF_RANGE, match="position"):
            batch.cache.attend(0, step, batch.queries(3), rope=rope, **options)


def test_merge_states_needs_matching_parts():
    out, lse = torch.zeros(3, 2, 8), torch.zeros(3, 2)
    for outs, lses in [([], []), ([out, out], [lse]), ([out, out[:2]], [lse, lse[:2]]), ([out], [lse.T])]:
        with pytest.raises(ValueError, match=r"outs|lses"):
            kvstore.merge_states(outs, lses)


@pytest.mark.parametrize("dtype", [torch.int64, torch.uint64], ids=str)
@pytest.mark.parametrize(("name", "shape"), [("q_positions", [1]), ("k_positions", [1, 2]), ("visible", [1, 1, 1])])
def test_integers_past_int32_are_refused(name, shape, dtype):
    cache = kvstore.KVCache(1, 1, 8)
    seq = cache.new_sequence()
    cache.extend([seq], [2])
    options = {name: torch.full(shape, 2**32 + 1).to(dtype), "alibi_slopes": torch.ones(1)}
    with pytest.raises(ValueError, match=f"{name} holds 4294967297"):
        cache.attend(0, cache.view([seq], [1]), torch.ones(1, 1, 8), **options)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, pickle.dumps])
def test_copying_a_cache_points_to_fork_and_save(duplicate):
    with pytest.raises(TypeError, match=r"fork.*save"):
        duplicate(kvstore.KVCache(1, 1, 8))
