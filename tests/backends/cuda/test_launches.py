"""Which kernels a step starts, and on how many thread blocks, on a simulated GPU of an H100's size."""

import dataclasses

import pytest
import torch

from tests.backends.simt.gpu import PLAIN
from tests.support.accuracy import assert_attention
from tests.support.backends import DEFAULT
from tests.support.batch import Batch

H100 = dataclasses.replace(PLAIN, processors=132, shared_bytes=227 * 1024)
LLAMA = {"heads": 8, "kv_heads": 2, "head_dim": 128}  # a quarter of its heads


def launches_of(batch, counts, **options):
    """Assert the result of one call, and return its launches."""
    q, step = batch.queries(sum(counts)), batch.cache.view(batch.seqs, counts)
    with H100.launches() as started:
        result = batch.cache.attend(0, step, q, return_lse=True, **options)
    assert_attention(*result, q, batch.stored(), counts, batch.kv_dtype, **options)
    return started


@pytest.mark.parametrize(("kv_dtype", "warps"), [("bf16", 6), ("rot4", 8)])
def test_decode_has_a_thread_block_for_each_split_and_then_merges(kv_dtype, warps):
    (decode, workers), merge = launches_of(Batch(DEFAULT, [3000], kv_dtype, **LLAMA), [1])
    assert decode.startswith("lean::lean_kernel<128, 1, FewFormats")
    assert workers == 2 * -(-95 // warps) + 2, "a tile for each warp, and the checks of the sequence and the step"
    assert merge == ("lean::merge_kernel<128>", 2)


@pytest.mark.parametrize("kv_dtype", ["bf16", "f16"])
def test_lists_in_16_bits_have_a_kernel_of_their_own(kv_dtype):
    visible = torch.stack([torch.randperm(3000)[:768] for _ in range(2)]).int()[None]
    (decode, workers), _ = launches_of(Batch(DEFAULT, [3000], kv_dtype, **LLAMA), [1], visible=visible)
    assert decode.startswith("lean::lean_kernel<128, 1, ListedHalves")
    assert workers == 2 * -(-25 // 6) + 8 + 1, "the caller's lists are checked by eight thread blocks"
