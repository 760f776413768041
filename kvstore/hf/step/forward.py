"""The wrapper around a patched model's `forward`: each call is all or nothing, over keys that are the model's own."""

import inspect
from collections.abc import Callable
from contextlib import nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from transformers.cache_utils import EncoderDecoderCache
from transformers.utils import ModelOutput

from kvstore.engine.batch import Batch
from kvstore.engine.identity import PER_CALL, Identity
from kvstore.engine.rows import PAD, UNKNOWN, Row
from kvstore.hf import compat
from kvstore.hf.cache import PagedCache, adopt, as_argument, restart
from kvstore.hf.model.probe import RecordingCache
from kvstore.hf.model.rotary import scaled_for
from kvstore.hf.model.state import Patch
from kvstore.hf.model.watcher import ACTIVATED
from kvstore.hf.reuse.digests import COPIED, DIGESTED, MEDIA, UNMATCHED, digests_of, has_media
from kvstore.hf.reuse.prefixes import inputs_behind
from kvstore.hf.step.attend import run_model
from kvstore.hf.step.graphs import has_graphs, run_graphed
from kvstore.hf.step.inputs import (
    Inputs,
    cuts_of,
    joined,
    placed_as_one_pass,
    refuse_what_cannot_be_honoured,
    sliced,
    tokens_of,
)
from kvstore.hf.storage.runner import MOST_UNREAD_STEPS, CacheRunner, Snapshot, Unread


@dataclass
class Generation:
    """One call of `generate`."""

    brings_cache: bool
    salt: str | None
    calls_back: bool = False  # the caller's code runs between its steps, and may change the model
    snapshot: Snapshot = field(default_factory=Snapshot)  # of its cache
    keeps_cache: bool = False  # the caller has it afterwards
    identity: Identity | None = None  # at the start
    key: str | None = None  # under which that is to go to the prefix cache
    identified: bool = False  # the model has been looked at
    settled: int = 0  # slots whose identity has been checked since they were read
    repeated: int = 0  # leading inputs of the next pass that are already stored


# transformers gives nothing else that leads back to the running call, or to a cache that it makes.
generation: ContextVar[Generation | None] = ContextVar("generation", default=None)


class PagedForward:
    """Stands in for a module's `forward`, or for calling it; of several nested ones the outermost plans the pass.

    Wrapping the call too keeps block allocation outside a `forward` that is compiled later.
    """

    def __init__(
        self, patch: Patch, module: torch.nn.Module, inner: Callable[..., Any], has_graph: bool = False
    ) -> None:
        """With `has_graph`, it is here that a decode step enters its graph."""
        self.patch, self.func, self.has_graph = patch, inner, has_graph
        self.__signature__ = inspect.signature(type(module).forward.__get__(module))
        self.__name__ = "forward"
        self.names = list(self.__signature__.parameters)
        self.prefix = "decoder_" if "decoder_input_ids" in self.names else ""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        cache = kwargs.get("cache")
        if isinstance(cache, EncoderDecoderCache):
            cache = cache.self_attention_cache
        if isinstance(cache, PagedCache) and cache.runner.plan is not None:
            return self.within_pass(cache.runner, args, kwargs)
        if not self.patch.active or isinstance(cache, RecordingCache):
            return self.func(*args, **kwargs)
        return _call(self, args, kwargs)

    def within_pass(self, runner: Any, args: tuple[Any, ...], kwargs: Inputs) -> Any:
        if not self.has_graph or torch.compiler.is_compiling() or args or not runner.plan.batch.graphed:
            return self.func(*args, **kwargs)
        return run_graphed(self.patch, runner, self.func, kwargs)


