"""`kvstore check`, and the check before a GPU's first use. None of this needs a GPU."""

import contextlib

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import kvstore
from kvstore import cli
from kvstore.native import backends as cuda
from kvstore.native import selfcheck
from tests.backends.cuda import fake_driver, fused_stand_in
from tests.support.accuracy import assert_same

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
    printed = capsys.readouterr().out.splitlines()
    assert (printed[0], printed[77]) == ("cpu: 1/77 f32 at head size 128 ... ok", "cpu: all 77 checks passed")
    assert_same(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("get", "what was stored"),
        ("attend", "rot4 at head size 80 ... FAILED: decode"),
        ("_retrieve", "sketch at head size 128 ... FAILED"),
        ("merge", "merged"),
    ],
)
def test_the_check_command_names_a_wrong_answer(capsys, name, message):
    with Spoiled(name):
        assert cli.main(["check"]) == 1
    printed = capsys.readouterr().out
    assert "cpu: FAILED" in printed
    assert message in printed


def test_the_check_command_names_a_check_before_it_starts_and_goes_on_after_a_kernel_that_cannot_run(
    capsys, monkeypatch
):
    def broken(device):
        assert capsys.readouterr().out.endswith(" anchors ... ")
        raise RuntimeError("a kvstore kernel could not start")

    monkeypatch.setattr(selfcheck, "_check_anchors", broken)
    assert cli.main(["check"]) == 1
    printed = capsys.readouterr().out
    assert "could not start" in printed and "merge ... ok" in printed and "cpu: FAILED (anchors)" in printed


@pytest.fixture
def checked(monkeypatch):
    """A pretended GPU, whose checks run on the CPU. The list has a device for each check that was started."""
    devices, require = [], selfcheck.require_right_answers

    def on_the_cpu(device, named):
        devices.append(device)
        with fused_stand_in.active(), fake_driver.active():
            require(device, {name: lambda _, own=own: own(selfcheck.HOST) for name, own in named.items()})

    monkeypatch.setattr(selfcheck, "require_right_answers", on_the_cpu)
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


@pytest.mark.parametrize(
    ("kernel", "names"),
    [("cudnn", ["a long prompt"]), ("flash", ["a window", "ragged prompts"])],
)
def test_a_wrong_kernel_of_torchs_is_named(checked, monkeypatch, kernel, names):
    right = getattr(fused_stand_in, kernel)
    monkeypatch.setattr(fused_stand_in, kernel, lambda *call, **more: right(*call, **more | {"scale": 0.5}))
    with pytest.raises(RuntimeError) as failure:
        cuda.usable_gpu(FIRST_GPU)
    assert str(failure.value).count("torch's attention") == len(names)
    assert all(name in str(failure.value) for name in names)


def test_pages_that_are_not_cleared_are_named(checked, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "zero_", lambda tensor: tensor)
    with pytest.raises(RuntimeError, match="a pool that grows: new blocks do not hold zeros"):
        cuda.usable_gpu(FIRST_GPU)
    with pytest.raises(RuntimeError, match="a pool in pinned memory: new blocks"):
        cuda.vet_pinned(FIRST_GPU)


@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.autocast("cpu"), contextlib.nullcontext])
def test_the_first_check_passes_in_the_callers_mode(checked, mode):
    with mode():
        assert cuda.usable_gpu(FIRST_GPU) == FIRST_GPU


def test_a_gpu_that_is_not_there_is_named():
    with pytest.raises(ValueError, match="device is 'cuda:99', but"):
        kvstore.KVCache(1, 1, 32, device="cuda:99")
