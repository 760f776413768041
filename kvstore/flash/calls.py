"""What both versions' functions come down to, on the caller's own tensors.

Every cache is handed to the operators as a pool, without a copy: one without paging has a single block per sequence.
"""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..errors import LONGEST_SEQUENCE
from ..native.backends import vet
from ..native.formats import LARGEST_HEAD_DIM
from ..native.operators import call
from . import checks

Window = Sequence[int] | Tensor


class Packed(NamedTuple):
    """Sequences of tokens, end to end."""

    tokens: Tensor  # [tokens, heads, dim]
    starts: Tensor  # [batch + 1]

    @classmethod
    def of_batch(cls, x: Tensor) -> "Packed":
        starts = torch.arange(x.shape[0] + 1, dtype=torch.int32, device=x.device)
        return cls(x.flatten(0, 1), starts if x.shape[1] == 1 else starts * x.shape[1])

    @property
    def batch(self) -> int:
        return self.starts.shape[0] - 1

    def places(self) -> tuple[Tensor, Tensor]:
        """Each token's sequence, and its place in that."""
        indices = torch.arange(self.tokens.shape[0], dtype=torch.int32, device=self.starts.device)
        rows = torch.searchsorted(self.starts[1:-1].contiguous(), indices, right=True)
        return rows, indices - self.starts[rows]


class Keys(NamedTuple):
    k: Tensor  # [blocks, slots, kv_heads, dim]
    v: Tensor
    table: Tensor
    lengths: Tensor
    first: Tensor | None  # each sequence's first slot
    table_name: str | None  # the caller's, if it has pages
    is_cache: bool = False

    @classmethod
    def of_cache(
        cls,
        q: Packed,
        k: Tensor,
        v: Tensor,
        seqlens: int | Tensor | None,
        rows: Tensor | None,
        leftpad: Tensor | None,
        table: Tensor | None,
        table_name: str,
    ) -> "Keys":
        like, batch, paged = q.tokens, q.batch, table is not None
        for name, each in (("cache_batch_idx", rows), ("cache_leftpad", leftpad)):
            if each is not None:
                checks.ints(name, each, like, batch=batch)
        if table is None:
            table = (torch.arange(batch, dtype=torch.int32, device=like.device) if rows is None else rows).unsqueeze(1)
        elif rows is None:
            checks.ints(table_name, table, like, batch=batch, pages=None)
        else:
            checks.ints(table_name, table, like, rows=None, pages=None)
            table = _table_rows(table, rows)
        if isinstance(seqlens, Tensor):
            checks.ints("cache_seqlens", seqlens, like, batch=batch)
        else:
            capacity = table.shape[1] * k.shape[1]
            if not 0 <= (length := capacity if seqlens is None else seqlens) <= capacity:
                raise checks.ArgumentError(
                    f"cache_seqlens is {length}, but must be from 0 to the {capacity} slots of a sequence"
                )
            seqlens = like.new_full((batch,), length, dtype=torch.int32)
        if paged and leftpad is not None:  # pages that hold only padding are not read, so any id will do
            ends = torch.arange(1, table.shape[1] + 1, device=like.device) * k.shape[1]
            table = table.masked_fill(ends <= torch.minimum(leftpad, seqlens)[:, None], 0)
        return cls(k, v, table, seqlens, leftpad, table_name if paged else None, True)

    @classmethod
    def of_batch(cls, q: Tensor, k: Tensor, v: Tensor) -> "Keys":
        checks.caches(q, k, v, "k", "v", batch=q.shape[0], keys=None)
        keys = cls.of_cache(Packed.of_batch(q), k, v, None, None, None, None, "")._replace(is_cache=False)
        return keys if k.shape[1] else keys._replace(k=_one_slot(k), v=_one_slot(v))

    @classmethod
    def of_packed(cls, q: Packed, k: Tensor, v: Tensor, starts: Tensor, used: Tensor | None = None) -> "Keys":
        """All sequences share one block, in which each sees the ones before it as left padding."""
        checks.caches(q.tokens, k, v, "k", "v", keys=None)
        first, ends = starts[:-1], starts[1:]
        lengths = ends
        if used is not None:
            checks.ints("seqused_k", used, q.tokens, batch=q.batch)
            lengths = checks.bounded("seqused_k", used, (ends - first).clamp(min=0), first + used)
        lengths = checks.bounded("cu_seqlens_k[1:]", ends, len(k), lengths)
        lengths = checks.bounded("cu_seqlens_k", first, ends, lengths)
        k, v = (x[None] if len(x) else _one_slot(x[None]) for x in (k, v))
        return cls(k, v, lengths.new_zeros(q.batch, 1), lengths, first, None)

    def refused(self, error: ValueError) -> checks.ArgumentError:
        """An operator's error, with what its names stand for in this call."""
        note = "without paging, a block is one row of the keys, and any cache_batch_idx takes the place of block_table"
        if self.table_name:
            note = f"a row of {self.table_name} has {self.table.shape[1]} pages of {self.k.shape[1]} slots"
        return checks.ArgumentError(f"{error} ({note})")


