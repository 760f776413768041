"""What each format stores, and attention over it."""

import itertools

import numpy as np
import pytest
import torch

import kvstore
from tests.support import reference
from tests.support.accuracy import (
    FLOAT_DTYPES,
    FORMATS,
    GGML_FORMATS,
    INTEGER_RMS_ERROR,
    QUANTIZED_FORMATS,
    ROTATED_FORMATS,
    SHARE_OF_FORMAT_ERROR,
    assert_same,
    relative_rms,
)
from tests.support.batch import Batch

GROUP = 32


def ggml_values(x, kv_dtype):
    """Round trip through the gguf package. A short last group repeats its last channel."""
    gguf = pytest.importorskip("gguf")
    kind, dim = gguf.GGMLQuantizationType[kv_dtype.upper()], x.shape[-1]
    padded = torch.cat([x, x[..., -1:].expand(*x.shape[:-1], -dim % GROUP)], dim=-1).float().cpu().numpy()
    with np.errstate(all="ignore"):
        return torch.from_numpy(gguf.dequantize(gguf.quantize(padded, kind), kind))[..., :dim].to(x.device)


def stored_values(backend, x, kv_dtype):
    batch = Batch(backend, kv_dtype=kv_dtype, kv_heads=x.shape[1], head_dim=x.shape[2])
    return batch.cache.get(0, batch.add(x, x))


@pytest.mark.parametrize("kv_dtype", FLOAT_DTYPES)
@pytest.mark.parametrize("source", FLOAT_DTYPES.values())
@pytest.mark.emulated
def test_float_formats_round_to_nearest_even(backend, kv_dtype, source):
    x = torch.randn(50, 2, 37) * torch.logspace(-9, 3, 50)[:, None, None]
    x[0, 0, :4] = 1 + torch.tensor([2**-8, 3 * 2**-8, 2**-11, 3 * 2**-11])  # Halfway cases of bf16 and of f16.
    x = x.to(source)
    assert_same(stored_values(backend, x, kv_dtype), (x.to(FLOAT_DTYPES[kv_dtype]).float(),) * 2)


@pytest.mark.parametrize("kv_dtype", GGML_FORMATS)
@pytest.mark.parametrize("source", FLOAT_DTYPES.values())
@pytest.mark.parametrize("head_dim", [5, 80, 128])
@pytest.mark.emulated
def test_ggml_formats_store_exactly_what_ggml_does(backend, kv_dtype, source, head_dim):
    # Values with few bits land on rounding boundaries and tie for the largest magnitude; float32 normals never do.
    x = torch.randn(400, 2, head_dim) * torch.logspace(-6, 3, 400)[:, None, None]
    x[::4] = torch.randint(-16, 17, (100, 2, head_dim)) / 2
    x[1::8] += 5
    x = x.to(source)
    assert_same(stored_values(backend, x, kv_dtype), (ggml_values(x, kv_dtype),) * 2)


@pytest.mark.parametrize("kv_dtype", QUANTIZED_FORMATS)
def test_zero_constant_and_tiny_groups(backend, kv_dtype):
    x = torch.tensor([0.0, 3.25, -3.25, 1e-8, 0.0, 1e-30, 1e-39]).repeat(10)[:, None, None].repeat(1, 2, 64)
    x[10:20] = 1e-8 * torch.randn(10, 2, 64)
    batch = Batch(backend, kv_dtype=kv_dtype)
    batch.add(x, x)
    for stored in batch.stored()[0]:
        assert stored.isfinite().all()
        if kv_dtype in GGML_FORMATS:
            assert_same(stored, ggml_values(x, kv_dtype))
    batch.check([1], given=[(x, x)])
    batch.check([40], given=[(x, x)])


@pytest.mark.parametrize("kv_dtype", ["f16", *QUANTIZED_FORMATS])
@pytest.mark.parametrize("huge", [7e4, 1e8, 3e38])
@pytest.mark.emulated
@pytest.mark.filterwarnings("ignore:kvstore.*were clipped")
def test_finite_values_beyond_a_formats_range_saturate(backend, kv_dtype, huge):
    batch = Batch(backend, kv_dtype=kv_dtype)
    x, _ = batch.tokens(70)
    x[::3, :, 5], x[::2, :, 9] = huge, -huge
    seq = batch.add(x, x)
    for stored in batch.cache.get(0, seq):
        assert stored.isfinite().all()
        assert (stored[::3, :, 5] > 0).all()
        assert (stored[::2, :, 9] < 0).all()
        if kv_dtype == "f16":
            assert_same(stored, x.clamp(-65504, 65504).half().float())
    for count in (1, 40):
        assert batch.attend(seq, batch.queries(count, torch.float32))[0].isfinite().all()


