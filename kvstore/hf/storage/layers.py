"""The objects that take the place of a `DynamicCache`'s attention layers."""

from typing import Any

import torch
from transformers.cache_utils import CacheLayerMixin, DynamicCache, LinearAttentionLayer

from kvstore.errors import UnsupportedModelError
from kvstore.hf.model.handles import Handle, ReadOnly
from kvstore.hf.model.layout import LayerSpec, cross_key
from kvstore.hf.storage.batch import Batch
from kvstore.hf.storage.store import PAD


class PagedLayer(CacheLayerMixin):
    """Answers the model's questions about one layer. Operations on whole rows belong to `PagedCache`."""

    is_croppable = True
    supports_early_init = False

    def __init__(self, batch: Batch, key: int, sliding_window: int | None = None) -> None:
        self.batch, self.key = batch, key
        self.sliding_window = sliding_window  # of the stock layer: how much of the past `read` returns
        self.is_sliding = sliding_window is not None
        self.is_initialized = True
        self.arriving = 0  # slots that this pass has added
        self._shown: tuple[Any, Any] = (None, None)

    @property
    def spec(self) -> LayerSpec:
        return self.batch.store.pools.layout.layers[self.key]

    def lazy_initialization(self, key_states: torch.Tensor, value_states: torch.Tensor) -> None:
        """The pool is ready from the start."""

    def update(self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if not self.batch.in_pass:
            raise UnsupportedModelError("a PagedCache is written only by a forward pass of the model it was made for")
        self.arriving, rows = key_states.shape[2], key_states.shape[0]
        return Handle(self, False, rows, key_states), Handle(self, True, rows, value_states)

    def slots(self) -> Any:
        batch = self.batch
        if batch.traced_slots is not None:
            return batch.traced_slots + self.arriving
        return (batch.slots if self.spec.rule else batch.cross_slots) + self.arriving

    def _states(self, is_value: bool) -> Any:
        batch = self.batch
        if not self.slots():
            return None
        if batch.in_pass:
            return Handle(self, is_value, len(batch.rows))
        if not batch.cross_slots:
            return self.read()[is_value].as_subclass(ReadOnly)
        # Whisper's `generate` asks for every layer once for each row.
        if self._shown[0] != (version := (batch.store, [cache.sequences.changes for cache in batch.store.caches])):
            self._shown = version, self.read()
        return self._shown[1][is_value].as_subclass(ReadOnly)

    @property
    def keys(self) -> Any:  # type: ignore[override]
        return self._states(False)

    @property
    def values(self) -> Any:  # type: ignore[override]
        return self._states(True)

    def get_seq_length(self) -> int:
        if self.batch.packed:
            raise UnsupportedModelError("a model that takes positions from its cache's length cannot be scheduled")
        return self.slots()

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return query_length + (self.batch.slots if self.batch.traced_slots is None else 0), 0

    def get_max_length(self) -> int:
        return -1

    def read(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Decode what the stock layer would hold: keys and values [rows, heads, slots, dim]."""
        store, spec, slots = self.batch.store, self.spec, self.slots()
        index, layer = store.pools.places[self.key]
        if (streaming := store.groups[index].streaming) and slots > streaming.span:
            raise ValueError("a stream that has dropped tokens has no dense form")
        first = max(slots - self.sliding_window + 1, 0) if self.sliding_window else 0
        parts = []
        for row in self.batch.rows:
            real = row.id_tensor()[first:] != PAD if spec.rule else torch.ones(slots, dtype=torch.bool, device="cpu")
            stop = row.length if spec.rule else slots
            with store.pools.lock:
                k, v = store.caches[index].get(layer, row.seqs[index], stop - int(real.sum()), stop, dtype=spec.dtype)
            stored = k if spec.latent else torch.cat((k, v), dim=-1)
            dense = stored.new_zeros(len(real), *stored.shape[1:])
            dense[real.to(dense.device)] = stored
            parts.append(dense.transpose(0, 1).to(spec.device))
        both, split = torch.stack(parts), spec.stock_dims[0]
        return both[..., :split], both[..., split:]


class PagedHybridLayer(PagedLayer, LinearAttentionLayer):  # type: ignore[misc]
    """A layer with both attention and a recurrent state."""

    is_compileable = False

    def __init__(self, batch: Batch, key: int, sliding_window: int | None, number_of_states: int) -> None:
        PagedLayer.__init__(self, batch, key, sliding_window)
        LinearAttentionLayer.__init__(self, number_of_states=number_of_states)

    def lazy_initialization(self, *args: Any, **kwargs: Any) -> None:
        LinearAttentionLayer.lazy_initialization(self, *args, **kwargs)


def make_layers(batch: Batch, config: Any, cross: bool = False) -> list[Any]:
    """The stock layers for `config`, with those that attention writes replaced."""
    layers: list[Any] = DynamicCache(config=config).layers
    for index, stock in enumerate(layers):
        key, window = cross_key(index) if cross else index, getattr(stock, "sliding_window", None)
        if key not in batch.store.pools.places:
            continue
        if isinstance(stock, LinearAttentionLayer):
            layers[index] = PagedHybridLayer(batch, key, window, stock.number_of_states)
        else:
            layers[index] = PagedLayer(batch, key, window)
    return layers
