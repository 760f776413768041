"""Patched models whose cache is offloaded, or whose layers or heads are spread over devices."""

import copy
import runpy
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, DistributedConfig

import kvstore
from kvstore.hf.model.state import patch_of
from tests.hf.models import assert_same_run, build, left_padded, patched, run, stock, tokens
from tests.hf.test_cli import save_model
from tests.support.processes import Processes, example_output

SPARSE = kvstore.Sparse(48, sink_tokens=4, local_tokens=8, dense_layers=1)


def gpus(count):
    return pytest.mark.skipif(torch.cuda.device_count() < count, reason=f"needs {count} GPU(s)")


def caches_of(result):
    return result.cache.runner.store.caches


@pytest.mark.parametrize("family", ["llama", "gemma2", "deepseek_v3"])
def test_a_model_with_its_cache_on_disk_gives_the_stock_result(family, tmp_path):
    inputs = left_padded([40, 23])
    found = run(patched(family, offload=tmp_path), **inputs, num_beams=2)
    assert_same_run(found, run(stock(family), **inputs, num_beams=2))
    assert all(cache.pool._directory == tmp_path for cache in caches_of(found))


def test_a_saved_cache_goes_on_from_disk_with_retrieval(tmp_path):
    options, ids = {"kv_dtype": "rot4", "sparse": SPARSE}, tokens(1, 200)
    in_memory, on_disk = patched("llama", **options), patched("llama", offload=tmp_path, **options)
    kvstore.hf.PagedCache(in_memory).prefill(in_memory, ids[:, :190]).save(tmp_path / "saved")
    found, expected = (
        run(model, ids, cache=kvstore.hf.PagedCache.load(tmp_path / "saved", model)) for model in (on_disk, in_memory)
    )
    assert torch.equal(torch.stack(found.logits), torch.stack(expected.logits))
    assert found.cache.stats().read_share < 0.7


@pytest.mark.parametrize("split_first", [False, True])
def test_a_saved_cache_loads_after_layers_have_moved_between_devices(tmp_path, split_first):
    options, ids = {"kv_dtype": "rot4", "sparse": replace(SPARSE, preselect=1)}, tokens(1, 200)
    together, split = (kvstore.patch(build("llama", num_hidden_layers=3), **options) for _ in range(2))
    layers = patch_of(split).layout.layers
    layers[2] = replace(layers[2], device=torch.device("cpu", 0))  # not equal to "cpu", so it is a second device
    saver, loader = (split, together) if split_first else (together, split)
    cache = kvstore.hf.PagedCache(saver).prefill(saver, ids[:, :190])
    cache.save(tmp_path / "saved")
    loaded = kvstore.hf.PagedCache.load(tmp_path / "saved", loader)
    assert {len(each.runner.store.pools.kinds) for each in (cache, loaded)} == {1, 2}
    with torch.no_grad():
        assert torch.equal(loader(ids[:, 190:], cache=loaded).logits, saver(ids[:, 190:], cache=cache).logits)


def test_a_wrong_directory_is_refused_when_patching(tmp_path):
    with pytest.raises(ValueError, match="a directory that exists"):
        patched("llama", offload=tmp_path / "missing")


@pytest.mark.parametrize(
    "places",
    [
        ("cpu", "disk"),
        pytest.param((0, "cpu"), marks=gpus(1), id="cuda-cpu"),
        pytest.param((0, 1), marks=gpus(2), id="cuda-cuda"),
    ],
    ids=str,
)
def test_under_a_device_map_each_layers_cache_is_where_the_layer_runs(places, tmp_path):
    stock("llama").save_pretrained(tmp_path / "model")
    device_map = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.layers.0"], places[0])
    device_map |= dict.fromkeys(["model.layers.1", "model.norm", "lm_head"], places[1])
    loading = {"attn_implementation": "eager", "use_kernels": False}  # on a GPU, transformers fetches those by default
    model = AutoModelForCausalLM.from_pretrained(
        tmp_path / "model", device_map=device_map, offload_folder=tmp_path / "weights", **loading
    )
    inputs = {name: tensor.to(places[0]) for name, tensor in left_padded([40, 23]).items()}
    expected = run(model, **inputs)
    found = run(kvstore.patch(model), **inputs)
    assert_same_run(found, expected)
    # accelerate runs a layer whose weights are offloaded on the first device.
    devices = [torch.device(places[0] if isinstance(place, str) else place) for place in places]
    assert [cache.device for cache in caches_of(found) for _ in range(cache.num_layers)] == devices


