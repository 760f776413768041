"""Decode with ggml's `flash_attn_ext`, the kernel of llama.cpp."""

import ctypes
import weakref
from typing import Any

import torch

from benchmarks.suite import AbsentError
from kvstore.bench.machine import MIB
from kvstore.bench.timing import Case
from kvstore.bench.workload import CHUNK_TOKENS, Shape
from kvstore.native.formats import FLOAT_DTYPES

try:
    import ggml
except ImportError:
    ggml = None


def version() -> str | None:
    return None if ggml is None else f"{ggml.ggml_version().decode()} (ggml-python {ggml.__version__})"


class _Graph:
    """One planned `flash_attn_ext` graph over `packed` [keys and values, batch, kv_heads, length, row]."""

    def __init__(self, shape: Shape, kind: int, q: torch.Tensor, packed: torch.Tensor) -> None:
        context = ggml.ggml_init(ggml.ggml_init_params(mem_size=MIB, mem_buffer=None, no_alloc=True))
        weakref.finalize(self, ggml.ggml_free, context)
        self.q, self.out, self.packed = q, torch.empty_like(q), packed

        def node(data: torch.Tensor, data_kind: int, tokens: int, heads: int) -> Any:
            tensor = ggml.ggml_new_tensor_4d(context, data_kind, shape.head_dim, tokens, heads, shape.batch)
            tensor.contents.data = data.data_ptr()
            return tensor

        k, v = (node(x, kind, shape.length, shape.kv_heads) for x in self.packed)
        query = node(q, ggml.GGML_TYPE_F32, 1, shape.heads)
        result = ggml.ggml_flash_attn_ext(context, query, k, v, None, shape.head_dim**-0.5, 0.0, 0.0)
        result.contents.data = self.out.data_ptr()
        self.graph = ggml.ggml_new_graph(context)
        ggml.ggml_build_forward_expand(self.graph, result)
        self.plan = ggml.ggml_graph_plan(self.graph, torch.get_num_threads(), None)
        self.scratch = (ctypes.c_uint8 * self.plan.work_size)()
        self.plan.work_data = self.scratch

    def __call__(self) -> torch.Tensor:
        if status := ggml.ggml_graph_compute(self.graph, ctypes.pointer(self.plan)):
            raise RuntimeError(f"ggml_graph_compute returned status {status}")
        return self.out


def _floats(x: torch.Tensor) -> Any:
    return ctypes.cast(x.data_ptr(), ctypes.POINTER(ctypes.c_float))


def decode(shape: Shape, kv_dtype: str) -> Case:
    if ggml is None:
        raise AbsentError("ggml-python is not installed; `make bench` builds it for this CPU")
    kind, channels = getattr(ggml, f"GGML_TYPE_{kv_dtype.upper()}"), shape.head_dim

    def quantize(tokens: torch.Tensor) -> torch.Tensor:
        source = tokens.float().contiguous()
        rows = torch.empty(*tokens.shape[:-1], ggml.ggml_row_size(kind, channels), dtype=torch.uint8)
        ggml.ggml_quantize_chunk(kind, _floats(source), rows.data_ptr(), 0, source.numel() // channels, channels, None)
        return rows

    def restore(rows: torch.Tensor) -> torch.Tensor:
        tokens = torch.empty(len(rows), 1, channels)
        ggml.ggml_get_type_traits(kind).contents.to_float(rows.data_ptr(), _floats(tokens), tokens.numel())
        return tokens

    if kv_dtype in FLOAT_DTYPES:
        data, stored = shape.by_head(lambda tokens: tokens.to(FLOAT_DTYPES[kv_dtype])), None
    else:
        data = shape.by_head(quantize)
        stored = ((restore(k), restore(v)) for k, v in data[0, :, -1, 0].split(CHUNK_TOKENS, 1))
    q = shape.q(torch.float32)
    calls = [_Graph(shape, kind, q, packed) for packed in data]
    return Case(calls, shape.error(calls[0](), stored))
