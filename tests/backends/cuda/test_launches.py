"""Which kernels a step starts, and on how many thread blocks, on a simulated GPU of an H100's size."""

import dataclasses

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import kvstore
from kvstore.retrieval import prefill
from tests.backends.cuda import fused_stand_in
from tests.backends.simt.gpu import PLAIN
from tests.support.accuracy import assert_attention
from tests.support.backends import DEFAULT
from tests.support.batch import Batch
from tests.support.op_calls import ops, valid_calls
from tests.support.retrieval import small_sparse

H100 = dataclasses.replace(PLAIN, processors=132, shared_bytes=227 * 1024)
LLAMA = {"heads": 8, "kv_heads": 2, "head_dim": 128}  # a quarter of its heads


class TorchOperators(TorchDispatchMode):
    """Lists those of torch's own that would start a kernel."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.names += [op.name()] * (op.namespace != "kvstore" and not op.is_view)
        return op(*args, **kwargs or {})


def launches_of(batch, counts, gpu=H100, **options):
    """Assert the result of one call, and return its launches."""
    q, step = batch.queries(sum(counts)), batch.cache.view(batch.seqs, counts)
    with gpu.launches() as started:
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


@pytest.mark.parametrize(("batch_size", "splits"), [(1, 18), (8, 8)])
def test_a_plain_sparse_step_chooses_in_five_kernels_and_checks_no_list(batch_size, splits):
    """A split has at least 16 tiles, and all of them fit the GPU at once."""
    batch = Batch(DEFAULT, [9000] + [900] * (batch_size - 1), "bf16", sparse=small_sparse(768), **LLAMA)
    step, jobs, checks = batch.cache.view(batch.seqs, [1] * batch_size), 2 * batch_size, batch_size + 1
    q = batch.queries(batch_size)
    with H100.launches() as started, TorchOperators() as others:
        batch.cache.attend(0, step, q)
    assert others.names == [] and batch.cache.read_counts() == (768 * batch_size, 9000 + 900 * (batch_size - 1))
    names, grids = zip(*started, strict=True)
    assert names[:5] == tuple(f"plain::{name}_kernel" for name in ("start", "scan", "rank", "gather", "floor"))
    assert grids[:5] == (jobs + checks, *[jobs * splits] * 3, 4 * jobs)
    assert "ListedHalves" in names[5] and names[6:] == ("lean::merge_kernel<128>", "tally_kernel")
    assert grids[5] == min(jobs * -(-283 // 6), 132 - min(checks + 1, 4)) + checks


@pytest.mark.parametrize(("length", "runs"), [(300, 1), (2048, 8), (4700, 16)])
def test_a_few_queries_after_a_long_cache_cut_their_keys_into_runs(length, runs):
    """Two KV heads have 400 rows each, in four blocks. A run has at least 8 tiles, and all fit the GPU at once."""
    gpu = dataclasses.replace(H100, processors=64)
    started = launches_of(Batch(DEFAULT, [length], "bf16", **LLAMA), [100], gpu)
    assert [grid for name, grid in started if "TensorMath<2" in name] == [2 * 4 * runs]


def as_on_a_gpu(batch, counts, **options):
    """Assert the result of a GPU's route. Return our launches, and the calls of torch's attention."""
    q, step = batch.queries(sum(counts)), batch.cache.view(batch.seqs, counts)
    with fused_stand_in.active() as calls, H100.launches() as started:
        result = batch.cache._attend_on_gpu(0, step, q, options)
        kvstore.merge_states(*(x[None, :1] for x in result))  # the simulated GPU wants a call
    assert_attention(*result, q, batch.stored(), counts, batch.kv_dtype, **options)
    return started[:-1], calls


@pytest.fixture
def routed(monkeypatch):
    """Every call of `attend` on the CPU goes a GPU's way."""
    attend = kvstore.KVCache.attend

    def on_gpu(cache, layer, step, q, return_lse, **options):
        return cache._attend_on_gpu(layer, step, q, options) or attend(
            cache, layer, step, q, return_lse=True, **options
        )

    monkeypatch.setattr(kvstore.KVCache, "attend", on_gpu)


@pytest.mark.parametrize("place", [0, 15, 31])
def test_a_mixed_step_starts_what_its_parts_would(routed, place):
    """31 decodes and a chunk of 512, wherever that stands."""
    batch, counts = Batch(DEFAULT, [600] * 32, "bf16", **LLAMA), [1] * 31
    started, calls = as_on_a_gpu(batch, [*counts[:place], 512, *counts[place:]])
    assert calls == [("flash", 512, 512, True, 0), ("flash", 512, 88, False, 0)]
    batch.seqs.pop(place)
    assert started == launches_of(batch, counts) and started[0][0].startswith("lean::lean_kernel")


def test_a_short_chunk_beside_decodes_has_the_general_kernel_to_itself(routed):
    batch = Batch(DEFAULT, [600, 600, 2048], "bf16", **LLAMA)
    started, calls = as_on_a_gpu(batch, [1, 1, 100], softcap=30.0)
    assert not calls and started[0][0].startswith("lean::lean_kernel")
    assert [grid for name, grid in started if "TensorMath<2" in name] == [2 * 4 * 8]


@pytest.mark.parametrize(
    ("lengths", "options", "call"),
    [
        ([2048], {}, ("cudnn", 2048, 2048, True, 0)),
        ([2048], {"window": 500}, ("flash", 2048, 2048, True, 500)),
        ([100, 30, 200], {}, ("flash", [100, 30, 200], [100, 30, 200], True, 0)),
    ],
    ids=["plain", "window", "ragged"],
)
def test_a_prompt_is_one_call_of_torchs_attention(lengths, options, call):
    assert as_on_a_gpu(Batch(DEFAULT, lengths, "bf16", heads=2, kv_heads=1), lengths, **options) == ([], [call])


def test_a_prompt_under_prefill_mass_is_the_same_call():
    batch = Batch(DEFAULT, [2048], "bf16", heads=2, kv_heads=1, sparse=small_sparse(prefill_mass=0.25))
    batch.cache.retrieval.on_gpu = True
    prefill._say_dense.cache_clear()
    with pytest.warns(UserWarning, match="read densely"):
        assert as_on_a_gpu(batch, [2048]) == ([], [("cudnn", 2048, 2048, True, 0)])


def test_sparse_prefill_has_no_kernel():
    call = valid_calls("bf16", "minmax")["_prefill"]
    with H100.launches() as started, pytest.raises(ValueError, match="dense attention is faster"):
        ops._prefill(**call)
    assert started == []