def test_the_offload_example_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["offload.py", "--model", str(save_model(tmp_path)), "--lines", "35"])
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "offload.py"), run_name="__main__")
    assert "MiB with offload='/" in capsys.readouterr().out


@gpus(1)
@pytest.mark.parametrize("family", ["llama", "gpt_oss"])
def test_a_model_on_cuda_attends_on_the_host(family):
    inputs = {name: tensor.cuda() for name, tensor in left_padded([40, 23]).items()}
    model = copy.deepcopy(stock(family)).cuda()
    expected = run(model, **inputs)
    found = run(kvstore.patch(model, offload="cpu"), **inputs)
    assert_same_run(found, expected)
    assert all(cache.storage(0).k_pool.device.type == "cpu" for cache in caches_of(found))


@pytest.fixture(scope="module", params=["nccl" if torch.cuda.is_available() else "gloo"])
def processes(request, tmp_path_factory):
    started = Processes(2, tmp_path_factory.mktemp("ranks"), request.param)
    yield started
    started.stop()


def in_parallel(directory):
    return AutoModelForCausalLM.from_pretrained(
        directory, distributed_config=DistributedConfig(tp_plan="auto"), attn_implementation="eager"
    )


def share_of_bytes(_, directory, options):
    whole, split = AutoModelForCausalLM.from_pretrained(directory, attn_implementation="eager"), in_parallel(directory)
    inputs = {name: tensor.to(split.device) for name, tensor in left_padded([70, 23]).items()}
    expected, found = (run(kvstore.patch(model.to(split.device), **options), **inputs) for model in (whole, split))
    assert_same_run(found, expected)
    return found.cache.stats().used_bytes / expected.cache.stats().used_bytes


@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="transformers wants a GPU for each rank, or none")
class TestTensorParallelism:
    @pytest.mark.parametrize(
        ("family", "options", "share"),
        [
            ("llama", {}, 0.5),
            ("llama", {"sparse": SPARSE}, 0.5),
            ("llama", {"streaming": kvstore.Streaming(16, 2)}, 0.5),
            ("qwen3", {}, 0.5),
            ("gemma2", {}, 0.5),
            ("phi3", {}, 1),  # its plan gathers the heads
            ("deepseek_v3", {}, 1),  # all heads share one latent
        ],
    )
    def test_each_rank_caches_its_own_heads(self, processes, tmp_path, family, options, share):
        model = build(family, vocab_size=98)
        model.save_pretrained(tmp_path)
        assert processes.run(share_of_bytes, tmp_path, options) == [share, share]

    def test_each_rank_saves_and_loads_its_own_heads(self, processes, tmp_path):
        build("llama", vocab_size=98).save_pretrained(tmp_path)
        processes.run(save_and_load, tmp_path)
        assert sorted(path.name for path in tmp_path.glob("cache*")) == ["cache.rank0", "cache.rank1"]

    def test_the_example_gives_every_rank_the_same_text(self, processes, tmp_path):
        build("llama", vocab_size=98).save_pretrained(save_model(tmp_path))
        first, second = processes.run(example_output, "tensor_parallel.py", "generate", str(tmp_path))
        assert first.startswith("rank 0 caches 16384 bytes: 'The three")  # 2 blocks, 2 layers, 1 head of 16
        assert second == first.replace("rank 0", "rank 1")


def save_and_load(_, directory):
    model = kvstore.patch(in_parallel(directory))
    ids = tokens(1, 50).to(model.device)
    kvstore.hf.PagedCache(model).prefill(model, ids[:, :40]).save(directory / "cache")
    torch.distributed.barrier()
    loaded = kvstore.hf.PagedCache.load(directory / "cache", model)
    assert loaded.get_seq_length() == 40
    assert_same_run(run(model, ids, cache=loaded), run(model, ids))
