"""What decides a model's keys beside its weights: its modules' types and attributes, and code of the caller's."""

import copy
import functools
import re
import sys
import types
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from kvstore.hf import compat

# Packages whose hooks and methods hide no state. Their effect shows in the weights, the attributes or the config.
KNOWN = ["torch", "torchao", "transformers", "transformers_modules", "kernels", "accelerate", "peft", "kvstore"]
OWN_MODULE = "a module of the caller's"
_CHANGEABLE = "~"  # starts the text of what is no scalar
_SCALARS = (bool, int, float, str, type(None), torch.dtype)
_OF_ANY_MODULE = vars(torch.nn.Module()).keys() - {"training"}
_CHANGED_BY_CALLS = ("inv_freq", "seq_len_cached", "rope_deltas")  # `Identity` and the positions cover them

Description = dict[tuple[str, str], str]  # by module and attribute; a module's type is under ""


def _is_known(module_name: str) -> bool:
    return module_name.partition(".")[0] in KNOWN or module_name in KNOWN


@functools.cache
def _is_installed(module_name: str) -> bool:
    """Whether a Python module is a library's, and not the caller's own."""
    folders = Path(getattr(sys.modules.get(module_name), "__file__", None) or "").parts
    is_pythons = module_name.partition(".")[0] in sys.stdlib_module_names - {"unittest"}
    return is_pythons or not {"site-packages", "dist-packages"}.isdisjoint(folders)


def _origin(code: Any) -> str:
    """The Python module that a callable is from. What only binds or names another counts as torch's."""
    if isinstance(code, types.FunctionType):
        return code.__globals__.get("__name__", "")
    is_shell = isinstance(code, (functools.partial, staticmethod, types.MethodType, types.BuiltinFunctionType))
    return "torch" if is_shell else type(code).__module__


def _wrapped(code: Any) -> list[Any]:
    return [inner for name in ("func", "__func__", "__wrapped__") if callable(inner := getattr(code, name, None))]


def _is_from(code: Any, accepts: Callable[[str], bool]) -> bool:
    return (_is_known(_origin(code)) or accepts(_origin(code))) and all(
        _is_from(own, accepts) for own in _wrapped(code)
    )


def _stands_for(code: Any, method: Any) -> bool:
    """Whether `code` is that bound method, within known wrappers, or a stand-in of ours, PEFT's or accelerate's."""
    if not (inner := _wrapped(code)):
        return _origin(code).partition(".")[0] in ("kvstore", "peft", "accelerate")
    return code == method or (_is_known(_origin(code)) and all(_stands_for(own, method) for own in inner))


def namespaces(kinds: Iterable[type]) -> dict[Any, Mapping[str, Any]]:
    """Where the code of modules of these types can be replaced: their classes, and those classes' files."""
    classes = [
        own
        for kind in kinds
        for own in kind.__mro__
        if issubclass(own, torch.nn.Module) and own not in PreTrainedModel.__mro__
    ]
    files = [sys.modules[own.__module__] for own in classes if ".modeling_" in own.__module__]
    return {owner: vars(owner) for owner in classes + files}


def foreign_code(modules: list[tuple[str, Any]]) -> str | None:
    """Name the first hook, replaced method or module that is the caller's."""
    for path, module in modules:
        kind, place = type(module), path.rstrip(".") or "the model"
        if not all(_is_from(hook, _is_known) for hook in compat.hooks_of(module)):
            return f"a hook on {place}"
        for name in vars(module).keys() - _OF_ANY_MODULE - {"extra_repr"}:
            if callable(value := vars(module)[name]) and not isinstance(value, type):
                method: Any = getattr(kind, name, None)
                is_method = isinstance(method, types.FunctionType)
                if not (
                    _stands_for(value, types.MethodType(method, module))
                    if is_method
                    else _is_from(value, _is_installed)
                ):
                    return f"a replaced {name} on {place}"
    kinds = {type(module): path.rstrip(".") or "the model" for path, module in reversed(modules)}
    for owner, names in namespaces(kinds).items():
        accepts = owner.__module__.__eq__ if isinstance(owner, type) else _is_installed
        for name, value in names.items():
            if callable(value) and not isinstance(value, type) and not _is_from(value, accepts):
                return f"a replaced {name} of {owner.__name__}"
    own = (kind for kind in kinds if not (_is_known(kind.__module__) or _is_installed(kind.__module__)))
    return next((f"{OWN_MODULE} as {kinds[kind]}" for kind in own), None)


