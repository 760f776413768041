"""The machine's limit for decode: the longer of reading a case's bytes and doing its arithmetic."""

import ctypes
import functools
import itertools
import math
import os
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch

from benchmarks.suite import Builders
from kvstore.bench import machine, workload
from kvstore.bench.timing import Case

READ, ARITHMETIC = "read the bf16 cache", "arithmetic at the f32 matrix-product rate"


@functools.cache
def _read_bytes() -> Callable[..., int]:
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("read.cpp"), f"{folder}/read.so"
        flags = ["-O3", "-march=native", "-fopenmp", "-shared", "-fPIC"]
        subprocess.run([os.environ.get("CXX", "c++"), *flags, source, "-o", library], check=True)
        function = ctypes.CDLL(library).read_bytes
    function.argtypes = [ctypes.c_void_p, ctypes.c_int64, ctypes.c_int, ctypes.c_int, ctypes.c_bool]
    return function


def _read(streams: int, prefetch: bool, buffer: torch.Tensor) -> None:
    _read_bytes()(buffer.data_ptr(), buffer.numel(), torch.get_num_threads(), streams, prefetch)


@functools.cache
def _reader() -> machine.Reader:
    compiled = (functools.partial(_read, *pattern) for pattern in itertools.product((1, 4, 8), (False, True)))
    return machine.fastest_reader([*compiled, machine.torch_reader()])


def read(size_bytes: int) -> Case:
    """With the access pattern that is fastest here."""
    return workload.read(size_bytes, _reader())


def cases(shape: workload.Shape) -> Builders:
    return {
        READ: functools.partial(read, shape.bf16_bytes),
        ARITHMETIC: functools.partial(workload.arithmetic, shape.decode_flops),
    }


def longer_ms(ms: dict[str, float]) -> float:
    """NaN unless both of `cases` ran."""
    return math.nan if math.isnan(ms[READ] + ms[ARITHMETIC]) else max(ms[READ], ms[ARITHMETIC])
