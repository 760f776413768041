"""Reading on in rows of different lengths, without padding."""

from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
import torch

from kvstore.hf import compat
from kvstore.hf.cache import PagedCache
from kvstore.hf.model.identity import Identity
from kvstore.hf.model.layout import Patch
from kvstore.hf.step.plan import Plan
from kvstore.hf.storage.states import States, refill_states, row_of, states_of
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
    """Read all the chunks or none, and return the float32 logits after each that wants them.

    A recurrent layer cannot tell packed texts apart, so a hybrid has a pass for each length of chunk, with a row each.
    """
    undo, passes = Undo(), defaultdict(list)
    for chunk in chunks:
        passes[len(chunk.ids) if cache.recurrent_layers else 0].append(chunk)

    def work() -> torch.Tensor:
        undo.begin(cache.batch, [], [chunk.row for chunk in chunks])
        logits = [_run_pass(patch, cache, identity, own) for own in passes.values()]
        if len(logits) == 1:
            return logits[0]
        rows = (chunk.row for own in passes.values() for chunk in own if chunk.wants_logits)
        by_row = dict(zip(rows, torch.cat(logits), strict=True))
        return torch.stack([by_row[chunk.row] for chunk in chunks if chunk.wants_logits]) if by_row else logits[0]

    return undo.run(work)


def _run_pass(patch: Patch, cache: PagedCache, identity: Identity, chunks: list[Chunk]) -> torch.Tensor:
    rows, model, recurrent = [chunk.row for chunk in chunks], patch.model, cache.recurrent_layers
    plan = Plan(
        cache.batch, patch.options, rows, [chunk.ids for chunk in chunks], [own.prompt_length for own in chunks]
    )
    ids = np.concatenate([chunk.ids for chunk in chunks])
    positions = np.concatenate([chunk.row.length + np.arange(len(chunk.ids)) for chunk in chunks])
    wanted = np.flatnonzero([chunk.wants_logits for chunk in chunks])
    decodes = len(wanted) == len(ids) and all(chunk.row.length >= chunk.prompt_length for chunk in chunks)
    batch_rows = len(rows) if recurrent else 1
    if patch.options.compile and decodes:
        step = min(1 << (len(ids) - 1).bit_length(), _BATCH_STEP)
        plan.compiles, plan.static, plan.slot_count = True, True, len(ids) + -len(ids) % step
        batch_rows = plan.slot_count
        ids, positions = (np.pad(values, (0, batch_rows - len(rows))) for values in (ids, positions))
    else:
        plan.arrays["wanted"] = wanted if recurrent else np.cumsum(plan.counts)[wanted] - 1
    plan.arrays |= {"input_ids": ids.reshape(batch_rows, -1), "position_ids": positions.reshape(batch_rows, -1)}

    def forward() -> torch.Tensor:
        inputs: dict[str, Any] = {name: plan.tensors[name].to(model.device) for name in ("input_ids", "position_ids")}
        inputs.update(cache=cache, use_cache=True, return_dict=True)
        if plan.static:
            return model(**inputs).logits[: len(rows), 0]
        keep, selects = plan.tensors["wanted"].to(model.device), compat.takes_logits_to_keep(model)
        if recurrent:
            return model(**inputs, **{"logits_to_keep": 1} if selects else {}).logits[keep, -1]
        return model(**inputs, logits_to_keep=keep).logits[0] if selects else model(**inputs).logits[0][keep]

    if recurrent:
        unused: list[States] = [{}] * (batch_rows - len(rows))
        refill_states(recurrent, plan.pools.layout.recurrent_devices, [row.states for row in rows] + unused)
    logits = plan.run(identity, forward, cache.paged_layers).float()
    states = states_of(recurrent)
    for number, row in enumerate(rows if states else ()):
        row.states = {name: tensor.clone() for name, tensor in row_of(states, number).items()}
    return logits
