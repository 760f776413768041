"""Channels that are far larger than the others, in keys or in queries."""

import pytest
import torch

from tests.support.accuracy import QUANTIZED_FORMATS
from tests.support.batch import Batch
from tests.support.retrieval import decode_step, sparse_batch

pytestmark = pytest.mark.emulated


@pytest.mark.parametrize(("kv_dtype", "width"), [("f32", 20), ("bf16", 50), ("rot4", 20)])
def test_retrieval_sees_past_wide_channels_that_the_query_ignores(backend, kv_dtype, width):
    batch = sparse_batch(backend, kv_dtype=kv_dtype, budget=128, selector="sketch")
    (k, v), q, wide = batch.tokens(1500), batch.queries(1, torch.float32), [3, 17, 40, 63]
    k[..., wide] *= width
    q[..., wide] = 0
    for head in range(4):
        k[100 + 300 * head, head // 2] += 8 * 14 * q[0, head] / q[0, head].square().sum()  # a score of 14
    batch.add(k, v)
    assert batch.cache.recall(0, decode_step(batch, [1]), q).min() > 0.95


@pytest.mark.parametrize("kv_dtype", QUANTIZED_FORMATS)
@pytest.mark.parametrize("count", [1, 20])
def test_one_huge_query_channel_keeps_the_accuracy_promise(backend, kv_dtype, count):
    batch = Batch(backend, kv_dtype=kv_dtype, head_dim=32)
    (k, v), q = batch.tokens(300), batch.queries(count)
    k[..., 5], q[..., 5] = 0, 10_000
    batch.add(k, v)
    batch.check([count], q, given=[(k, v)])
