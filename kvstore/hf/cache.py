"""`PagedCache`: the paged cache as a transformers `Cache`."""

import copy
import os
import sys
from dataclasses import dataclass
from typing import Any, cast

import torch
from tqdm.auto import tqdm
from transformers.cache_utils import Cache, DynamicCache, EncoderDecoderCache, LinearAttentionLayer

from kvstore.errors import UnsupportedModelError, checked_int
from kvstore.hf import dynamic, saving
from kvstore.hf.batch import Batch, copy_states, recurrent_layers
from kvstore.hf.interrupts import uninterrupted
from kvstore.hf.layers import PagedLayer, make_layers
from kvstore.hf.layout import Patch, patch_of
from kvstore.hf.passes import observes
from kvstore.hf.pool import PAD, UNKNOWN, Pool
from kvstore.hf.probe import probe
from kvstore.hf.stamps import Prompt

PREFILL_CHUNK_TOKENS = 512  # larger chunks fill the matrix products no better, and lose more to an interrupt
PROGRESS_DELAY_SECONDS = 2.0  # work that ends sooner shows no bar


@dataclass(frozen=True)
class PagedStats:
    """What a `PagedCache` holds."""

    tokens: int  # over all rows, without padding
    used_bytes: int  # of the pool, which deep copies share
    read_share: float  # of the keys, by sparse steps; 1.0 before there has been one


