"""Results do not depend on how the work is cut, nor on the size of the GPU."""

import dataclasses

import pytest
import torch

from tests.backends.simt.gpu import PLAIN, SANITIZED
from tests.support.batch import Batch, ExactBatch
from tests.support.retrieval import chosen, small_sparse

SMALL_GPU = dataclasses.replace(PLAIN, shared_bytes=99 * 1024)  # Compute capabilities 8.6, 8.9 and 12.0.


@pytest.mark.parametrize("processors", [1, 5, 132])
@pytest.mark.parametrize("kv_dtype", ["f32", "bf16", "rot4"])
def test_any_number_of_workers_share_a_ragged_batch(processors, kv_dtype):
    backend = dataclasses.replace(PLAIN, processors=processors, seed=processors)
    with backend.active():
        batch = Batch(backend, [4500, 0, 33, 700, 140, 1], kv_dtype, heads=2, kv_heads=1, head_dim=32, v_head_dim=288)
        batch.check([1, 1, 0, 11, 130, 1], sink_logits=torch.randn(2))


@pytest.mark.parametrize("kv_dtype", ["f32", "bf16", "rot4"])
@pytest.mark.parametrize("options", [{}, {"window": 700, "sink_tokens": 3}, {"causal": False}], ids=str)
@pytest.mark.parametrize(
    "machine", [PLAIN, pytest.param(SANITIZED, marks=pytest.mark.slow)], ids=lambda each: each.name
)
def test_the_keys_of_a_few_queries_are_cut_into_runs(machine, kv_dtype, options):
    """One sequence decodes, and one has fewer tiles than there are runs. Values are added up in two slices."""
    gpu = dataclasses.replace(machine, processors=132)
    with gpu.active():
        batch = Batch(gpu, [1100, 500, 90], kv_dtype, heads=3, kv_heads=1, head_dim=32, v_head_dim=288)
        batch.check([100, 1, 90], sink_logits=torch.randn(3), **options)


def test_runs_of_keys_and_of_exact_copies_are_merged():
    gpu = dataclasses.replace(PLAIN, processors=132)
    with gpu.active():
        ExactBatch(gpu, [1500], "rot2", exact_tokens=600, heads=3, kv_heads=1, head_dim=32).check([100])


def test_a_prefill_so_long_that_one_warp_finishes_several_heads(gpu):
    with gpu.active():
        batch = Batch(gpu, [300, 40], "rot4", heads=3, kv_heads=1, head_dim=32)
        batch.check([1, 1500], causal=False)


def test_more_sequences_than_a_thread_block_has_threads(gpu):
    with gpu.active():
        Batch(gpu, [1 + seq % 70 for seq in range(140)], "bf16", heads=2, kv_heads=1, head_dim=32).check([1] * 140)


@pytest.mark.parametrize("kv_dtype", ["f16", "q8_0", "rot4"])
def test_latent_attention_with_128_heads(gpu, kv_dtype):
    with gpu.active():
        batch = Batch(gpu, [70], kv_dtype, heads=128, kv_heads=1, head_dim=576, v_head_dim=512, v_from_k=True)
        batch.check([1], batch.queries(1, torch.float16))


@pytest.mark.parametrize("kv_dtype", ["f32", "bf16", "q8_0", "rot4"])
def test_the_largest_head_size_fits_a_gpu_with_little_shared_memory(kv_dtype):
    with SMALL_GPU.active():
        batch = Batch(SMALL_GPU, [100, 130], kv_dtype, heads=2, kv_heads=1, head_dim=576)
        batch.check([1, 130], batch.queries(131, torch.float32))
        batch = Batch(
            SMALL_GPU, [210], kv_dtype, heads=2, kv_heads=1, head_dim=576, sparse=small_sparse(local_tokens=1)
        )
        q = batch.queries(1, torch.float32)
        (keys,) = chosen(batch, batch.seqs[0], q)
        assert len(keys) == 200
        batch.check([1], q, visible=torch.tensor([[keys]], dtype=torch.int32))
