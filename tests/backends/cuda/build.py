"""Builds the CUDA library alone, as setup.py describes it. Run it from the root, with a folder to build in."""

import runpy
import sys

from setuptools import setup
from torch.utils.cpp_extension import BuildExtension

if __name__ == "__main__":
    folder = sys.argv[1]
    setup(
        ext_modules=[runpy.run_path("setup.py")["cuda_extension"]()],
        cmdclass={"build_ext": BuildExtension},
        script_args=["build_ext", "--force", "--build-lib", f"{folder}/lib", "--build-temp", f"{folder}/temp"],
    )
