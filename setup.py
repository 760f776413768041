"""Builds kvstore._C, and kvstore._cuda where that is possible (KVSTORE_CUDA=0|1 overrides).

Every C++ file gets the same flags: each CPU variant names its own instruction set.
"""

import os
import re
import subprocess
from pathlib import Path

import pybind11
import torch
from setuptools import Extension, setup
from torch.utils.cpp_extension import CUDA_HOME, BuildExtension, CppExtension, CUDAExtension

SOURCE = Path("csrc")
TORCH_ABI = "-DTORCH_TARGET_VERSION=0x020a000000000000"  # one binary serves torch 2.10 and later
CXX_FLAGS = [
    "-std=c++20",
    "-O3",
    "-g0",
    "-fvisibility=hidden",
    "-ffp-contract=off",  # stored values must not depend on the CPU; kernels ask for each fused multiply-add
    "-fno-trapping-math",  # these two let the codecs vectorize, and change no result
    "-fno-math-errno",
    "-fno-wrapv",  # Python's own flags turn it on, which slows every loop over an int
    "-Wno-maybe-uninitialized",  # with these two, GCC 12 reports its own AVX-512 header
    "-Wno-uninitialized",
    "-Wno-unknown-warning-option",  # clang does not have the first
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


def cuda_obstacle() -> str | None:
    if torch.version.cuda is None:
        return f"torch {torch.__version__} has no CUDA support"
    if CUDA_HOME is None or not (nvcc := Path(CUDA_HOME, "bin", "nvcc")).exists():
        return "nvcc is neither on the PATH nor under CUDA_HOME"
    release = re.search(
        r"release ((\d+)\.\d+)", subprocess.run([nvcc, "--version"], capture_output=True, text=True).stdout
    )
    if release is None or release[2] != torch.version.cuda.partition(".")[0]:
        found = f"is of CUDA {release[1]}" if release else "does not run"
        return f"{nvcc} {found}, and torch {torch.__version__} needs CUDA {torch.version.cuda}"
    try:
        return None if architectures() else "TORCH_CUDA_ARCH_LIST has no compute capability of 8.0 or higher"
    except RuntimeError as error:  # the driver is too old for this torch, say
        return f"torch {torch.__version__} cannot use the GPU: {error}"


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


def plan() -> tuple[list[Extension], type[BuildExtension]]:
    """The libraries, and the command that builds them. Unless CUDA is demanded, no fault of its fails the build."""
    asked = os.environ.get("KVSTORE_CUDA", "")
    if asked not in ("", "0", "1"):
        raise SystemExit(f"KVSTORE_CUDA is {asked!r}, but must be 0 or 1")
    obstacle = "KVSTORE_CUDA was 0" if asked == "0" else cuda_obstacle()
    if obstacle and asked == "1":
        raise SystemExit(f"KVSTORE_CUDA is 1, but {obstacle}")

    class Build(BuildExtension):
        def run(self) -> None:
            why, settings = obstacle, (self.compiler, self.inplace)
            try:
                super().run()
            except Exception as error:  # a host compiler that nvcc does not support, say
                if obstacle or asked == "1":
                    raise
                why = f"its CUDA part did not compile: {str(error).splitlines()[0]}"
                self.extensions.pop()
                self.compiler, self.inplace = settings
                super().run()
            # pip hides a build's output, so the package itself gives the reason, in `kvstore info` and in errors.
            note = Path(self.get_ext_fullpath("kvstore._C")).with_name("no_cuda.txt")
            note.unlink(missing_ok=True)
            if why:
                note.write_text(why)
                self.warn(f"kvstore is built for the CPU alone, since {why}")

    return [cpu_extension(), *([] if obstacle else [cuda_extension()])], Build


if __name__ == "__main__":
    extensions, command = plan()
    setup(ext_modules=extensions, cmdclass={"build_ext": command})
