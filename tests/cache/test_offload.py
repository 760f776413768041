"""Blocks in a mapped file or in host memory give the results of an ordinary cache."""

import errno
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import kvstore
from kvstore.blocks import disk
from tests.support.accuracy import FORMATS, assert_same
from tests.support.backends import DEFAULT
from tests.support.batch import Batch
from tests.support.random_options import NAMES, RandomOptions

SPARSE = kvstore.Sparse(128, sink_tokens=4, local_tokens=16, dense_layers=1, selector="minmax", preselect=1)
MIB = 2**20
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def open_files(directory):
    return [fd for fd in Path("/proc/self/fd").iterdir() if fd.exists() and str(directory) in os.readlink(fd)]


def mappings(directory):
    """The flags of each mapping of a file there."""
    lines = Path("/proc/self/smaps").read_text().splitlines()
    starts = [index for index, line in enumerate(lines) if str(directory) in line]
    return [next(line for line in lines[start:] if line.startswith("VmFlags")).split() for start in starts]


def story(cache, device="cpu"):
    """Use every method that takes or gives tensors, and return what they gave."""
    torch.manual_seed(1)
    seq, results = cache.new_sequence(), []
    for count in (300, 2500, 1):  # past the pool's first size
        k, v, q = (torch.randn(count, heads, 64).to(device) for heads in (2, 2, 4))
        step = cache.extend([seq], [count])
        for layer in range(2):
            cache.update(layer, step, k, v=v)
    results += [*cache.attend(0, step, q, return_lse=True), cache.attend(1, step, q)]
    cache.observe(1, step, q)
    cache.set_importance(1, seq, values=cache.importance(1, seq))
    cache.set_anchors(1, seq, cache.anchors(1, seq))
    results += [cache.select(1, step, q), cache.recall(1, step, q), cache.importance(1, seq), cache.anchors(1, seq)]
    fork = cache.fork(seq, 2790)
    cache.overwrite(1, fork, 5, k, v)
    cache.free(seq)
    return [*results, *cache.get(1, cache.import_sequence(cache.export_sequence(fork)))]


@pytest.mark.parametrize("kv_dtype", FORMATS)
@pytest.mark.parametrize("max_tokens", [None, 6000])
def test_a_cache_on_disk_gives_the_same_bits(tmp_path, kv_dtype, max_tokens):
    options = {"kv_dtype": kv_dtype, "sparse": SPARSE, "max_tokens": max_tokens}
    on_disk, plain = kvstore.KVCache(2, 2, 64, offload=tmp_path, **options), kvstore.KVCache(2, 2, 64, **options)
    assert_same(story(on_disk), story(plain))
    assert on_disk.stats() == plain.stats()


@pytest.mark.parametrize("options", [{"window": 40}, {"v_from_k": True, "sparse": kvstore.Sparse()}])
def test_windows_and_latents_on_disk_match_the_reference(tmp_path, options):
    Batch(DEFAULT, [0, 700, 33], offload=str(tmp_path), **options).check([0, 1, 5], window=40)


@pytest.mark.slow
def test_a_compiled_step_writes_into_the_file(tmp_path):
    def layer(cache, step, q, k, v):
        cache.update(0, step, k, v)
        return cache.attend(0, step, q)

    sparse = kvstore.Sparse(128, sink_tokens=4, local_tokens=16, dense_layers=0)
    plain = Batch(DEFAULT, [2046], sparse=sparse)
    on_disk = kvstore.KVCache(1, 2, 64, kv_dtype="f32", sparse=sparse, offload=tmp_path)
    on_disk.import_sequence(plain.cache.export_sequence(0))
    compiled = torch.compile(layer, fullgraph=True)
    for _ in range(4):  # the pool grows on the way
        inputs = plain.queries(1), *plain.tokens(1)
        expected = layer(plain.cache, plain.cache.extend([0], [1]), *inputs)
        assert_same(compiled(on_disk, on_disk.extend([0], [1]), *inputs), expected)
    assert_same(on_disk.get(0, 0), plain.cache.get(0, 0))


@linux_only
def test_the_file_has_no_name_and_goes_with_its_cache(tmp_path):
    batch = Batch(DEFAULT, [100], offload=tmp_path)
    assert open_files(tmp_path) and mappings(tmp_path)
    assert not list(tmp_path.iterdir())
    del batch
    assert not open_files(tmp_path) and not mappings(tmp_path)


