"""`PagedCache`: the paged cache as a transformers `Cache`."""

import copy
import os
import sys
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, cast

import torch
from tqdm.auto import tqdm
from transformers.cache_utils import Cache, DynamicCache, EncoderDecoderCache, LinearAttentionLayer

from kvstore.errors import UnsupportedModelError, checked_bool, checked_int
from kvstore.hf.model.layout import PATCH_ATTRIBUTE, Patch, patch_of
from kvstore.hf.reuse import saving
from kvstore.hf.reuse.checkpoints import checkpoint_bytes, marks_for, take_checkpoints
from kvstore.hf.reuse.prefixes import Prompt, Reuse
from kvstore.hf.step.inputs import PREFILL_CHUNK_TOKENS, chunk_cuts
from kvstore.hf.storage import stock
from kvstore.hf.storage.batch import Batch
from kvstore.hf.storage.layers import PagedLayer, make_layers
from kvstore.hf.storage.states import States, put_states, states_of
from kvstore.hf.storage.store import PAD, UNKNOWN, Pools, Row, Store
from kvstore.hf.storage.undo import Undo, copy_states
from kvstore.interrupts import uninterrupted
from kvstore.retrieval.settings import QUESTION_TOKENS, reads_sparsely, uses_importance

PROGRESS_DELAY_SECONDS = 2.0  # work that ends sooner shows no bar


@dataclass(frozen=True)
class PagedStats:
    """What a `PagedCache` holds."""

    tokens: int  # over all rows, without padding
    used_bytes: int  # with those of its deep copies
    read_share: float  # of the keys, by sparse steps; 1.0 before there has been one
    prompt_read_share: float = 1.0  # the same for prompts under `prefill_mass`
    checkpoint_bytes: int = field(default=0, compare=False)  # that its checkpoints hold besides


