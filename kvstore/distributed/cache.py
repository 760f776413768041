"""ShardedKVCache: KVCache's methods, where every rank makes the same calls and gets the whole result."""

import os
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Literal, NoReturn

import torch
import torch.distributed as dist
from typing_extensions import Unpack

from ..blocks.host import HOST
from ..cache import CacheStats, retrieval_of
from ..errors import (
    LONGEST_SEQUENCE,
    NO_BACKWARD,
    checked_int,
    checked_range,
    checked_start,
    checked_tensor,
)
from ..files.container import FilePath
from ..native.backends import torch_device
from ..native.formats import KVDtype
from ..options import AttendOptions, moved
from ..retrieval.importance import checked_importance
from ..retrieval.selection import recall_of
from ..retrieval.settings import Sparse
from . import saving
from .checks import check_options
from .heads import HeadShards
from .ranks import Ranks
from .shards import ShardedStep, Shards
from .tokens import TokenShards

_SHARDS: dict[str, type[HeadShards] | type[TokenShards]] = {"heads": HeadShards, "tokens": TokenShards}


class _NoBackward(torch.autograd.Function):
    """A collective drops gradients without a word."""

    @staticmethod
    def forward(ctx: Any, result: torch.Tensor, *_: torch.Tensor) -> torch.Tensor:
        return result.clone()

    @staticmethod
    def backward(ctx: Any, *_: torch.Tensor) -> NoReturn:
        raise RuntimeError(NO_BACKWARD)


