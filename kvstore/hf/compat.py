"""Every private name of transformers, torch or PEFT that a patched model relies on. `require` checks them."""

import contextlib
import functools
import itertools
import operator
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch._dynamo
import torch._inductor.config
import transformers
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only

from kvstore.errors import UnsupportedModelError

CALL = "_call_impl"  # what calling a module runs, hooks and `forward` included
POSITIONS, PREFILL, CANDIDATES = "_prepare_position_ids_for_generation", "_prefill", "_get_candidate_generator"
DROPS_TOKENS = "_maybe_slice_kv_shared_inputs"  # of Gemma 4. Without its hook, such a model is refused.
_OF_MODELS = (
    CALL,
    "_modules",
    "_parameters",
    "_buffers",
    "_non_persistent_buffers_set",
    "_forward_pre_hooks",
    "_forward_hooks",
)
_OF_GENERATORS = (
    "generate", POSITIONS, PREFILL, CANDIDATES, "_supports_default_dynamic_cache", "_supports_logits_to_keep",
    "_prepare_generation_config", "_prepare_special_tokens", "_get_logits_processor", "_get_stopping_criteria",
)  # fmt: skip
# What Dynamo raises for code that it cannot hold in one graph.
_errors = torch._dynamo.exc
GRAPH_BREAKS = (_errors.Unsupported, _errors.UserError, _errors.TorchRuntimeError, _errors.FailOnRecompileLimitHit)
_HOOKS = ("_forward_pre_hooks", "_forward_hooks")
_TABLES = operator.itemgetter("_modules", "_parameters", "_buffers", *_HOOKS)
_GLOBAL_HOOKS = [getattr(torch.nn.modules.module, f"_global{name}") for name in _HOOKS]
_MOST_GRAPHS = 64  # of one model's decode step: batches of one and of more, padding, hidden states and so on


def generates(model: Any) -> bool:
    return isinstance(model, transformers.GenerationMixin)


def require(model: Any) -> None:
    """Refuse a model that lacks one of the names. Without its hook, a cache would silently not be rolled back."""
    wanted = [(model, name) for name in _OF_MODELS + _OF_GENERATORS * generates(model)]
    wanted += [(model.config, "_attn_implementation_internal"), (torch._C._dynamo.eval_frame, "set_eval_frame")]
    if missing := [name for owner, name in wanted if getattr(owner, name, None) is None and name not in vars(owner)]:
        raise UnsupportedModelError(
            f"{type(model).__name__} has no {missing[0]} under transformers {transformers.__version__} and torch"
            f" {torch.__version__}, and kvstore cannot work without it"
        )
    if generates(model) and not model._supports_default_dynamic_cache():
        raise UnsupportedModelError(f"{type(model).__name__} is not supported: it has a cache class of its own")


def attention_of(config: Any) -> str | None:
    return config._attn_implementation


def set_attention(config: Any, implementation: str | None) -> None:
    """For this config alone: the public setter also changes those within it, such as a vision tower's."""
    config._attn_implementation_internal = implementation


def takes_logits_to_keep(model: Any) -> bool:
    return bool(model._supports_logits_to_keep())


def dropped_mask_length(config: Any) -> int | None:
    """`generate` drops a mask that is all ones, and notes its length."""
    return getattr(config, "_mask_length", None)


def decoder_start_tokens(config: Any) -> torch.Tensor:
    return config._decoder_start_token_tensor


def stop_tokens(config: Any) -> list[int]:
    return [] if config._eos_token_tensor is None else config._eos_token_tensor.tolist()


