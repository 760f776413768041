"""The same attention in PyTorch's SDPA and in ggml."""

import ctypes
import functools
import weakref
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention

from benchmarks import machine
from benchmarks.suite import Case
from benchmarks.workload import Shape, copies_beyond_l3
from tests.accuracy import FLOAT_DTYPES

try:
    import ggml
except ImportError:
    ggml = None


def ggml_version() -> str | None:
    return None if ggml is None else f"{ggml.ggml_version().decode()} (ggml-python {ggml.__version__})"


def _resident(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return machine.huge_page_buffer(x.numel() * dtype.itemsize).view(dtype).view(x.shape).copy_(x)


def sdpa(shape: Shape, kv_dtype: str, folded: bool) -> Case:
    """`folded` makes a KV head's query heads the rows of one problem, which only decode can do without a mask."""
    dtype = FLOAT_DTYPES[kv_dtype]
    q, (k, v) = shape.q(dtype), (x.to(dtype) for x in shape.tokens())
    by_sequence = q.unflatten(0, (shape.batch, shape.queries))
    rows = q.unflatten(1, (shape.kv_heads, -1)) if folded else by_sequence.transpose(1, 2).contiguous()
    causal = shape.queries > 1

    def call() -> functools.partial[torch.Tensor]:
        keys, values = (_resident(x.transpose(0, 1).expand(shape.batch, -1, -1, -1), dtype) for x in (k, v))
        return functools.partial(
            scaled_dot_product_attention, rows, keys, values, is_causal=causal, enable_gqa=not folded
        )

    calls = [call() for _ in range(1 if causal else copies_beyond_l3(shape.bf16_bytes))]
    out = calls[0]().flatten(1, 2) if folded else calls[0]().transpose(1, 2).flatten(0, 1)
    return Case(calls, shape.error(out, q, k, v))


class _GgmlDecode:
    """One planned `flash_attn_ext` graph over its own copy of packed keys and values."""

    def __init__(self, shape: Shape, kind: int, q: torch.Tensor, packed: list[torch.Tensor]) -> None:
        context = ggml.ggml_init(ggml.ggml_init_params(mem_size=machine.MIB, mem_buffer=None, no_alloc=True))
        weakref.finalize(self, ggml.ggml_free, context)
        self.q, self.out, self.packed = q, torch.empty_like(q), [_resident(x, torch.uint8) for x in packed]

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


def ggml_decode(shape: Shape, kv_dtype: str) -> Case | None:
    if ggml is None:
        return None
    kind, floats = getattr(ggml, f"GGML_TYPE_{kv_dtype.upper()}"), ctypes.POINTER(ctypes.c_float)
    packed, stored = [], []
    for x in shape.tokens():
        by_head, rows = x.transpose(0, 1).float().contiguous(), shape.kv_heads * shape.length
        data = torch.empty(rows * ggml.ggml_row_size(kind, shape.head_dim), dtype=torch.uint8)
        source = ctypes.cast(by_head.data_ptr(), floats)
        ggml.ggml_quantize_chunk(kind, source, data.data_ptr(), 0, rows, shape.head_dim, None)
        ggml.ggml_get_type_traits(kind).contents.to_float(data.data_ptr(), source, by_head[0].numel())
        packed.append(data.expand(shape.batch, -1))
        stored.append(by_head[0, :, None])
    q = shape.q(torch.float32)
    calls = [_GgmlDecode(shape, kind, q, packed) for _ in range(copies_beyond_l3(2 * packed[0].numel()))]
    return Case(calls, shape.error(calls[0](), q, *stored))
