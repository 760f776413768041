"""`patch(compile=True)`: a decode step as one Inductor graph, and on a GPU as one CUDA graph."""

import types
import warnings
from collections.abc import Callable
from typing import Any

import torch

from kvstore.hf import compat
from kvstore.hf.step.plan import Plan


def _step(forward: Callable[..., Any], inputs: dict[str, Any]) -> Any:
    return forward(**inputs)


def _compiled(**options: Any) -> Callable[..., Any]:
    """Dynamo keeps and counts graphs by code object, so each model gets its own."""
    return torch.compile(types.FunctionType(_step.__code__.replace(), globals()), **options)


class CompiledStep:
    def __init__(self, device: torch.device) -> None:
        self._records = device.type == "cuda"
        self._whole: Callable[..., Any] | None = _compiled(
            fullgraph=True, mode="reduce-overhead" if self._records else None
        )
        self._in_parts, self._has_warned = _compiled(), False

    def __call__(self, plan: Plan, forward: Callable[..., Any], inputs: dict[str, Any]) -> Any:
        with compat.compiled_inference():
            reason = "it has cross-attention, or takes its positions from the attention mask"
            if self._whole and plan.static:
                try:
                    return self._run_whole(self._whole, plan, forward, inputs)
                except compat.GRAPH_BREAKS as error:  # raised while tracing, before anything has run
                    self._whole, plan.batch.traced_slots, reason = None, None, " ".join(str(error).split())[:300]
            if not self._has_warned:
                self._has_warned = True
                warnings.warn(
                    f"this decode step does not fit one graph, and is compiled in parts: {reason}", stacklevel=1
                )
            return self._in_parts(forward, inputs)

    def _run_whole(self, step: Callable[..., Any], plan: Plan, forward: Any, inputs: dict[str, Any]) -> Any:
        plan.batch.traced_slots = plan.tensors["past"]
        inputs = {**inputs, "attention_mask": None}  # it grows with every step, and the plan has all that it says
        if not self._records:
            return step(forward, inputs)
        torch.compiler.cudagraph_mark_step_begin()
        return compat.tree_map_only(torch.Tensor, torch.clone, step(forward, inputs))  # the next replay overwrites them
