"""KVCache: checks each call, and hands it to the blocks, to retrieval or to the files."""

import os
import weakref
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, overload

import torch
from typing_extensions import Unpack

from .blocks.copies import CopiedSequences, sequences_on
from .blocks.geometry import Geometry, dtype_of
from .blocks.pool import Storage
from .blocks.sequences import Growth
from .blocks.step import Freshness, Span, Step, StepShape, state_of
from .errors import checked_bool, checked_int, checked_range, checked_start
from .files.container import FilePath
from .files.sequence import export_sequence, import_sequence, read_sequence_file, write_sequence_file
from .gpu import mixed, pinned, prompts
from .native import backends
from .native.formats import KVDtype
from .options import AttendOptions, as_float32, moved, operator_arguments
from .placement import make_pool
from .retrieval import importance
from .retrieval.selection import Queries, Retrieval, recall_of
from .retrieval.settings import Sparse, selector_of, share_of
from .retrieval.state import Importance


@dataclass(frozen=True)
class CacheStats:
    used_blocks: int
    free_blocks: int | None  # None without max_tokens
    block_bytes: int  # over all layers, with scales and summaries
    used_bytes: int  # with the exact copies
    sequences: int
    tokens: int  # the sum of the sequences' lengths
    original_bytes: int = 0  # under `refine`, wherever they lie. The other fields leave them out.


