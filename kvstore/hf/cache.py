"""`PagedCache`: the paged cache as a transformers `Cache`."""

import copy
import os
import sys
import weakref
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, cast

import torch
from tqdm.auto import tqdm
from transformers.cache_utils import Cache, DynamicCache, EncoderDecoderCache, LinearAttentionLayer

from kvstore.engine.checkpoints import checkpoint_bytes, checkpoints_due, take_due
from kvstore.engine.identity import Identity
from kvstore.engine.pools import Store
from kvstore.engine.rows import PAD, UNKNOWN, Row
from kvstore.errors import UnsupportedModelError, checked_bool, checked_int
from kvstore.hf.model.probe import current_pools
from kvstore.hf.model.state import PATCH_ATTRIBUTE, Patch, patch_of
from kvstore.hf.reuse import saving
from kvstore.hf.reuse.prefixes import Prompt, Reuse
from kvstore.hf.step.inputs import PREFILL_CHUNK_TOKENS, chunk_cuts
from kvstore.hf.storage import stock
from kvstore.hf.storage.layers import PagedLayer, make_layers
from kvstore.hf.storage.runner import CacheRunner, Snapshot
from kvstore.hf.storage.states import copy_layer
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
    original_bytes: int = 0  # under `refine`, besides `used_bytes`


