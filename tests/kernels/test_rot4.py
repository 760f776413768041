"""`rot4` on the keys that ruin plain 4-bit formats. Errors here are against the unquantized tokens."""

import pytest
import torch

import kvstore
from tests.support import reference
from tests.support.accuracy import assert_same, relative_rms
from tests.support.batch import Batch

OFFSET_CHANNELS = [3, 40, 77, 120]


def output_error(backend, change_keys=lambda k: None, kv_dtype="rot4"):
    torch.manual_seed(0)
    batch = Batch(backend, kv_dtype=kv_dtype, heads=8, head_dim=128)
    (k, v), q = batch.tokens(4096), batch.queries(16)
    change_keys(k)
    return relative_rms(batch.attend(batch.add(k, v), q)[0], reference.attention(q, k, v)[0])


def add_offset(k):
    k[..., OFFSET_CHANNELS] += 200


def test_error_on_unit_normal_data(backend):
    assert output_error(backend) <= 0.16


def test_offset_channels_cost_almost_nothing(backend):
    assert output_error(backend, add_offset) <= 1.15 * output_error(backend)


def test_an_attention_sink_does_not_spoil_the_centres(backend):
    def offset_with_sink(k):
        add_offset(k)
        k[0] = 0.01 * torch.randn_like(k[0])

    torch.manual_seed(0)
    batch = Batch(backend, kv_dtype="rot4", heads=8, head_dim=128)
    (k, v), q = batch.tokens(4096), batch.queries(16)
    offset_with_sink(k)
    q[..., OFFSET_CHANNELS] = q[..., OFFSET_CHANNELS].abs()  # Otherwise half of the queries see key 0 alone.
    error = relative_rms(batch.attend(batch.add(k, v), q)[0], reference.attention(q, k, v)[0])
    assert max(error, output_error(backend, offset_with_sink)) <= 1.15 * output_error(backend)


def test_wide_channels_hurt_less_than_in_q4_0(backend):
    def widen(k):
        k[..., [5, 70]] *= 10

    assert output_error(backend, widen) < output_error(backend, widen, "q4_0")


@pytest.mark.parametrize(
    ("length", "head_dim", "sharpness", "softcap"),
    [(11, 8, 1, 0.0), (82, 32, 2, 0.0), (400, 64, 3, 0.0), (400, 128, 3, 0.0), (400, 64, 3, 30.0)],
)
@pytest.mark.emulated
def test_rounding_keeps_its_promise_where_few_errors_meet(backend, length, head_dim, sharpness, softcap):
    """One head, which is narrow or attends to a few keys. Each query is judged alone, as in a step of decoding."""
    torch.manual_seed(0)
    batch = Batch(backend, kv_dtype="rot4", heads=1, kv_heads=1, head_dim=head_dim)
    given = [batch.tokens(length)]
    batch.add(*given[0])
    for _ in range(40):
        batch.check([1], given=given, scale=sharpness * head_dim**-0.5, softcap=softcap)


@pytest.mark.parametrize("kv_dtype", ["rot4", ("q8_0", "rot4")])
@pytest.mark.parametrize("head_dim", [32, 128])
def test_the_observed_weights_of_a_sharp_query_sum_to_one(backend, kv_dtype, head_dim):
    batch = Batch(backend, [400], kv_dtype, heads=16, head_dim=head_dim, sparse=kvstore.Sparse(selector="important"))
    batch.cache.observe(0, batch.cache.view(batch.seqs, [1]), 3 * batch.queries(1))
    torch.testing.assert_close(batch.cache.importance(0, batch.seqs[0]).sum(0), torch.ones(16), rtol=1e-4, atol=0)


@pytest.mark.parametrize("head_dim", [1, 3, 24, 59, 80, 96, 100, 192, 576])
@pytest.mark.emulated
def test_any_head_size_keeps_offset_keys(backend, head_dim):
    batch = Batch(backend, kv_dtype="rot4", head_dim=head_dim)
    noise, v = batch.tokens(600)
    offset = 100 * torch.randn(head_dim)
    stored_k, stored_v = batch.cache.get(0, batch.add(noise + offset, v))
    assert relative_rms(stored_k - offset, noise) < 0.2
    assert relative_rms(stored_v, v) < 0.2


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("position", [0, 1, 40, 256])
def test_a_key_that_is_not_finite_spoils_no_other(backend, bad, position):
    batch = Batch(backend, kv_dtype="rot4")
    k, v = batch.tokens(400)
    k[position, :, 7] = bad
    stored, _ = batch.cache.get(0, batch.add(k, v))
    others = torch.arange(400) != position
    assert relative_rms(stored[others], k[others]) < 0.2


def test_overwrite_keeps_the_centres(backend):
    batch = Batch(backend, kv_dtype="rot4", head_dim=128)
    k, v = batch.tokens(600)
    add_offset(k)
    seq = batch.add(k, v)
    before, _ = batch.cache.get(0, seq)
    batch.cache.overwrite(0, seq, 20, k[300:], v[300:])
    after, _ = batch.cache.get(0, seq)
    assert_same((after[:20], after[320:]), (before[:20], before[320:]))
    assert (after[20:320] - k[300:]).square().mean().sqrt() < 0.15