class KVCache:
    """A paged KV cache for layers of one shape, retention and device. One thread uses it at a time.

    With `offload` and a GPU, `device`, the steps and the storage are the host's, and each call's tensors cross over.
    With `sparse` or `refine` too, `offload="cpu"` leaves them the GPU's.
    """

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
        exact_tokens: int = 0,
        refine: bool | float = False,
    ) -> None:
        shape = Geometry.checked(num_layers, num_kv_heads, head_dim, v_head_dim, v_from_k, kv_dtype, block_size)
        shape = shape.with_exact_tokens(exact_tokens).with_refine(refine)
        if sparse is not None and not isinstance(sparse, Sparse):
            raise TypeError(f"sparse is {sparse!r}, but must be None or a kvstore.Sparse")
        if shape.refine:
            require_no_budget(sparse)
        self.max_tokens = None if max_tokens is None else checked_int("max_tokens", max_tokens, 1, 2**35)
        self.window = None if window is None else checked_int("window", window, 1)
        self.sink_tokens = checked_int("sink_tokens", sink_tokens, 0)
        max_blocks = self.max_tokens and -(-self.max_tokens // shape.block_size)
        shape = replace(shape, selector=selector_of(sparse), anchors=sparse.anchors) if sparse else shape
        self.pool = make_pool(shape, device, offload, sparse, max_blocks)
        self.geometry = shape = self.pool.geometry
        self.num_layers, self.num_kv_heads, self.block_size = shape.num_layers, shape.num_kv_heads, shape.block_size
        self.head_dim, self.v_head_dim, self.v_from_k = shape.head_dim, shape.v_head_dim, shape.v_from_k
        self.formats, self.sparse = shape.formats, sparse
        self.exact_tokens, self.refine = shape.exact_tokens, shape.refine
        self.device = self.pool.device
        self._caller_device = self.device if offload is None else backends.torch_device(device)
        self._moves_inputs = offload is not None and self._caller_device.type != "cpu"
        self.pool.reserve(max_blocks or 0, exactly=True)
        self.sequences = sequences_on(self.pool, max_blocks, self.window, self.sink_tokens)
        self.retrieval = Retrieval(sparse, self.pool, self._caller_device.type != "cpu") if sparse else None

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise TypeError("a KVCache cannot be copied or pickled: use fork(), or save() and load()")

    def new_sequence(self) -> int:
        """Return the id of a new, empty sequence. Ids are never reused."""
        return self.sequences.create().id

    def length(self, seq: int) -> int:
        return self.sequences.find(seq).length

    def fork(self, seq: int, length: int | None = None) -> int:
        """Return a new sequence that shares the first `length` of `seq`'s tokens until either is written."""
        parent = self.sequences.find(seq)
        return self.sequences.fork(parent, parent.length if length is None else length).id

    def truncate(self, seq: int, length: int) -> None:
        self.sequences.truncate(self.sequences.find(seq), length)

    def free(self, seq: int) -> None:
        self.sequences.free(self.sequences.find(seq))

    def stats(self) -> CacheStats:
        sequences, used = self.sequences, self.sequences.used
        return CacheStats(
            used_blocks=used,
            free_blocks=None if sequences.max_blocks is None else sequences.max_blocks - used,
            block_bytes=self.pool.own_block_bytes,
            used_bytes=sequences.used_bytes,
            sequences=len(sequences.live),
            tokens=sum(sequence.length for sequence in sequences.live.values()),
            original_bytes=sequences.original_bytes,
        )

    def storage(self, layer: int, *, exact: bool = False) -> Storage:
        """Return the tensors that the operators take, or those of the `exact` copies or the originals.

        Ask again after `extend`, as a pool without a cap grows.
        """
        if (pool := self.pool.copies if exact else self.pool) is None:
            raise ValueError("exact=True needs a quantized cache that was made with exact_tokens or refine")
        if exact:  # the caller may write them
            self.pool.fit_copies(self.pool.copy_dtype)
        if not pool.storage:
            pool.reserve(1)
        return pool.lend(self.geometry.checked_layer(layer))

    def extend(
        self,
        seqs: Iterable[int],
        counts: Iterable[int],
        *,
        decode: Iterable[bool] | None = None,
        out: Step | None = None,
    ) -> Step:
        """Reserve `counts` more slots for `seqs` in every layer, all or nothing. `out` is a static step to refill."""
        growth, flags = self.sequences.checked_step(seqs, counts, decode, writes=True)
        if out is not None:
            self._require_fit(out, growth)
            self._require_same_copies(out, growth)
        if out is None and pinned.extend_uncopied(self.sequences, growth):
            step = self._plan(growth, flags, True)
            step.writes_copies = False
            return step.send(self.device)
        self.sequences.extend(growth)
        if out is None:
            return self._plan(growth, flags, True).send(self.device)
        out.layer_choice = None
        vars(out).update(vars(self._plan(growth, flags, True, out.shape).send(self.device, out.staging)))
        return out

    def view(self, seqs: Iterable[int], counts: Iterable[int], *, decode: Iterable[bool] | None = None) -> Step:
        """Return a step of `counts` queries at the end of what `seqs` hold. It adds nothing."""
        return self._plan(*self.sequences.checked_step(seqs, counts, decode, writes=False), False).send(self.device)

    def static_step(self, batch: int, tokens: int, max_length: int) -> Step:
        """Return a step whose tensors keep their shapes and addresses when `extend(..., out=step)` refills it."""
        if self.max_tokens is None:
            raise ValueError("static_step needs a cache with max_tokens, so that the pool keeps its shape")
        columns = self.sequences.blocks_for(checked_int("max_length", max_length, 1))
        shape = StepShape(checked_int("batch", batch, 1), checked_int("tokens", tokens, 1), columns)
        if isinstance(self.sequences, CopiedSequences):
            self.sequences.reserve_copies(shape)
        return self._plan([], [], True, shape).send(self.device)

    def _plan(self, growth: Growth, decode: list[bool], writes: bool, static: StepShape | None = None) -> Step:
        self.pool.reserve(1)
        spans = [Span.at_end(sequence, count, flag) for (sequence, count), flag in zip(growth, decode, strict=True)]
        step = Step(self.sequences, spans, writes, static)
        step.freshness = Freshness()
        for sequence, _ in growth:
            sequence.watchers = (*(each for each in sequence.watchers if each()), weakref.ref(step.freshness))
        step.static, step.copy_blocks = static is not None, self.pool.copies.blocks if self.pool.copies else 0
        return self.retrieval.plan(step, self.retrieval.sparse) if self.retrieval else step

    def _require_fit(self, step: Any, growth: Growth) -> None:
        if not isinstance(step, Step) or not step.static or step.owner is not self.sequences:
            raise ValueError("out must be a step that this cache's static_step made")
        longest = max((sequence.length + count for sequence, count in growth), default=0)
        for name, needed, room in (
            ("batch", len(growth), step.shape.batch),
            ("tokens", sum(count for _, count in growth), step.shape.tokens),
            ("max_length", longest, step.shape.columns * self.block_size),
        ):
            if needed > room:
                raise ValueError(f"this step needs {name} = {needed}, but out has room for {room}")

    def _require_same_copies(self, step: Step, growth: Growth) -> None:
        """A CUDA graph that was recorded with a static step holds the addresses of the copies, which have no cap."""
        if self.pool.copies and self.device.type != "cpu":
            self.sequences.extend(growth, check_only=True)
            if self.pool.copies.blocks != step.copy_blocks:
                raise ValueError("the pool of exact copies has grown: make a new static_step, and record again")

    def _inward(self, value: Any) -> Any:
        return moved(value, self.device) if self._moves_inputs else value

    def _outward(self, value: Any) -> Any:
        return value if self._caller_device == self.device else moved(value, self._caller_device)

    def _tokens_of(self, step: Step) -> int | None:
        """Check a step, and return its number of tokens. Compiled code cannot depend on that number."""
        if not isinstance(step, Step):
            raise TypeError(f"step is {step!r}, but must come from extend or view")
        if torch.compiler.is_compiling():
            if step.freshness.is_stale or step.owner is not self.sequences:
                raise ValueError("step is stale, or another cache's: make a new one with extend or view")
            return None
        step.require_fresh(self.sequences)
        return step.shape.tokens

    def update(self, layer: int, step: Step, k: torch.Tensor, v: torch.Tensor | None = None) -> None:
        """Store a step's keys [tokens, kv_heads, head_dim] and values [tokens, kv_heads, v_head_dim]."""
        layer, (k, v) = self.geometry.checked_layer(layer), self._inward((k, v))
        self.geometry.check_tokens(k, v, self.device, self._tokens_of(step))
        step.require_writable()
        self.pool.fit_copies(dtype_of(k, v))
        self.pool.write(layer, step, k, v)

    def overwrite(self, layer: int, seq: int, start: int, k: torch.Tensor, v: torch.Tensor | None = None) -> None:
        """Replace the stored tokens from `start` on. Forks keep their own."""
        layer, sequence, (k, v) = self.geometry.checked_layer(layer), self.sequences.find(seq), self._inward((k, v))
        self.geometry.check_tokens(k, v, self.device, None)
        start = checked_start(start, len(k), sequence.length)
        self.pool.reserve(1)
        self.pool.fit_copies(dtype_of(k, v))
        self.sequences.overwrite(layer, sequence, start, k, v)
        if sequence.retrieval and len(k):
            sequence.retrieval.note_overwrite(layer, start)

    def get(
        self,
        layer: int,
        seq: int,
        start: int = 0,
        stop: int | None = None,
        dtype: torch.dtype = torch.float32,
        *,
        originals: bool = False,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the stored keys and values from `start` to `stop`, each [tokens, kv_heads, head size]."""
        if (pool := self.pool.originals if checked_bool("originals", originals) else self.pool) is None:
            raise ValueError("originals=True needs a cache that was made with refine")
        layer, sequence = self.geometry.checked_layer(layer), self.sequences.find(seq)
        start, stop = checked_range(start, stop, sequence.length)
        if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
            raise TypeError(f"dtype is {dtype!r}, but must be a torch float type")
        self.sequences.require_kept(sequence, start, stop)
        return self._outward(tuple(x.to(dtype) for x in pool.read(layer, self.view([seq], [0]), start, stop)))

    def _checked_queries(
        self, layer: int, step: Step, q: torch.Tensor, options: Mapping[str, Any]
    ) -> tuple[int, torch.Tensor, dict[str, Any]]:
        """Return the layer, the queries on the cache's device, and the attend operator's keyword arguments."""
        layer, q = self.geometry.checked_layer(layer), self._inward(q)
        self.geometry.check_queries(q, self.device, self._tokens_of(step))
        return layer, q, self._arguments(step, options)

    def _arguments(self, step: Step, options: Mapping[str, Any]) -> dict[str, Any]:
        arguments = step.with_defaults(operator_arguments(self._inward(options), self.device) if options else {})
        if self.sequences.has_holes and not torch.compiler.is_compiling():
            self.sequences.require_no_hole(step, arguments)
        return arguments

    def _attend(
        self, layer: int, step: Step, q: torch.Tensor, arguments: dict[str, Any], sparse: Sparse | None, remember: bool
    ) -> tuple[torch.Tensor, torch.Tensor]:
        if sparse is None:
            return self.pool.attend(layer, step, q, arguments)
        retrieval = retrieval_of(self, "sparse")
        return retrieval.attend(Queries(layer, retrieval.step_under(step, sparse), q, sparse, arguments), remember)

    def _attend_on_gpu(
        self, layer: int, step: Step, q: torch.Tensor, options: Mapping[str, Any]
    ) -> tuple[torch.Tensor, torch.Tensor] | None:
        """For prompts, and for steps that are split. None for a call that is left to the operators."""
        layer, tokens = self.geometry.checked_layer(layer), self._tokens_of(step)
        if tokens is None or tokens <= step.shape.batch or getattr(q, "device", None) != self._caller_device:
            return None
        self.geometry.check_queries(q, self._caller_device, tokens)
        sparse, call = sparsity_of(self, options), (self.pool, layer, step, q, self._arguments(step, options))
        shares_choices = sparse is not None and sparse.reuse_layers > 1  # through the step, which so must stay one
        if not shares_choices and (sorts := mixed.sorts_of(self.pool, step, options, self._step_of)):
            return mixed.attend_apart(sorts, q, lambda *own: self.attend(layer, *own, return_lse=True, **options))
        return prompts.attend_prompts(*call) if prompts.suits(*call) else None

    def _step_of(self, spans: list[Span]) -> Step:
        growth = [(span.sequence, span.tokens) for span in spans]
        return self._plan(growth, [span.decode for span in spans], False).send(self.device)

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
        result = None if self._caller_device.type == "cpu" else self._attend_on_gpu(layer, step, q, options)
        if result is None:
            layer, q, arguments = self._checked_queries(layer, step, q, options)
            result = self._attend(layer, step, q, arguments, sparsity_of(self, options), remember=True)
        return self._outward(result if return_lse else result[0])

    def select(self, layer: int, step: Step, q: torch.Tensor, **options: Unpack[AttendOptions]) -> torch.Tensor:
        """Return the keys that `attend` would read: int32 [tokens, lists, n], ascending and padded with -1."""
        retrieval = retrieval_of(self, "select", options)
        layer, q, arguments = self._checked_queries(layer, step, q, options)
        if (sparse := sparsity_of(self, options)) is None:
            return self._outward(retrieval.visible_keys(Queries(layer, step, q, retrieval.sparse, arguments)))
        return self._outward(retrieval.select(Queries(layer, retrieval.step_under(step, sparse), q, sparse, arguments)))

    @torch.no_grad()
    def recall(self, layer: int, step: Step, q: torch.Tensor, **options: Unpack[AttendOptions]) -> torch.Tensor:
        """Return the share of dense attention's mass on the selected or `visible` keys, float32 [tokens, heads]."""
        layer, q, arguments = self._checked_queries(layer, step, q, options)
        arguments.pop("sink_logits", None)  # it is no key's mass
        kept = self._attend(layer, step, q, arguments, sparsity_of(self, options), remember=False)[1]
        return self._outward(recall_of(self.pool.attend(layer, step, q, {**arguments, "visible": None})[1], kept))

    def observe(self, layer: int, step: Step, q: torch.Tensor, **options: Unpack[AttendOptions]) -> None:
        """Add these queries' dense attention weights to each key's importance."""
        retrieval_of(self, "observe", options)
        layer, q, arguments = self._checked_queries(layer, step, q, options)
        importance.observe(self.pool, layer, step, q, arguments)

    def importance(self, layer: int, seq: int) -> torch.Tensor:
        """Return each key's importance, float32 [length, heads]. Before any is known, zeros for each KV head."""
        retrieval_of(self, "importance")
        layer, sequence = self.geometry.checked_layer(layer), self.sequences.find(seq)
        return self._outward(importance.importance_by_head(self.pool, layer, sequence, self.num_kv_heads))

    def set_importance(self, layer: int, seq: int, values: torch.Tensor) -> None:
        """Replace each key's importance by `values` [length, heads]."""
        retrieval_of(self, "set_importance")
        layer, sequence = self.geometry.checked_layer(layer), self.sequences.find(seq)
        values = importance.checked_importance(self._inward(values), sequence.length, self.num_kv_heads, self.device)
        state_of(sequence).importance[layer] = Importance.of(values.clone(), self.num_kv_heads)

    def anchors(self, layer: int, seq: int) -> torch.Tensor:
        """Return what a block selector scores, float32 [blocks, anchors, kv_heads, head_dim]."""
        selector = retrieval_of(self, "anchors").sparse.selector
        layer, sequence = self.geometry.checked_layer(layer), self.sequences.find(seq)
        if self.geometry.selector == "sketch":
            raise ValueError(f"selector is {selector!r}, which keeps sketches of tokens and no anchors")
        self.sequences.require_kept(sequence, 0, sequence.length)
        return self._outward(importance.read_anchors(self.pool, layer, self.view([seq], [0])))

    def set_anchors(self, layer: int, seq: int, values: torch.Tensor) -> None:
        """Replace the anchors by `values`, shaped as `anchors` returns them, until a block is next written."""
        shape, values = self.anchors(layer, seq).shape, as_float32("values", self._inward(values), self.device)
        if values.shape != shape:
            raise ValueError(f"values has shape {list(values.shape)}, but the anchors have {list(shape)}")
        if (sequence := self.sequences.find(seq)).length:
            self.sequences.unshare(sequence, 0, sequence.length)
            blocks = dict(enumerate(sequence.blocks))
            importance.write_anchors(self.pool, int(layer), sequence, blocks, values.transpose(1, 2))

    def read_counts(self) -> tuple[int, int]:
        """Return how many keys sparse queries have read in all layers, and how many dense attention would have."""
        read, dense = self.retrieval.counts.view(2, 2).sum(0).tolist() if self.retrieval else (0, 0)
        return round(read), round(dense)

    def save(self, path: FilePath, seq: int) -> None:
        """Write a sequence to a file. If this fails or is killed, the previous file stays whole."""
        write_sequence_file(path, self.export_sequence(seq))

    def load(self, path: FilePath) -> int:
        """Return a new sequence with a file's tokens. Block size, device, `sparse` and `offload` may have changed."""
        return self.import_sequence(read_sequence_file(path))

    def export_sequence(self, seq: int) -> dict[str, torch.Tensor]:
        """Return a copy of what `save` writes, as named tensors on the host."""
        return export_sequence(self.sequences, self.sequences.find(seq))

    def import_sequence(self, tensors: Mapping[str, torch.Tensor]) -> int:
        """Return a new sequence from what `export_sequence` gave. All or nothing."""
        return import_sequence(self.sequences, tensors).id


def retrieval_of(cache: KVCache, what: str, options: Mapping[str, Any] | None = None) -> Retrieval:
    """The cache's retrieval, for the call `what`. If that takes `options`, it looks at every key itself."""
    if cache.retrieval is None:
        raise ValueError(f"{what} needs a cache that was made with sparse=kvstore.Sparse(...)")
    if options and options.get("visible") is not None:
        raise ValueError(f"visible cannot be given to {what}, which looks at every key itself")
    return cache.retrieval


def sparsity_of(cache: KVCache, options: Mapping[str, Any]) -> Sparse | None:
    """The settings that apply to a call with these options; None for dense attention."""
    override = options.get("sparse")
    if cache.retrieval is None and (override is None or override is False):
        return None
    sparse = retrieval_of(cache, "sparse").settings(override)
    if sparse is None or options.get("visible") is not None:
        return None
    if cache.refine:
        require_no_budget(sparse)
    if options.get("rope") is not None:
        raise ValueError("rope cannot be combined with retrieval, which would score unrotated keys; pass sparse=False")
    return sparse


def require_no_budget(sparse: Sparse | None) -> None:
    if sparse is not None and share_of(sparse) < 1:
        raise ValueError(
            f"refine reads every key, so it cannot be combined with a sparse budget of {sparse.budget}. Use sparse "
            "with a float kv_dtype or 'q8_0', or else refine with Sparse(1.0, prefill_mass=...)"
        )


def cache_beside(cache: KVCache, max_tokens: int | None) -> KVCache:
    """An empty cache that draws on the pool of `cache`, under a cap of its own. The two must take turns."""
    other = object.__new__(KVCache)
    max_blocks = max_tokens and cache.sequences.blocks_for(max_tokens)
    sequences = sequences_on(cache.pool, max_blocks, cache.window, cache.sink_tokens)
    vars(other).update(vars(cache), max_tokens=max_tokens, sequences=sequences)
    return other
