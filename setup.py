"""Builds kvstore._C. Every file gets the same flags: each CPU variant names its own instruction set."""

from pathlib import Path

import pybind11
from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CppExtension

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


def files(*patterns: str) -> list[str]:
    return sorted(str(path) for pattern in patterns for path in SOURCE.glob(pattern))


def cpu_extension() -> CppExtension:
    extension = CppExtension(
        "kvstore._C",
        files("cpu/**/*.cpp", "ops/*.cpp", "bindings/cpu_library.cpp", "bindings/module.cpp"),
        depends=files("**/*.h"),
        include_dirs=[str(SOURCE.resolve()), pybind11.get_include()],
        extra_compile_args=CXX_FLAGS,
        extra_link_args=["-fopenmp"],
    )
    extension.libraries = ["torch_cpu"]  # holds the stable ABI; the other libraries change between versions
    return extension


setup(ext_modules=[cpu_extension()], cmdclass={"build_ext": BuildExtension})
