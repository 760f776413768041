"""Linear layers of 16-bit models on a CPU, where torch's product is slow: for few tokens, or without instructions."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from kvstore import _C
from kvstore.hf import compat

Tensor = torch.Tensor

SLOW_DTYPES = {dtype for dtype in (torch.bfloat16, torch.float16) if not compat.cpu_multiplies(dtype)}
# Converting a weight costs as much as torch's own product with 4 to 6 tokens, on AVX2 and on AVX-512.
FEWEST_TOKENS = 8
# Up to so many bf16 tokens, our kernel beats both torch's product and the float32 one. Other variants are unmeasured.
FEW_TOKENS = {"avx2": 16, "avx512": 64, "avx512_vnni": 64, "avx512_bf16": 64}.get(_C.variant(), 0)
# Of one float32 product. Larger tiles take more memory; with smaller ones, converting and packing begin to show.
TILE_TOKENS, TILE_OUTPUTS = 1024, 512
_FEW = torch.ops.kvstore._linear.default
_LAYERS = (torch.nn.Linear, Conv1D)
_PLAIN = (Tensor, torch.nn.Parameter)
_SWITCH_ATTRIBUTE = "_kvstore_linears"


@dataclass
class Switch:
    """Turns off a `CpuForward` that other code has since wrapped, and that therefore cannot be removed."""

    on: bool = True


class CpuForward:
    """Stands in for a linear layer's `forward`. It decides in each call, as dtypes, devices and weights change."""

    def __init__(self, layer: Any, switch: Switch) -> None:
        self.layer, self.switch = layer, switch
        self.inputs = layer.nx if type(layer) is Conv1D else layer.in_features
        is_whole = type(layer) is not Conv1D and self.inputs % _C.GROUP_CHANNELS == 0  # as the kernel reads a row
        self.few_values = FEW_TOKENS * self.inputs * is_whole

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        layer = self.layer
        x: Any = args[0] if len(args) == 1 and not kwargs else None
        if type(x) is Tensor and x.is_cpu and self.switch.on and type(layer) in _LAYERS:
            dtype, values, weights = x.dtype, x.numel(), compat.parameters_of(layer)
            is_few = dtype == torch.bfloat16 and 0 < values <= self.few_values and not torch.is_grad_enabled()
            is_slow = dtype in SLOW_DTYPES and values >= FEWEST_TOKENS * self.inputs
            weight, bias = weights.get("weight", layer), weights.get("bias", layer)  # a wrapper may have taken them
            is_plain = (is_few or is_slow) and _is_plain(weight, dtype) and (bias is None or _is_plain(bias, dtype))
            if is_plain and weight.ndim == 2 and _is_ordinary(x):
                if is_few and x.ndim < 4 and weight.shape[1] == x.shape[-1] == self.inputs and weight.stride(1) == 1:
                    return _FEW(x.contiguous(), weight, bias)
                if is_slow:
                    return _linear(x, weight.T if type(layer) is Conv1D else weight, bias)
        return type(layer).forward(layer, *args, **kwargs)


def install(model: torch.nn.Module) -> None:
    """The model keeps no list of the layers, which would hold on to the weights of those that it replaces later."""
    if SLOW_DTYPES or FEW_TOKENS:
        switch = vars(model)[_SWITCH_ATTRIBUTE] = Switch()
        for layer in model.modules():
            own = vars(layer).get("forward")
            if type(layer) in _LAYERS and (own is None or isinstance(own, CpuForward)):
                vars(layer)["forward"] = CpuForward(layer, switch)


def remove(model: torch.nn.Module) -> None:
    vars(model).pop(_SWITCH_ATTRIBUTE, Switch()).on = False
    for layer in model.modules():
        if isinstance(vars(layer).get("forward"), CpuForward):
            del vars(layer)["forward"]


def _is_ordinary(x: Tensor) -> bool:
    """Whether the input `x` [..., inputs] is dense, and nothing else has a say in how it is multiplied."""
    is_dense = x.layout == torch.strided and not x.is_nested and x.ndim > 1
    return is_dense and not torch.is_autocast_enabled("cpu") and not compat.transforms_functions()


def _is_plain(tensor: Any, dtype: torch.dtype) -> bool:
    return type(tensor) in _PLAIN and tensor.dtype == dtype and tensor.is_cpu and tensor.layout == torch.strided


# An operator, so that autograd saves no float32 copy, and a compiled graph does not depend on the number of tiles.
@torch.library.custom_op("kvstore_hf::linear", mutates_args=())
def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """[..., inputs] times `weight` [outputs, inputs], plus `bias` [outputs], rounded once."""
    out = x.new_empty(*x.shape[:-1], len(weight))
    for tokens, results in zip(*(each.flatten(0, -2).split(TILE_TOKENS) for each in (x, out)), strict=True):
        wide = tokens.float()
        for start in range(0, len(weight), TILE_OUTPUTS):
            tile = slice(start, start + TILE_OUTPUTS)
            own_bias = None if bias is None else bias.expand(len(weight))[tile].float()
            results[:, tile] = torch.nn.functional.linear(wide, weight[tile].float(), own_bias)
    return out


@_linear.register_fake
def _(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return x.new_empty(*x.shape[:-1], weight.shape[0])


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, _ = inputs
    ctx.save_for_backward(x if weight.requires_grad else None, weight if x.requires_grad else None)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    (x, weight), rows = ctx.saved_tensors, gradient.flatten(0, -2)
    return (
        None if weight is None else gradient @ weight,
        None if x is None else rows.T @ x.flatten(0, -2),
        rows.sum(0) if any(ctx.needs_input_grad[2:]) else None,
    )


_linear.register_autograd(_backward, setup_context=_save)
