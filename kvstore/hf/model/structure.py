"""What decides a model's keys beside its weights: its modules' types and attributes, and code of the caller's."""

import copy
import functools
import re
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from kvstore.hf import compat

# Packages whose hooks and methods hide no state. Their effect shows in the weights, the attributes or the config.
KNOWN = ["torch", "torchao", "transformers", "transformers_modules", "kernels", "accelerate", "peft", "kvstore"]
_SCALARS = (bool, int, float, str, type(None), torch.dtype)
_OF_ANY_MODULE = vars(torch.nn.Module()).keys() - {"training"}
_CHANGED_BY_CALLS = ("inv_freq", "seq_len_cached", "rope_deltas")  # `Identity` and the positions cover them

Description = dict[tuple[str, str], str]  # by module and attribute; a module's type is under ""


def _is_known(module_name: str) -> bool:
    return module_name.partition(".")[0] in KNOWN or module_name in KNOWN


def _origins(code: Any) -> Iterator[str]:
    """The Python modules that a callable's code is from, and that of all it wraps."""
    if isinstance(code, types.FunctionType):
        yield code.__globals__.get("__name__", "")
    elif not isinstance(code, (functools.partial, types.MethodType, types.BuiltinFunctionType)):
        yield type(code).__module__
    for name in ("func", "__func__", "__wrapped__"):
        if callable(inner := getattr(code, name, None)):
            yield from _origins(inner)


def foreign_code(modules: list[tuple[str, Any]]) -> str | None:
    """Name the first hook or replaced method that is the caller's."""
    kinds = set()
    for path, module in modules:
        kind, own = type(module), list[str]()
        found = [("a hook", hook, own) for hook in compat.hooks_of(module)]
        if kind not in kinds:
            kinds.add(kind)
            found.append(("a replaced forward", kind.forward, [each.__module__ for each in kind.__mro__]))
        for name in vars(module).keys() - _OF_ANY_MODULE:
            if callable(value := vars(module)[name]) and not isinstance(value, type):
                found.append((f"a replaced {name}", value, own if hasattr(kind, name) else [kind.__module__]))
        for what, code, allowed in found:
            if not all(_is_known(origin) or origin in allowed for origin in _origins(code)):
                return f"{what} on {path.rstrip('.') or 'the model'}"
    return None


def _text(value: Any, summary: Callable[[Any], str]) -> str:
    if isinstance(value, torch.Tensor):
        return summary(value)
    return "None" if value is None else re.sub(r" at 0x\w+", "", repr(value))


def describe(modules: list[tuple[str, Any]], summary: Callable[[Any], str]) -> Description:
    """`summary` digests a tensor. An adapter layer stands for the layer that it wraps."""
    description, adapter = {}, "."
    for path, module in modules:
        adapter = path if compat.is_adapter_layer(module) else adapter
        if path.startswith(adapter) and not path.startswith(f"{adapter}base_layer."):
            continue
        path, kind = path.replace(".base_layer.", "."), type(module)
        description[path, ""] = f"{kind.__module__}.{kind.__qualname__}"
        attributes = vars(module) | compat.unsaved_buffers(module)
        for name in sorted(attributes.keys() - _OF_ANY_MODULE):
            value, is_private = attributes[name], name.startswith("_") and _is_known(kind.__module__)
            if is_private or name.endswith(_CHANGED_BY_CALLS) or (callable(value) and hasattr(kind, name)):
                continue
            if isinstance(value, _SCALARS):
                description[path, name] = repr(value)
            elif isinstance(value, torch.Tensor) or not isinstance(module, PreTrainedModel):
                leaves = (leaf for leaf in compat.tree_leaves(value) if not isinstance(leaf, PreTrainedConfig))
                description[path, name] = " ".join(_text(leaf, summary) for leaf in leaves)
        for name, weight in compat.own_weights(module):
            description[path, f"type of {name}"] = _text(compat.subclass_metadata(weight), summary)
    return description


def as_built(model: Any, summary: Callable[[Any], str]) -> Description:
    """The description of the model as its class builds it from its config, with no weights. Empty if that fails."""
    try:
        with torch.device("meta"):
            twin = type(model)(copy.deepcopy(model.config)).train(model.training)
        buffers = [
            (path, module, name)
            for path, module in compat.named_modules(twin)
            for name in compat.unsaved_buffers(module)
        ]
        for _, module, name in buffers:
            setattr(module, name, torch.empty_like(getattr(module, name), device="cpu"))
        twin.initialize_weights()  # as `from_pretrained` fills them
        dtypes = {name: buffer.dtype for name, buffer in model.named_buffers()}
        for path, module, name in buffers:
            setattr(module, name, getattr(module, name).to(dtypes.get(path + name)))
        return describe(compat.named_modules(twin), summary)
    except Exception:
        return {}


def differences(own: Description, built: Description) -> list[tuple[tuple[str, str], str]]:
    """What was changed after the model was built. An attribute that a stock module never had is not read by it."""
    return sorted(
        ((path, name), value)
        for (path, name), value in own.items()
        if built.get((path, "")) != own[path, ""] or built.get((path, name), value) != value
    )
