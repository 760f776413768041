"""Loads the operators, calls them, and tells torch.compile about them and their arguments."""

from typing import Any

import torch

from .. import _C  # loading it defines torch.ops.kvstore
from ..errors import NO_BACKWARD

Tensor = torch.Tensor
_library = torch.library.Library("kvstore", "FRAGMENT")


_ARGUMENT_ERROR_MARK = "kvstore: "
_MEMORY_ERROR_MARK = "out of memory: a kvstore"
# What users of KVCache call the arguments that an option is taken apart into.
_OPTION_NAMES = {
    "relative_buckets": "relative_bias.buckets",
    "relative_table": "relative_bias.table",
    "relative_keys": "relative_kv.keys",
    "relative_values": "relative_kv.values",
    "rope_cos": "rope.cos",
    "rope_sin": "rope.sin",
}


def call(operator: Any, *args: Any, **kwargs: Any) -> Any:
    """Run an operator. Its errors get their types here, as the stable ABI has no way to ask for one."""
    if torch.compiler.is_compiling():
        return operator(*args, **kwargs)
    try:
        if torch.is_grad_enabled() and torch._C._any_requires_grad(*args, **kwargs):
            return operator(*args, **kwargs)
        with torch._C._AutoDispatchBelowAutograd():  # the autograd kernel costs more than a short sequence does
            return operator(*args, **kwargs)
    except (RuntimeError, ValueError) as error:
        if _MEMORY_ERROR_MARK in str(error):
            raise torch.OutOfMemoryError(str(error)) from None
        if not str(error).startswith(_ARGUMENT_ERROR_MARK):
            raise
        message = str(error).removeprefix(_ARGUMENT_ERROR_MARK)
        for argument, option in _OPTION_NAMES.items():
            message = message.replace(argument, option)
        raise ValueError(message) from None


def mark_dynamic(tensor: Tensor, *dims: int) -> None:
    """Spare torch.compile a recompilation when these sizes change, without importing it for those who never use it."""
    for dim in dims if "_dynamo" in vars(torch) and not torch.compiler.is_compiling() else ():
        torch._dynamo.maybe_mark_dynamic(tensor, dim)


def mark_static(tensor: Tensor) -> None:
    """Have a CUDA graph use the tensor where it lies. It would otherwise work on a copy."""
    if tensor.device.type != "cpu" and "_dynamo" in vars(torch):
        torch._dynamo.mark_static_address(tensor, guard=False)


def _fake(name: str) -> Any:
    """Register a function of an operator's arguments, by name, as its fake kernel."""
    parameters = getattr(torch.ops.kvstore, name).default._schema.arguments
    defaults = {parameter.name: parameter.default_value for parameter in parameters}

    def register(shapes: Any) -> Any:
        def kernel(*args: Any, **kwargs: Any) -> Any:
            return shapes(**{**defaults, **dict(zip(defaults, args, strict=False)), **kwargs})

        torch.library.register_fake(f"kvstore::{name}", kernel, lib=_library)
        return shapes

    return register


def _heads(pool: Tensor) -> int:
    return pool.shape[1] if pool.dtype == torch.uint8 else pool.shape[2]


def _channels(pool: Tensor | None, stated: int) -> int:
    return stated if pool is None or pool.dtype == torch.uint8 else pool.shape[3]


@_fake("update")
@_fake("_summarize")
@_fake("_mass")
@_fake("_count")
def _no_result(**_: Any) -> None:
    return None


@_fake("get")
def _get(
    k_pool: Tensor, v_pool: Tensor | None, start: int, stop: int, head_dim: int, v_head_dim: int, **_: Any
) -> tuple[Tensor, ...]:
    sizes = _channels(k_pool, head_dim), 0 if v_pool is None else _channels(v_pool, v_head_dim)
    return tuple(k_pool.new_empty((stop - start, _heads(k_pool), size), dtype=torch.float32) for size in sizes)


