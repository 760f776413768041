"""`kvstore check`, the check before a GPU's first use, and pools that grow by copying. None of this needs a GPU."""

import contextlib

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import kvstore
from kvstore import cli
from kvstore.blocks.device import DevicePool
from kvstore.native import backends as cuda
from kvstore.native import selfcheck
from tests.support import backends
from tests.support.accuracy import assert_same
from tests.support.batch import Batch

FIRST_GPU = torch.device("cuda", 0)


class Spoiled(TorchDispatchMode):
    """Reverses the last dimension of one operator's first result, or for `_retrieve` moves its keys."""

    def __init__(self, name):
        super().__init__()
        self.name = name

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if op.name() != f"kvstore::{self.name}":
            return result
        return (*result[:2], result[2] // 2) if self.name == "_retrieve" else (result[0].flip(-1), result[1])


def test_the_check_command_passes_and_leaves_the_random_numbers_alone(capsys):
    before = torch.get_rng_state()
    assert cli.main(["check"]) == 0
    assert "cpu: all 65 checks passed" in capsys.readouterr().out
    assert_same(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("get", "what was stored"),
        ("attend", "rot4 at head size 80: decode"),
        ("_retrieve", "sketch at head size 128"),
        ("merge", "merged"),
    ],
)
def test_the_check_command_names_a_wrong_answer(capsys, name, message):
    with Spoiled(name):
        assert cli.main(["check"]) == 1
    printed = capsys.readouterr().out
    assert "cpu: FAILED" in printed
    assert message in printed


@pytest.fixture
def checked(monkeypatch):
    """A pretended GPU, whose checks run on the CPU. The list has a device for each check that was started."""
    devices, failures = [], selfcheck.failures

    def on_the_cpu(device, short):
        devices.append(device)
        return failures(selfcheck.HOST, short)

    monkeypatch.setattr(selfcheck, "failures", on_the_cpu)
    monkeypatch.setattr(cuda, "_working", set())
    monkeypatch.setattr(cuda, "obstacle", lambda device: None)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    return devices


def test_a_gpu_is_checked_once_and_never_during_a_capture(checked, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
        assert cuda.usable_gpu(torch.device("cuda")) == FIRST_GPU
    assert checked == []
    for name in ("cuda", "cuda:0", "cuda", "cuda:1"):
        cuda.usable_gpu(torch.device(name))
    assert checked == [FIRST_GPU, torch.device("cuda", 1)]


def test_a_gpu_with_wrong_answers_is_refused_every_time(checked):
    for _ in range(2):
        with Spoiled("attend"), pytest.raises(RuntimeError, match=r"wrong answers on cuda:0.*bf16"):
            kvstore.KVCache(1, 1, 32, device="cuda")


@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.autocast("cpu"), contextlib.nullcontext])
def test_the_first_check_passes_in_the_callers_mode(checked, mode):
    with mode():
        assert cuda.usable_gpu(FIRST_GPU) == FIRST_GPU


def test_a_gpu_that_is_not_there_is_named():
    with pytest.raises(ValueError, match="device is 'cuda:99', but"):
        kvstore.KVCache(1, 1, 32, device="cuda:99")


@pytest.fixture
def copying(monkeypatch):
    """Caches on the CPU get a GPU's kind of pool."""
    monkeypatch.setattr(kvstore.cache, "Pool", lambda geometry: DevicePool(geometry, selfcheck.HOST))
    return backends.DEFAULT


def test_a_pool_that_grows_by_copying_keeps_forks_and_forgets_what_was_freed(copying):
    batch = Batch(copying, [70], "f32", layers=2)
    cache, (seq,), (before,) = batch.cache, batch.seqs, batch.stored(1)
    fork, (k, v) = cache.fork(seq), batch.tokens(5000)
    batch.append(fork, k, v)
    assert isinstance(cache.pool, DevicePool)
    assert_same(cache.get(1, seq), before)
    assert_same(cache.get(1, fork), (torch.cat([before[0], k]), torch.cat([before[1], v])))
    cache.free(fork)
    cache.extend([seq], [5000])
    assert not any(x.any() for x in cache.get(1, seq, 70))


def test_a_full_gpu_gets_a_smaller_pool_and_then_an_error_that_loses_nothing(copying, monkeypatch):
    batch, zeros = Batch(copying, [70], "f32", kv_heads=1, head_dim=1), torch.zeros

    def scarce(size, **options):
        if size > 100 * 32 * 4:
            raise torch.OutOfMemoryError
        return zeros(size, **options)

    monkeypatch.setattr(torch, "zeros", scarce)
    batch.append(batch.seqs[0], *batch.tokens(3000))
    before = batch.stored()
    with pytest.raises(kvstore.CacheFullError, match=r"no room.*max_tokens"):
        batch.cache.extend(batch.seqs, [1000])
    assert_same(batch.stored(), before)
