"""Back ends that run in another process: under qemu, on SIMDe, or with sanitizers."""

import ast
import contextlib
import functools
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from filelock import FileLock

from kvstore import _C
from tests.backends.emulated.remote import Runner
from tests.support.backends import Backend

HERE = Path(__file__).parent
ROOT = HERE.parents[2]
BUILD = ROOT / "build" / "emulated"
X86_VARIANTS = ("avx2", "avx512", "avx512_vnni", "avx512_bf16", "avx512_amx")
# Each SIMDe runner takes minutes to build, so of the AVX-512 back end `make test` has only one variant.
SLOW = ("simde-avx512", "simde-avx512_vnni", "simde-avx512_amx")


def require(*programs):
    for program in programs:
        if shutil.which(program) is None:
            pytest.skip(f"{program} is not installed")


def product_flags():
    """The compiler flags that setup.py spells out."""
    statements = ast.parse((ROOT / "setup.py").read_text()).body
    (flags,) = (each.value for each in statements if ast.unparse(each).startswith("CXX_FLAGS ="))
    return [flag.value for flag in flags.elts if isinstance(flag, ast.Constant)]


@functools.cache
def make(kind):
    """Runs once a session even if it fails, or every case would wait for the same compiler error."""
    variables = [f"KIND={kind}", f"BUILD={BUILD}", f"PRODUCT_FLAGS={' '.join(product_flags())}"]
    with FileLock(BUILD / f"{kind}.lock"):  # another test process may be building it
        command = ["make", "-s", f"-j{os.cpu_count()}", "-C", HERE, *variables]
        return subprocess.run(command, capture_output=True, text=True)


def build(kind):
    require("make")
    if kind == "qemu-neon":
        require("aarch64-linux-gnu-g++", "qemu-aarch64")
    elif kind.startswith("simde") and not Path("/usr/include/simde").is_dir():
        pytest.skip("SIMDe (libsimde-dev) is not installed")
    if make(kind).returncode != 0:
        hint = "an intrinsic that SIMDe lacks belongs in simde_gaps.h\n" if kind.startswith("simde") else ""
        pytest.fail(f"the {kind} runner does not build\n{hint}{make(kind).stderr[:3000]}", pytrace=False)
    return BUILD / kind / "runner"


class Remote(Backend):
    """Its name says which runner the Makefile builds."""

    @contextlib.contextmanager
    def active(self):
        emulator = ["qemu-aarch64"] if self.name == "qemu-neon" else []
        with contextlib.closing(Runner([*emulator, build(self.name)])) as runner:
            with runner:
                yield
            assert runner.calls, "no call reached the runner"


def emulated():
    """Every variant that this CPU cannot run."""
    names = [*(f"simde-{variant}" for variant in X86_VARIANTS), "qemu-neon"]
    return [Remote(name) for name in names if name.partition("-")[2] not in _C.variants()]


def sanitized():
    """Every variant that it can, under AddressSanitizer and UBSan."""
    return [Remote(f"sanitized-{variant}") for variant in _C.variants()]
