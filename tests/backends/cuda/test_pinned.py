"""A pinned pool under the CUDA kernels, in a graph and in compiled code. device_offload.py shows what lies where."""

import dataclasses
import warnings

import pytest

import kvstore
from kvstore.gpu.pinned import PinnedPool
from kvstore.native import backends, graphs
from tests.backends.cuda import fake_driver
from tests.backends.simt.gpu import PLAIN, SANITIZED
from tests.hf.models import assert_same_run, build, run, tokens
from tests.support.accuracy import assert_attention
from tests.support.backends import DEFAULT
from tests.support.batch import Batch
from tests.support.retrieval import reading, small_sparse
from tests.support.tape import TapeRecorder

SPARSE = dataclasses.replace(small_sparse(), dense_layers=1)


@pytest.fixture
def pinning(monkeypatch):
    """The CPU counts as a GPU that can pin."""
    monkeypatch.setattr(backends, "has_gpu_kernels", lambda device: True)
    with fake_driver.active():
        yield DEFAULT


@pytest.fixture(params=["cpu", "cuda"])
def place(request):
    return request.getfixturevalue("pinning" if request.param == "cpu" else "real_gpu")


@pytest.fixture(params=["simt", pytest.param("simt-asan", marks=pytest.mark.slow), "cuda"])
def kernels(request):
    if request.param == "cuda":
        return request.getfixturevalue("real_gpu")
    request.getfixturevalue("pinning")
    return PLAIN if request.param == "simt" else SANITIZED


@pytest.mark.parametrize("kv_dtype", ["bf16", "q8_0"])
@pytest.mark.parametrize("counts", [[1, 1], [1, 70]], ids=str)
def test_the_cuda_kernels_read_what_they_select(kernels, kv_dtype, counts):
    with kernels.active():
        batch = Batch(kernels, [1500, 300], kv_dtype, head_dim=128, layers=2, sparse=SPARSE, offload="cpu")
        assert isinstance(batch.cache.pool, PinnedPool)
        q, step = batch.queries(sum(counts)), batch.cache.view(batch.seqs, counts)
        for layer in range(2):
            result, read = batch.cache.attend(layer, step, q, return_lse=True), reading(batch.cache, layer, step, q)
            assert (read["visible"][0, 0] >= 0).sum() == (200 if layer else 1500)
            assert_attention(*result, q, batch.stored(layer), counts, kv_dtype, **read)


def answer(device, ids, **options):
    model = kvstore.patch(build("llama").to(device), sparse=SPARSE, **options)
    return run(model, ids.to(device), max_new_tokens=12)


def test_one_recorded_graph_outlives_the_pools_growth(place, monkeypatch):
    recordings, recorder = [], graphs.CudaRecorder if place.device == "cuda" else lambda _: TapeRecorder()

    def counted(device):
        own = recorder(device)
        record, own.record = own.record, lambda work: recordings.append(work) or record(work)
        return own

    monkeypatch.setitem(graphs.RECORDERS, place.device, counted)
    found = answer(place.device, ids := tokens(2, 1018), offload="cpu")
    (cache,) = found.cache.runner.store.caches
    assert len(recordings) == 1 and cache.pool.blocks > 64, "it starts with 64 blocks, which the prompts fill"
    assert_same_run(found, answer(place.device, ids, cuda_graphs=False))


def test_a_step_compiles_as_one_graph(place):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*does not fit one graph")
        found = answer(place.device, ids := tokens(1, 300), offload="cpu", compile=True)
    assert isinstance(found.cache.runner.store.caches[0].pool, PinnedPool)
    assert_same_run(found, answer(place.device, ids, cuda_graphs=False))