class PagedCache(DynamicCache):
    """The cache of a patched model, for `cache=`. A deep copy shares its blocks."""

    def __init__(self, model: Any) -> None:
        patch = patch_of(model)
        self._attach(CacheRunner(Store(current_pools(patch)), weakref.ref(patch.model), patch.model.config))

    def _attach(self, runner: CacheRunner) -> None:
        Cache.__init__(self, layers=make_layers(runner, config := runner.config))
        self.runner, self.cross_layers = runner, make_layers(runner, config, True) if config.is_encoder_decoder else []
        runner.recurrent = [weakref.proxy(layer) for layer in self.layers if isinstance(layer, LinearAttentionLayer)]

    @property
    def token_ids(self) -> list[list[int]] | None:
        """The tokens of each row, without padding; None after `inputs_embeds` or `from_dynamic`."""
        if any(UNKNOWN in row.ids for row in self.runner.read_ids()):
            return None
        return [[token for token in row.ids if token != PAD] for row in self.runner.rows]

    @property
    def prompt_length(self) -> int | None:
        """The slot from which queries decode. `generate` and `prefill` set it; under None, lone tokens do."""
        return self.runner.prompt_length

    @prompt_length.setter
    def prompt_length(self, slots: int | None) -> None:
        self.runner.prompt_length = None if slots is None else checked_int("prompt_length", slots, 0)

    def stats(self) -> PagedStats:
        counts = [sum(float(own[index]) for own in self.runner.read_counts.values()) for index in range(4)]
        shares = (read / total if total else 1.0 for read, total in (counts[:2], counts[2:]))
        self.runner.store.pools.collect()
        rows, (read_share, prompt_read_share) = self.runner.rows, shares
        tokens, store = sum(row.length for row in rows), self.runner.store
        return PagedStats(
            tokens, store.used_bytes(), read_share, prompt_read_share, checkpoint_bytes(rows), store.original_bytes()
        )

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
        decoder, device, snapshot = patch.model.get_decoder(), patch.model.device, Snapshot()

        def read_chunk(start: int, stop: int) -> None:
            inputs = {"input_ids": ids[:, start:stop], "position_ids": positions[:, start:stop]}
            inputs |= {} if attention_mask is None else {"attention_mask": mask[:, :stop]}
            decoder(**{name: tensor.to(device) for name, tensor in inputs.items()}, cache=self, use_cache=True)

        def read() -> KeyboardInterrupt | None:
            snapshot.take(self.runner)
            prompt = Prompt.of(patch.model, ids.where(mask != 0, PAD), {"position_ids": positions})
            identity = patch.identity(int(positions.max()) + 1, whole=True)
            plan_checkpoints(self, patch, prompt.ids, roll_back(self, patch, prompt, total, identity))
            done, shows = self.runner.slots, {"desc": "prefill", "unit": "tok", "delay": PROGRESS_DELAY_SECONDS}
            with tqdm(total=total, initial=done, disable=not progress, **shows) as bar, torch.no_grad():
                for start, stop in pairwise(chunk_cuts(patch, mask, done, total, chunk_tokens)):
                    try:
                        read_chunk(start, stop)
                    except KeyboardInterrupt as interrupt:
                        if start == done:
                            raise
                        return interrupt  # what has been read stays, so that calling again resumes
                    bar.update(stop - start)
            return None

        if interrupt := snapshot.run(read):
            raise interrupt
        return self

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the cache to one file. An earlier file at `path` stays whole until the new one is."""
        patch = getattr(self.runner.model(), PATCH_ATTRIBUTE, None)
        saving.save(patch, self.runner, path)

    @classmethod
    def load(cls, path: str | os.PathLike[str], model: Any, *, check_config: bool = True) -> "PagedCache":
        """Read a file that `save` wrote for the same model and `kv_dtype`."""
        cache = cls(model)
        saving.load(patch_of(model), cache.runner, path, checked_bool("check_config", check_config))
        return cache

    @classmethod
    def from_dynamic(cls, dynamic_cache: Any, model: Any) -> "PagedCache":
        """Copy a stock `DynamicCache`, or an `EncoderDecoderCache` of two."""
        cache = cls(model)
        with cache.runner.store.pools.lock:
            stock.fill(patch_of(model), cache.runner, cache.layers, dynamic_cache)
        return cache

    def to_dynamic(self) -> Any:
        """Return the stock cache with the same contents, decoded to the model's dtype."""
        own = stock.export(self.layers, self.runner.config)
        if not self.cross_layers:
            return own
        return EncoderDecoderCache(own, stock.export(self.cross_layers, self.runner.config))

    # The rest is transformers' `Cache` interface.

    def get_query_offset(self, layer_idx: int = 0) -> Any:
        plan = self.runner.plan
        return self.runner.slots if plan is None or plan.past is None else plan.past

    def get_seq_length(self, layer_idx: int = 0) -> int:
        layer = self.layers[layer_idx] if layer_idx < len(self.layers) else None
        return layer.get_seq_length() if isinstance(layer, PagedLayer) else self.get_query_offset()

    def get_recurrent_states_to_keep(self, layer_idx: int | None = None) -> int:
        runner, plan = self.runner, self.runner.plan
        restarts = layer_idx is not None and runner.store.pools.layout.scan_restarts and plan and plan.past is None
        if restarts and plan and (any(plan.batch.past) if runner.packed else runner.slots):
            return sys.maxsize  # makes the layer go token by token, the only form that starts from its state
        return super().get_recurrent_states_to_keep(layer_idx)

    def get_recurrent_state(self, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        state = super().get_recurrent_state(layer_idx, *args, **kwargs)
        # Going token by token writes to it, and `crop` may need it as it was.
        is_needed = self.runner.store.pools.layout.scan_restarts and self.is_recording_past(layer_idx)
        return state.clone() if is_needed and state is not None else state

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        self.runner.select(beam_idx.tolist())

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.runner.select([row for row in range(len(self.runner.rows)) for _ in range(repeats)])

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        if self.runner.rows:
            rows = torch.arange(len(self.runner.rows), device="cpu")
            self.runner.select(rows[torch.as_tensor(indices, device="cpu")].flatten().tolist())

    @uninterrupted
    def crop(self, tokens_to_remove: int) -> None:
        """Remove the last `-tokens_to_remove` slots."""
        change = int(tokens_to_remove)
        if change > 0:
            raise ValueError(f"tokens_to_remove is {change}, but it must be 0 or negative: crop(-3) removes three")
        runner, slots = self.runner, max(self.runner.slots + change, 0)
        for layer in runner.recurrent if change else ():
            widths = [(x.shape[-1] - layer.conv_kernel_size[n]) for n, x in layer.conv_states.items() if x is not None]
            if not layer.record_past or min(widths, default=-change) < min(
                -change, slots - max(layer.conv_kernel_size.values())
            ):
                raise ValueError("recurrent layers can be cropped only as far as after activate_past_recording()")
        rows = [row.fork(slots) for row in runner.read_ids()] if change else runner.rows
        for layer in runner.recurrent:
            if layer.record_past:
                LinearAttentionLayer.crop(layer, change)
        if change:
            for row in rows:
                row.due = {}
            runner.replace(rows, has_states=True)
            runner.prompt_length = runner.prompt_length and min(runner.prompt_length, slots)

    @uninterrupted
    def reset(self) -> None:
        self.runner.replace([])
        self.runner.prompt_length, self.runner.read_counts = None, {}

    def __deepcopy__(self, memo: dict[int, Any]) -> "PagedCache":
        twin, own = type(self).__new__(type(self)), self.runner
        memo[id(self)] = twin
        twin._attach(runner := CacheRunner(own.store, own.model, own.config))
        runner.replace([row.fork() for row in own.read_ids()])
        runner.prompt_length, runner.read_counts = own.prompt_length, own.read_counts
        for layer, other in zip(own.recurrent, runner.recurrent, strict=True):
            copy_layer(layer, other)
        return twin

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise TypeError("a PagedCache cannot be pickled or copied shallowly: use save() or copy.deepcopy()")

    def __repr__(self) -> str:
        return f"PagedCache(rows={len(self.runner.rows)}, length={self.runner.slots})"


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


def compared(runner: CacheRunner, patch: Patch, prompt: Prompt, most: int, now: Identity) -> tuple[Reuse, int]:
    """What the rows share with `prompt`, and how many slots of that they can go on from. See `roll_back`."""
    reuse, sparse = (
        Reuse(runner, prompt, now if runner.check_serves(patch) else now._replace(dtype="")),
        patch.options.sparse,
    )
    # The prompt's last queries are read anew if they decide importance, or if a longer prompt read them sparsely.
    rereads = uses_importance(sparse) or (reads_sparsely(sparse) and prompt.ids.shape[1] < (runner.prompt_length or 0))
    return reuse, reuse.slots_to_keep(most, QUESTION_TOKENS * rereads)


def roll_back(cache: PagedCache, patch: Patch, prompt: Prompt, most: int, now: Identity) -> int:
    """Roll back to what is shared with `prompt`, at most `most` slots, if the keys have the identity `now`.

    Return the slot at which the two branch. The cache may have had to go further back, to a checkpoint.
    """
    runner, slots, kept, shared = cache.runner, prompt.ids.shape[1], 0, 0
    if runner.slots:
        reuse, kept = compared(runner, patch, prompt, most, now)
        shared = min(reuse.shared, most)
    if kept:
        runner.replace(reuse.fork_rows(kept))
    else:
        restart(cache, patch)
    for row in runner.rows:
        row.due = {}
        if uses_importance(patch.options.sparse) and kept < slots:
            row.forget_importance()
    runner.prompt_length = slots
    return shared


def plan_checkpoints(cache: PagedCache, patch: Patch, ids: torch.Tensor, branch: int) -> None:
    """Have the rows take checkpoints as they read on in `ids` [rows, slots], which has a `branch` at that slot."""
    runner, padding = cache.runner, int((ids == PAD).sum(1).min())
    lengths = checkpoints_due(runner.store.pools, patch.options.sparse, ids.shape[1] - padding, branch - padding)
    # A checkpoint ends a recurrent model's pass, and a pass of one slot would take its padding for a token.
    padded = (ids == PAD).any(0) & bool(runner.recurrent)
    due = {
        slot: is_branch
        for length, is_branch in lengths.items()
        if (slot := length + padding) == runner.slots or (slot > runner.slots and not padded[slot - 1 : slot + 1].any())
    }
    if due and not runner.rows:
        runner.replace([Row.empty(runner.store) for _ in ids])
    for row in runner.rows:
        row.due = due
        take_due(row, len(ids))


def restart(cache: PagedCache, patch: Patch) -> None:
    """Empty the cache, and have it follow the model to another dtype or device."""
    fits = cache.runner.check_serves(patch)
    cache.reset()
    if not fits:
        cache.runner.store = Store(current_pools(patch))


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