def generation_config(model: Any, given: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The config that `generate` would use, and the options that are no part of it."""
    config, unknown = model._prepare_generation_config(given, **options)
    model._prepare_special_tokens(config, True, device=model.device)
    return config, unknown


def logits_processors(model: Any, config: Any, prompt: torch.Tensor, extras: dict[str, Any]) -> Any:
    return model._get_logits_processor(
        config,
        input_ids_seq_length=len(prompt),
        encoder_input_ids=prompt[None],
        prefix_allowed_tokens_fn=extras.get("prefix_allowed_tokens_fn"),
        logits_processor=extras.get("logits_processor"),
        device=prompt.device,
    )


def stopping_criteria(model: Any, config: Any, extras: dict[str, Any]) -> Any:
    own = extras.get("stopping_criteria") or transformers.StoppingCriteriaList()
    return model._get_stopping_criteria(config, own, extras.get("tokenizer"))


def named_modules(root: torch.nn.Module) -> list[tuple[str, Any]]:
    """Each module once, in torch's order, with the prefix of its tensors' names. Faster than torch's own walk."""
    found: dict[Any, str] = {}
    _visit("", root, found)
    return [(prefix, module) for module, prefix in found.items()]


def _visit(prefix: str, module: torch.nn.Module, found: dict[Any, str]) -> None:
    found[module] = prefix
    for name, child in module._modules.items():
        if child is not None and child not in found:
            _visit(f"{prefix}{name}.", child, found)


def children_of(module: Any) -> Iterator[tuple[str, Any]]:
    """Also those that it has twice."""
    return module._modules.items()


def hooks_made() -> int:
    """In the whole process."""
    return torch.utils.hooks.RemovableHandle.next_id


def parameters_of(module: Any) -> dict[str, Any]:
    """Without the microsecond that each of them costs as an attribute."""
    return module._parameters


def own_weights(module: Any) -> Iterator[tuple[str, Any]]:
    """A module's part of the state dict, its rotary frequencies, and the packed weights of torch's own quantization."""
    yield from module._parameters.items()
    for name, buffer in module._buffers.items():
        if name not in module._non_persistent_buffers_set or name.endswith("inv_freq"):
            yield name, buffer
    for name in ("_packed_params", "_packed_weight"):
        if name in vars(module):
            yield name, vars(module)[name]


def plain_tensors(weight: Any) -> list[torch.Tensor]:
    """The tensors that hold a weight's data. Of a distributed weight, this rank's part."""
    if isinstance(weight, torch.ScriptObject):
        parts = tree_leaves(weight.__getstate__())  # type: ignore[attr-defined]
    elif hasattr(weight, "__tensor_flatten__"):
        parts = [getattr(weight, name) for name in weight.__tensor_flatten__()[0]]
    else:
        return [weight]
    return [tensor for part in parts if isinstance(part, torch.Tensor) for tensor in plain_tensors(part)]


def subclass_metadata(weight: Any) -> Any:
    """What a tensor subclass knows beside its data, such as whether activations are quantized too."""
    if not hasattr(weight, "__tensor_flatten__"):
        return None
    names, metadata = weight.__tensor_flatten__()
    return type(weight).__name__, metadata, [subclass_metadata(getattr(weight, name)) for name in names]


def unsaved_buffers(module: Any) -> dict[str, Any]:
    return {
        name: module._buffers[name]
        for name in module._non_persistent_buffers_set
        if module._buffers.get(name) is not None
    }


def hooks_of(module: Any) -> list[Any]:
    """torch's, of this module or of all, and those that accelerate calls."""
    tables, attached = [vars(module)[name] for name in _HOOKS] + _GLOBAL_HOOKS, vars(module).get("_hf_hook")
    return [hook for table in tables for hook in table.values()] + (
        [attached, *getattr(attached, "hooks", ())] if attached else []
    )


def tables_of(attributes: list[dict[str, Any]]) -> Iterator[dict[Any, Any]]:
    """The dicts of children, weights and hooks, of the modules that have these attributes."""
    return itertools.chain(_GLOBAL_HOOKS, itertools.chain.from_iterable(map(_TABLES, attributes)))


def write_count(weight: Any) -> int | None:
    """Rises with each write in place, except through `.data`. None for a tensor that was made in inference mode."""
    if not isinstance(weight, torch.Tensor):
        return 0
    return None if weight.is_inference() else weight._version


def is_adapter_layer(module: Any) -> bool:
    return "_disable_adapters" in vars(module) or hasattr(type(module), "_disable_adapters")


def adapter_call_arguments(layer: Any) -> dict[str, Any]:
    """What PEFT gives an adapter layer during one call: `adapter_names` for each row, or `alora_offsets`."""
    hooks = layer._forward_pre_hooks.values()
    return {name: value for hook in hooks for name, value in getattr(hook, "keywords", {}).items()}


def adds_virtual_tokens(model: Any) -> bool:
    """Whether `generate` runs under a prompt-learning adapter, whose wrapper then prepares the model's inputs."""
    wrapper = getattr(model.prepare_inputs_for_generation, "__self__", None)
    return bool(getattr(getattr(wrapper, "active_peft_config", None), "is_prompt_learning", False))


def cpu_multiplies(dtype: torch.dtype) -> bool:
    """Whether torch multiplies bf16 or f16 matrices with instructions that this CPU has for them."""
    if not torch.backends.mkldnn.is_available():
        return False
    if dtype == torch.float16:
        return bool(torch.ops.mkldnn._is_mkldnn_fp16_supported())
    # oneDNN also claims bf16 on plain AVX-512, where it emulates it at a quarter of float32's speed.
    limit = os.environ.get("ONEDNN_MAX_CPU_ISA", os.environ.get("DNNL_MAX_CPU_ISA", "")).upper()
    is_native = torch.cpu._is_avx512_bf16_supported() and limit not in ("AVX512_CORE", "AVX512_CORE_VNNI")
    return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported()) and (is_native or not torch.cpu._is_avx512_supported())


def transforms_functions() -> bool:
    """Whether `torch.func` or forward-mode differentiation is at work, which an operator needs rules of its own for."""
    return torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0


def without_subclasses() -> Any:
    """A context in which torch's functions take a subclass's tensors as plain ones."""
    return torch._C.DisableTorchFunctionSubclass()


def holds(lock: Any) -> bool:
    """Whether this thread is inside a reentrant lock."""
    return bool(lock._is_owned())


def outside_graphs(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keep `function` and all that it calls from torch.compile, except what it calls through its first argument."""
    set_eval_frame = torch._C._dynamo.eval_frame.set_eval_frame

    def resume(compiler: Any, inner: Callable[..., Any], inputs: dict[str, Any]) -> Any:
        try:
            set_eval_frame(compiler)
            return inner(**inputs)
        finally:
            set_eval_frame(None)

    @torch.compiler.disable(recursive=False)
    def wrapper(*args: Any) -> Any:
        compiler = set_eval_frame(None)
        try:
            return function(functools.partial(resume, compiler), *args)
        finally:
            set_eval_frame(compiler)

    return wrapper


@contextlib.contextmanager
def compiled_inference() -> Iterator[None]:
    """Allow a step its graphs, and skip the operators' autograd kernels and the checks of sizes, which are Python."""
    limit, unchecked = (
        torch._dynamo.config.patch(recompile_limit=_MOST_GRAPHS),
        torch._inductor.config.patch(size_asserts=False),
    )
    with limit, unchecked, torch._C._AutoDispatchBelowAutograd():
        yield


def guards_outside_modules(guards: list[Any]) -> list[bool]:
    """Which of Dynamo's guards are not about a module's children, weights, hooks or attributes, but for its config."""
    return [not guard.orig_guard.source.is_unspecialized_nn_module() or "config" in guard.name for guard in guards]
