"""The wrapper around a patched model's `forward`: each call is all or nothing, over keys that are the model's own."""

import inspect
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from transformers.cache_utils import EncoderDecoderCache
from transformers.utils import ModelOutput

from kvstore.hf import compat
from kvstore.hf.cache import PagedCache, adopt, as_argument, pass_marks, restart
from kvstore.hf.model.identity import ACTIVATED, PER_CALL, Identity
from kvstore.hf.model.layout import Patch
from kvstore.hf.model.probe import RecordingCache
from kvstore.hf.model.rotary import scaled_for
from kvstore.hf.reuse.digests import COPIED, DIGESTED, MEDIA, UNMATCHED, digests_of, has_media
from kvstore.hf.reuse.prefixes import inputs_behind
from kvstore.hf.step.compiled import CompiledStep
from kvstore.hf.step.inputs import Inputs, cuts_of, joined, refuse_what_cannot_be_honoured, sliced, tokens_of
from kvstore.hf.step.plan import Plan
from kvstore.hf.storage.batch import MOST_UNREAD_STEPS, Batch, Unread
from kvstore.hf.storage.store import PAD, UNKNOWN
from kvstore.hf.storage.undo import Undo


class PagedForward:
    """Stands in for a module's `forward`, or for calling it; of several nested ones the outermost plans the pass.

    Wrapping the call too keeps block allocation outside a `forward` that is compiled later.
    """

    compiles = False  # for a pickle from the first release

    def __init__(
        self, patch: Patch, module: torch.nn.Module, inner: Callable[..., Any], compiles: bool = False
    ) -> None:
        """With `compiles`, it is here that a decode step enters its graph."""
        self.patch, self.inner, self.compiles = patch, inner, compiles
        self.__signature__ = inspect.signature(type(module).forward.__get__(module))
        self.__name__ = "forward"
        self.names = list(self.__signature__.parameters)
        self.prefix = "decoder_" if "decoder_input_ids" in self.names else ""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        cache = kwargs.get("cache")
        if isinstance(cache, EncoderDecoderCache):
            cache = cache.self_attention_cache
        if isinstance(cache, PagedCache) and cache.batch.in_pass:
            return self.within_pass(cache.batch, args, kwargs)
        if not self.patch.active or isinstance(cache, RecordingCache):
            return self.inner(*args, **kwargs)
        return _call(self, args, kwargs)

    def within_pass(self, batch: Batch, args: tuple[Any, ...], kwargs: Inputs) -> Any:
        if not self.compiles or torch.compiler.is_compiling() or args or not batch.plan.compiles:
            return self.inner(*args, **kwargs)
        runtime = self.patch.runtime
        runtime.compiled = runtime.compiled or CompiledStep(self.patch.model.device)
        return runtime.compiled(batch.plan, self.inner, kwargs)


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
    batch, undo = cache.batch, Undo()
    argument = given if isinstance(given, EncoderDecoderCache) else as_argument(cache)
    inputs.update(cache=argument, use_cache=True)

    def run_pass(part: Inputs, identity: Identity, prompt_end: int) -> Any:
        if isinstance(argument, EncoderDecoderCache):
            argument.is_updated = dict.fromkeys(range(len(cache.cross_layers)), batch.cross_slots > 0)
        forward = partial(resume, partial(wrapper.within_pass, batch), {"args": (), "kwargs": part})
        output = _plan(patch, batch, part, prefix, prompt_end).run(identity, forward, cache.paged_layers)
        if batch.marks:
            pass_marks(cache)
        return output

    def run_passes() -> Any:
        undo.begin(batch, cache.recurrent_layers)
        batch.store.pools.check_serves(patch)
        repeated, batch.repeated = batch.repeated, 0
        new = sliced(inputs, prefix, repeated, tokens_of(inputs, prefix).shape[1]) if repeated else inputs
        identity = _own_the_keys(patch, cache, new, prefix)
        cuts = cuts_of(patch, batch, new, prefix, ACTIVATED in identity.adapters)
        if (prompt_end := batch.prompt_length) is None:  # a lone token decodes, and any other call is a prompt
            prompt_end = batch.slots if cuts[-1] == 1 and batch.slots else batch.slots + cuts[-1]
        if len(cuts) == 2:
            return run_pass(new, identity, prompt_end)
        with scaled_for(patch.model, _length_after(patch, batch, new, prefix) if identity.rotary_length else None):
            outputs = [run_pass(sliced(new, prefix, *span), identity, prompt_end) for span in pairwise(cuts)]
        return joined(outputs, new.get("logits_to_keep", 0))

    with patch.runtime.lock, batch.store.pools.lock:
        output = undo.run(run_passes)
    if keeps_cache:
        return output
    if isinstance(output, ModelOutput):
        return type(output)(**{name: value for name, value in output.items() if name != "cache"})
    return tuple(value for value in output if value is not argument)


def _length_after(patch: Patch, batch: Batch, inputs: Inputs, prefix: str) -> int:
    """The length by which the model picks this call's rotary frequencies."""
    if patch.rope_limit and (positions := inputs.get(prefix + "position_ids")) is not None:
        return int(positions.max()) + 1
    return batch.slots + tokens_of(inputs, prefix).shape[1]


