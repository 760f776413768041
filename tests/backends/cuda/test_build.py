"""The CUDA library compiles, links and loads, and its decode kernels keep their state in registers."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig

import pytest
import torch

from tests.backends.emulated.runners import ROOT
from tests.support.op_calls import OPERATORS

# As the compiler spells TensorMath<1, 4>, TensorMath<1, 8> and FloatMath.
DECODE_KERNELS = ("TensorMathILi1ELi4E", "TensorMathILi1ELi8E", "FloatMath")
LOAD = """
import sys, torch, kvstore
if not kvstore.info()["cuda"]:
    torch.ops.load_library(sys.argv[1])
assert all(torch._C._dispatch_has_kernel_for_dispatch_key(f"kvstore::{name}", "CUDA") for name in sys.argv[2:])
"""


def run(*command, **variables):
    path = f"{sysconfig.get_path('scripts')}{os.pathsep}{os.environ['PATH']}"  # ninja lives beside this interpreter.
    environment = {**os.environ, "PATH": path, **variables}
    result = subprocess.run([sys.executable, *command], cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-6000:] + result.stderr[-3000:]
    return result.stdout + result.stderr


@pytest.mark.skipif(not shutil.which("nvcc") or not torch.version.cuda, reason="needs nvcc and a CUDA build of torch")
@pytest.mark.slow
@pytest.mark.parametrize("capability", ["8.0", "9.0"])
def test_the_library_builds_without_spills_in_decode(capability, tmp_path):
    log = run("tests/backends/cuda/build.py", tmp_path, TORCH_CUDA_ARCH_LIST=f"7.5;{capability}")
    assert set(re.findall(r"for '(sm_\w+)'", log)) == {f"sm_{capability.replace('.', '')}"}
    frames = re.findall(r"Function properties for (\S+)\s+(\d+) bytes stack frame, (\d+) bytes spill stores", log)
    for kernel in DECODE_KERNELS:
        assert [sizes for name, *sizes in frames if kernel in name] == [["0", "0"]], kernel
    (library,) = tmp_path.glob("lib/kvstore/_cuda*")
    run("-c", LOAD, library, *OPERATORS)