def _table_rows(table: Tensor, rows: Tensor) -> Tensor:
    """A row that is not there gets pages of -1, which the operators refuse."""
    rows = checks.bounded("cache_batch_idx", rows, table.shape[0] - 1, rows)
    return pad(table, (0, 0, 0, 1), value=-1)[rows]


def _one_slot(empty: Tensor) -> Tensor:
    return empty.new_zeros(empty.shape[0], 1, *empty.shape[2:])


@dataclass(frozen=True)
class Scoring:
    """The arguments that shape the scores."""

    softmax_scale: float | None
    causal: bool
    window_size: Window
    softcap: float
    alibi_slopes: Tensor | None = None
    attention_chunk: int = 0
    qv: Tensor | None = None  # packed as the queries are

    def options(self) -> dict[str, Any]:
        """The operator's scalar arguments. Its `window` counts the query, and is 0 for none."""
        if len(self.window_size) != 2:
            raise checks.ArgumentError(f"window_size is {self.window_size}, but must be (left, right)")
        left, right = (max(-1, min(int(side), LONGEST_SEQUENCE - 1)) for side in self.window_size)
        modifiers = {"scale": self.softmax_scale, "softcap": self.softcap}
        return {"causal": bool(self.causal), "window": left + 1, "lookahead": right, **modifiers}


class Rotary(NamedTuple):
    cos: Tensor | None
    sin: Tensor | None
    interleaved: bool
    first_slots: Tensor | None = None  # by default those of the first new tokens


def attend(
    q: Packed, keys: Keys, scores: Scoring, new: tuple[Packed, Tensor] | None = None, rotary: Rotary | None = None
) -> tuple[Tensor, Tensor]:
    """Append the `new` keys and values, if any, and return the packed output and LSE."""
    vet(q.tokens)
    options, chunk = scores.options(), scores.attention_chunk
    slopes = checks.modifiers(q.tokens, q.batch, scores.softmax_scale, scores.softcap, scores.alibi_slopes)
    if chunk < 0 or (chunk and not scores.causal):
        raise checks.ArgumentError(f"attention_chunk is {chunk}, but must be 0, or positive with causal=True")
    if scores.qv is not None and (size := keys.k.shape[3] + keys.v.shape[3]) > LARGEST_HEAD_DIM:
        raise checks.ArgumentError(f"q and qv have {size} channels, but may have {LARGEST_HEAD_DIM} together")
    queries, lengths = q.tokens, keys.lengths if new is None else keys.lengths + new[0].starts.diff()
    if rotary is not None and (rotary.cos is not None or rotary.sin is not None):
        if new is None:
            raise checks.ArgumentError("rotary_cos and rotary_sin need k and v")
        tables = checks.rotary_tables(queries, rotary.cos, rotary.sin)
        first = keys.lengths if rotary.first_slots is None else rotary.first_slots
        # Queries that are neither causal nor windowed all stand at the first new slot.
        stride = 1 if scores.causal else min(1, options["window"] + options["lookahead"] + 1)
        last = first + torch.maximum(new[0].starts.diff() - 1, (q.starts.diff() - 1) * stride).clamp(min=0)
        lengths = checks.bounded("the last slot that rotary_cos must cover", last, len(tables[0]) - 1, lengths)
        if rotary.first_slots is not None:
            lengths = checks.bounded("rotary_seqlens", first, last, lengths)
        queries = _rotate(q, tables, first, stride, rotary.interleaved)
        new = Packed(_rotate(new[0], tables, first, 1, rotary.interleaved), new[0].starts), new[1]
    if keys.first is not None and keys.is_cache:
        lengths = checks.bounded("cache_leftpad", keys.first, lengths, lengths)
    if lengths is not keys.lengths:
        keys = keys._replace(lengths=lengths)
    try:
        if new is not None:
            _append(keys, *new)
        if scores.qv is not None:
            queries, keys = _joined(queries, scores.qv, keys)
        return call(
            torch.ops.kvstore.attend.default,
            *(queries, keys.k, keys.v, keys.table, keys.lengths, q.starts),
            **options,
            first_keys=keys.first,
            query_first_keys=_chunk_starts(q, keys, chunk) if chunk else None,
            alibi_slopes=slopes,
        )
    except ValueError as error:
        raise keys.refused(error) from None