def _own_the_keys(patch: Patch, cache: PagedCache, inputs: Inputs, prefix: str) -> Identity:
    """Return the identity of this call's keys. If the cached ones have another, read their tokens again, or raise."""
    batch, count = cache.batch, tokens_of(inputs, prefix).shape[1]
    length = _length_after(patch, batch, inputs, prefix)
    if batch.identified:
        return patch.runtime.watcher.with_same_weights(patch.model, patch.rope_limit, length)
    now, batch.identified = patch.identity(length, may_wait=count > 1 or not batch.slots), batch.generating
    changed = None if batch.store.pools.fits(patch) else "dtype or device"
    for number, row in enumerate(batch.rows):
        own = now.of_row(number)
        if ACTIVATED in own.adapters and row.identity == own._replace(adapters=""):
            row.identity = own  # up to its invocation, an activated LoRA has the base model's keys
        if row.identity and row.length:
            # Decoding goes on under scaled frequencies, as in the stock model.
            own = own._replace(rotary_length=row.identity.rotary_length) if count == 1 else own
            changed = changed or row.identity.difference(own)
    if changed is None:
        return now
    again = None if prefix or PER_CALL in now.adapters else inputs_behind(batch.read_ids(), patch.model.device)
    if again is None and any(row.length for row in batch.rows):
        raise ValueError(
            f"the model's {changed.replace('_', ' ')} changed after the cache's keys were computed, and ids alone"
            " do not tell its inputs: pass the whole prompt to generate or prefill, or reset() the cache"
        )
    prompt_length = batch.prompt_length
    restart(cache, patch)
    batch.prompt_length, batch.identified = prompt_length, False
    if again:
        with torch.no_grad(), scaled_for(patch.model, patch.rope_limit and length):
            patch.model.get_decoder()(**again, cache=cache, use_cache=True, return_dict=True)
        for row in batch.rows:
            row.identity = now
    batch.identified = batch.generating
    return now


def _plan(patch: Patch, batch: Batch, inputs: Inputs, prefix: str, prompt_end: int) -> Plan:
    """Check `inputs` against the cache, and describe their pass. A decode step's tensors are left on their device."""
    tokens = tokens_of(inputs, prefix)
    mask: Any = inputs.get(prefix + "attention_mask")
    (rows, count), past = tokens.shape[:2], batch.slots
    if batch.rows and len(batch.rows) != rows:
        raise ValueError(f"the input has {rows} rows, but the cache has {len(batch.rows)}")
    if not batch.rows:
        batch.replace([batch.store.new_row() for _ in range(rows)])
    decodes, is_flat = count == 1 and past >= max(prompt_end, 1), getattr(mask, "ndim", None) == 2
    if is_flat and (mask.shape[0] != rows or mask.shape[1] < past + count):
        raise ValueError(
            f"{prefix}attention_mask has shape {list(mask.shape)}, but it must cover the cached and the new tokens:"
            f" {[rows, past + count]}"
        )
    if mask is None and any(row.length < past for row in batch.rows):
        raise ValueError(f"the cache holds padded rows, so the pass needs its {prefix}attention_mask")
    # While it decodes, `generate` only adds ones to the mask that came with the prompt.
    trusted = decodes and batch.generating
    shown = mask[:, : past + count].cpu() != 0 if is_flat and not trusted else None
    real = None if shown is None or shown[:, past:].all() else shown[:, past:]
    if not trusted:
        _note_hidden(batch, shown)
    # A stock cache stores its padding, so a mask that hides some of its tokens is no more than the prompt's own.
    hides = any(row.shown is not None and COPIED not in row.digests[:1] for row in batch.rows)
    unmatched, has_ids = hides or (mask is not None and not is_flat), inputs.get(prefix + "input_ids") is not None

    unread = digests = None
    if decodes and has_ids and real is None and not unmatched:
        names = [name for name in DIGESTED if not prefix and inputs.get(name) is not None]
        kept = {"input_ids": tokens.clone(), **{name: inputs[name][..., -1:].clone() for name in names}}
        unread, ids = Unread(kept, not prefix and has_media(inputs)), [[UNKNOWN]] * rows
        if batch.unread and (len(batch.unread) >= MOST_UNREAD_STEPS or batch.unread[-1].kind != unread.kind):
            batch.read_ids()
    else:
        known = tokens.cpu() if has_ids else torch.full((rows, count), UNKNOWN, device="cpu")
        known, before = known if real is None else known.where(real, PAD), [row.length for row in batch.read_ids()]
        ids = known.tolist()
        if not patch.model.config.is_encoder_decoder:
            digests = digests_of(patch.model.config, inputs, has_media(inputs), known, past, before)
            digests[(digests != MEDIA) & (known != PAD) & unmatched] = UNMATCHED
    plan = Plan(batch, patch.options, batch.rows, ids, [prompt_end] * rows)
    plan.unread, plan.digests, plan.follows_rule = unread, digests, mask is None or is_flat
    plan.position_ids = inputs.get("position_ids")
    plan.compiles = patch.options.compile and unread is not None and not torch.is_grad_enabled()
    plan.static = plan.compiles and not prefix and (plan.position_ids is not None or mask is None)
    return plan


def _note_hidden(batch: Batch, shown: torch.Tensor | None) -> None:
    """Keep with each row the mask `shown` [rows, all slots], if it hides tokens that are stored."""
    past = batch.slots
    whole = shown is None or (all(row.length == past for row in batch.rows) and bool(shown[:, :past].all()))
    for number, row in enumerate(batch.rows):
        row.shown = None
        if shown is not None and not whole and not torch.equal(own := shown[number, :past], row.id_tensor() != PAD):
            if (own & (row.id_tensor() == PAD)).any():
                raise ValueError("attention_mask shows slots that were padding when the cache read them")
            row.shown = shown[number].numpy()
