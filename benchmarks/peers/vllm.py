"""vLLM's CPU paged attention, compiled for this CPU from the source release that `VLLM_SOURCE` names.

vLLM's wheels on PyPI have only CUDA kernels, and its CPU build pins another torch. So the attention operators are
built alone, unchanged, and then take turns with the other cases in one process.
"""

import functools
import importlib.util
import os
import re
from pathlib import Path
from typing import Any

import torch
from torch.utils import cpp_extension

from benchmarks.suite import AbsentError
from kvstore.bench.machine import huge_page_buffer
from kvstore.bench.timing import Case
from kvstore.bench.workload import CHUNK_TOKENS, Shape, copies_beyond_l3
from kvstore.native.formats import FLOAT_DTYPES

BLOCK_TOKENS = 128  # vLLM's default on a CPU
HEAD_DIMS = [64, 128, 256]  # all of its sizes would take five times as long to compile
NO_WINDOW = -1
_BINDING = """
#include "cpu/cpu_attn.cpp"
#include "cpu/cpu_isa.cpp"
#include "cpu/utils.cpp"

TORCH_LIBRARY(vllm_attention, library) {
  library.def("plan", &get_scheduler_metadata);
  library.def("store", &cpu_attn_reshape_and_cache);
  library.def("attend", &cpu_attention_with_kv_cache);
}
"""


def _source() -> Path:
    folder = os.environ.get("VLLM_SOURCE", "")
    if not folder or not Path(folder, "csrc/cpu/cpu_attn.cpp").is_file():
        raise AbsentError("vLLM needs VLLM_SOURCE to name its unpacked source release (0.35 is known to work)")
    return Path(folder).resolve()


def version() -> str | None:
    try:
        return re.findall(r"(?m)^Version: (.*)", (_source() / "PKG-INFO").read_text())[0]
    except (AbsentError, OSError):
        return None


def _write_dispatch(source: Path, folder: Path) -> None:
    """Run vLLM's generator for `HEAD_DIMS` only."""
    spec = importlib.util.spec_from_file_location("dispatch", source / "csrc/cpu/generate_cpu_attn_dispatch.py")
    generator = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(generator)
    vars(generator).update(HEAD_DIMS_32=HEAD_DIMS, HEAD_DIMS_16=[], ISA_FOR_32=["AMX", "VEC"], ISA_FOR_FP8=[])
    header, text = folder / "cpu_attn_dispatch_generated.h", generator.generate_header_file()
    if not header.exists() or header.read_text() != text:  # or each run would compile again
        header.write_text(text)


@functools.cache
def _build() -> str | None:
    """Load the operators, or return why they cannot be built."""
    source, folder = _source(), Path(__file__).parents[2] / "build" / "vllm"
    folder.mkdir(parents=True, exist_ok=True)
    flags = ["-std=c++20", "-O3", "-march=native", "-fopenmp", "-DNDEBUG", "-DVLLM_CPU_EXTENSION"]
    flags += ["-DVLLM_NUMA_DISABLED", *["-DCPU_CAPABILITY_AMXBF16"] * torch.cpu._is_amx_tile_supported()]
    try:
        _write_dispatch(source, folder)
        if not (binding := folder / "binding.cpp").exists() or binding.read_text() != _BINDING:
            binding.write_text(_BINDING)
        cpp_extension.load(
            "vllm_attention",
            [str(binding)],
            extra_cflags=flags,
            extra_ldflags=["-fopenmp"],
            extra_include_paths=[str(path) for path in (folder, source / "csrc", source / "csrc/cpu")],
            build_directory=str(folder),
            is_python_module=False,
        )
    except (OSError, RuntimeError) as error:
        return next((line for line in str(error).splitlines() if "error:" in line), str(error).splitlines()[0])
    return None


def _operators() -> Any:
    if failure := _build():
        raise AbsentError(f"vLLM's attention does not build here: {failure}")
    return torch.ops.vllm_attention


def attend(shape: Shape, kv_dtype: str) -> Case:
    """Decode or causal prefill. The plan is made once, as vLLM makes it once for all layers."""
    operators, dtype = _operators(), FLOAT_DTYPES[kv_dtype]
    isa = "amx" if dtype == torch.bfloat16 and torch.cpu._is_amx_tile_supported() else "vec"
    table = torch.arange(shape.batch * -(-shape.length // BLOCK_TOKENS), dtype=torch.int32).view(shape.batch, -1)
    size = torch.Size([2, table.numel(), shape.kv_heads, BLOCK_TOKENS, shape.head_dim])
    size_bytes = size.numel() * dtype.itemsize
    copies = copies_beyond_l3(size_bytes) if shape.queries == 1 else 1
    pools = huge_page_buffer(copies * size_bytes).view(dtype).view(copies, *size)
    for index, (k, v) in enumerate(shape.chunks()):
        for first_block in table[:, 0].tolist():
            slots = first_block * BLOCK_TOKENS + index * CHUNK_TOKENS + torch.arange(len(k))
            operators.store(k.to(dtype), v.to(dtype), *pools[0], slots, isa, 1.0, 1.0, "auto")
    pools[1:] = pools[0]

    q = shape.q(dtype)
    out, lengths = torch.empty_like(q), torch.full([shape.batch], shape.length, dtype=torch.int32)
    starts = torch.arange(shape.batch + 1, dtype=torch.int32) * shape.queries
    sizes = shape.batch, shape.heads, shape.kv_heads, shape.head_dim
    plan = operators.plan(*sizes, lengths, dtype, starts, True, NO_WINDOW, isa, True, None, "auto")
    rest = starts, lengths, shape.head_dim**-0.5, True, None, NO_WINDOW, table, 0.0, plan, None, None, 1.0, 1.0, "auto"
    calls = [functools.partial(operators.attend.default, q, k, v, out, *rest) for k, v in pools]
    calls[0]()
    return Case(calls, shape.error(out))
