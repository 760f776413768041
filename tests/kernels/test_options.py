"""The options of `attend`, alone and in random combinations."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import kvstore
from tests.support import reference
from tests.support.accuracy import FORMATS, QUANTIZED_FORMATS, assert_attention, assert_same, format_pair
from tests.support.batch import Batch, ExactBatch, assert_mean_positions, ramp
from tests.support.random_options import NAMES, RandomOptions, rope_tables, tree_mask


@pytest.mark.parametrize("kv_dtype", FORMATS)
def test_a_window_counts_the_query_and_leaves_the_sink_tokens(backend, kv_dtype):
    batch = ramp(backend, 10, kv_dtype)
    assert_mean_positions(batch, [7.5], window=4)
    assert_mean_positions(batch, [31 / 6], window=4, sink_tokens=2)
    assert_mean_positions(batch, [4.5], window=8, sink_tokens=5)


def test_a_tree_node_sees_its_ancestors_and_sits_at_its_depth(backend):
    batch, tree = ramp(backend, 8, "f32"), tree_mask([-1, 0, 0, 2])
    assert_mean_positions(batch, [10 / 5, 15 / 6, 16 / 6, 23 / 7], tree_mask=tree)
    assert_mean_positions(batch, [7 / 2, 9 / 2, 10 / 2, 13 / 2], tree_mask=tree, window=2)


@pytest.mark.parametrize("kv_dtype", ["f32", "bf16", "q4_1", "rot4"])
@pytest.mark.parametrize("name", NAMES)
def test_each_option_in_decode_and_prefill(backend, kv_dtype, name):
    batch, counts = Batch(backend, [330, 70, 150], kv_dtype), [1, 4, 45]
    names = [name, "alibi_slopes", "relative_bias", "relative_kv", "rope"] if name == "positions" else [name]
    for seed in range(3):
        batch.check(counts, **RandomOptions(batch, counts, seed).draw(names))


@pytest.mark.parametrize("name", NAMES)
def test_each_option_when_the_keys_are_split(backend, name):
    batch, counts = Batch(backend, [9000, 5000], heads=2, kv_heads=1, head_dim=16), [1, 2]
    batch.check(counts, **RandomOptions(batch, counts).draw([name, "alibi_slopes"] if name == "positions" else [name]))


@st.composite
def cases(draw):
    lengths = draw(st.lists(st.integers(1, 400), min_size=1, max_size=3))
    counts = [min(length, draw(st.sampled_from([1, 1, 2, 5, 17, 70]))) for length in lengths]
    kv_heads, head_dim = draw(st.integers(1, 3)), draw(st.sampled_from([8, 32, 59, 64, 80, 128]))
    shape = {"kv_heads": kv_heads, "heads": kv_heads * draw(st.sampled_from([1, 2, 3, 4, 7])), "head_dim": head_dim}
    shape.update(v_head_dim=draw(st.sampled_from([head_dim, 8])), block_size=draw(st.sampled_from([32, 64, 256])))
    formats = st.sampled_from(FORMATS)
    shape["v_from_k"] = draw(st.integers(0, 5)) == 5
    shape["kv_dtype"] = draw(formats if shape["v_from_k"] else formats | st.tuples(formats, formats))
    if set(format_pair(shape["kv_dtype"])) & set(QUANTIZED_FORMATS) and draw(st.booleans()):
        shape["exact_tokens"] = draw(st.sampled_from([1, 20, 128]))
    names = st.lists(st.sampled_from(NAMES), unique=True, max_size=draw(st.sampled_from([1, len(NAMES)])))
    return lengths, counts, shape, draw(names), draw(st.integers(0, 2**16))


def check_case(backend, lengths, counts, shape, names, seed):
    torch.manual_seed(seed)
    batch = (ExactBatch if "exact_tokens" in shape else Batch)(backend, lengths, **shape)
    batch.check(counts, **RandomOptions(batch, counts, seed).draw(names))


@settings(max_examples=150)
@given(case=cases())
@pytest.mark.emulated
def test_options_combine_freely(backend, case):
    check_case(backend, *case)


@pytest.mark.slow
@settings(max_examples=3000)
@given(case=cases())
def test_options_combine_freely_at_length(backend, case):
    check_case(backend, *case)


@pytest.mark.parametrize("count", [1, 40])
@pytest.mark.parametrize("hidden_by", ["bool", "additive", "visible"])
def test_a_query_that_sees_no_key_has_only_its_sink_logit(backend, count, hidden_by):
    batch, sinks = Batch(backend, [3000]), torch.randn(4)
    options = {
        "bool": {"mask": torch.zeros(3000, dtype=torch.bool)},
        "additive": {"mask": torch.full((3000,), -torch.inf)},
        "visible": {"visible": torch.full((count, 1, 3), -1, dtype=torch.int32)},
    }[hidden_by]
    assert batch.check([count], **options)[1].isneginf().all()
    out, lse = batch.check([count], sink_logits=sinks, **options)
    assert not out.any()
    torch.testing.assert_close(lse, sinks.expand(count, 4))


@pytest.mark.parametrize("count", [1, 40])
def test_the_lowest_float_works_as_a_mask(backend, count):
    batch, shown = Batch(backend, [300]), torch.arange(300) >= 130
    q, lowest = batch.queries(count), torch.zeros(300).masked_fill(~shown, torch.finfo(torch.float32).min)
    torch.testing.assert_close(batch.check([count], q, mask=lowest), batch.check([count], q, mask=shown))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_the_lowest_float_on_every_key_hides_none(backend, dtype):
    batch, lowest = ramp(backend, 10, "f32"), torch.full((10,), torch.finfo(dtype).min, dtype=dtype)
    lowest[9] = -torch.inf
    out, _ = batch.attend(batch.seqs[0], batch.queries(1), mask=lowest)
    torch.testing.assert_close(out, torch.full_like(out, 4.0))


@pytest.mark.parametrize("softcap", [1e-300, 1e-50, 1e-40])
@pytest.mark.parametrize("kv_dtype", ["f32", "q8_0"])
def test_a_softcap_too_small_for_float32_levels_the_scores(backend, kv_dtype, softcap):
    batch = Batch(backend, [100], kv_dtype)
    q, ((_, v),) = batch.queries(1), batch.stored()
    q[0, 0] = 0
    out, lse = batch.attend(batch.seqs[0], q, softcap=softcap)
    assert_attention(out, lse, torch.zeros_like(q), [(v, v)], [1], kv_dtype)


def test_an_infinite_sink_logit_takes_all_the_weight(backend):
    batch = Batch(backend, [100])
    (seq,), q = batch.seqs, batch.queries(1)
    plain = batch.attend(seq, q)
    sunk = batch.attend(seq, q, sink_logits=torch.tensor([torch.inf, torch.inf, -torch.inf, -torch.inf]))
    assert_same(sunk[0][:, 2:], plain[0][:, 2:])
    assert not sunk[0][:, :2].any()
    assert not kvstore.merge_states(*zip(plain, sunk, strict=True))[0][:, :2].any()


def test_a_mask_may_be_broadcast_over_the_keys_or_transposed(backend):
    batch = Batch(backend, [100])
    batch.check([40], mask=torch.rand(40, 1, 1) < 0.5)
    batch.check([40], mask=torch.randn(100, 4, 40).permute(2, 1, 0))


def test_rope_on_read_equals_storing_rotated_keys(backend):
    batch, (cos, sin) = Batch(backend), rope_tables(100, 64)
    (k, v), q = batch.tokens(100), batch.queries(40)
    rotated = batch.add(reference.rotate(k, cos, sin, False), v)
    expected = batch.attend(rotated, reference.rotate(q, cos[60:], sin[60:], False))
    torch.testing.assert_close(batch.attend(batch.add(k, v), q, rope=kvstore.Rope(cos, sin)), expected)


def test_explicit_positions_do_not_change_what_is_visible(backend):
    batch = Batch(backend, [100])
    q, positions = batch.queries(40), RandomOptions(batch, [40]).positions()
    options = {"window": 30, "alibi_slopes": torch.zeros(4)}
    assert_same(batch.check([40], q, **options, **positions), batch.check([40], q, **options))


def test_the_usual_alibi_slopes():
    assert kvstore.alibi_slopes(8).tolist() == [2.0**-i for i in range(1, 9)]
    assert kvstore.alibi_slopes(2, max_bias=4.0).tolist() == [1 / 4, 1 / 16]
    # Heads past a power of two take every other slope of the next one.
    assert kvstore.alibi_slopes(6).tolist() == [2.0**-i for i in (2, 4, 6, 8, 1, 3)]
