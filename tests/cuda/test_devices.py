"""Caches, the drop-in and patched models keep their tensors on their device, and give the CPU's results there."""

import subprocess
import sys

import pytest
import torch

from tests.cuda.device_cases import CACHE_CASES, MODEL_CASES, check
from tests.emulated.runners import ROOT


@pytest.mark.parametrize("name", [*CACHE_CASES, *MODEL_CASES])
def test_on_a_gpu(real_gpu, tmp_path, name):
    if name in MODEL_CASES:
        pytest.importorskip("transformers", minversion="5.27")
    check({**CACHE_CASES, **MODEL_CASES}[name], torch.device("cuda", 0), tmp_path)


@pytest.mark.skipif(torch.cuda.is_available(), reason="the real GPU is used instead")
def test_on_a_pretended_device():
    result = subprocess.run([sys.executable, "-m", "tests.cuda.device_cases"], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