@pytest.mark.parametrize("kv_dtype", GGML_FORMATS)
@pytest.mark.parametrize("huge", [-1.25e5, 1.25e5])
@pytest.mark.emulated
@pytest.mark.filterwarnings("error")
def test_a_value_beyond_f16_is_kept_whatever_its_sign(backend, kv_dtype, huge):
    batch = Batch(backend, kv_dtype=kv_dtype)
    k, v = batch.tokens(200)
    v[::50, :, 5] = huge
    stored = batch.cache.get(0, batch.add(k, v))[1]
    assert relative_rms(stored, v) < 2e-3
    for count in (1, 40):
        batch.check([count])
    batch = Batch(backend, kv_dtype=kv_dtype)
    batch.add(v, k)
    batch.check([1], 1e-5 * batch.queries(1))


@pytest.mark.parametrize(
    ("kv_dtype", "most"),
    [("f16", 65504), ("q8_0", 127 * 65504), ("q4_0", 8 * 65504), ("q5_1", 31 * 65504), ("rot4", 1e15)],
)
@pytest.mark.parametrize("side", ["keys", "values"])
def test_clipping_is_announced(default_backend, recwarn, kv_dtype, most, side):
    batch = Batch(default_backend, kv_dtype=kv_dtype)
    tokens = dict(zip(("keys", "values"), batch.tokens(100), strict=True))
    tokens[side][70, 1, 40], tokens[side][3, 0, 0] = -0.99 * most, torch.inf
    batch.add(*tokens.values())
    assert not recwarn.list
    tokens[side][70, 1, 40] = -1.01 * most
    with pytest.warns(UserWarning, match=f"some {side} lie beyond the range of {kv_dtype}"):
        batch.add(*tokens.values())


def test_a_result_that_f16_queries_cannot_hold_is_announced(default_backend):
    batch = Batch(default_backend, kv_dtype="bf16")
    k, v = batch.tokens(10)
    with pytest.warns(UserWarning, match="some results"):
        batch.attend(batch.add(k, v + 1e5), batch.queries(1, torch.float16))


@pytest.mark.parametrize("kv_dtype", QUANTIZED_FORMATS)
@pytest.mark.parametrize("head_dim", [80, 100, 112, 128])
@pytest.mark.parametrize("precise", [False, True])
def test_attention_reads_the_stored_values(backend, kv_dtype, head_dim, precise):
    Batch(backend, [300, 70], kv_dtype, head_dim=head_dim).check([1, 40], precise=precise)


@pytest.mark.parametrize("keys", FORMATS)
def test_every_pair_of_formats(backend, keys):
    for values in FORMATS:
        Batch(backend, [100, 40], (keys, values)).check([1, 20])


@pytest.mark.parametrize("kv_dtype", QUANTIZED_FORMATS)
@pytest.mark.parametrize("count", [1, 40])
@pytest.mark.parametrize("shared_channels", [False, True])
@pytest.mark.emulated
def test_offset_keys_and_queries_keep_the_accuracy_promise(backend, kv_dtype, count, shared_channels):
    batch = Batch(backend, kv_dtype=kv_dtype, heads=8, head_dim=128)
    (k, v), q = batch.tokens(1000), batch.queries(count)
    offset, large = [3, 40, 77, 120], [3, 41, 90] if shared_channels else [10, 41, 90]
    k[..., large] *= 0.02  # Or the large query channels would leave a single key with all the weight.
    k[..., offset] += 200
    q[..., large] = 100
    out, _ = batch.attend(batch.add(k, v), q)
    expected = reference.attention(q, *batch.stored()[0])[0]
    own_error = relative_rms(expected, reference.attention(q, k, v)[0]) if kv_dtype in ROTATED_FORMATS else 0
    # Here a fifth of that would hide much, so the kernels are also held to the 0.08 that they may leave in a score.
    assert relative_rms(out, expected) <= max(INTEGER_RMS_ERROR, min(SHARE_OF_FORMAT_ERROR * own_error, 0.08))