class PagedCache(DynamicCache):
    """The cache of a patched model, for `cache=`. A deep copy shares its blocks."""

    def __init__(self, model: Any) -> None:
        patch = patch_of(model)
        if patch.layout.placement != (patch.model.dtype, patch.model.device):
            patch.layout = probe(patch)
        self._attach(Batch(Pool(patch)), patch.model.config)

    def _attach(self, batch: Batch, config: Any) -> None:
        Cache.__init__(self, layers=make_layers(batch, config))
        self._batch, self._config = batch, config
        self._cross_layers = make_layers(batch, config, cross=True) if config.is_encoder_decoder else []
        self._paged = [layer for layer in self.layers + self._cross_layers if isinstance(layer, PagedLayer)]
        self._recurrent = recurrent_layers(self.layers)

    @property
    def token_ids(self) -> list[list[int]] | None:
        """The tokens of each row, without padding; None after `inputs_embeds` or `from_dynamic`."""
        if any(UNKNOWN in row.ids for row in self._batch.rows):
            return None
        return [[token for token in row.ids if token != PAD] for row in self._batch.rows]

    @property
    def prompt_length(self) -> int | None:
        """The slot from which queries are sparse. `generate` and `prefill` set it; under None, lone tokens are."""
        return self._batch.prompt_length

    @prompt_length.setter
    def prompt_length(self, slots: int | None) -> None:
        self._batch.prompt_length = None if slots is None else checked_int("prompt_length", slots, 0)

    def stats(self) -> PagedStats:
        read, total = self._batch.read_counts
        tokens = sum(row.length for row in self._batch.rows)
        return PagedStats(tokens, self._batch.pool.used_bytes(), read / total if total else 1.0)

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
        chunk_tokens = checked_int("chunk_tokens", chunk_tokens, 1)
        ids = torch.atleast_2d(checked_ids(patch.model, input_ids, "input_ids")).to(patch.model.device)
        mask = torch.ones_like(ids) if attention_mask is None else attention_mask.to(ids.device)
        if ids.ndim != 2 or mask.shape != ids.shape:
            raise ValueError(f"input_ids is {list(ids.shape)} and its mask {list(mask.shape)}, not both [rows, slots]")
        total = ids.shape[1]
        positions = (mask.long().cumsum(dim=1) - 1).clamp(min=0)
        self._reuse(patch, ids.where(mask != 0, PAD).cpu(), total, {"position_ids": positions})
        if total > (patch.layout.rope_limit or total):
            chunk_tokens = total  # the model picks its frequencies by the last position of a pass
        decoder, done = patch.model.get_decoder(), self._batch.slots
        bar = tqdm(
            desc="prefill", total=total, initial=done, unit="tok", delay=PROGRESS_DELAY_SECONDS, disable=not progress
        )
        with bar, torch.no_grad():
            for start in range(done, total, chunk_tokens):
                stop = min(start + chunk_tokens, total)
                decoder(
                    input_ids=ids[:, start:stop],
                    attention_mask=None if attention_mask is None else mask[:, :stop],
                    position_ids=positions[:, start:stop],
                    cache=self,
                    use_cache=True,
                )
                bar.update(stop - start)
        return self

    def _reuse(self, patch: Patch, ids: torch.Tensor, most: int, inputs: dict[str, Any] | None) -> None:
        """Roll back to the prefix, of at most `most` slots, shared with the prompt `ids` and its other `inputs`."""
        batch = self._batch
        batch.pool.check_serves(patch)
        if batch.slots:
            observed = observes(patch.options.sparse)
            again = observed and not self._recurrent  # the prompt's last queries must be read anew
            prompt = Prompt(patch.model, ids) if inputs is None else Prompt.of(patch.model, ids, inputs)
            sources, kept = batch.plan_reuse(prompt, most, again)
            if kept == 0:
                self.reset()
            else:
                self._roll_back(sources, kept)
            for row in batch.rows if observed and kept < ids.shape[1] else ():
                row.forget_importance()
        elif len(batch.rows) != len(ids):
            self.reset()
        batch.prompt_length = ids.shape[1]

    def _roll_back(self, sources: list[int], slots: int) -> None:
        try:
            if self._recurrent and slots < self._batch.slots:
                raise ValueError("the model's recurrent layers cannot forget")
            self._select(sources, slots)
        except (ValueError, IndexError) as error:
            raise ValueError(
                f"the cache cannot roll back from {self._batch.slots} tokens to the {slots} that it shares with the"
                f" prompt ({error}): give each question a copy.deepcopy of the cache, or reset() it"
            ) from error

    @uninterrupted
    def _select(self, sources: list[int], slots: int | None = None) -> None:
        if self._batch.rows:
            self._batch.select(sources, slots)
            for layer in self._recurrent:
                LinearAttentionLayer.reorder_cache(layer, torch.LongTensor(sources))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the cache to one file. An earlier file at `path` stays whole until the new one is."""
        saving.save(self._batch, self._recurrent, path)

    @classmethod
    def load(cls, path: str | os.PathLike[str], model: Any) -> "PagedCache":
        """Read a file that `save` wrote for the same model and `kv_dtype`."""
        cache = cls(model)
        saving.load(cache._batch, cache._recurrent, path)
        return cache

    @classmethod
    def from_dynamic(cls, dynamic_cache: Any, model: Any) -> "PagedCache":
        """Copy a stock `DynamicCache`, or an `EncoderDecoderCache` of two."""
        cache = cls(model)
        dynamic.fill(cache._batch, cache.layers, cache._cross_layers, dynamic_cache)
        return cache

    def to_dynamic(self) -> Any:
        """Return the stock cache with the same contents, decoded to the model's dtype."""
        own = dynamic.export(self.layers, self._config)
        if not self._cross_layers:
            return own
        return EncoderDecoderCache(own, dynamic.export(self._cross_layers, self._config))

    def _as_argument(self) -> Any:
        """The object that the model's `forward` expects."""
        return EncoderDecoderCache(self, CrossView(self)) if self._cross_layers else self

    # The rest is transformers' `Cache` interface.

    def get_query_offset(self, layer_idx: int = 0) -> int:
        return self._batch.slots

    def get_seq_length(self, layer_idx: int = 0) -> int:
        layer = self.layers[layer_idx] if layer_idx < len(self.layers) else None
        return layer.get_seq_length() if isinstance(layer, PagedLayer) else self._batch.slots

    def get_recurrent_states_to_keep(self, layer_idx: int | None = None) -> int:
        if layer_idx is not None and self._batch.slots and self._batch.pool.layout.scan_forgets:
            return sys.maxsize  # makes the layer go token by token, the only form that starts from its state
        return super().get_recurrent_states_to_keep(layer_idx)

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        self._select(beam_idx.tolist())

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._select([row for row in range(len(self._batch.rows)) for _ in range(repeats)])

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        if self._batch.rows:
            rows = torch.arange(len(self._batch.rows), device="cpu")
            self._select(rows[torch.as_tensor(indices, device="cpu")].flatten().tolist())

    @uninterrupted
    def crop(self, tokens_to_remove: int) -> None:
        """Remove the last `-tokens_to_remove` slots."""
        change = int(tokens_to_remove)
        if change > 0:
            raise ValueError(f"tokens_to_remove is {change}, but it must be 0 or negative: crop(-3) removes three")
        if change and not all(layer.record_past for layer in self._recurrent):
            raise ValueError("recurrent layers can be cropped only after activate_past_recording()")
        self._batch.select(range(len(self._batch.rows)), max(self._batch.slots + change, 0))
        for layer in self._recurrent:
            if layer.record_past:
                LinearAttentionLayer.crop(layer, change)

    @uninterrupted
    def reset(self) -> None:
        self._batch.replace([])
        self._batch.prompt_length, self._batch.read_counts = None, (0, 0)
        for layer in self._recurrent:  # a stock reset keeps the shapes, and the next batch may have other rows
            recording = layer.record_past
            LinearAttentionLayer.__init__(layer, number_of_states=layer.number_of_states)
            if recording:
                layer.activate_past_recording(layer.recurrent_states_to_keep)

    def __deepcopy__(self, memo: dict[int, Any]) -> "PagedCache":
        twin = memo[id(self)] = type(self).__new__(type(self))
        twin._attach(copy.copy(self._batch), self._config)
        with self._batch.pool.lock:
            twin._batch.rows = [row.fork() for row in self._batch.rows]
        for own, other in zip(self._recurrent, twin._recurrent, strict=True):
            vars(other).update(copy_states({name: value for name, value in vars(own).items() if name != "batch"}))
        return twin

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise TypeError("a PagedCache cannot be pickled or copied shallowly: use save() or copy.deepcopy()")

    def __repr__(self) -> str:
        return f"PagedCache(rows={len(self._batch.rows)}, length={self._batch.slots})"


class CrossView(DynamicCache):
    """The cross-attention half of an `EncoderDecoderCache`. Its rows are its owner's, and change with them."""

    def __init__(self, owner: PagedCache) -> None:
        Cache.__init__(self, layers=owner._cross_layers)
        self.owner = owner

    def _follow_owner(self, *_args: Any) -> None:
        """`EncoderDecoderCache` has already made this change through the owner."""

    reorder_cache = batch_repeat_interleave = batch_select_indices = reset = _follow_owner  # type: ignore[assignment]

    def __deepcopy__(self, memo: dict[int, Any]) -> "CrossView":
        return CrossView(copy.deepcopy(self.owner, memo))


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
