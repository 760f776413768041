"""What only a real GPU can show: streams, graphs, devices and whole models."""

import copy
import subprocess
import sys

import pytest
import torch

import kvstore
from tests.support import reference
from tests.support.accuracy import assert_attention, assert_same, relative_rms
from tests.support.batch import Batch
from tests.support.retrieval import reading, small_sparse


@pytest.fixture
def cuda(real_gpu):
    with real_gpu.active():
        yield real_gpu


@pytest.mark.parametrize(("kv_dtype", "sparse"), [("bf16", None), ("rot4", None), ("bf16", small_sparse())], ids=str)
def test_a_replayed_graph_gives_the_new_result(cuda, kv_dtype, sparse):
    """A capture fails on a host sync, on a launch in another stream and on memory from outside torch's allocator."""
    batch = Batch(cuda, [500, 30], kv_dtype, max_tokens=2048, sparse=sparse)
    cache, (k, v), q = batch.cache, batch.tokens(3), batch.queries(3)
    step, graph = cache.static_step(3, 3, 1024), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        cache.update(0, step, k, v)
        out, lse = cache.attend(0, step, q, return_lse=True)
    for _ in range(40):
        cache.extend(batch.seqs, [1, 1], out=step)
        for x in (k, v, q):
            x.normal_()
        graph.replay()
        options = reading(cache, 0, cache.view(batch.seqs, [1, 1]), q[:2]) if sparse else {}
        assert_attention(out[:2], lse[:2], q[:2], batch.stored(), [1, 1], kv_dtype, **options)
        assert not out[2].any()
    if kv_dtype == "bf16":
        assert_same(batch.stored()[1][0][-1], k[1].bfloat16().float())


@pytest.mark.parametrize("offload", [None, "cpu"])
def test_a_replayed_graph_finds_the_new_heavy_keys(cuda, offload):
    batch = Batch(cuda, [], "rot4", heads=2, head_dim=128, max_tokens=4096, refine=True, offload=offload)
    (k, v), q = (x.bfloat16() for x in batch.tokens(3000)), batch.queries(1, torch.bfloat16)
    cache, seq = batch.cache, batch.add(k[:-1], v[:-1])
    step, graph = cache.static_step(1, 1, 4096), torch.cuda.CUDAGraph()
    cache.update(0, cache.extend([seq], [1], out=step), k[-1:], v[-1:])
    with torch.cuda.graph(graph):
        out = cache.attend(0, step, q)
    for key in (40, 1500, 2700):
        q[0] = k[key] + k[key + 99]
        graph.replay()
        assert relative_rms(out, reference.attention(q, k, v)[0]) < 0.01


def test_kernels_run_in_the_callers_stream(cuda):
    batch = Batch(cuda, [3000], "bf16")
    step, q = batch.cache.view(batch.seqs, [1]), batch.queries(1)
    expected, late = batch.cache.attend(0, step, q), torch.zeros_like(q)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)  # In cycles. A kernel in another stream would read zeros meanwhile.
        actual = batch.cache.attend(0, step, late.copy_(q))
        assert not torch.cuda.current_stream().query(), "attend waited for the stream"
    torch.cuda.synchronize()
    assert_same(actual, expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_cache_on_a_gpu_that_is_not_the_current_one(real_gpu):
    other = type(real_gpu)("cuda", "cuda:1")
    with other.active():
        Batch(other, [700, 90], "rot4").check([1, 90])
    assert torch.cuda.current_device() == 0


def test_a_pool_past_four_gigabytes(cuda):
    batch = Batch(cuda, kv_dtype="bf16", heads=8, kv_heads=8, head_dim=128, max_tokens=2**21 + 4096)
    batch.cache.extend([batch.cache.new_sequence()], [2**21])
    batch.add(*batch.tokens(1000))
    batch.check([1])
    batch.check([300])


def test_a_pool_grows_in_place_and_gives_its_pages_back(cuda):
    batch = Batch(cuda, [100], "bf16", heads=8, kv_heads=8, head_dim=128)
    cache, address = batch.cache, batch.cache.pool.parts[0][0].data_ptr()
    cache.extend([long := cache.new_sequence()], [2**20])
    assert cache.pool.parts[0][0].data_ptr() == address
    batch.check([1])
    cache.free(long)
    assert cache.pool.blocks == 4
    batch.check([1])


def test_a_pool_larger_than_the_gpu_is_refused(cuda):
    with pytest.raises(kvstore.CacheFullError, match="no room"):
        cuda.cache(1, 8, 128, max_tokens=2**31)


def test_a_compiled_step_equals_the_eager_one(real_gpu):
    with real_gpu.active():
        batch = Batch(real_gpu, [300, 40], "q8_0", max_tokens=1024)
        step, (k, v), q = batch.cache.extend(batch.seqs, [1, 1]), batch.tokens(2), batch.queries(2)

    @torch.compile(fullgraph=True)
    def layer(k, v, q):
        batch.cache.update(0, step, k, v)
        return batch.cache.attend(0, step, q)

    assert_same(layer(k, v, q), batch.cache.attend(0, step, q))
    assert batch.stored()[0][0][-1].any()


@pytest.mark.filterwarnings("error:.*graph")
@pytest.mark.parametrize(
    "settings", [{}, *({"kv_dtype": "rot4", "refine": True, "offload": where} for where in (None, "cpu"))], ids=str
)
def test_a_patched_model_gives_the_stock_logits(real_gpu, settings):
    transformers = pytest.importorskip("transformers", minversion="5.26")
    sizes = {
        "hidden_size": 256,
        "intermediate_size": 64,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "vocab_size": 99,
    }
    stock = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=2, **sizes)).cuda().eval()
    prompt = torch.randint(3, 99, (2, 150), device="cuda")
    options = {
        "max_new_tokens": 8,
        "min_new_tokens": 8,
        "do_sample": False,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    actual = kvstore.patch(copy.deepcopy(stock), **settings).generate(prompt, **options)
    atol = 5e-3 if settings else 1e-4  # some of its flat attention stays in four bits
    torch.testing.assert_close(actual.logits, stock.generate(prompt, **options).logits, rtol=1e-3, atol=atol)


def test_the_check_command_passes(real_gpu):
    result = subprocess.run([sys.executable, "-m", "kvstore", "check"], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "cuda:0: all" in result.stdout
