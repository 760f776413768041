"""KVCache: attention, dense and sparse, over the stored tokens."""

from collections.abc import Mapping
from typing import Any, Literal, overload

import torch
from torch.nn.functional import pad
from typing_extensions import Unpack

from . import saved_sequence
from .files import FilePath, read_file, write_file
from .history import Importance
from .ops import call
from .options import AttendOptions, as_float32, operator_arguments, scoring_arguments
from .paged import PagedStore
from .retrieval import Request, Retrieval
from .sparse import Sparse
from .step import SparseRows, Step

# Added to queries so that a backward pass reaches attention, and raises, when only keys or values want a gradient.
with torch.inference_mode(False):
    _GRADIENT_PROBE = torch.zeros((), requires_grad=True, device="cpu")


class KVCache(PagedStore):
    """A paged KV cache for layers of one shape, retention and device. One thread uses it at a time."""

    def __new__(cls, *args: Any, **options: Any) -> "KVCache":
        if cls is KVCache and options.get("offload") is not None and str(options.get("device", "cpu")) != "cpu":
            from .offload import OffloadedKVCache  # a subclass, so that other caches pay nothing for it

            return super().__new__(OffloadedKVCache)
        return super().__new__(cls)

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise TypeError("a KVCache cannot be copied or pickled: use fork(), or save() and load()")

    @overload
    def attend(
        self,
        layer: int,
        step: Step,
        q: torch.Tensor,
        *,
        return_lse: Literal[False] = False,
        **options: Unpack[AttendOptions],
    ) -> torch.Tensor: ...

    @overload
    def attend(
        self, layer: int, step: Step, q: torch.Tensor, *, return_lse: Literal[True], **options: Unpack[AttendOptions]
    ) -> tuple[torch.Tensor, torch.Tensor]: ...

    def attend(
        self, layer: int, step: Step, q: torch.Tensor, *, return_lse: bool = False, **options: Unpack[AttendOptions]
    ) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
        """Return attention [tokens, heads, v_head_dim] for queries [tokens, heads, head_dim], and its LSE if asked."""
        arguments = self._arguments(layer, step, q, options)
        sparse, rows = self._sparsity(step, options)
        if self._retrieval and sparse and rows:
            chosen = None
            if layer >= sparse.dense_layers:
                chosen = self._retrieval.choose(self._request(layer, step, q, sparse, arguments), rows, remember=True)
                arguments.update(visible=chosen, use_visible=rows.sequences)
                self._pool.prefetch(layer, step, chosen)
            self._retrieval.count(rows, chosen)
        if self._wants_grad[layer] and not q.requires_grad:
            q = q + _GRADIENT_PROBE
        out, lse = self._attend(layer, step, q, arguments)
        return (out, lse) if return_lse else out

    def select(self, layer: int, step: Step, q: torch.Tensor, **options: Unpack[AttendOptions]) -> torch.Tensor:
        """Return the keys that `attend` would read: int32 [tokens, lists, n], ascending and padded with -1."""
        retrieval = self._require_retrieval("select")
        arguments = self._arguments(layer, step, q, options)
        if "visible" in arguments:
            raise ValueError("visible cannot be given to select, which chooses the keys itself")
        sparse, rows = self._sparsity(step, options)
        request = self._request(layer, step, q, sparse or retrieval.sparse, arguments)
        if not (sparse and rows) or layer < sparse.dense_layers:
            return retrieval.visible_keys(request, None)
        chosen = retrieval.choose(request, rows, remember=False)
        if rows.tokens.all():
            return chosen
        others = retrieval.visible_keys(request, 1 - rows.tokens)
        width = max(chosen.shape[2], others.shape[2])
        return torch.maximum(*(pad(keys, (0, width - keys.shape[2]), value=-1) for keys in (chosen, others)))

    def recall(self, layer: int, step: Step, q: torch.Tensor, **options: Unpack[AttendOptions]) -> torch.Tensor:
        """Return the share of dense attention's mass on the selected or `visible` keys, float32 [tokens, heads]."""
        arguments = self._arguments(layer, step, q, options)
        sparse, rows = self._sparsity(step, options)
        arguments.pop("sink_logits", None)  # it is no key's mass
        dense = self._attend(layer, step, q.detach(), {**arguments, "visible": None})[1]
        if self._retrieval and sparse and rows and layer >= sparse.dense_layers:
            chosen = self._retrieval.choose(self._request(layer, step, q, sparse, arguments), rows, remember=False)
            arguments.update(visible=chosen, use_visible=rows.sequences)
        kept = self._attend(layer, step, q.detach(), arguments)[1] if "visible" in arguments else dense
        return torch.where(dense.isneginf(), 1.0, (kept - dense).exp().clamp(max=1.0))

    def observe(self, layer: int, step: Step, q: torch.Tensor, **options: Unpack[AttendOptions]) -> None:
        """Add these queries' dense attention weights to each key's importance."""
        retrieval = self._require_retrieval("observe")
        arguments = self._arguments(layer, step, q, options)
        if "visible" in arguments:
            raise ValueError("visible cannot be given to observe, which weighs every key")
        with torch.no_grad():
            lse = self._attend(layer, step, q, arguments)[1]
            mass = lse.new_empty(len(step.cache_seqlens), q.shape[1], step._longest)
            call(
                torch.ops.kvstore._mass.default,
                mass,
                q,
                self.storage(layer).k_pool,
                lse,
                step.block_table,
                step.cache_seqlens,
                step.cu_seqlens_q,
                self.formats[0],
                precise=arguments.get("precise", False),
                **scoring_arguments(arguments),
            )
        totals: dict[int, torch.Tensor] = {}
        for row, added in zip(step._rows, mass, strict=False):
            seq = row.sequence.id
            before = totals[seq] if seq in totals else self._importance(layer, seq, q.shape[1])
            if before.shape[1] != q.shape[1]:
                raise ValueError(f"q has {q.shape[1]} heads, but sequence {seq} has importance for {before.shape[1]}")
            totals[seq] = before + added[:, : row.length].T
        for seq, total in totals.items():
            retrieval.histories[seq].importance[layer] = Importance.of(total, self.num_kv_heads)

    def importance(self, layer: int, seq: int) -> torch.Tensor:
        """Return each key's importance, float32 [length, heads]. Before any is known, zeros for each KV head."""
        return self._importance(layer, seq, self.num_kv_heads)

    def set_importance(self, layer: int, seq: int, values: torch.Tensor) -> None:
        """Replace each key's importance by `values` [length, heads]."""
        retrieval = self._require_retrieval("set_importance")
        self.storage(layer)
        sequence = self._sequences.find(seq)
        values = as_float32("values", values, self.device).detach().clone()
        if (
            values.dim() != 2
            or len(values) != sequence.length
            or values.shape[1] % self.num_kv_heads
            or not values.shape[1]
        ):
            raise ValueError(
                f"values has shape {list(values.shape)}, but must be [length = {sequence.length}, "
                f"a multiple of kv_heads = {self.num_kv_heads}]"
            )
        if not values.isfinite().all():
            raise ValueError("values holds NaN or infinity, but importance must be finite")
        retrieval.histories[sequence.id].importance[layer] = Importance.of(values, self.num_kv_heads)

    def anchors(self, layer: int, seq: int) -> torch.Tensor:
        """Return what a block selector scores, float32 [blocks, anchors, kv_heads, head_dim]."""
        retrieval = self._require_retrieval("anchors")
        storage, sequence = self.storage(layer), self._sequences.find(seq)
        if retrieval.sparse._selector == "sketch":
            raise ValueError(
                f"selector is {retrieval.sparse.selector!r}, which keeps sketches of tokens and no anchors"
            )
        self._sequences.require_kept(sequence, 0, sequence.length)
        step = self.view([sequence.id], [0])
        return call(
            torch.ops.kvstore._anchors.default,
            storage.k_pool,
            storage.summaries,
            step.block_table[:, : len(sequence.blocks)],
            step.cache_seqlens,
            retrieval.sparse._selector,
            retrieval.sparse.anchors,
            self.formats[0],
            self.head_dim,
            retrieval.importance(layer, [sequence.id]),
        )

    def set_anchors(self, layer: int, seq: int, values: torch.Tensor) -> None:
        """Replace the anchors by `values`, shaped as `anchors` returns them, until a block is next written."""
        shape = self.anchors(layer, seq).shape
        if as_float32("values", values, self.device).shape != shape:
            raise ValueError(f"values has shape {list(values.shape)}, but the anchors have {list(shape)}")
        sequence = self._sequences.find(seq)
        if not sequence.length:
            return
        self._sequences.unshare(sequence, 0, sequence.length)
        counts, anchors = self._pool.anchor_views(layer, self.head_dim)
        blocks = torch.tensor(sequence.blocks, device=self.device)
        firsts = torch.arange(0, sequence.length, self.block_size, device=self.device)
        counts[blocks] = (sequence.length - firsts).clamp(max=self.block_size).int()[:, None]
        anchors[blocks] = values.detach().to(anchors).transpose(1, 2)
        self._require_retrieval("set_anchors").histories[sequence.id].anchored_layers |= {layer}

    def save(self, path: FilePath, seq: int) -> None:
        """Write a sequence to a file. If this fails or is killed, the previous file stays whole."""
        write_file(path, self.export_sequence(seq), {})

    def load(self, path: FilePath) -> int:
        """Return a new sequence with a file's tokens. Block size, device, `sparse` and `offload` may have changed."""
        tensors, metadata = read_file(path)
        if metadata:
            raise ValueError(f"{path} was not written by KVCache.save: it holds {', '.join(metadata)}")
        return self.import_sequence(tensors)

    def export_sequence(self, seq: int) -> dict[str, torch.Tensor]:
        """Return a copy of what `save` writes, as named tensors on the host."""
        return saved_sequence.export_sequence(self, seq)

    def import_sequence(self, tensors: Mapping[str, torch.Tensor]) -> int:
        """Return a new sequence from what `export_sequence` gave. All or nothing."""
        return saved_sequence.import_sequence(self, tensors)

    def read_counts(self) -> tuple[int, int]:
        """Return how many keys sparse queries have read in all layers, and how many dense attention would have."""
        if self._retrieval is None:
            return 0, 0
        return round(self._retrieval.read_keys.item()), round(self._retrieval.dense_keys.item())

    def _require_retrieval(self, what: str) -> Retrieval:
        if self._retrieval is None:
            raise ValueError(f"{what} needs a cache that was made with sparse=kvstore.Sparse(...)")
        return self._retrieval

    def _importance(self, layer: int, seq: int, default_heads: int) -> torch.Tensor:
        retrieval = self._require_retrieval("importance")
        self.storage(layer)
        sequence = self._sequences.find(seq)
        known = retrieval.histories[sequence.id].importance.get(layer)
        if known is None:
            return torch.zeros(sequence.length, default_heads, dtype=torch.float32, device=self.device)
        return pad(known.by_head, (0, 0, 0, sequence.length - len(known.by_head)))

    def _arguments(self, layer: int, step: Step, q: torch.Tensor, options: Mapping[str, Any]) -> dict[str, Any]:
        """Check a call, and return the attend operator's keyword arguments for it."""
        self.storage(layer)
        self._check_step(step, "q", q)
        if q.shape[-1] != self.head_dim:
            raise ValueError(f"q has shape {list(q.shape)}, but the cache's head_dim is {self.head_dim}")
        arguments = operator_arguments(options, self.device) if options else {}
        if self.window is not None:
            arguments.setdefault("window", self.window)
            arguments.update(released_blocks=step.released_blocks, sink_blocks=self._sequences.sink_blocks)
            if self._sequences.has_holes and not torch.compiler.is_compiling():
                saved_sequence.require_no_hole(self, step, arguments)
        if self.sink_tokens:
            arguments.setdefault("sink_tokens", self.sink_tokens)
        return arguments

    def _sparsity(self, step: Step, options: Mapping[str, Any]) -> tuple[Sparse | None, SparseRows | None]:
        """Return the settings that apply to a call, and its sparse queries."""
        override = options.get("sparse")
        if self._retrieval is None and (override is None or override is False):
            return None, None
        retrieval = self._require_retrieval("sparse")
        sparse = retrieval.settings(override)
        if sparse is None or options.get("visible") is not None:
            return None, None
        if options.get("rope") is not None:
            raise ValueError(
                "rope cannot be combined with retrieval, which would score unrotated keys; pass sparse=False"
            )
        return sparse, step._sparse if override is None else retrieval.sparse_rows(step, sparse)

    def _request(self, layer: int, step: Step, q: torch.Tensor, sparse: Sparse, arguments: dict[str, Any]) -> Request:
        return Request(layer, step, q, self._pool.storage[layer], sparse, scoring_arguments(arguments))

    def _attend(
        self, layer: int, step: Step, q: torch.Tensor, arguments: dict[str, Any]
    ) -> tuple[torch.Tensor, torch.Tensor]:
        storage = self._pool.storage[layer]
        return call(
            torch.ops.kvstore.attend.default,
            q,
            storage.k_pool,
            storage.v_pool,
            step.block_table,
            step.cache_seqlens,
            step.cu_seqlens_q,
            *self.formats,
            self.v_head_dim,
            **arguments,
        )
