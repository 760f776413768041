"""The public interface as plain data: signatures, fields, operator schemas and command-line flags."""

import argparse
import dataclasses
import inspect

import torch

import kvstore
import kvstore.distributed
import kvstore.hf

OPERATORS = ("update", "get", "attend", "select", "merge")


def parameters(function):
    """[name, kind, default] for each parameter."""
    return [
        [each.name, each.kind.name, None if each.default is each.empty else repr(each.default)]
        for each in inspect.signature(function).parameters.values()
    ]


def _of_class(name, kind):
    found = {}
    if not issubclass(kind, Exception) and kind is not kvstore.Step:  # only a cache makes a step
        found[name] = parameters(kind if issubclass(kind, tuple) else kind.__init__)
    for base in reversed([base for base in kind.__mro__ if base.__module__.startswith("kvstore")]):
        for member, value in vars(base).items():
            if not member.startswith("_") and (inspect.isroutine(value) or isinstance(value, property)):
                found[f"{name}.{member}"] = [] if isinstance(value, property) else parameters(getattr(kind, member))
    return found


def _flags(parser):
    (commands,) = (action for action in parser._actions if isinstance(action, argparse._SubParsersAction))
    return {
        f"kvstore {command} {flag}": [[repr(action.default), action.nargs, action.choices]]
        for command, own in commands.choices.items()
        for action in own._actions
        for flag in action.option_strings
    }


def describe(parser):
    """Each name with a list that later releases may only add to."""
    found = {}
    for module in (kvstore, kvstore.hf, kvstore.distributed, kvstore.flash_attn_3):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            if inspect.ismodule(value):
                continue
            found |= _of_class(path, value) if inspect.isclass(value) else {path: parameters(value)}
            if inspect.isclass(value) and issubclass(value, Exception):
                found[path] = [[base.__name__] for base in value.__mro__]
    for name in OPERATORS:
        schema = getattr(torch.ops.kvstore, name).default._schema
        arguments, results = str(schema).removeprefix(f"kvstore::{name}(").rsplit(") -> ", 1)
        found[f"operator {name}"] = [[results], *([each] for each in arguments.split(", "))]
    stats = kvstore.KVCache(1, 1, 1).stats()
    found["kvstore.KVCache.stats()"] = [[field.name] for field in dataclasses.fields(stats)]
    found["kvstore.info()"] = [[key] for key in kvstore.info()]
    return found | _flags(parser)
