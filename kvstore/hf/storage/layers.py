"""The objects that take the place of a `DynamicCache`'s attention layers."""

from typing import Any

import torch
from transformers.cache_utils import CacheLayerMixin, DynamicCache, LinearAttentionLayer

from kvstore.engine.layout import LayerSpec, cross_key
from kvstore.engine.rows import PAD
from kvstore.errors import UnsupportedModelError
from kvstore.hf.model.handles import Handle, ReadOnly
from kvstore.hf.storage.runner import CacheRunner


class PagedLayer(CacheLayerMixin):
    """Answers the model's questions about one layer. Operations on whole rows belong to `PagedCache`."""

    is_croppable = True
    supports_early_init = False

    def __init__(self, runner: CacheRunner, key: int, sliding_window: int | None = None) -> None:
        self.runner, self.key = runner, key
        self.sliding_window = sliding_window  # of the stock layer: how much of the past `read` returns
        self.is_sliding = sliding_window is not None
        self.is_initialized = True
        self._decoded: tuple[Any, Any] = (None, None)

    @property
    def spec(self) -> LayerSpec:
        return self.runner.store.pools.layout.layers[self.key]

    def lazy_initialization(self, key_states: torch.Tensor, value_states: torch.Tensor) -> None:
        """The pool is ready from the start."""

    def update(self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if self.runner.plan is None:
            raise UnsupportedModelError("a PagedCache is written only by a forward pass of the model it was made for")
        self.runner.plan.arrived[self.key], rows = key_states.shape[2], key_states.shape[0]
        return Handle(self, False, rows, key_states), Handle(self, True, rows, value_states)

    def slots(self) -> Any:
        runner, plan = self.runner, self.runner.plan
        arrived = 0 if plan is None else plan.arrived.get(self.key, 0)
        if plan is not None and plan.past is not None:
            return plan.past + arrived
        return (runner.slots if self.spec.rule else runner.cross_slots) + arrived

    def _states(self, is_value: bool) -> Any:
        runner = self.runner
        if not self.slots():
            return None
        if runner.plan is not None:
            return Handle(self, is_value, len(runner.rows))
        if not runner.cross_slots:
            return self.read()[is_value].as_subclass(ReadOnly)
        # Whisper's `generate` asks for every layer once for each row.
        if self._decoded[0] != (version := (runner.store, [cache.sequences.changes for cache in runner.store.caches])):
            self._decoded = version, self.read()
        return self._decoded[1][is_value].as_subclass(ReadOnly)

    @property
    def keys(self) -> Any:  # type: ignore[override]
        return self._states(False)

    @property
    def values(self) -> Any:  # type: ignore[override]
        return self._states(True)

    def get_seq_length(self) -> int:
        if self.runner.packed:
            raise UnsupportedModelError("a model that takes positions from its cache's length cannot be scheduled")
        return self.slots()

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        plan = self.runner.plan
        return query_length + (self.runner.slots if plan is None or plan.past is None else 0), 0

    def get_max_length(self) -> int:
        return -1

    def read(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Decode what the stock layer would hold: keys and values [rows, heads, slots, dim]."""
        store, spec, slots = self.runner.store, self.spec, self.slots()
        index, layer = store.pools.places[self.key]
        if (streaming := store.pools.kinds[index].streaming) and slots > streaming.span:
            raise ValueError("a stream that has dropped tokens has no dense form")
        first = max(slots - self.sliding_window + 1, 0) if self.sliding_window else 0
        parts = []
        for row in self.runner.rows:
            real = row.id_tensor()[first:] != PAD if spec.rule else torch.ones(slots, dtype=torch.bool, device="cpu")
            stop = row.length if spec.rule else slots
            with store.pools.lock:
                k, v = store.caches[index].get(
                    layer,
                    row.tables[index].id,
                    stop - int(real.sum()),
                    stop,
                    dtype=spec.dtype,
                    originals=bool(store.caches[index].refine),
                )
            stored = k if spec.latent else torch.cat((k, v), dim=-1)
            dense = stored.new_zeros(len(real), *stored.shape[1:])
            dense[real.to(dense.device)] = stored
            parts.append(dense.transpose(0, 1).to(spec.device))
        both, split = torch.stack(parts), spec.stock_dims[0]
        return both[..., :split], both[..., split:]


class PagedHybridLayer(PagedLayer, LinearAttentionLayer):  # type: ignore[misc]
    """A layer with both attention and a recurrent state."""

    is_compileable = False

    def __init__(self, runner: CacheRunner, key: int, sliding_window: int | None, number_of_states: int) -> None:
        PagedLayer.__init__(self, runner, key, sliding_window)
        LinearAttentionLayer.__init__(self, number_of_states=number_of_states)

    def lazy_initialization(self, *args: Any, **kwargs: Any) -> None:
        LinearAttentionLayer.lazy_initialization(self, *args, **kwargs)


def make_layers(runner: CacheRunner, config: Any, cross: bool = False) -> list[Any]:
    """The stock layers for `config`, with those that attention writes replaced."""
    layers: list[Any] = DynamicCache(config=config).layers
    for index, stock in enumerate(layers):
        key, window = cross_key(index) if cross else index, getattr(stock, "sliding_window", None)
        if key not in runner.store.pools.places:
            continue
        if isinstance(stock, LinearAttentionLayer):
            layers[index] = PagedHybridLayer(runner, key, window, stock.number_of_states)
        else:
            layers[index] = PagedLayer(runner, key, window)
    return layers
