"""What stands in the way of CUDA leaves the CPU part and a reason. setup.py runs on empty sources, to be quick."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]
OLD_DRIVER = """
def refuse(gpu):
    raise RuntimeError("The NVIDIA driver on your system is too old")
torch.cuda.device_count, torch.cuda.get_device_capability = lambda: 1, refuse
"""
# The version that nvcc gives, what happens before setup.py, and the reason. This nvcc compiles nothing.
CASES = {
    "old nvcc": ("11.8", "", "is of CUDA 11.8"),
    "old driver": (torch.version.cuda, OLD_DRIVER, "driver on your system is too old"),
    "failing nvcc": (torch.version.cuda, "", "did not compile"),
}


def pretended_toolkit(folder, version):
    (nvcc := folder / "cuda/bin/nvcc").parent.mkdir(parents=True)
    nvcc.write_text(
        f'#!/bin/sh\necho "Cuda compilation tools, release {version}, V{version}.0"\ntest "$1" = --version\n'
    )
    nvcc.chmod(0o755)
    return str(folder / "cuda")


@pytest.mark.skipif(not torch.version.cuda, reason="needs a CUDA build of torch")
@pytest.mark.parametrize("demanded", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_an_obstacle_fails_the_build_only_if_cuda_is_demanded(case, demanded, tmp_path):
    version, prelude, reason = CASES[case]
    shutil.copy(ROOT / "setup.py", tmp_path)
    for name in ("csrc/bindings/module.cpp", "csrc/cuda/kernel.cu", "kvstore/__init__.py"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).touch()
    (tmp_path / "setup.cfg").write_text("[options]\npackages = kvstore\n")
    source = f"import runpy, torch\n{prelude}\nrunpy.run_path('setup.py', run_name='__main__')"
    variables = {"CUDA_HOME": pretended_toolkit(tmp_path, version), "KVSTORE_CUDA": "1" * demanded}
    variables |= {"PATH": sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"], "TORCH_CUDA_ARCH_LIST": ""}
    command = [sys.executable, "-c", source, "build_ext", "--inplace"]
    result = subprocess.run(command, cwd=tmp_path, env=os.environ | variables, capture_output=True, text=True)
    assert (result.returncode != 0) == demanded, result.stderr
    if demanded:
        assert ("Error compiling" if case == "failing nvcc" else reason) in result.stderr
    else:
        assert [path.name.partition(".")[0] for path in tmp_path.glob("kvstore/*.so")] == ["_C"]
        assert reason in result.stderr and reason in (tmp_path / "kvstore/no_cuda.txt").read_text()