@linux_only
def test_space_is_claimed_before_it_is_written_and_follows_use(tmp_path):
    cache = kvstore.KVCache(2, 8, 128, offload=tmp_path)
    cache.extend([cache.new_sequence()], [8192])
    assert 64 * MIB == cache.stats().used_bytes <= open_files(tmp_path)[0].stat().st_blocks * 512 <= 90 * MIB


@linux_only
def test_only_sparse_layers_of_sparse_steps_give_up_reading_ahead(tmp_path):
    batch = Batch(DEFAULT, [500], layers=2, sparse=SPARSE, offload=tmp_path)
    batch.cache.view(batch.seqs, [1])
    assert ["rr" in flags for flags in mappings(tmp_path)] == [False, True]
    batch.cache.view(batch.seqs, [2])
    assert not any("rr" in flags for flags in mappings(tmp_path))


@pytest.mark.parametrize("granularity", ["layer", "kv_head", "q_head"])
def test_a_cold_cache_asks_for_just_the_rows_that_it_will_read(tmp_path, monkeypatch, granularity):
    sparse = kvstore.Sparse(64, sink_tokens=4, local_tokens=4, dense_layers=0, granularity=granularity)
    batch, asked = Batch(DEFAULT, [300, 10, 500], layers=2, sparse=sparse, offload=tmp_path), []
    cache, step, q = batch.cache, batch.cache.view(batch.seqs, [1, 1, 1]), batch.queries(3)
    fetch = disk.FileMemory.fetch
    monkeypatch.setattr(disk.FileMemory, "fetch", lambda *args: (asked.append(args[1:3]), fetch(*args)))
    monkeypatch.setattr(disk, "_pages_read", lambda: 0)
    warm = cache.attend(1, step, q)
    assert not asked
    monkeypatch.setattr(disk, "_pages_read", lambda: 2**40)
    assert_same(cache.attend(1, step, q), warm)
    assert [region for region, _ in asked] == [2, 3]
    chosen = cache.select(1, step, q)
    chosen = chosen.repeat_interleave(4 // chosen.shape[1], 1)
    wanted = {x for seq in (0, 2) for h in range(4) for x in cache.get(1, seq)[1][chosen[seq, h], h // 2, 0].tolist()}
    assert set(cache.pool.parts[1][1].flatten().view(torch.float32)[asked[1][1] // 4].tolist()) == wanted


@pytest.mark.parametrize("failure", [errno.ENOSPC, errno.EDQUOT])
def test_refused_space_raises_and_changes_nothing(tmp_path, monkeypatch, failure):
    def refuse(*_):
        raise OSError(failure, os.strerror(failure))

    batch = Batch(DEFAULT, [100], offload=tmp_path, sparse=SPARSE)
    stats = batch.cache.stats()
    with monkeypatch.context() as full:
        full.setattr(os, "posix_fallocate", refuse, raising=False)
        with pytest.raises(kvstore.CacheFullError, match=str(tmp_path)):
            batch.cache.extend(batch.seqs, [10_000])
    assert batch.cache.stats() == stats
    batch.append(batch.seqs[0], *batch.tokens(10_000))
    batch.check([2])


def test_a_pool_larger_than_the_disk_is_refused_at_once(tmp_path):
    with pytest.raises(kvstore.CacheFullError, match=str(tmp_path)):
        kvstore.KVCache(64, 64, 512, max_tokens=2**30, offload=tmp_path)


FILL_THE_DISK = """
import errno, os, sys, torch, kvstore
directory, k = sys.argv[1], torch.randn(256, 8, 128).bfloat16()
cache = kvstore.KVCache(1, 8, 128, offload=directory)
seq = cache.new_sequence()
cache.save(f"{directory}/saved", seq)
try:
    while True:
        cache.update(0, cache.extend([seq], [256]), k, k)
except kvstore.CacheFullError:
    print(cache.length(seq), torch.equal(cache.get(0, seq, dtype=k.dtype)[1][-256:], k))
try:
    cache.save(f"{directory}/saved", seq)
except OSError as error:
    print(errno.errorcode[error.errno], os.listdir(directory), cache.length(cache.load(f"{directory}/saved")))
"""


@linux_only
def test_a_real_full_disk_stops_growth_and_saving_and_loses_nothing(tmp_path):
    private = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=21m none "$0" && exec "$@"', str(tmp_path)]
    if subprocess.run(["env", *private, "true"], capture_output=True).returncode:
        pytest.skip("cannot mount a small file system in a private namespace")
    done = subprocess.run([*private, sys.executable, "-c", FILL_THE_DISK, tmp_path], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "5120 True\nENOSPC ['saved'] 0\n"), done.stderr  # 20 MiB of tokens


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_cannot_write_into_its_parents_file(tmp_path):
    batch = Batch(DEFAULT, [10], offload=tmp_path)
    stored, tokens = batch.stored(), batch.tokens(10)
    if (child := os.fork()) == 0:
        signal.alarm(60)
        try:
            with pytest.raises(RuntimeError, match="forked child"):
                batch.cache.overwrite(0, batch.seqs[0], 0, *tokens)
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    assert_same(batch.stored(), stored)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"offload": "no such directory"}, ValueError, "offload is 'no such directory'"),
        ({"offload": ""}, ValueError, "offload is ''"),
        ({"offload": __file__}, ValueError, "a directory that exists"),
        ({"offload": True}, TypeError, "offload is True"),
        ({"offload": "cpu", "device": "gpu"}, ValueError, "device is 'gpu'"),
        ({"offload": "cpu", "device": "cuda:99"}, ValueError, "device is 'cuda:99'"),
    ],
)
def test_wrong_arguments_are_named(options, error, message):
    with pytest.raises(error, match=message):
        kvstore.KVCache(1, 1, 32, **options)


class Bus(TorchDispatchMode):
    """Makes `meta` a device that holds data but cannot compute, and counts the bytes that go to and from it."""

    def __init__(self):
        super().__init__()
        self.contents, self.crossed_bytes = {}, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is not torch.ops.aten._to_copy.default or kwargs.get("device", args[0].device) == args[0].device:
            return func(*args, **(kwargs or {}))
        self.crossed_bytes += args[0].nbytes
        if args[0].is_meta:
            return self.contents[args[0].untyped_storage()].clone()
        there = func(*args, **kwargs)
        self.contents[there.untyped_storage()] = args[0].clone()
        return there


@pytest.fixture(params=["simulated", "cuda"])
def gpu(request):
    if request.param == "simulated":
        with Bus():
            yield torch.device("meta")
    elif torch.cuda.is_available():
        yield torch.device("cuda", 0)
    else:
        pytest.skip("needs a GPU")


@pytest.mark.parametrize("on_disk", [False, True])
def test_a_gpu_gets_the_results_of_the_cpu_kernels(gpu, tmp_path, on_disk, monkeypatch):
    """With `sparse`, a GPU that has the CUDA kernels would read host memory itself."""
    options = {"kv_dtype": "rot4", "sparse": SPARSE}
    monkeypatch.setattr(kvstore.native.backends, "has_gpu_kernels", lambda device: False)
    cache = kvstore.KVCache(2, 2, 64, device=gpu, offload=tmp_path if on_disk else "cpu", **options)
    results = story(cache, gpu)
    assert {result.device for result in results} == {gpu}
    assert cache.storage(0).k_pool.device.type == "cpu"
    assert_same([result.cpu() for result in results], story(kvstore.KVCache(2, 2, 64, **options)))


def test_options_may_come_from_the_gpu(gpu):
    batch, cache = Batch(DEFAULT, [90]), kvstore.KVCache(1, 2, 64, kv_dtype="f32", device=gpu, offload="cpu")
    step = cache.view([cache.import_sequence(batch.cache.export_sequence(batch.seqs[0]))], [3])
    options, q = RandomOptions(batch, [3]).draw(NAMES), batch.queries(3)
    there = torch.utils._pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.to(gpu), options)
    assert_same(cache.attend(0, step, q.to(gpu), **there).cpu(), batch.attend(batch.seqs[0], q, **options)[0])


def test_only_new_tokens_queries_and_outputs_cross_the_bus():
    cache = kvstore.KVCache(2, 2, 64, device="meta", offload="cpu", sparse=SPARSE)
    seq = cache.new_sequence()
    cache.extend([seq], [5000])
    with Bus() as bus:
        k, v, q = (torch.randn(1, heads, 64).to("meta") for heads in (2, 2, 4))
        bus.crossed_bytes, step = 0, cache.extend([seq], [1])
        cache.update(1, step, k, v)
        out = cache.attend(1, step, q)
    assert bus.crossed_bytes == k.nbytes + v.nbytes + q.nbytes + out.nbytes
