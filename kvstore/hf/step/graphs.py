"""A decode step as one graph: compiled by Inductor under `compile=True`, or recorded as it is under `cuda_graphs`."""

import types
from collections.abc import Callable
from typing import Any

import torch

from kvstore.engine.identity import PER_CALL, Identity
from kvstore.engine.plan import Plan
from kvstore.errors import UnsupportedModelError
from kvstore.hf import compat
from kvstore.hf.model.state import Patch
from kvstore.hf.model.structure import OWN_MODULE
from kvstore.hf.storage.runner import CacheRunner
from kvstore.native.graphs import RECORDERS

_STOCK = ("torch", "transformers", "peft")
_MOST_STATES = 16  # of the modules, such as adapters in turn, that keep their compiled steps
_EAGER = "decode steps run eagerly, and not as a graph"


def has_graphs(patch: Patch, identity: Identity) -> bool:
    """Whether decode steps are to be compiled or recorded. If they cannot be, one warning says why."""
    options, model, reason = patch.options, patch.model, patch.runtime.watcher.hook
    if options.compile:
        reason = None if reason and reason.startswith(OWN_MODULE) else reason  # Dynamo guards on what that reads
    else:
        if not options.cuda_graphs or patch.runtime.refuses_graphs or model.device.type not in RECORDERS:
            return False
        obstacles = {
            options.needs_python: options.needs_python,
            "cross-attention": model.config.is_encoder_decoder,
            "an indexer": patch.indexers,
            "adapters that each call chooses": PER_CALL in identity.adapters,
            "layers on several devices": any(spec.device != model.device for spec in patch.layout.layers.values()),
        }
        reason = reason or next((name for name, applies in obstacles.items() if applies), None)
    if reason:
        patch.runtime.warn_once(_EAGER, f"the model has {reason}")
    return not reason


def run_graphed(patch: Patch, runner: CacheRunner, forward: Callable[..., Any], inputs: dict[str, Any]) -> Any:
    runtime, plan = patch.runtime, runner.plan
    assert plan is not None
    if patch.options.compile:
        # This stands in for Dynamo's guards on the modules, which would take a tenth of a small model's step.
        identity = plan.batch.identity
        if (state := (identity.structure, identity.adapters, runtime.watcher.shapes)) not in runtime.compiled:
            runtime.compiled = dict(list(runtime.compiled.items())[1 - _MOST_STATES :])
            runtime.compiled[state] = CompiledStep(patch)
        return runtime.compiled[state](plan, forward, inputs)
    tensors = {
        name: value for name, value in inputs.items() if isinstance(value, torch.Tensor) and name != "attention_mask"
    }
    others = {name: value for name, value in inputs.items() if name not in (*tensors, "attention_mask", "cache")}
    outputs = [name for name, value in (vars(runner.config) | others).items() if name.startswith("output_") and value]
    if odd := outputs or [name for name, value in others.items() if not isinstance(value, int | None)]:
        runtime.warn_once(_EAGER, f"the call has {odd[0]}")
        return forward(**inputs)

    def step(own: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        output = forward(**_static(plan, {**inputs, **own}))
        runtime.output_type = type(output)
        return {name: value for name, value in output.items() if isinstance(value, torch.Tensor)}

    setting = (
        plan.batch.identity,
        runtime.watcher.changes,
        plan.options.sparse,
        torch.is_inference_mode_enabled(),
        *others.items(),
    )
    read = plan.step_tensors + [part.pool.storage[0].k_pool for part in plan.pools.parts]
    written = [*runner.get_states().values(), *(cache.retrieval.counts for cache in plan.caches if cache.retrieval)]
    written += [layer.cumulative_length_linear for layer in runner.recurrent]
    try:
        found = plan.pools.graphs.run(step, tensors, read, written, setting)
        return runtime.output_type(**found, cache=inputs["cache"])
    except UnsupportedModelError as error:
        runtime.refuses_graphs, plan.past, plan.arrived, plan.position_ids = True, None, {}, inputs.get("position_ids")
        runtime.warn_once(_EAGER, str(error))
        return forward(**inputs)


def _static(plan: Plan, inputs: dict[str, Any]) -> dict[str, Any]:
    """Keep the lengths from the model. The mask grows with every step, and the plan has all that it says."""
    plan.past, plan.arrived, plan.position_ids = plan.tensors["past"], {}, inputs.get("position_ids")
    return {**inputs, "attention_mask": None}


def _step(forward: Callable[..., Any], inputs: dict[str, Any]) -> Any:
    return forward(**inputs)


def _compiled(**options: Any) -> Callable[..., Any]:
    """Dynamo keeps and counts graphs by code object, so each model gets its own."""
    return torch.compile(types.FunctionType(_step.__code__.replace(), globals()), **options)


class CompiledStep:
    def __init__(self, patch: Patch) -> None:
        self._records = patch.options.cuda_graphs and patch.model.device.type == "cuda"
        options: dict[str, Any] = {"triton.cudagraphs": True} if self._records else {}
        # Dynamic rotary scaling, or a module of the caller's, may change its own attributes between two glances.
        is_stock = all(type(own).__module__.partition(".")[0] in _STOCK for own in patch.model.modules())
        options |= {"guard_filter_fn": compat.guards_outside_modules} if is_stock and not patch.rope_limit else {}
        self._whole: Callable[..., Any] | None = _compiled(fullgraph=True, options=options or None)
        self._warn = patch.runtime.warn_once
        self._in_parts = _compiled()

    def __call__(self, plan: Plan, forward: Callable[..., Any], inputs: dict[str, Any]) -> Any:
        with compat.compiled_inference():
            reason = "it has cross-attention, or takes its positions from the attention mask"
            if self._whole and plan.static:
                try:
                    if not self._records:
                        return self._whole(forward, _static(plan, inputs))
                    torch.compiler.cudagraph_mark_step_begin()  # the next replay overwrites the outputs
                    return compat.tree_map_only(torch.Tensor, torch.clone, self._whole(forward, _static(plan, inputs)))
                except compat.GRAPH_BREAKS as error:  # raised while tracing, before anything has run
                    self._whole, plan.past, reason = None, None, " ".join(str(error).split())[:300]
            self._warn("this decode step does not fit one graph, and is compiled in parts", reason)
            return self._in_parts(forward, inputs)