class ShardedKVCache:
    """A `KVCache` whose heads or tokens are shared out among the ranks of `group`. See docs/scaling.md."""

    def __init__(
        self,
        num_layers: int,
        num_kv_heads: int,
        head_dim: int,
        *,
        v_head_dim: int | None = None,
        v_from_k: bool = False,
        kv_dtype: KVDtype = "bf16",
        block_size: int = 32,
        max_tokens: int | None = None,
        device: torch.device | str = "cpu",
        window: int | None = None,
        sink_tokens: int = 0,
        sparse: Sparse | None = None,
        offload: str | os.PathLike[str] | None = None,
        shard: Literal["heads", "tokens"] = "heads",
        group: "dist.ProcessGroup | None" = None,
        exact_tokens: int = 0,
        refine: bool | float = False,
    ) -> None:
        self.device, self.shard = torch_device(device), shard
        self._ranks = Ranks(group, self.device)
        options: dict[str, Any] = {"v_head_dim": v_head_dim, "v_from_k": v_from_k, "block_size": block_size}
        options.update(window=window, sink_tokens=sink_tokens, sparse=sparse, exact_tokens=exact_tokens, refine=refine)

        def make() -> dict[str, Any]:
            if shard not in tuple(_SHARDS):
                raise ValueError(f"shard is {shard!r}, but must be 'heads' or 'tokens'")
            self.num_kv_heads = checked_int("num_kv_heads", num_kv_heads, 1, 2**16)
            cap = None if max_tokens is None else checked_int("max_tokens", max_tokens, 1, 2**35)
            place = self.device if offload is None or refine else HOST
            own = {"kv_dtype": kv_dtype, "max_tokens": cap, "offload": offload, "device": place}
            self._shards: Shards = _SHARDS[shard](self._ranks, num_layers, num_kv_heads, head_dim, options | own)
            return {**options, **saving.whole_geometry(self._shards), "shard": shard}

        settings = self._ranks.gather(make)
        for rank, other in enumerate(settings):
            for name in (name for name in other if other[name] != settings[0][name]):
                raise ValueError(f"{name} is {settings[0][name]!r} on rank 0, but {other[name]!r} on rank {rank}")
        self._local = self._shards.local
        self._geometry = replace(self._local.geometry, num_kv_heads=self.num_kv_heads)
        self._lengths: dict[int, int] = {}
        self._wanting_grad: set[int] = set()  # layers whose newest keys or values do

    def new_sequence(self) -> int:
        return self._adopt(self._local.new_sequence(), 0, None)

    def _adopt(self, seq: int, length: int, parent: int | None) -> int:
        self._shards.adopt(seq, parent)
        self._lengths[seq] = length
        return seq

    def _find(self, seq: Any) -> tuple[int, int]:
        """Return a sequence's id, as an int, and its length."""
        seq = self._local.sequences.find(seq).id
        return seq, self._lengths[seq]

    def length(self, seq: int) -> int:
        return self._find(seq)[1]

    def fork(self, seq: int, length: int | None = None) -> int:
        seq, whole = self._find(seq)
        length = whole if length is None else checked_int("length", length, 0, whole, IndexError)
        return self._adopt(self._local.fork(seq, self._shards.held(seq, length)), length, seq)

    def truncate(self, seq: int, length: int) -> None:
        seq, whole = self._find(seq)
        length = checked_int("length", length, 0, whole, IndexError)
        self._local.truncate(seq, self._shards.held(seq, length))
        self._lengths[seq] = length

    def free(self, seq: int) -> None:
        seq, _ = self._find(seq)
        self._local.free(seq)
        self._shards.forget(seq)
        del self._lengths[seq]

    def local_stats(self) -> CacheStats:
        """Return what this rank holds. It needs no other rank."""
        return self._local.stats()

    def stats(self) -> CacheStats:
        """Return what all the ranks hold together."""
        parts = self._ranks.gather(self._local.stats)
        free = [part.free_blocks for part in parts if part.free_blocks is not None]
        by_heads = self.shard == "heads"  # where a block is spread over the ranks
        return CacheStats(
            used_blocks=parts[0].used_blocks if by_heads else sum(part.used_blocks for part in parts),
            free_blocks=min(free, default=None) if by_heads else sum(free) if len(free) == len(parts) else None,
            block_bytes=sum(part.block_bytes for part in parts) if by_heads else parts[0].block_bytes,
            used_bytes=sum(part.used_bytes for part in parts),
            sequences=len(self._lengths),
            tokens=sum(self._lengths.values()),
            original_bytes=sum(part.original_bytes for part in parts),
        )

    def extend(
        self, seqs: Iterable[int], counts: Iterable[int], *, decode: Iterable[bool] | None = None
    ) -> ShardedStep:
        """Reserve `counts` more slots for `seqs`, on all ranks or on none."""
        own: list[int] = []

        def check() -> dict[str, Any]:
            call = self._checked_step(seqs, counts, decode, writes=True)
            if max(call["lengths"], default=0) > LONGEST_SEQUENCE:
                raise ValueError(f"counts is {call['counts']}, which takes a sequence past {LONGEST_SEQUENCE} tokens")
            for seq, length in zip(call["seqs"], call["lengths"], strict=True):
                own.append(self._shards.held(seq, length) - self._local.length(seq))
            sequences = self._local.sequences
            sequences.extend(list(zip(map(sequences.find, call["seqs"]), own, strict=True)), check_only=True)
            return call

        call = self._ranks.checked(check)
        step = ShardedStep(self._local.extend(call["seqs"], own, decode=call["decode"]), **call)
        self._lengths.update(zip(step.seqs, step.lengths, strict=True))
        return step

    def view(self, seqs: Iterable[int], counts: Iterable[int], *, decode: Iterable[bool] | None = None) -> ShardedStep:
        call = self._checked_step(seqs, counts, decode, writes=False)
        return ShardedStep(self._local.view(call["seqs"], call["counts"], decode=call["decode"]), **call)

    def _checked_step(self, seqs: Any, counts: Any, decode: Any, writes: bool) -> dict[str, Any]:
        """The fields of a `ShardedStep`."""
        growth, flags = self._local.sequences.checked_step(seqs, counts, decode, writes)
        return {
            "seqs": [sequence.id for sequence, _ in growth],
            "lengths": [self._lengths[sequence.id] + count * writes for sequence, count in growth],
            "counts": [count for _, count in growth],
            "decode": flags,
        }

    def _here(self, value: Any) -> Any:
        """With `offload`, the rank's own cache is on the host."""
        return value if self.device == self._local.device else moved(value, HOST)

    def _check_step(self, layer: int, step: Any) -> int:
        """Return the step's number of tokens."""
        self._geometry.checked_layer(layer)
        if not isinstance(step, ShardedStep):
            raise TypeError(f"step is {step!r}, but must come from this cache's extend or view")
        step.local.require_fresh(self._local.sequences)
        return sum(step.counts)

    def _tokens(self, layer: int, k: Any, v: Any, count: int | None) -> tuple[torch.Tensor, torch.Tensor | None]:
        self._geometry.check_tokens(k, v, self.device, count)
        wants_grad = k.requires_grad or (v is not None and v.requires_grad)
        (self._wanting_grad.add if wants_grad else self._wanting_grad.discard)(layer)
        return self._here((k.detach(), None if v is None else v.detach()))

    def update(self, layer: int, step: ShardedStep, k: torch.Tensor, v: torch.Tensor | None = None) -> None:
        """Store this rank's share of a step's keys and values. Nothing is sent."""
        count = self._check_step(layer, step)
        step.local.require_writable()
        self._shards.update(layer, step, *self._tokens(layer, k, v, count))

    def overwrite(self, layer: int, seq: int, start: int, k: torch.Tensor, v: torch.Tensor | None = None) -> None:
        self._geometry.checked_layer(layer)
        (seq, length), (k, v) = self._find(seq), self._tokens(layer, k, v, None)
        start = checked_start(start, len(k), length)
        self._prepare_write(seq, start, start + len(k))
        self._shards.overwrite(layer, seq, start, k, v)

    def _prepare_write(self, seq: int, start: int, stop: int) -> None:
        """Make sure that every rank has room to copy shared blocks. If any must, steps go stale on all."""
        sequences, held = self._local.sequences, self._shards.held
        sequence = sequences.find(seq)
        self._ranks.agree({"seq": seq, "length": self._lengths[seq], "start": start, "stop": stop})
        if any(self._ranks.gather(lambda: sequences.unshare(sequence, held(seq, start), held(seq, stop), True))):
            sequences.note_change(sequence)

    def get(
        self, layer: int, seq: int, start: int = 0, stop: int | None = None, dtype: torch.dtype = torch.float32
    ) -> tuple[torch.Tensor, torch.Tensor]:
        seq, length = self._find(seq)
        start, stop = checked_range(start, stop, length)
        self._ranks.agree({"layer": self._geometry.checked_layer(layer), "seq": seq, "start": start, "stop": stop})
        own = self._shards.held(seq, start), self._shards.held(seq, stop)
        parts = self._ranks.gather(lambda: moved(self._local.get(layer, seq, *own, dtype=dtype), HOST))
        k, v = (self._shards.join_tokens(seq, start, stop, list(side)) for side in zip(*parts, strict=True))
        return k.to(self.device), v.to(self.device)

    def _queries(self, layer: int, step: Any, q: Any, options: Any) -> tuple[torch.Tensor, dict[str, Any]]:
        self._geometry.check_queries(q, self.device, self._check_step(layer, step))
        if not (step.local.writes or step.plans):  # `view` sends nothing, so its ranks have yet to be compared
            self._ranks.agree(step.call(layer, {}))
            step.plans["agreed"] = True
        q, options = self._here((q.detach(), options))
        check_options(options, step, q, self.num_kv_heads)
        return q, options

    def attend(
        self,
        layer: int,
        step: ShardedStep,
        q: torch.Tensor,
        *,
        return_lse: bool = False,
        **options: Unpack[AttendOptions],
    ) -> Any:
        """Return attention [tokens, heads, v_head_dim], and its LSE if asked, after one collective."""
        queries, checked = self._queries(layer, step, q, options)
        with torch.no_grad():
            out, lse = self._shards.attend(layer, step, queries, checked)
        if torch.is_grad_enabled() and (q.requires_grad or layer in self._wanting_grad):
            out, lse = (_NoBackward.apply(result, q, torch.zeros((), requires_grad=True)) for result in (out, lse))
        return (out, lse) if return_lse else out

    def select(self, layer: int, step: ShardedStep, q: torch.Tensor, **options: Unpack[AttendOptions]) -> torch.Tensor:
        retrieval_of(self._local, "select", options)
        return self._shards.select(layer, step, *self._queries(layer, step, q, options)).to(self.device)

    def recall(self, layer: int, step: ShardedStep, q: torch.Tensor, **options: Unpack[AttendOptions]) -> torch.Tensor:
        visible = options.get("visible")
        if visible is None and (self._local.sparse or options.get("sparse")):
            visible = self.select(layer, step, q, **options)
        plain: Any = {**options, "sink_logits": None, "sparse": False}
        dense, kept = (
            self._shards.attend(layer, step, *self._queries(layer, step, q, {**plain, "visible": keys}))[1]
            for keys in (None, visible)
        )
        return recall_of(dense, kept)

    def _by_heads(self, what: str) -> HeadShards:
        if not isinstance(self._shards, HeadShards):
            raise ValueError(f"{what} cannot be combined with shard='tokens'")
        return self._shards

    def observe(self, layer: int, step: ShardedStep, q: torch.Tensor, **options: Unpack[AttendOptions]) -> None:
        shards, (q, checked) = self._by_heads("observe"), self._queries(layer, step, q, options)
        self._ranks.agree(
            step.call(layer, checked),
            lambda: self._local.observe(layer, step.local, shards.own_heads(q, 1), **shards.own_options(checked)),
        )

    def importance(self, layer: int, seq: int) -> torch.Tensor:
        shards = self._by_heads("importance")
        return shards.join_heads(self._ranks.gather(lambda: self._local.importance(layer, seq).cpu()), 1).to(
            self.device
        )

    def set_importance(self, layer: int, seq: int, values: torch.Tensor) -> None:
        shards = self._by_heads("set_importance")
        values = checked_importance(values, self.length(seq), self.num_kv_heads, self.device)
        self._local.set_importance(layer, seq, self._here(shards.own_heads(values, 1)))

    def anchors(self, layer: int, seq: int) -> torch.Tensor:
        shards = self._by_heads("anchors")
        return shards.join_heads(self._ranks.gather(lambda: self._local.anchors(layer, seq).cpu()), 2).to(self.device)

    def set_anchors(self, layer: int, seq: int, values: torch.Tensor) -> None:
        shards, (seq, length) = self._by_heads("set_anchors"), self._find(seq)
        if (shape := checked_tensor("values", values, self.device).shape)[2:3] != (self.num_kv_heads,):
            raise ValueError(f"values has shape {list(shape)}, but must be [blocks, anchors, kv_heads, head_dim]")
        self._prepare_write(seq, 0, length)
        self._local.set_anchors(layer, seq, self._here(shards.own_heads(values, 2)))

    def save(self, path: FilePath, seq: int) -> None:
        """Have the group's first rank write the file that a `KVCache` would."""
        saving.save(self._shards, path, *self._find(seq))

    def load(self, path: FilePath) -> int:
        """Have every rank read its share of a file, whatever cache or number of ranks wrote it."""
        return self._adopt(*saving.load(self._shards, path), None)