def _append(keys: Keys, k: Packed, v: Tensor) -> None:
    # Two calls, since the caches may be views of one tensor, which a compiled call that wrote both would copy.
    # Each checks every page that attention is about to read, so a bad one stops the append before it starts.
    update, step = torch.ops.kvstore.update.default, (keys.table, keys.lengths, k.starts)
    call(update, keys.k, None, k.tokens.detach(), None, *step, check_history=True)
    call(update, None, keys.v, None, v.detach(), *step, check_history=True)


def _rotate(x: Packed, tables: tuple[Tensor, Tensor], first_slots: Tensor, stride: int, interleaved: bool) -> Tensor:
    """Turn token `i` of each sequence by the angles of slot `first_slots + i * stride`."""
    (rows, places), (count, pairs) = x.places(), tables[0].shape
    slots = (first_slots[rows] + stride * places).clamp(0, count - 1)
    cos, sin = (table[slots, None].float() for table in tables)
    axis = -1 if interleaved else -2
    a, b = x.tokens[..., : 2 * pairs].float().unflatten(-1, (pairs, 2) if interleaved else (2, pairs)).unbind(axis)
    turned = torch.stack([a * cos - b * sin, a * sin + b * cos], axis).flatten(-2)
    return torch.cat([turned.to(x.tokens.dtype), x.tokens[..., 2 * pairs :]], -1)


def _chunk_starts(q: Packed, keys: Keys, chunk: int) -> Tensor:
    """The first slot of each query's chunk. Chunks are counted from a sequence's first key."""
    rows, places = q.places()
    first = torch.zeros_like(keys.lengths) if keys.first is None else keys.first
    positions = ((keys.lengths - first - q.starts.diff())[rows] + places).clamp(min=0)
    return first[rows] + positions - positions % chunk


def _joined(q: Tensor, qv: Tensor, keys: Keys) -> tuple[Tensor, Keys]:
    """Queries and keys whose one product adds that of `qv` with the values."""
    k, v = keys.k, keys.v
    if not torch.compiler.is_compiling() and k.dtype == v.dtype and k.stride() == v.stride() and k.stride(3) == 1:
        for first, second, parts in ((v, k, (qv, q)), (k, v, (q, qv))):
            is_shared = first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()
            if is_shared and first.storage_offset() + first.shape[3] == second.storage_offset():
                both = first.as_strided((*k.shape[:3], k.shape[3] + v.shape[3]), k.stride())
                return torch.cat(parts, -1), keys._replace(k=both)
    if keys.is_cache and not torch.compiler.is_compiling():
        warnings.warn(
            "with qv, each call copies the cache, unless k_cache and v_cache are neighbouring channels of one tensor",
            stacklevel=4,
        )
    if keys.table_name and keys.table.numel() < len(k):  # only the pages that the table names
        pages = keys.table.flatten().clamp(0, len(k) - 1)
        moved = torch.arange(len(pages), dtype=torch.int32, device=pages.device).view_as(keys.table)
        k, v, keys = k[pages], v[pages], keys._replace(table=moved.where(pages.view_as(moved) == keys.table, -1))
    return torch.cat((qv, q), -1), keys._replace(k=torch.cat((v, k), -1), v=v)


def by_head(lse: Tensor) -> Tensor:
    """Heads before queries."""
    return lse.transpose(-1, -2).contiguous()
