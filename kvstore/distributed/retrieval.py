"""Retrieval over a rank's share of the tokens: its sink and local tokens, and the best of those between."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch

from ..blocks.staging import upload
from ..blocks.step import Step
from ..cache import retrieval_of
from ..retrieval.selection import Chosen, Queries
from ..retrieval.settings import Sparse, stateful_field
from .parts import Part, local_step


class _Plan(NamedTuple):
    sparse: Sparse  # for the keys between
    between: Step  # ends before the local tokens
    first_keys: torch.Tensor  # [tokens]: after the sink tokens
    fixed: torch.Tensor  # [tokens, 1, n]: the sink and local tokens, padded with -1


def check_sparse(sparse: Any) -> None:
    if isinstance(sparse, Sparse) and (field := stateful_field(sparse) or (sparse.prefill_mass and "prefill_mass")):
        raise ValueError(f"{field} cannot be combined with shard='tokens'")


def _plan(part: Part, sparse: Sparse) -> _Plan:
    assert part.budget is not None
    sinks = [s.deal.held(sparse.sink_tokens) for s in part.stretches]
    ends = [s.deal.held(s.position + 1 - sparse.local_tokens) for s in part.stretches]
    rows = list(zip(part.stretches, sinks, ends, strict=True))
    width = max(sink + stretch.keys - end for stretch, sink, end in rows)
    fixed = [([*range(sink), *range(end, stretch.keys)] + [-1] * width)[:width] for stretch, sink, end in rows]
    return _Plan(
        replace(sparse, budget=part.budget, sink_tokens=0, local_tokens=0),
        local_step(part.local, part.whole, [(stretch.row, end, 1) for stretch, _, end in rows]),
        upload(sinks, part.local.device),
        upload(fixed, part.local.device)[:, None],
    )


def choose(part: Part, layer: int, q: torch.Tensor, sparse: Sparse, arguments: dict[str, Any]) -> Chosen:
    """Return the indices that a sparse part's queries read, int32 [tokens, lists, n], with -1 among them."""
    if part.retrieval_plan is None:
        part.retrieval_plan = _plan(part, sparse)
    plan, retrieval = part.retrieval_plan, retrieval_of(part.local, "sparse")
    queries = Queries(layer, plan.between, q, plan.sparse, arguments)
    retrieved = retrieval.choose_afresh(queries, first_keys=plan.first_keys)
    fixed = plan.fixed.expand(-1, retrieved.keys.shape[1], -1)
    if (mask := arguments.get("mask")) is not None and fixed.numel():  # a hidden key is never listed
        columns = plan.fixed.clamp(0, mask.shape[2] - 1).long().expand(-1, q.shape[1], -1)
        terms = mask.expand(*q.shape[:2], -1).gather(2, columns)
        seen = terms if terms.dtype == torch.bool else terms != -torch.inf
        fixed = fixed.where(seen.unflatten(1, (fixed.shape[1], -1)).any(2), -1)
    return retrieved._replace(keys=torch.cat([fixed, retrieved.keys], 2))
