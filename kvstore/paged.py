"""The part of KVCache that stores tokens: sequences, steps, writing and reading back."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from . import _C, cuda
from .disk import DiskPool
from .errors import checked_bool, checked_int, checked_tensor
from .formats import FLOAT_DTYPES, KVDtype, Layout, parse_kv_dtype
from .ops import call
from .pool import Geometry, Pool, Storage
from .retrieval import Retrieval
from .sequences import Sequence, Sequences
from .sparse import Sparse
from .step import Row, Step, int_tensor

BLOCK_SIZES = (32, 64, 128, 256)
LARGEST_HEAD_DIM = 576


@dataclass(frozen=True)
class CacheStats:
    used_blocks: int
    free_blocks: int | None  # None without max_tokens
    block_bytes: int  # over all layers, with scales and summaries
    used_bytes: int
    sequences: int
    tokens: int  # the sum of the sequences' lengths


def _as_list(name: str, values: Any) -> list[Any]:
    if hasattr(values, "tolist"):  # a tensor or an array
        values = values.tolist()
    if not isinstance(values, Iterable):
        raise TypeError(f"{name} is {values!r}, but must be a list with an entry for each sequence")
    return list(values)


class PagedStore:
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
    ) -> None:
        self.num_layers = checked_int("num_layers", num_layers, 1, 2**16)
        self.num_kv_heads = checked_int("num_kv_heads", num_kv_heads, 1, 2**16)
        self.head_dim = checked_int("head_dim", head_dim, 1, LARGEST_HEAD_DIM)
        self.v_from_k = checked_bool("v_from_k", v_from_k)
        self.v_head_dim = checked_int(
            "v_head_dim", head_dim if v_head_dim is None else v_head_dim, 1, head_dim if v_from_k else LARGEST_HEAD_DIM
        )
        self.formats = parse_kv_dtype(kv_dtype)
        if v_from_k and self.formats[0] != self.formats[1]:
            raise ValueError(f"kv_dtype is {kv_dtype!r}, but v_from_k stores keys and values once, in one format")
        self.block_size = checked_int("block_size", block_size, -(2**63))
        if block_size not in BLOCK_SIZES:
            raise ValueError(f"block_size is {block_size}, but must be 32, 64, 128 or 256")
        self.max_tokens = None if max_tokens is None else checked_int("max_tokens", max_tokens, 1, 2**35)
        self.window = None if window is None else checked_int("window", window, 1)
        self.sink_tokens = checked_int("sink_tokens", sink_tokens, 0)
        if sparse is not None and not isinstance(sparse, Sparse):
            raise TypeError(f"sparse is {sparse!r}, but must be None or a kvstore.Sparse")
        self.sparse = sparse
        self.device = _checked_device(device)

        layouts = [Layout.of(self.formats[0], self.head_dim, keys=True)]
        if not v_from_k:
            layouts.append(Layout.of(self.formats[1], self.v_head_dim, keys=False))
        summary_bytes = (
            _C.summary_bytes(sparse._selector, sparse.anchors, self.head_dim, self.block_size) if sparse else 0
        )
        max_blocks = None if self.max_tokens is None else -(-self.max_tokens // self.block_size)
        geometry = Geometry(self.num_layers, self.num_kv_heads, self.block_size, layouts, summary_bytes, max_blocks)
        if self.device.type != "cpu":
            self._pool: Pool = cuda.DevicePool(geometry, self.device)
        else:
            self._pool = Pool(geometry) if offload in (None, "cpu") else DiskPool(geometry, _checked_directory(offload))
        self._sequences = Sequences(self._pool, max_blocks, self.window, self.sink_tokens)
        self._retrieval = (
            Retrieval(sparse, self.num_kv_heads, self.block_size, self.formats[0], self.device) if sparse else None
        )
        self._holds_first_key = True
        # Whether a layer's newest keys or values require a gradient, which attention must then refuse to give.
        self._wants_grad = [False] * self.num_layers

    def new_sequence(self) -> int:
        """Return the id of a new, empty sequence. Ids are never reused."""
        return self._sequences.create().id

    def length(self, seq: int) -> int:
        return self._sequences.find(seq).length

    def fork(self, seq: int, length: int | None = None) -> int:
        """Return a new sequence that shares the first `length` of `seq`'s tokens until either is written."""
        parent = self._sequences.find(seq)
        child = self._sequences.fork(parent, parent.length if length is None else length)
        self._hand_on_history(parent, child)
        return child.id

    def truncate(self, seq: int, length: int) -> None:
        sequence = self._sequences.find(seq)
        self._sequences.truncate(sequence, length)
        self._hand_on_history(sequence, sequence)

    def free(self, seq: int) -> None:
        sequence = self._sequences.find(seq)
        self._sequences.free(sequence)
        if self._retrieval:
            self._retrieval.histories.pop(sequence.id, None)

    def _hand_on_history(self, source: Sequence, target: Sequence) -> None:
        if self._retrieval and source.id in self._retrieval.histories:
            self._retrieval.histories[target.id] = self._retrieval.histories[source.id].prefix(target.length)

    def stats(self) -> CacheStats:
        sequences, used = self._sequences, self._sequences.allocator.used
        return CacheStats(
            used_blocks=used,
            free_blocks=None if sequences.max_blocks is None else sequences.max_blocks - used,
            block_bytes=self._pool.block_bytes,
            used_bytes=used * self._pool.block_bytes,
            sequences=len(sequences.live),
            tokens=sum(sequence.length for sequence in sequences.live.values()),
        )

    def storage(self, layer: int) -> Storage:
        """Return the tensors that the operators take. Ask again after `extend`, as a pool without a cap grows."""
        return self._pool.storage[checked_int("layer", layer, 0, self.num_layers - 1, IndexError)]

    def extend(
        self,
        seqs: Iterable[int],
        counts: Iterable[int],
        *,
        decode: Iterable[bool] | None = None,
        out: Step | None = None,
    ) -> Step:
        """Reserve `counts` more slots for `seqs` in every layer, all or nothing. `out` is a static step to refill."""
        requests = self._requests(seqs, counts, decode)
        if len({sequence.id for sequence, _, _ in requests}) < len(requests):
            raise ValueError(f"seqs is {[request[0].id for request in requests]}, but must not repeat a sequence")
        shape = None if out is None else self._static_shape(out, requests)
        self._sequences.extend([(sequence, count) for sequence, count, _ in requests])
        step = self._step(requests, writes=True, shape=shape)
        if out is None:
            return step
        out._refill(step)
        return out

    def view(self, seqs: Iterable[int], counts: Iterable[int], *, decode: Iterable[bool] | None = None) -> Step:
        """Return a step of `counts` queries at the end of what `seqs` hold. It adds nothing."""
        return self._step(self._requests(seqs, counts, decode), writes=False)

    def static_step(self, batch: int, tokens: int, max_length: int) -> Step:
        """Return a step whose tensors keep their shapes and addresses when `extend(..., out=step)` refills it."""
        if self.max_tokens is None:
            raise ValueError("static_step needs a cache with max_tokens, so that the pool keeps its shape")
        columns = self._sequences.blocks_for(checked_int("max_length", max_length, 1))
        with torch.inference_mode(False):
            return self._step([], True, (checked_int("batch", batch, 1), checked_int("tokens", tokens, 1), columns))

    def _requests(self, seqs: Any, counts: Any, decode: Any) -> list[tuple[Sequence, int, bool]]:
        sequences = [self._sequences.find(seq) for seq in _as_list("seqs", seqs)]
        counts = [checked_int("an entry of counts", count, 0) for count in _as_list("counts", counts)]
        checked_int("the sum of counts", sum(counts), 0)
        flags = [count == 1 for count in counts] if decode is None else _as_list("decode", decode)
        for name, values in (("counts", counts), ("decode", flags)):
            if len(values) != len(sequences):
                raise ValueError(f"{name} has {len(values)} entries, but seqs has {len(sequences)}")
        return list(zip(sequences, counts, [checked_bool("an entry of decode", flag) for flag in flags], strict=True))

    def _static_shape(self, step: Any, requests: list[tuple[Sequence, int, bool]]) -> tuple[int, int, int]:
        if not isinstance(step, Step) or not step._static or step._owner is not self._sequences:
            raise ValueError("out must be a step that this cache's static_step made")
        batch, columns = step.block_table.shape
        longest = max((sequence.length + count for sequence, count, _ in requests), default=0)
        for name, needed, room in (
            ("batch", len(requests), batch),
            ("tokens", sum(count for _, count, _ in requests), step._tokens),
            ("max_length", longest, columns * self.block_size),
        ):
            if needed > room:
                raise ValueError(f"this step needs {name} = {needed}, but out has room for {room}")
        return batch, step._tokens, columns

    def _step(
        self, requests: list[tuple[Sequence, int, bool]], writes: bool, shape: tuple[int, int, int] | None = None
    ) -> Step:
        rows = [Row(sequence, sequence.version, sequence.length, count, flag) for sequence, count, flag in requests]
        step = Step(self._sequences, rows, self.device, writes, shape)
        if self._retrieval:
            step._sparse = self._retrieval.sparse_rows(step, self._retrieval.sparse)
            self._pool.expect_reads(step._sparse is not None, self._retrieval.sparse.dense_layers)
        return step

    def _check_step(self, step: Step, name: str, tokens: Any) -> None:
        """`tokens` is the step's keys or queries."""
        if not isinstance(step, Step):
            raise TypeError(f"step is {step!r}, but must come from extend or view")
        checked_tensor(name, tokens, self.device)
        if torch.compiler.is_compiling():
            return
        step._require_fresh(self._sequences)
        if tokens.dim() != 3 or tokens.shape[0] != step._tokens:
            raise ValueError(
                f"{name} has shape {list(tokens.shape)}, but must be [tokens = {step._tokens}, heads, head size]"
            )

    def _check_tokens(self, k: Any, v: Any) -> None:
        if self.v_from_k and v is not None:
            raise ValueError("v must be None, as v_from_k takes the values from the keys")
        for name, tokens, channels in [("k", k, self.head_dim), ("v", v, self.v_head_dim)][: 2 - self.v_from_k]:
            shape = checked_tensor(name, tokens, self.device).shape
            if len(shape) != 3 or shape[0] != k.shape[0] or shape[1] != self.num_kv_heads or shape[2] != channels:
                raise ValueError(
                    f"{name} has shape {list(shape)}, but must be [tokens, kv_heads = {self.num_kv_heads}, "
                    f"head size = {channels}], with as many tokens in k as in v"
                )
            if tokens.dtype not in FLOAT_DTYPES.values():
                raise TypeError(f"{name} is {tokens.dtype}, but must be float32, float16 or bfloat16")

    def update(self, layer: int, step: Step, k: torch.Tensor, v: torch.Tensor | None = None) -> None:
        """Store a step's keys [tokens, kv_heads, head_dim] and values [tokens, kv_heads, v_head_dim]."""
        storage = self.storage(layer)
        self._check_step(step, "k", k)
        self._check_tokens(k, v)
        if not step._writes:
            raise ValueError("step came from view, which reserves no slots; use extend, or overwrite")
        self._write(layer, storage, step, k, v, None)

    def overwrite(self, layer: int, seq: int, start: int, k: torch.Tensor, v: torch.Tensor | None = None) -> None:
        """Replace the stored tokens from `start` on. Forks keep their own."""
        self.storage(layer)
        sequence = self._sequences.find(seq)
        self._check_tokens(k, v)
        start = checked_int("start", start, 0, sequence.length, IndexError)
        if start + len(k) > sequence.length:
            raise IndexError(f"start is {start} and k has {len(k)} tokens, but the sequence has {sequence.length}")
        self._sequences.unshare(sequence, start, start + len(k))
        step = Step(self._sequences, [Row(sequence, 0, sequence.length, len(k), False)], self.device, writes=True)
        self._write(layer, self.storage(layer), step, k, v, int_tensor([start], self.device))
        if self._retrieval and sequence.id in self._retrieval.histories and len(k):
            self._retrieval.histories[sequence.id].note_overwrite(layer, start)

    def _write(
        self,
        layer: int,
        storage: Storage,
        step: Step,
        k: torch.Tensor,
        v: torch.Tensor | None,
        starts: torch.Tensor | None,
    ) -> None:
        wants_grad = k.requires_grad or (v is not None and v.requires_grad)
        if wants_grad != self._wants_grad[layer]:
            self._wants_grad[layer] = wants_grad
        if wants_grad:
            k, v = k.detach(), None if v is None else v.detach()
        more: dict[str, Any] = {}
        if self.sparse is not None:
            more.update(summaries=storage.summaries, selector=self.sparse._selector, anchors=self.sparse.anchors)
        if self.window is not None:
            more.update(released_blocks=step.released_blocks, sink_blocks=self._sequences.sink_blocks)
        if starts is not None or not self._holds_first_key:
            more.update(starts=starts, holds_first_key=self._holds_first_key)
        call(
            torch.ops.kvstore.update.default,
            storage.k_pool,
            storage.v_pool,
            k,
            v,
            step.block_table,
            step.cache_seqlens,
            step.cu_seqlens_q,
            *self.formats,
            **more,
        )

    def get(
        self, layer: int, seq: int, start: int = 0, stop: int | None = None, dtype: torch.dtype = torch.float32
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the stored keys and values from `start` to `stop`, each [tokens, kv_heads, head size]."""
        storage = self.storage(layer)
        sequence = self._sequences.find(seq)
        stop = sequence.length if stop is None else checked_int("stop", stop, 0, sequence.length, IndexError)
        start = checked_int("start", start, 0, stop, IndexError)
        if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
            raise TypeError(f"dtype is {dtype!r}, but must be a torch float type")
        self._sequences.require_kept(sequence, start, stop)
        step = self.view([sequence.id], [0])
        k, v = call(
            torch.ops.kvstore.get.default,
            storage.k_pool,
            storage.v_pool,
            step.block_table,
            step.cache_seqlens,
            0,
            start,
            stop,
            *self.formats,
            self.head_dim,
            self.v_head_dim,
            step.released_blocks,
            self._sequences.sink_blocks,
        )
        return k.to(dtype), (k[..., : self.v_head_dim].clone() if self.v_from_k else v).to(dtype)


def _checked_directory(offload: Any) -> Path:
    if not isinstance(offload, (str, os.PathLike)):
        raise TypeError(f"offload is {offload!r}, but must be None, 'cpu' or the path of a directory")
    if not os.path.isdir(offload):
        raise ValueError(f"offload is {offload!r}, but must be None, 'cpu' or a directory that exists")
    return Path(offload).absolute()


def _checked_device(device: Any) -> torch.device:
    try:
        found = torch.device(device)
    except RuntimeError as error:
        raise ValueError(f"device is {device!r}, which torch does not know") from error
    if found.type == "cuda":
        return cuda.usable_device(found)
    if found.type != "cpu":
        raise ValueError(f"device is {device!r}, but kvstore has kernels only for 'cpu' and 'cuda'")
    return torch.device("cpu")
