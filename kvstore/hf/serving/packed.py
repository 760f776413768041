"""One forward pass over rows of different lengths."""

from typing import Any, NamedTuple

import numpy as np
import torch

from kvstore.hf import compat
from kvstore.hf.cache import PagedCache
from kvstore.hf.model.identity import Identity
from kvstore.hf.model.layout import Patch
from kvstore.hf.step.plan import Plan
from kvstore.hf.storage.store import Row
from kvstore.hf.storage.undo import Undo

_BATCH_STEP = 8  # a compiled step has 1, 2, 4 or a multiple of this many rows, so that few CUDA graphs serve all


class Chunk(NamedTuple):
    """The next tokens of one row."""

    row: Row
    ids: list[int]
    prompt_length: int
    wants_logits: bool


def run_packed(patch: Patch, cache: PagedCache, identity: Identity, chunks: list[Chunk]) -> torch.Tensor:
    """Read all the chunks or none, and return the float32 logits after each that wants them."""
    rows, model, undo = [chunk.row for chunk in chunks], patch.model, Undo()
    plan = Plan(
        cache.batch, patch.options, rows, [chunk.ids for chunk in chunks], [own.prompt_length for own in chunks]
    )
    ids = np.concatenate([chunk.ids for chunk in chunks])
    positions = np.concatenate([chunk.row.length + np.arange(len(chunk.ids)) for chunk in chunks])
    ends = np.cumsum(plan.counts)[[chunk.wants_logits for chunk in chunks]] - 1
    decodes = len(ends) == len(ids) and all(chunk.row.length >= chunk.prompt_length for chunk in chunks)
    if patch.options.compile and decodes:
        step = min(1 << (len(ids) - 1).bit_length(), _BATCH_STEP)
        plan.compiles, plan.static, plan.slot_count = True, True, len(ids) + -len(ids) % step
        plan.arrays = {
            name: np.pad(values, (0, plan.slot_count - len(ids)))[:, None]
            for name, values in (("input_ids", ids), ("position_ids", positions))
        }
    else:
        plan.arrays = {"input_ids": ids[None], "position_ids": positions[None], "ends": ends}

    def forward() -> torch.Tensor:
        inputs: dict[str, Any] = {name: plan.tensors[name].to(model.device) for name in ("input_ids", "position_ids")}
        inputs.update(cache=cache, use_cache=True, return_dict=True)
        if plan.static:
            return model(**inputs).logits[: len(ids), 0].float()
        keep = plan.tensors["ends"].to(model.device)
        if compat.takes_logits_to_keep(model):
            return model(**inputs, logits_to_keep=keep).logits[0].float()
        return model(**inputs).logits[0][keep].float()

    def work() -> torch.Tensor:
        undo.begin(cache.batch, [], rows)
        return plan.run(identity, forward, cache.paged_layers)

    return undo.run(work)