@pytest.mark.parametrize("kv_dtype", QUANTIZED_FORMATS)
@pytest.mark.parametrize("count", [1, 40])
def test_small_weights_beside_an_attention_sink_still_count(backend, kv_dtype, count):
    batch = Batch(backend, kv_dtype=kv_dtype)
    (k, v), q = batch.tokens(2000), batch.queries(count)
    k[0, :, 0], q[..., 0], v[0] = 12, 6, 0
    batch.add(k, v)
    batch.check([count], q)


@pytest.mark.parametrize("kv_dtype", FORMATS)
@pytest.mark.parametrize("block_size", [32, 128])
def test_stored_values_depend_on_the_tokens_alone(backend, kv_dtype, block_size):
    at_once, batch = Batch(backend, kv_dtype=kv_dtype), Batch(backend, kv_dtype=kv_dtype, block_size=block_size)
    k, v = (x + 3 for x in batch.tokens(600))
    expected = at_once.cache.get(0, at_once.add(k, v))

    seq = batch.cache.new_sequence()
    for start, stop in itertools.pairwise([*range(70), 250, *range(254, 260), 513, 600]):
        batch.append(seq, k[start:stop], v[start:stop])
    assert_same(batch.cache.get(0, seq), expected)

    seq = batch.cache.new_sequence()
    for start, stop in itertools.pairwise([0, 1, 32, 45, 256, 257, 500, 600]):
        batch.append(seq, k[start:stop], v[start:stop])
        batch.append(seq, *batch.tokens(50))
        batch.cache.truncate(seq, stop + 20)
        seq = batch.cache.fork(seq, stop)
    assert_same(batch.cache.get(0, seq), expected)


@pytest.mark.parametrize("kv_dtype", QUANTIZED_FORMATS)
def test_reordered_beams_equal_their_tokens_fed_alone(backend, kv_dtype):
    batch = Batch(backend, kv_dtype=kv_dtype)
    cache, prompt = batch.cache, batch.tokens(25)
    beams, histories = [batch.add(*prompt) for _ in range(4)], [[prompt]] * 4
    for _ in range(45):
        parents, old = torch.randint(4, (4,)).tolist(), beams
        beams = [cache.fork(old[parent]) for parent in parents]
        for seq in old:
            cache.free(seq)
        step, (k, v) = cache.extend(beams, [1] * 4), batch.tokens(4)
        cache.update(0, step, k, v)
        histories = [[*histories[parent], (k[i, None], v[i, None])] for i, parent in enumerate(parents)]
    for beam, history in zip(beams, histories, strict=True):
        alone = batch.add(*map(torch.cat, zip(*history, strict=True)))
        assert_same(cache.get(0, beam), cache.get(0, alone))


def bits_per_value(kv_dtype, head_dim=128):
    return 8 * kvstore.KVCache(1, 8, head_dim, kv_dtype=kv_dtype).stats().block_bytes / (32 * 8 * head_dim * 2)


def test_bits_per_value():
    assert [bits_per_value(name) for name in FORMATS[:-3]] == [32, 16, 16, 8.5, 6, 5.5, 5, 4.5]
    assert bits_per_value(("q8_0", "q4_0")) == 6.5
    assert max(bits_per_value("rot4", head_dim) for head_dim in range(64, 577, 32)) <= 5
    assert [bits_per_value(name) for name in FORMATS[-3:]] == [5, 4, 3]


@pytest.mark.parametrize(
    ("alias", "name"),
    [
        *((alias, "f16") for alias in ("FP16", "float16", "torch.float16", torch.float16)),
        *((alias, "bf16") for alias in ("BF16", "bfloat16", torch.bfloat16)),
        *((alias, "f32") for alias in ("fp32", "float32", torch.float32)),
        ("Q8_0", "q8_0"),
    ],
)
def test_other_spellings_of_a_format(default_backend, alias, name):
    x = torch.randn(4, 2, 32)
    assert_same(stored_values(default_backend, x, alias), stored_values(default_backend, x, name))
