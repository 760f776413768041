"""Caches, the drop-in and patched models keep their tensors on their device, and give the CPU's results there."""

import subprocess
import sys

import pytest
import torch

from tests.backends.cuda.device_cases import CACHE_CASES, MODEL_CASES, check
from tests.backends.emulated.runners import ROOT


@pytest.mark.parametrize("name", [*CACHE_CASES, *MODEL_CASES])
def test_on_a_gpu(real_gpu, tmp_path, name):
    if name in MODEL_CASES:
        pytest.importorskip("transformers", minversion="5.26")
    check({**CACHE_CASES, **MODEL_CASES}[name], torch.device("cuda", 0), tmp_path)


@pytest.mark.skipif(torch.cuda.is_available(), reason="the real GPU is used instead")
def test_on_a_pretended_device():
    result = subprocess.run(
        [sys.executable, "-m", "tests.backends.cuda.device_cases"], cwd=ROOT, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.skipif(torch.cuda.is_available(), reason="torch takes one kind of accelerator in a process")
def test_offload_with_sparse_on_a_pretended_device():
    command = [sys.executable, "-m", "tests.backends.cuda.device_offload"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.skipif(torch.cuda.is_available(), reason="torch takes one kind of accelerator in a process")
def test_a_decode_step_uploads_once_and_reads_nothing_back():
    command = [sys.executable, "-m", "tests.backends.cuda.device_traffic"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
