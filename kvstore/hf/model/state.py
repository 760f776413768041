"""What `patch` keeps on a model."""

import hashlib
import re
import threading
import warnings
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import PreTrainedModel

from kvstore.engine.identity import MIXED, OFFLOADED, PER_CALL, Identity
from kvstore.engine.layout import Layout, Options
from kvstore.engine.pools import Pools
from kvstore.engine.prefixes.cache import PrefixCache
from kvstore.hf.model import settings
from kvstore.hf.model.watcher import Watcher

IMPLEMENTATION = "kvstore"  # the name of the attention function, for transformers
PATCH_ATTRIBUTE = "_kvstore_patch"


class Runtime:
    """What a patched model builds up as it runs. A copy or a pickle of the model starts without it."""

    def __init__(self) -> None:
        self.lock = threading.RLock()  # threads take turns at the model and its pools, a pass at a time
        self.watcher = Watcher()
        self.pools: Callable[[], Pools | None] = lambda: None  # a weak reference
        self.kept_pools: Pools | None = None  # between caches, as a graph holds their addresses
        self.compiled: dict[Hashable, Callable[..., Any]] = {}  # by the state of the modules
        self.output_type: Any = None  # of a recorded step
        self.refuses_graphs = False
        self._warned: set[str] = set()

    def warn_once(self, what: str, reason: str) -> None:
        if what not in self._warned:
            self._warned.add(what)
            warnings.warn(f"{what}: {reason}", stacklevel=1)


@dataclass(eq=False)
class Patch:
    model: Any
    options: Options
    prefix_cache: PrefixCache | None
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

    def identity(self, length: int = 0, whole: bool = False, looks: bool = True) -> Identity:
        """That of the keys which a pass would now compute, whose last position is `length - 1`.

        With `whole` every weight is read. Without `looks`, the weights and modules are taken to be as they were.
        """
        with self.runtime.lock:
            if looks:
                self.runtime.watcher.look(self.model, self.rope_limit, whole)
            identity = self.runtime.watcher.identity(self.model, self.rope_limit, length)
        return identity._replace(structure=f"{identity.structure} {cast}") if (cast := self.autocast) else identity

    @property
    def autocast(self) -> torch.dtype | bool:
        device = self.layout.placement[1].type
        return torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)

    def may_share(self, identity: Identity, salt: str | None, on_attend: object = None) -> bool:
        """Whether the latest `identity` says all that decides the keys. A salt stands for what a hook hides."""
        if salt is None and (hook := self.runtime.watcher.hook or (on_attend and "on_attend")):
            self.runtime.warn_once("requests without a cache_salt share no prefixes", f"the model has {hook}")
            return False
        return MIXED not in identity and PER_CALL not in identity.adapters

    def prefix_key(self, pools: Pools, identity: Identity, salt: str | None) -> str | None:
        """All that decides the keys of the latest `identity`, beside their text. None where that is not known."""
        if not (
            self.prefix_cache and self.may_share(identity, salt, self.options.on_attend)
        ) or identity.weights.endswith(OFFLOADED):
            return None
        # A directory's files are named by this text, which for a stock model without a salt must never change.
        model, options = self.model, self.options
        own = ", ".join(f"{name}={value!r}" for name, value in zip(identity._fields[:5], identity, strict=False))
        kinds = [(kind.keys, kind.cache.formats, kind.cache.exact_tokens) for kind in pools.kinds]
        modes = model.training, self.autocast
        rest = (
            type(model).__name__,
            settings.fingerprint(model.config),
            [options.block_size, options.sparse, options.streaming],
            kinds,
            modes,
        )
        with self.runtime.lock:
            edits = self.runtime.watcher.edits(model, since_built=bool(self.prefix_cache.directory))
        more = repr((edits, salt)) if edits or salt is not None else ""
        more += f"refine={options.refine!r}" if options.refine else ""
        text = re.sub(r", compensate=\w+\)", ")", repr(rest)[1:])  # it has no say in a prompt's keys
        return hashlib.sha256(f"(Identity({own}), {text}{more}".encode()).hexdigest()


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


def checked_salt(salt: Any, model: Any, config: Any) -> str | None:
    """Like any option of `generate`, it may also stand in the call's `config` or in the model's."""
    for source in (config, model.generation_config):
        salt = getattr(source, "cache_salt", None) if salt is None else salt
    if not isinstance(salt, str | None):
        raise TypeError(f"cache_salt is {salt!r}, but it must be a string or None")
    return salt