class PagedCache(DynamicCache):
    """The cache of a patched model, for `cache=`. A deep copy shares its blocks."""

    def __init__(self, model: Any) -> None:
        patch = patch_of(model)
        self._attach(Batch(Store(Pools.of(patch))), patch.model.config)

    def _attach(self, batch: Batch, config: Any) -> None:
        Cache.__init__(self, layers=make_layers(batch, config))
        self.batch, self._config = batch, config
        self.cross_layers = make_layers(batch, config, cross=True) if config.is_encoder_decoder else []
        self.paged_layers = [layer for layer in self.layers + self.cross_layers if isinstance(layer, PagedLayer)]
        self.recurrent_layers = [layer for layer in self.layers if isinstance(layer, LinearAttentionLayer)]

    @property
    def token_ids(self) -> list[list[int]] | None:
        """The tokens of each row, without padding; None after `inputs_embeds` or `from_dynamic`."""
        if any(UNKNOWN in row.ids for row in self.batch.read_ids()):
            return None
        return [[token for token in row.ids if token != PAD] for row in self.batch.rows]

    @property
    def prompt_length(self) -> int | None:
        """The slot from which queries are sparse. `generate` and `prefill` set it; under None, lone tokens are."""
        return self.batch.prompt_length

    @prompt_length.setter
    def prompt_length(self, slots: int | None) -> None:
        self.batch.prompt_length = None if slots is None else checked_int("prompt_length", slots, 0)

    def stats(self) -> PagedStats:
        counts = [sum(float(own[index]) for own in self.batch.read_counts.values()) for index in range(4)]
        shares = (read / total if total else 1.0 for read, total in (counts[:2], counts[2:]))
        rows, (read_share, prompt_read_share) = self.batch.rows, shares
        tokens, used_bytes = sum(row.length for row in rows), self.batch.store.used_bytes()
        return PagedStats(tokens, used_bytes, read_share, prompt_read_share, checkpoint_bytes(rows))

    def prefill(
        self,
        model: Any,
        input_ids: Any,
        *,
        attention_mask: torch.Tensor | None = None,
        chunk_tokens: int = PREFILL_CHUNK_TOKENS,
        progress: bool = True,
    ) -> "PagedCache":
        """Make the cache hold `input_ids` [rows, slots] or [slots], reading only what it does not hold already."""
        patch = patch_of(model)
        if patch.model.config.is_encoder_decoder:
            raise UnsupportedModelError("prefill is for decoder-only models")
        if any(config.is_prompt_learning for config in getattr(model, "peft_config", {}).values()):
            raise UnsupportedModelError("prefill cannot add the virtual tokens of a prompt-learning adapter")
        chunk_tokens = checked_int("chunk_tokens", chunk_tokens, 1)
        ids = torch.atleast_2d(checked_ids(patch.model, input_ids, "input_ids"))
        mask = torch.ones_like(ids) if attention_mask is None else torch.as_tensor(attention_mask, device="cpu")
        if ids.ndim != 2 or (mask := torch.atleast_2d(mask)).shape != ids.shape:
            raise ValueError(f"input_ids is {list(ids.shape)} and its mask {list(mask.shape)}, not both [rows, slots]")
        total, positions = ids.shape[1], (mask.long().cumsum(dim=1) - 1).clamp(min=0)
        if total >= (patch.rope_limit or total + 1):
            chunk_tokens = total  # the model picks its frequencies by the last position of a pass
        decoder, device, undo = patch.model.get_decoder(), patch.model.device, Undo()

        def read_chunk(start: int, stop: int) -> None:
            inputs = {"input_ids": ids[:, start:stop], "position_ids": positions[:, start:stop]}
            inputs |= {} if attention_mask is None else {"attention_mask": mask[:, :stop]}
            decoder(**{name: tensor.to(device) for name, tensor in inputs.items()}, cache=self, use_cache=True)

        def read() -> KeyboardInterrupt | None:
            undo.begin(self.batch, self.recurrent_layers)
            prompt = Prompt.of(patch.model, ids.where(mask != 0, PAD), {"position_ids": positions})
            mark(self, patch, prompt.ids, roll_back(self, patch, prompt, total, int(positions.max()) + 1))
            done, shows = self.batch.slots, {"desc": "prefill", "unit": "tok", "delay": PROGRESS_DELAY_SECONDS}
            with tqdm(total=total, initial=done, disable=not progress, **shows) as bar, torch.no_grad():
                for start, stop in pairwise(chunk_cuts(patch, mask, done, total, chunk_tokens)):
                    self.batch.undoable = False  # each chunk is undone by itself too
                    try:
                        read_chunk(start, stop)
                    except KeyboardInterrupt as interrupt:
                        if start == done:
                            raise
                        return interrupt  # what has been read stays, so that calling again resumes
                    bar.update(stop - start)
            return None

        if interrupt := undo.run(read):
            raise interrupt
        return self

    @uninterrupted
    def _select(self, sources: list[int]) -> None:
        """Make row `i` the present row `sources[i]`."""
        if not self.batch.rows:
            return
        self.batch.select(sources)
        for layer in self.recurrent_layers:
            LinearAttentionLayer.reorder_cache(layer, torch.LongTensor(sources))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the cache to one file. An earlier file at `path` stays whole until the new one is."""
        patch = getattr(self.batch.store.pools.model(), PATCH_ATTRIBUTE, None)
        saving.save(patch, self.batch, self.recurrent_layers, path)

    @classmethod
    def load(cls, path: str | os.PathLike[str], model: Any, *, check_config: bool = True) -> "PagedCache":
        """Read a file that `save` wrote for the same model and `kv_dtype`."""
        cache = cls(model)
        saving.load(
            patch_of(model), cache.batch, cache.recurrent_layers, path, checked_bool("check_config", check_config)
        )
        return cache

    @classmethod
    def from_dynamic(cls, dynamic_cache: Any, model: Any) -> "PagedCache":
        """Copy a stock `DynamicCache`, or an `EncoderDecoderCache` of two."""
        cache = cls(model)
        with cache.batch.store.pools.lock:
            stock.fill(patch_of(model), cache.batch, cache.layers, dynamic_cache)
        return cache

    def to_dynamic(self) -> Any:
        """Return the stock cache with the same contents, decoded to the model's dtype."""
        own = stock.export(self.layers, self._config)
        if not self.cross_layers:
            return own
        return EncoderDecoderCache(own, stock.export(self.cross_layers, self._config))

    # The rest is transformers' `Cache` interface.

    def get_query_offset(self, layer_idx: int = 0) -> Any:
        return self.batch.slots if self.batch.traced_slots is None else self.batch.traced_slots

    def get_seq_length(self, layer_idx: int = 0) -> int:
        layer = self.layers[layer_idx] if layer_idx < len(self.layers) else None
        return layer.get_seq_length() if isinstance(layer, PagedLayer) else self.get_query_offset()

    def get_recurrent_states_to_keep(self, layer_idx: int | None = None) -> int:
        batch = self.batch
        forgets = layer_idx is not None and batch.store.pools.layout.scan_forgets and batch.traced_slots is None
        if forgets and (any(batch.plan.past) if batch.packed else batch.slots):
            return sys.maxsize  # makes the layer go token by token, the only form that starts from its state
        return super().get_recurrent_states_to_keep(layer_idx)

    def get_recurrent_state(self, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        state = super().get_recurrent_state(layer_idx, *args, **kwargs)
        # Going token by token writes to it, and `crop` may need it as it was.
        is_needed = self.batch.store.pools.layout.scan_forgets and self.is_recording_past(layer_idx)
        return state.clone() if is_needed and state is not None else state

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        self._select(beam_idx.tolist())

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._select([row for row in range(len(self.batch.rows)) for _ in range(repeats)])

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        if self.batch.rows:
            rows = torch.arange(len(self.batch.rows), device="cpu")
            self._select(rows[torch.as_tensor(indices, device="cpu")].flatten().tolist())

    @uninterrupted
    def crop(self, tokens_to_remove: int) -> None:
        """Remove the last `-tokens_to_remove` slots."""
        change = int(tokens_to_remove)
        if change > 0:
            raise ValueError(f"tokens_to_remove is {change}, but it must be 0 or negative: crop(-3) removes three")
        if change and not all(layer.record_past for layer in self.recurrent_layers):
            raise ValueError("recurrent layers can be cropped only after activate_past_recording()")
        self.batch.select(range(len(self.batch.rows)), max(self.batch.slots + change, 0))
        self.batch.marks = {}
        for layer in self.recurrent_layers:
            if layer.record_past:
                LinearAttentionLayer.crop(layer, change)

    @uninterrupted
    def reset(self) -> None:
        hold(self, [], {})
        self.batch.prompt_length, self.batch.read_counts, self.batch.marks = None, {}, {}

    def __deepcopy__(self, memo: dict[int, Any]) -> "PagedCache":
        twin = memo[id(self)] = type(self).__new__(type(self))
        twin._attach(Batch(self.batch.store), self._config)
        twin.batch.replace([row.fork() for row in self.batch.read_ids()])
        twin.batch.prompt_length, twin.batch.read_counts = self.batch.prompt_length, self.batch.read_counts
        for own, other in zip(self.recurrent_layers, twin.recurrent_layers, strict=True):
            vars(other).update(copy_states({name: value for name, value in vars(own).items() if name != "batch"}))
        return twin

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise TypeError("a PagedCache cannot be pickled or copied shallowly: use save() or copy.deepcopy()")

    def __repr__(self) -> str:
        return f"PagedCache(rows={len(self.batch.rows)}, length={self.batch.slots})"


class CrossView(DynamicCache):
    """The cross-attention half of an `EncoderDecoderCache`. Its rows are its owner's, and change with them."""

    def __init__(self, owner: PagedCache) -> None:
        Cache.__init__(self, layers=owner.cross_layers)
        self.owner = owner

    def _follow_owner(self, *_args: Any) -> None:
        """`EncoderDecoderCache` has already made this change through the owner."""

    reorder_cache = batch_repeat_interleave = batch_select_indices = reset = _follow_owner  # type: ignore[assignment]

    def __deepcopy__(self, memo: dict[int, Any]) -> "CrossView":
        return CrossView(copy.deepcopy(self.owner, memo))


@uninterrupted
def hold(cache: PagedCache, rows: list[Row], states: States) -> None:
    """Make these the cache's rows, with their recurrent states."""
    cache.batch.replace(rows)
    put_states(cache.recurrent_layers, cache.batch.store.pools.layout.recurrent_devices, states, cache.batch.slots)
    for row in rows:
        row.states = {}


def compared(batch: Batch, patch: Patch, prompt: Prompt, most: int, length: int) -> tuple[Reuse, int]:
    """What the rows share with `prompt`, and how many slots of that they can go on from. See `roll_back`."""
    now, sparse = patch.identity(length), patch.options.sparse
    reuse = Reuse(batch, prompt, now if batch.store.pools.fits(patch) else now._replace(dtype=""))
    # The prompt's last queries are read anew if they decide importance, or if a longer prompt read them sparsely.
    rereads = uses_importance(sparse) or (reads_sparsely(sparse) and prompt.ids.shape[1] < (batch.prompt_length or 0))
    return reuse, reuse.slots_to_keep(most, QUESTION_TOKENS * rereads)


def roll_back(cache: PagedCache, patch: Patch, prompt: Prompt, most: int, length: int) -> int:
    """Roll back to what is shared with `prompt`, at most `most` slots. Its positions end at `length - 1`.

    Return the slot at which the two part. The cache may have had to go further back, to a checkpoint.
    """
    batch, slots = cache.batch, prompt.ids.shape[1]
    batch.store.pools.check_serves(patch)
    kept, shared, observed = 0, 0, uses_importance(patch.options.sparse)
    if batch.slots:
        reuse, kept = compared(batch, patch, prompt, most, length)
        shared = min(reuse.shared, most)
    if kept:
        hold(cache, *reuse.fork_rows(kept, states_of(cache.recurrent_layers)))
    else:
        restart(cache, patch)
    for row in batch.rows if observed and kept < slots else ():
        row.forget_importance()
    batch.prompt_length, batch.marks = slots, {}
    return shared


def mark(cache: PagedCache, patch: Patch, ids: torch.Tensor, parting: int) -> None:
    """Have the cache take checkpoints as it reads on in `ids` [rows, slots], which parts from another at that slot."""
    batch, padding = cache.batch, int((ids == PAD).sum(1).min())
    marks = marks_for(patch, batch.store.pools, ids.shape[1] - padding, parting - padding)
    # A mark ends a recurrent model's pass, and a pass of one slot would take its padding for a token.
    padded = (ids == PAD).any(0) & bool(cache.recurrent_layers)
    batch.marks = {
        slot: parts
        for length, parts in marks.items()
        if (slot := length + padding) == batch.slots or (slot > batch.slots and not padded[slot - 1 : slot + 1].any())
    }
    pass_marks(cache)


def pass_marks(cache: PagedCache) -> None:
    """Take the checkpoints that are due."""
    batch = cache.batch
    if due := [(batch.slots - slot, parts) for slot, parts in batch.marks.items() if slot <= batch.slots]:
        take_checkpoints(batch.rows, states_of(cache.recurrent_layers), due)
        batch.marks = {slot: parts for slot, parts in batch.marks.items() if slot > batch.slots}


def restart(cache: PagedCache, patch: Patch) -> None:
    """Empty the cache, and have it follow the model to another dtype or device."""
    cache.reset()
    if not cache.batch.store.pools.fits(patch):
        cache.batch.store = Store(Pools.of(patch))


def as_argument(cache: PagedCache) -> Any:
    """The object that the model's `forward` expects."""
    return EncoderDecoderCache(cache, CrossView(cache)) if cache.cross_layers else cache


def adopt(cache: Any, model: Any) -> PagedCache:
    """Return the `PagedCache` behind a `cache` argument. A `DynamicCache` becomes one, so its holder sees updates."""
    own: Any = cache.self_attention_cache if isinstance(cache, EncoderDecoderCache) else cache
    if type(own) is DynamicCache and not own.offloading:
        paged = PagedCache.from_dynamic(cache, model)
        own.__class__ = PagedCache
        vars(own).update(vars(paged))
        if own is not cache:
            cache.cross_attention_cache = CrossView(cast(PagedCache, own))
    if not isinstance(own, PagedCache):
        raise UnsupportedModelError(f"a patched model cannot use this {type(own).__name__}: pass a PagedCache or none")
    return own


def checked_ids(model: Any, token_ids: Any, name: str) -> torch.Tensor:
    """`token_ids` as a tensor, once they are known to be tokens of `model`."""
    try:
        ids = torch.as_tensor(token_ids, device="cpu")
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"{name} is a {type(token_ids).__name__} that does not hold token ids: {error}") from error
    if ids.numel() == 0:
        raise ValueError(f"{name} is empty, but it must hold at least one token")
    if ids.is_floating_point() or ids.dtype == torch.bool:
        raise TypeError(f"{name} has dtype {ids.dtype}, but token ids are integers")
    size = model.config.get_text_config(decoder=True).vocab_size
    if len(wrong := ids[(ids < 0) | (ids >= size)]):
        raise ValueError(f"{name} holds {int(wrong[0])}, but the model's ids go from 0 to {size - 1}")
    return ids.long()
