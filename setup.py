"""Builds kvstore._C, and kvstore._cuda where there are nvcc and a CUDA torch (KVSTORE_CUDA=0|1 overrides).

Every C++ file gets the same flags: each CPU variant names its own instruction set.
"""

import os
import re
from pathlib import Path

import pybind11
import torch
from setuptools import setup
from torch.utils.cpp_extension import CUDA_HOME, BuildExtension, CppExtension, CUDAExtension

SOURCE = Path("csrc")
TORCH_ABI = "-DTORCH_TARGET_VERSION=0x020a000000000000"  # one binary serves torch 2.10 and later
CXX_FLAGS = [
    "-std=c++20",
    "-O3",
    "-g0",
    "-fopenmp",
    "-fvisibility=hidden",
    "-ffp-contract=off",  # stored values must not depend on the CPU; kernels ask for each fused multiply-add
    "-fno-trapping-math",  # these two let the codecs vectorize, and change no result
    "-fno-math-errno",
    "-fno-wrapv",  # Python's own flags turn it on, which slows every loop over an int
    "-Wno-maybe-uninitialized",  # with these two, GCC 12 reports its own AVX-512 header
    "-Wno-uninitialized",
    TORCH_ABI,
]
NVCC_FLAGS = [
    "-std=c++20",
    "-O3",
    "-fmad=false",  # as -ffp-contract=off
    "-Xcompiler=-fvisibility=hidden,-g0",
    "-Xptxas=-v",  # the build's log then has each kernel's registers and spills
]


def files(*patterns: str) -> list[str]:
    return sorted(str(path) for pattern in patterns for path in SOURCE.glob(pattern))


def cpu_extension() -> CppExtension:
    extension = CppExtension(
        "kvstore._C",
        files("cpu/**/*.cpp", "ops/*.cpp", "bindings/cpu_library.cpp", "bindings/module.cpp"),
        depends=files("core/**/*.h", "cpu/**/*.h", "ops/*.h", "bindings/*.h"),
        include_dirs=[str(SOURCE.resolve()), pybind11.get_include()],
        extra_compile_args=CXX_FLAGS,
        extra_link_args=["-fopenmp"],
    )
    extension.libraries = ["torch_cpu"]  # holds the stable ABI; the other libraries change between versions
    return extension


def architectures() -> list[str]:
    """Those asked for that the kernels run on; by default those of the GPUs here, or else any from 8.0 on."""
    asked = os.environ.get("TORCH_CUDA_ARCH_LIST", "").replace(";", " ").split()
    if asked in ([], ["native"]):
        here = [torch.cuda.get_device_capability(gpu) for gpu in range(torch.cuda.device_count())]
        return ["native"] if here and min(here) >= (8, 0) else ["8.0+PTX"]
    return [name for name in asked if not re.match(r"[1-7]\.|Kepler|Maxwell|Pascal|Volta|Turing", name)]


def wants_cuda() -> bool:
    asked = os.environ.get("KVSTORE_CUDA", "")
    if asked not in ("", "0", "1"):
        raise SystemExit(f"KVSTORE_CUDA is {asked!r}, but must be 0 or 1")
    if asked == "0":
        return False
    if torch.version.cuda is None:
        obstacle = f"torch {torch.__version__} has no CUDA support"
    elif CUDA_HOME is None or not Path(CUDA_HOME, "bin", "nvcc").exists():
        obstacle = "nvcc is neither on the PATH nor under CUDA_HOME"
    elif not architectures():
        obstacle = "TORCH_CUDA_ARCH_LIST has no compute capability of 8.0 or higher"
    else:
        return True
    if asked == "1":
        raise SystemExit(f"KVSTORE_CUDA is 1, but {obstacle}")
    return False


def cuda_extension() -> CUDAExtension:
    """A plain shared library, which kvstore/native/backends.py loads."""
    chosen = architectures()
    os.environ["TORCH_CUDA_ARCH_LIST"] = "" if chosen == ["native"] else ";".join(chosen)
    extension = CUDAExtension(
        "kvstore._cuda",
        files("cuda/**/*.cu", "cuda/*.cpp", "ops/*.cpp", "bindings/cuda_library.cpp"),
        depends=files("core/**/*.h", "cuda/**/*.h", "ops/*.h", "bindings/*.h"),
        include_dirs=[str(SOURCE.resolve())],
        extra_compile_args={"cxx": CXX_FLAGS, "nvcc": NVCC_FLAGS},
    )
    extension.libraries = ["torch_cpu", "torch_cuda", "cudart"]
    return extension


if __name__ == "__main__":
    setup(
        ext_modules=[cpu_extension(), *([cuda_extension()] if wants_cuda() else [])],
        cmdclass={"build_ext": BuildExtension},
    )