def _text(value: Any, summary: Callable[[Any], str]) -> str:
    if isinstance(value, torch.Tensor):
        return summary(value)
    return re.sub(r" at 0x\w+", "", repr(value))


def containers(modules: list[tuple[str, Any]], configs: list[dict[str, Any]]) -> list[Any]:
    """The lists and dicts of plain values that configs and stock modules hold, which can be edited in place."""
    stock = (own for _, own in modules if _is_known(type(own).__module__) and not compat.is_adapter_layer(own))
    return [
        value
        for table in [*map(vars, stock), *configs]
        for name, value in table.items()
        if type(value) in (list, dict) and not name.startswith("_")
        if all(isinstance(leaf, _SCALARS) for leaf in compat.tree_leaves(value))
    ]


def describe(modules: list[tuple[str, Any]], summary: Callable[[Any], str], earlier: Description) -> Description:
    """`summary` digests a tensor. An adapter layer stands for the layer that it wraps.

    If no attribute was replaced since an `earlier` description, only what can change in place is looked at again.
    """
    changeable = {path for (path, _), text in earlier.items() if text.startswith(_CHANGEABLE)}
    description, adapter, paths = dict(earlier), ".", {module: path for path, module in modules}
    for path, module in modules:
        adapter = path if compat.is_adapter_layer(module) else adapter
        if path.startswith(adapter) and not path.startswith(f"{adapter}base_layer."):
            continue
        if earlier and path.replace(".base_layer.", ".") not in changeable:
            continue
        shared = [
            (name, paths[own])
            for name, own in compat.children_of(module)
            if own is not None and paths[own] != f"{path}{name}."
        ]
        path, kind = path.replace(".base_layer.", "."), type(module)
        description[path, ""] = f"{kind.__module__}.{kind.__qualname__}{shared or ''}"
        scaling = str(vars(module).get("rope_type"))
        is_scaled = "dynamic" in scaling or "longrope" in scaling  # so `Identity` has no frequencies
        attributes = vars(module) | compat.unsaved_buffers(module)
        for name in sorted(attributes.keys() - _OF_ANY_MODULE):
            value, is_private = attributes[name], name.startswith("_") and _is_known(kind.__module__)
            changes = name.endswith(_CHANGED_BY_CALLS) and not (is_scaled and name.endswith("original_inv_freq"))
            if is_private or changes or (callable(value) and hasattr(kind, name)):
                continue
            if isinstance(value, _SCALARS):
                description[path, name] = repr(value)
            elif isinstance(value, torch.Tensor) or not isinstance(module, PreTrainedModel):
                leaves = (leaf for leaf in compat.tree_leaves(value) if not isinstance(leaf, PreTrainedConfig))
                description[path, name] = _CHANGEABLE + " ".join(_text(leaf, summary) for leaf in leaves)
        for name, weight in compat.own_weights(module):
            metadata = compat.subclass_metadata(weight)
            description[path, f"type of {name}"] = "" if metadata is None else _CHANGEABLE + _text(metadata, summary)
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
        return describe(compat.named_modules(twin), summary, {})
    except Exception:
        return {}


def differences(own: Description, built: Description) -> list[tuple[tuple[str, str], str]]:
    """What was changed after the model was built. An attribute that a stock module never had is not read by it."""
    return sorted(
        ((path, name), value)
        for (path, name), value in own.items()
        if built.get((path, "")) != own[path, ""] or built.get((path, name), value) != value
    )
