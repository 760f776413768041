"""Quantized rows meet queries and weights as integers, in a layout that depends on the head size and the row count."""

import pytest
import torch

from tests.support import reference
from tests.support.accuracy import GGML_FORMATS, QUANTIZED_FORMATS, assert_attention, assert_same, relative_rms
from tests.support.batch import Batch

pytestmark = pytest.mark.emulated


@pytest.mark.parametrize("kv_dtype", QUANTIZED_FORMATS)
@pytest.mark.parametrize("head_dim", [64, 96, 128, 192, 256])
def test_every_layout_and_row_count(backend, kv_dtype, head_dim):
    batch = Batch(backend, kv_dtype=kv_dtype, kv_heads=1, head_dim=head_dim)
    given = [batch.tokens(230)]
    batch.add(*given[0])
    for heads, count in ((1, 2), (3, 1), (4, 1), (7, 1), (2, 4), (3, 3), (16, 1)):
        batch.heads = heads
        batch.check([count], given=given)


@pytest.mark.parametrize("kv_dtype", QUANTIZED_FORMATS)
@pytest.mark.parametrize("sharpness", [0.1, 30])
def test_sums_of_the_largest_products_do_not_overflow(backend, kv_dtype, sharpness):
    """All channels are equally large and agree in sign with the query, and half the keys weigh the same."""
    batch = Batch(backend, kv_dtype=kv_dtype, kv_heads=1, head_dim=128)
    signs = torch.randn(1, 1, 128).sign()
    k = torch.cat([signs, -signs]).repeat(96, 1, 1)
    q = sharpness * (signs + 0.003 * batch.queries(1)) / 128**0.5
    out, lse = batch.attend(batch.add(k, 3 * k + 1), q)
    expected, expected_lse = reference.attention(q, *batch.stored()[0])
    assert relative_rms(out, expected) < 0.02
    assert relative_rms(lse, expected_lse) < 0.005


@pytest.mark.parametrize("kv_dtype", GGML_FORMATS)
@pytest.mark.parametrize("sharpness", [1, 1.5, 2, 3, 8])
def test_scores_of_ggmls_keys_err_by_a_hundredth_at_most(backend, kv_dtype, sharpness):
    """Sharper queries get a second product, for some keys or for all. The values are not rounded here."""
    batch = Batch(backend, [256], (kv_dtype, "f32"), heads=8, kv_heads=1, head_dim=128)
    q = sharpness * batch.queries(1)
    out, _ = batch.attend(0, q)
    assert relative_rms(out, reference.attention(q, *batch.stored()[0])[0]) < 0.01


@pytest.mark.parametrize("kv_dtype", QUANTIZED_FORMATS)
def test_the_last_block_of_a_pool_reads_as_any_other(backend, kv_dtype):
    """Whole vectors would reach past it."""
    batch = Batch(backend, kv_dtype=kv_dtype, kv_heads=1, head_dim=64, max_tokens=384)
    tokens, q = batch.tokens(192), batch.queries(1)
    first, last = (batch.attend(batch.add(*tokens), q) for _ in range(2))
    assert_same(last, first)
    assert_attention(*last, q, batch.stored()[1:], [1], kv_dtype, given=[tokens])
