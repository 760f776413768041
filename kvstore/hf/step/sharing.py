"""Layers that share earlier layers' keys, and that the model runs only for the tokens whose logits are wanted."""

from collections.abc import Callable
from typing import Any

import torch

from kvstore.engine.layout import Rule
from kvstore.hf.cache import PagedCache


class TokenDropper:
    """Stands in for the method that drops the other tokens. Where attention could not follow, it keeps them all."""

    def __init__(self, inner: Callable[..., Any]) -> None:
        self.func = inner

    def __call__(self, states: Any, inputs: Any, angles: Any, masks: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        cache, are_rules = kwargs.get("cache"), all(isinstance(mask, Rule) for mask in masks.values())
        is_eager = isinstance(cache, PagedCache) and not torch.compiler.is_compiling()
        if is_eager and are_rules and cache.runner.plan.may_drop_queries:  # type: ignore[union-attr]
            states, inputs, angles, _ = self.func(states, inputs, angles, {}, *args, **kwargs)
        return states, inputs, angles, masks
