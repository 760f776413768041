"""The installed library itself, on an x86 CPU that has no AVX."""

import os
import platform
import subprocess
import sys

import pytest

from tests.backends.emulated.runners import ROOT, require

# These force the instructions of the real CPU, which the emulated one lacks.
FORCED_ISAS = ("OPENBLAS_CORETYPE", "ATEN_CPU_CAPABILITY", "KVSTORE_ISA")
SOURCE = """
import kvstore
from tests.support.backends import DEFAULT
from tests.support.batch import Batch

for kv_dtype in ("f16", "q5_1", "rot4"):
    batch = Batch(DEFAULT, [400, 40], kv_dtype, sparse=kvstore.Sparse(352, dense_layers=0))
    batch.check([2, 20])
    batch.cache.recall(0, batch.cache.view(batch.seqs, [1, 1]), batch.queries(2))
print(kvstore.info()["cpu_isas"])
"""


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="the installed library is not built for x86")
def test_a_cpu_without_avx_runs_the_portable_kernels():
    require("qemu-x86_64")
    command = ["qemu-x86_64", "-cpu", "Nehalem", sys.executable, "-c", SOURCE]
    env = {name: value for name, value in os.environ.items() if name not in FORCED_ISAS}
    result = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=900)
    assert result.stdout.strip() == "['portable']", result.stderr
