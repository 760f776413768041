"""What a model asks of its cache: the user's options, and the shape of its layers."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import ClassVar

import torch

from kvstore.native.formats import LARGEST_HEAD_DIM, KVDtype
from kvstore.options import Streaming
from kvstore.retrieval.settings import Sparse, stateful_field

States = dict[str, torch.Tensor]  # of the recurrent layers, by name, each [rows, ...]


@dataclass(frozen=True)
class Options:
    """The arguments of `patch`."""

    kv_dtype: KVDtype
    block_size: int
    max_tokens: int | None
    sparse: Sparse | None
    streaming: Streaming | None
    offload: str | os.PathLike[str] | None
    on_attend: Callable[..., torch.Tensor | None] | None
    compile: bool
    exact_tokens: int | None
    cuda_graphs: bool
    refine: float  # 0 for none

    @property
    def decodes_differently(self) -> bool:
        """Whether a token's keys depend on its being in the prompt or after it."""
        return bool(self.sparse or self.refine)

    @property
    def needs_python(self) -> str | None:
        """The first setting that no graph of a step can hold."""
        given = [name for name in ("on_attend", "offload") if getattr(self, name) is not None]
        reads_in_place = self.offload == "cpu" and (self.sparse or self.refine)
        given = [name for name in given if name != "offload" or not reads_in_place]
        return next(iter(given), stateful_field(self.sparse) if self.sparse else None)


@dataclass(frozen=True)
class Rule:
    """Causal attention, within a sliding `window` or a `chunk` if one is given. Padded tokens are never stored."""

    window: int | None = None
    chunk: int | None = None
    ndim: ClassVar[int] = 4  # it travels in place of a mask, and models leave one of this rank alone


@dataclass(frozen=True)
class Index:
    """An indexer has one key for each `tokens` tokens, which is stored with the last of them.

    The others store what it is made from, so that a sequence can be cut anywhere.
    """

    tokens: int
    key_dim: int
    source_dim: int

    def row_shape(self) -> tuple[int, int]:
        """A token's stored heads, and their size. Sources may be too wide for one head. The key lies in the first."""
        heads = max(-(-self.source_dim // LARGEST_HEAD_DIM), 1)
        return heads, max(self.key_dim, -(-self.source_dim // heads))


@dataclass(frozen=True)
class LayerSpec:
    """Layers with equal specs are of one *kind*, and share a pool and a block table."""

    kv_heads: int
    head_dim: int
    v_head_dim: int
    latent: bool
    rule: Rule | None  # None for cross-attention
    device: torch.device
    dtype: torch.dtype
    indexed: bool = False  # the model's own indexer chooses the keys that a query reads
    index: Index | None = None  # set where this holds an indexer's keys, and not attention's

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


@dataclass(frozen=True, eq=False)
class Rotation:
    """How one layer's queries turn with position."""

    frequencies: torch.Tensor  # float64 [pairs]
    start: int  # the first channel that turns
    interleaved: bool

    def turn(self, q: torch.Tensor, shift: torch.Tensor) -> torch.Tensor:
        """Return `q` [tokens, heads, dim] as it would be `shift` [tokens] positions later."""
        angles = shift.to(q.device)[:, None, None] * self.frequencies.to(q.device)
        cos, sin = angles.cos().float(), angles.sin().float()
        middle, stop = self.start + len(self.frequencies), self.start + 2 * len(self.frequencies)
        first = slice(self.start, stop, 2) if self.interleaved else slice(self.start, middle)
        second = slice(self.start + 1, stop, 2) if self.interleaved else slice(middle, stop)
        turned = q.clone()
        turned[..., first] = q[..., first] * cos - q[..., second] * sin
        turned[..., second] = q[..., second] * cos + q[..., first] * sin
        return turned


@dataclass
class Layout:
    """What a probe saw of a model."""

    layers: dict[int, LayerSpec]
    placement: tuple[torch.dtype, torch.device]  # the model's at the time: the layout is stale once it moves
    rope_limit: int | None = None  # past this length the model rotates *all* its keys differently
    vocabulary: int = 0  # of the logits, which a config may not state
    states: States = field(default_factory=dict)  # with no rows
    scan_restarts: bool = False  # Mamba 1: a pass over several tokens starts from a zero state
    rotations: dict[int, Rotation | None] = field(default_factory=dict)  # known only under streaming
