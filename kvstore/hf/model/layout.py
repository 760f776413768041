"""What a patched model asks of its cache: the options it was patched with and the shape of its layers."""

import os
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import PreTrainedModel

from kvstore.hf.model.identity import Identity, Watcher
from kvstore.hf.model.masks import Rule
from kvstore.hf.model.rotary import Rotation
from kvstore.native.formats import LARGEST_HEAD_DIM
from kvstore.options import Streaming
from kvstore.retrieval.settings import Sparse

IMPLEMENTATION = "kvstore"  # the name of the attention function, for transformers
PATCH_ATTRIBUTE = "_kvstore_patch"


@dataclass(frozen=True)
class Options:
    """The arguments of `patch`."""

    kv_dtype: Any = "auto"
    block_size: int = 32
    max_tokens: int | None = None
    sparse: Sparse | None = None
    streaming: Streaming | None = None
    offload: str | os.PathLike[str] | None = None
    on_attend: Callable[..., torch.Tensor | None] | None = None
    compile: bool = False
    exact_tokens: int | None = None
    prefix_cache: Any = None


@dataclass(frozen=True)
class Index:
    """An indexer has one key for each `group` of tokens, which is stored with the group's last token.

    The others store what it is made from, so that a sequence can be cut anywhere.
    """

    group: int
    key_dim: int
    source_dim: int

    def row_shape(self) -> tuple[int, int]:
        """A token's stored heads, and their size. Sources may be too wide for one head. The key lies in the first."""
        heads = max(-(-self.source_dim // LARGEST_HEAD_DIM), 1)
        return heads, max(self.key_dim, -(-self.source_dim // heads))


@dataclass(frozen=True)
class LayerSpec:
    """Layers with equal specs share one `KVCache`."""

    kv_heads: int
    head_dim: int
    v_head_dim: int
    latent: bool
    rule: Rule | None  # None for cross-attention
    device: torch.device
    dtype: torch.dtype
    indexed: bool = False  # the model's own indexer chooses the keys that a query reads
    index: "Index | None" = None  # set where this holds an indexer's keys, and not attention's

    @property
    def stock_dims(self) -> tuple[int, int]:
        """The head sizes of a stock cache's keys and values. With latents, those are the latent and the rotary key."""
        return (self.v_head_dim, self.head_dim - self.v_head_dim) if self.latent else (self.head_dim, self.v_head_dim)


def cross_key(index: int) -> int:
    """The key of a layer's cross-attention in `Layout.layers`; its self-attention's key is `index` itself."""
    return -1 - index


def index_key(index: int) -> int:
    """The key of a layer's indexer in `Layout.layers`."""
    return 2**16 + index


@dataclass
class Layout:
    """What a probe saw of a model."""

    layers: dict[int, LayerSpec]
    placement: tuple[torch.dtype, torch.device]  # the model's at the time: the layout is stale once it moves
    rope_limit: int | None  # past this length the model rotates *all* its keys differently
    recurrent_devices: list[torch.device]  # one for each layer with a convolution or recurrent state
    scan_forgets: bool = False  # Mamba 1: a pass over several tokens starts from a zero state
    rotations: dict[int, Rotation | None] = field(default_factory=dict)  # known only under streaming


class Runtime:
    """What a patched model builds up as it runs. A copy or a pickle of the model starts without it."""

    def __init__(self) -> None:
        self.lock = threading.RLock()  # threads take turns at the model and its pools, a pass at a time
        self.watcher = Watcher()
        self.pools: Callable[[], Any] | None = None  # a weak reference
        self.compiled_pools: Any = None  # kept between caches, as a CUDA graph holds their addresses
        self.compiled: Any = None


@dataclass(eq=False)
class Patch:
    """The state that `patch` keeps on a model."""

    model: Any
    options: Options
    layout: Layout
    configs: list[tuple[Any, str | None]]  # each with the attention implementation it had before
    overrides: list[tuple[Any, str, Any, Any]] = field(default_factory=list)  # module, name, before, ours
    indexers: dict[int, Any] = field(default_factory=dict)  # by layer
    active: bool = True
    runtime: Runtime = field(default_factory=Runtime)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, runtime=Runtime())

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "runtime"}

    @property
    def rope_limit(self) -> int | None:
        """The length past which keys are rotated differently. Streaming keeps the frequencies as they are."""
        return None if self.options.streaming else self.layout.rope_limit

    def identity(self, length: int, may_wait: bool = True) -> Identity:
        """That of the keys which a pass would now compute, whose last position is `length - 1`."""
        with self.runtime.lock:
            return self.runtime.watcher.identity(self.model, self.rope_limit, length, may_wait)


def unwrap(model: Any) -> Any:
    """Return the transformers model inside a PEFT or `torch.compile` wrapper."""
    if isinstance(model, torch.nn.Module):
        for module in model.modules():
            if isinstance(module, PreTrainedModel):
                return module
    raise TypeError(f"model is a {type(model).__name__}, but it must be a transformers PreTrainedModel")


def patch_of(model: Any) -> Patch:
    """Return the patch of `model`, which must have one."""
    found: Patch | None = vars(unwrap(model)).get(PATCH_ATTRIBUTE)
    if found is None:
        raise ValueError(f"this {type(unwrap(model)).__name__} is not patched: call kvstore.patch(model) first")
    return found
