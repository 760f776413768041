"""A step that mixes decoding, short chunks and prompts is split on the host, and each gets its own kernel."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from ..blocks.pool import Pool
from ..blocks.staging import upload
from ..blocks.step import Span, Step
from ..native.fused import Result
from .prompts import is_prompt

_MOST_DECODED = 8  # queries of a sequence, for the decode kernel
_FEWEST_TOKENS = 64  # of the longest sequence. For fewer, the further calls cost more than they save.
# The options that hold nothing for each token or sequence.
_SHARED = {"scale", "causal", "window", "sink_tokens", "softcap", "sink_logits", "precise", "sparse", "relative_bias"}


class Sort(NamedTuple):
    """The sequences of a step that one kernel suits."""

    step: Step
    tokens: slice | Tensor  # their places in the whole step


_sorts: "WeakKeyDictionary[Step, list[Sort]]" = WeakKeyDictionary()  # so that only a step's first layer plans them


def sorts_of(pool: Pool, step: Step, options: Mapping[str, Any], plan: Callable[[list[Span]], Step]) -> list[Sort]:
    """Empty for a call that stays whole. `plan` makes a step of some of this one's sequences."""
    if step.static or step.shape.tokens <= _FEWEST_TOKENS or step.query_first_keys is not None:
        return []
    if any(value is not None and name not in _SHARED for name, value in options.items()):
        return []
    if step not in _sorts:
        counts = [span.tokens for span in step.spans]
        kinds = np.array([(span.tokens > _MOST_DECODED) * (1 + is_prompt(pool, span)) for span in step.spans])
        by_token, sorts = np.repeat(kinds, counts), []
        found = np.unique(by_token)
        for kind in found if len(found) > 1 and max(counts) >= _FEWEST_TOKENS else ():
            spans = [span for span, own in zip(step.spans, kinds, strict=True) if own == kind and span.tokens]
            sorts.append(Sort(plan(spans), _index((by_token == kind).nonzero()[0], pool.device)))
        _sorts[step] = sorts
    return _sorts[step]


def _index(places: np.ndarray, device: torch.device) -> slice | Tensor:
    first, last = int(places[0]), int(places[-1])
    return slice(first, last + 1) if last - first + 1 == len(places) else upload(places, device)


def attend_apart(sorts: list[Sort], q: Tensor, attend: Callable[[Step, Tensor], Result]) -> Result:
    results = [attend(step, q[tokens]) for step, tokens in sorts]
    out, lse = (part.new_empty(len(q), *part.shape[1:]) for part in results[0])
    for (_, tokens), result in zip(sorts, results, strict=True):
        out[tokens], lse[tokens] = result
    return out, lse
