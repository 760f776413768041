"""The mask function given to transformers: a small description in place of a dense square."""

from collections.abc import Callable
from typing import Any

import torch
from transformers.masking_utils import causal_mask_function, sdpa_mask

from kvstore.engine.layout import Rule
from kvstore.errors import UnsupportedModelError

CAUSAL = Rule()


def describe_mask(
    *,
    mask_function: Callable[..., Any] = causal_mask_function,
    attention_mask: Any = None,
    local_size: int | None = None,
    allow_is_causal_skip: bool = True,
    config: Any = None,
    **arguments: Any,
) -> Rule | torch.Tensor | None:
    """Return a `Rule` where one says it all, and otherwise the bool mask (None for all-visible cross-attention)."""
    if isinstance(attention_mask, Rule):
        return attention_mask
    # transformers forbids the skip whenever it has laid something over the plain pattern.
    if allow_is_causal_skip:
        if mask_function is causal_mask_function:
            return CAUSAL
        sliding = local_size == getattr(config, "sliding_window", None)
        chunked = local_size == getattr(config, "attention_chunk_size", None)
        if local_size is not None and sliding != chunked:
            return Rule(window=local_size) if sliding else Rule(chunk=local_size)
    if isinstance(arguments.get("q_offset"), torch.Tensor):
        raise UnsupportedModelError("the model builds a dense mask, whose size changes with every step")
    return sdpa_mask(
        mask_function=mask_function,
        attention_mask=attention_mask,
        local_size=local_size,
        allow_is_causal_skip=False,
        **arguments,
    )