@compat.outside_graphs
def _call(resume: Callable[..., Any], wrapper: PagedForward, args: tuple[Any, ...], kwargs: Inputs) -> Any:
    patch, prefix = wrapper.patch, wrapper.prefix
    inputs = dict(zip(wrapper.names, args, strict=False), **kwargs)
    if len(inputs) != len(args) + len(kwargs):
        raise TypeError("forward got too many arguments, or one of them twice")
    given = inputs.pop("past_key_values", None)
    given = given if inputs.get("cache") is None else inputs["cache"]
    use_cache = inputs.get("use_cache")
    keeps_cache = given is not None or (
        getattr(patch.configs[0][0], "use_cache", True) if use_cache is None else use_cache
    )
    refuse_what_cannot_be_honoured(patch, inputs, keeps_cache)
    cache = PagedCache(patch.model) if given is None else adopt(given, patch.model)
    runner, snapshot, call = cache.runner, Snapshot(), generation.get()
    call = call if call and call.snapshot.runner is runner else None
    argument = given if isinstance(given, EncoderDecoderCache) else as_argument(cache)
    inputs.update(cache=argument, use_cache=True)

    def run_pass(part: Inputs, identity: Identity, prompt_end: int) -> Any:
        if isinstance(argument, EncoderDecoderCache):
            argument.is_updated = dict.fromkeys(range(len(cache.cross_layers)), runner.cross_slots > 0)
        forward = partial(resume, partial(wrapper.within_pass, runner), {"args": (), "kwargs": part})
        batch, unread = _batch_of(patch, runner, part, prefix, prompt_end, identity, call is not None)

        def accept(_: Any) -> None:
            runner.rows = batch.rows
            runner.unread += [unread] if unread else []
            runner.measure()

        return runner.run(batch, lambda _: run_model(runner, forward), accept)

    def run_passes() -> Any:
        new = inputs
        if call and call.repeated:
            new, call.repeated = sliced(inputs, prefix, call.repeated, tokens_of(inputs, prefix).shape[1]), 0
        identity = _own_the_keys(patch, cache, new, prefix, call, snapshot)
        cuts = cuts_of(patch, runner, new, prefix, ACTIVATED in identity.adapters)
        if (prompt_end := runner.prompt_length) is None:  # a lone token decodes, and any other call is a prompt
            prompt_end = runner.slots if cuts[-1] == 1 and runner.slots else runner.slots + cuts[-1]
        if len(cuts) == 2:
            return run_pass(new, identity, prompt_end)
        snapshot.take(runner)
        places_itself = not runner.slots and new.get("position_ids") is None and hasattr(runner.config, "text_config")
        with (
            scaled_for(patch.model, _length_after(patch, runner, new, prefix) if identity.rotary_length else None),
            placed_as_one_pass(patch.model.get_decoder()) if places_itself else nullcontext(),
        ):
            outputs = [run_pass(sliced(new, prefix, *span), identity, prompt_end) for span in pairwise(cuts)]
        return joined(outputs, new.get("logits_to_keep", 0))

    with patch.runtime.lock, runner.store.pools.lock:
        output = snapshot.run(run_passes)
    if keeps_cache:
        return output
    if isinstance(output, ModelOutput):
        return type(output)(**{name: value for name, value in output.items() if name != "cache"})
    return tuple(value for value in output if value is not argument)


def _length_after(patch: Patch, runner: CacheRunner, inputs: Inputs, prefix: str) -> int:
    """The length by which the model picks this call's rotary frequencies."""
    if patch.rope_limit and (positions := inputs.get(prefix + "position_ids")) is not None:
        return int(positions.max()) + 1
    return runner.slots + tokens_of(inputs, prefix).shape[1]


def _own_the_keys(
    patch: Patch, cache: PagedCache, inputs: Inputs, prefix: str, call: Generation | None, snapshot: Snapshot
) -> Identity:
    """Return the identity of this call's keys. If the cached ones have another, read their tokens again, or raise."""
    runner, count = cache.runner, tokens_of(inputs, prefix).shape[1]
    length = _length_after(patch, runner, inputs, prefix)
    if call and call.identified and not call.calls_back and patch.runtime.watcher.hooks_made == compat.hooks_made():
        return patch.identity(length, looks=False)
    looks = not call or call.identified or call.identity is None or call.calls_back  # or `generate` has just done so
    now, changed = patch.identity(length, looks=looks), None if runner.check_serves(patch) else "dtype or device"
    if call:
        was_identified, call.identified = call.identified, True
        if was_identified:
            return now
    for number, row in enumerate(runner.rows):
        own = now.of_row(number)
        if ACTIVATED in own.adapters and row.identity == own._replace(adapters=""):
            row.identity = own  # up to its invocation, an activated LoRA has the base model's keys
        if row.identity and row.length:
            # Decoding goes on under scaled frequencies, as in the stock model.
            own = own._replace(rotary_length=row.identity.rotary_length) if count == 1 else own
            changed = changed or row.identity.difference(own)
    if changed is None:
        return now
    again = None if prefix or PER_CALL in now.adapters else inputs_behind(runner.read_ids(), patch.model.device)
    if again is None and any(row.length for row in runner.rows):
        raise ValueError(
            f"the model's {changed.replace('_', ' ')} changed after the cache's keys were computed, and ids alone"
            " do not tell its inputs: pass the whole prompt to generate or prefill, or reset() the cache"
        )
    snapshot.take(runner)
    prompt_length = runner.prompt_length
    restart(cache, patch)
    runner.prompt_length = prompt_length
    if again:
        with torch.no_grad(), scaled_for(patch.model, patch.rope_limit and length):
            patch.model.get_decoder()(**again, cache=cache, use_cache=True, return_dict=True)
        for row in runner.rows:
            row.identity = now
    return now