@_fake("attend")
def _attend(q: Tensor, v_pool: Tensor | None, v_head_dim: int, **_: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty((*q.shape[:2], _channels(v_pool, v_head_dim))), q.new_empty(q.shape[:2], dtype=torch.float32)


@_fake("_prefill")
def _prefill(q: Tensor, k_pool: Tensor, width: int, **rest: Any) -> tuple[Tensor, ...]:
    choices = q.shape[0] // _C.PREFILL_TILE, _heads(k_pool)
    return *_attend(q, **rest), *(q.new_empty(shape, dtype=torch.int32) for shape in (choices, (*choices, width)))


@_fake("_retrieve")
def _retrieve(**arguments: Any) -> tuple[Tensor, ...]:
    return *_attend(**arguments), *_choose(**arguments)


@_fake("_choose")
def _choose(q: Tensor, compensate: bool, **rest: Any) -> tuple[Tensor, ...]:
    tokens = q.shape[0] if compensate else 0
    floors = q.new_empty((tokens, q.shape[1]), dtype=torch.float32)
    return _select(q, **rest), floors, q.new_empty((tokens, 2), dtype=torch.int32)


@_fake("_decode")
def _decode(q: Tensor, v_head_dim: int, **_: Any) -> tuple[Tensor, Tensor]:
    shape = q.shape[0], 1, q.shape[1]
    return q.new_empty((*shape, v_head_dim)), q.new_empty(shape, dtype=torch.float32)


@_fake("select")
def _select(q: Tensor, lists: int, width: int, **_: Any) -> Tensor:
    return q.new_empty((q.shape[0], lists, width), dtype=torch.int32)


@_fake("merge")
def _merge(outs: Tensor, lses: Tensor) -> tuple[Tensor, Tensor]:
    return outs.new_empty(outs.shape[1:]), lses.new_empty(lses.shape[1:])


@_fake("_linear")
def _linear(x: Tensor, weight: Tensor, **_: Any) -> Tensor:
    return x.new_empty((*x.shape[:-1], weight.shape[0]))


@_fake("_anchors")
def _anchors(k_pool: Tensor, block_table: Tensor, selector: str, anchors: int, head_dim: int, **_: Any) -> Tensor:
    count = {"minmax": 2, "mean": 1, "max": 1}.get(selector, anchors)
    shape = block_table.shape[1], count, _heads(k_pool), _channels(k_pool, head_dim)
    return k_pool.new_empty(shape, dtype=torch.float32)


# Without an autograd kernel, backward would only warn. One that raised would break the compiled forward pass, which
# traces it. So backward calls an operator that traces like any other and raises when it is run.
_library.define("_refuse_backward(Tensor grad, SymInt[] shape, ScalarType dtype) -> Tensor")


def _refuse_backward(grad: Tensor, shape: list[int], dtype: torch.dtype) -> Tensor:
    raise RuntimeError(NO_BACKWARD)


_library.impl("_refuse_backward", _refuse_backward, "CompositeExplicitAutograd")


@_fake("_refuse_backward")
def _gradient(grad: Tensor, shape: list[int], dtype: torch.dtype) -> Tensor:
    return grad.new_empty(shape, dtype=dtype)


def _note_inputs(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.inputs = [(value.shape, value.dtype) if isinstance(value, Tensor) else None for value in inputs]


def _backward(ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    return tuple(
        torch.ops.kvstore._refuse_backward(grad, *kind) if needed else None
        for kind, needed in zip(ctx.inputs, ctx.needs_input_grad, strict=False)
    )


def forbid_backward(operator: str) -> None:
    """Make a backward pass through the operator of that name raise."""
    torch.library.register_autograd(operator, _backward, setup_context=_note_inputs, lib=_library)


for _name in ("attend", "_prefill", "_retrieve", "get", "merge"):
    forbid_backward(f"kvstore::{_name}")