def _batch_of(
    patch: Patch, runner: CacheRunner, inputs: Inputs, prefix: str, prompt_end: int, identity: Identity, generates: bool
) -> tuple[Batch, Unread | None]:
    """Check `inputs` against the cache, and describe their pass. A decode step's tensors are left on their device."""
    tokens = tokens_of(inputs, prefix)
    mask: Any = inputs.get(prefix + "attention_mask")
    (rows, count), past = tokens.shape[:2], runner.slots
    if runner.rows and len(runner.rows) != rows:
        raise ValueError(f"the input has {rows} rows, but the cache has {len(runner.rows)}")
    texts = runner.rows or [Row.empty(runner.store) for _ in range(rows)]
    decodes, is_flat = count == 1 and past >= max(prompt_end, 1), getattr(mask, "ndim", None) == 2
    if is_flat and (mask.shape[0] != rows or mask.shape[1] < past + count):
        raise ValueError(
            f"{prefix}attention_mask has shape {list(mask.shape)}, but it must cover the cached and the new tokens:"
            f" {[rows, past + count]}"
        )
    if mask is None and any(row.length < past for row in runner.rows):
        raise ValueError(f"the cache holds padded rows, so the pass needs its {prefix}attention_mask")
    # While it decodes, `generate` only adds ones to the mask that came with the prompt.
    trusted = decodes and generates
    visible = mask[:, : past + count].cpu() != 0 if is_flat and not trusted else None
    real = None if visible is None or visible[:, past:].all() else visible[:, past:]
    if not trusted:
        _note_hidden(texts, past, visible)
    # A stock cache stores its padding, so a mask that hides some of its tokens is no more than the prompt's own.
    hides = any(row.mask is not None and COPIED not in row.digests[:1] for row in runner.rows)
    unmatched, has_ids = hides or (mask is not None and not is_flat), inputs.get(prefix + "input_ids") is not None

    unread = digests = None
    if decodes and has_ids and real is None and not unmatched:
        names = [name for name in DIGESTED if not prefix and inputs.get(name) is not None]
        kept = {"input_ids": tokens.clone(), **{name: inputs[name][..., -1:].clone() for name in names}}
        unread, ids = Unread(kept, not prefix and has_media(inputs)), [[UNKNOWN]] * rows
        if runner.unread and (len(runner.unread) >= MOST_UNREAD_STEPS or runner.unread[-1].form != unread.form):
            runner.read_ids()
    else:
        known = tokens.cpu() if has_ids else torch.full((rows, count), UNKNOWN, device="cpu")
        known, before = (
            known if real is None else known.where(real, PAD),
            [row.length for row in runner.read_ids() or texts],
        )
        ids = known.tolist()
        if not patch.model.config.is_encoder_decoder:
            digests = digests_of(patch.model.config, inputs, has_media(inputs), known, past, before)
            digests[(digests != MEDIA) & (known != PAD) & unmatched] = UNMATCHED
    positions, may_graph = inputs.get("position_ids"), unread and (generates or patch.options.compile)
    graphed = bool(may_graph and not torch.is_grad_enabled() and has_graphs(patch, identity))
    is_static = graphed and not prefix and (positions is not None or mask is None)
    graphed, follows_rule = is_static or (graphed and patch.options.compile), mask is None or is_flat
    own = False, graphed, rows * is_static, follows_rule, positions, digests
    return Batch(texts, ids, [prompt_end] * rows, patch.options, identity, *own), unread


def _note_hidden(rows: list[Row], past: int, visible: torch.Tensor | None) -> None:
    """Keep with each row the mask `visible` [rows, all slots], if it hides tokens that are stored."""
    whole = visible is None or (all(row.length == past for row in rows) and bool(visible[:, :past].all()))
    for number, row in enumerate(rows):
        row.mask = None
        if visible is not None and not whole and not torch.equal(own := visible[number, :past], row.id_tensor() != PAD):
            if (own & (row.id_tensor() == PAD)).any():
                raise ValueError("attention_mask shows slots that were padding when the cache read them")
            row.mask = visible[number].numpy()
