"""The wrapper around a patched model's `forward`: each call is one all-or-nothing pass over a `PagedCache`."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from transformers.cache_utils import EncoderDecoderCache
from transformers.utils import ModelOutput

from kvstore.errors import UnsupportedModelError
from kvstore.hf.attention import IMPLEMENTATION
from kvstore.hf.cache import PagedCache, adopt
from kvstore.hf.layout import Patch
from kvstore.hf.packing import Packing
from kvstore.hf.passes import Pass
from kvstore.hf.pool import PAD, UNKNOWN
from kvstore.hf.stamps import COPIED, MEDIA, TOKEN_TYPES, UNMATCHED, stamps_of
from kvstore.hf.transaction import Transaction


class PagedForward:
    """Stands in for a module's `forward` or `_call_impl`; of several nested ones the outermost opens the pass.

    Wrapping `_call_impl` too keeps block allocation outside a `forward` that is compiled later.
    """

    def __init__(self, patch: Patch, module: torch.nn.Module, inner: Callable[..., Any]) -> None:
        self.patch, self.inner = patch, inner
        self.__signature__ = inspect.signature(type(module).forward.__get__(module))
        self.__name__ = "forward"
        self.names = list(self.__signature__.parameters)
        self.prefix = "decoder_" if "decoder_input_ids" in self.names else ""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        cache = kwargs.get("cache")
        if isinstance(cache, EncoderDecoderCache):
            cache = cache.self_attention_cache
        if not self.patch.active or (isinstance(cache, PagedCache) and cache._batch.in_pass):
            return self.inner(*args, **kwargs)
        return self._run(args, kwargs)

    @torch.compiler.disable(recursive=False)
    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call = _Call(self, args, kwargs)
        outputs = []
        try:
            for inputs in call.parts:
                outputs.append(call.plan(inputs).run(self.inner, inputs))
        except BaseException:
            call.undo()
            raise
        return call.result(outputs)


class _Call:
    """One call of the model, as the one or two passes that it takes. None of this is ever compiled."""

    @torch.compiler.disable
    def __init__(self, wrapper: PagedForward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.patch, self.prefix = wrapper.patch, wrapper.prefix
        model = self.patch.model
        inputs = dict(zip(wrapper.names, args, strict=False), **kwargs)
        if len(inputs) != len(args) + len(kwargs):
            raise TypeError("forward got too many arguments, or one of them twice")
        given = inputs.pop("past_key_values", None)
        given = given if inputs.get("cache") is None else inputs["cache"]
        use_cache = inputs.get("use_cache")
        if use_cache is None:
            use_cache = getattr(self.patch.configs[0][0], "use_cache", True)
        self.returns_cache = given is not None or use_cache
        self._refuse_what_cannot_be_honoured(inputs)
        self.cache = PagedCache(model) if given is None else adopt(given, model)
        self.batch = self.cache._batch
        self.batch.pool.check_serves(self.patch)
        self.argument = given if isinstance(given, EncoderDecoderCache) else self.cache._as_argument()
        inputs.update(cache=self.argument, use_cache=True)

        self.start, self.had_rows = self.batch.slots, bool(self.batch.rows)
        repeated, self.batch.repeated = self.batch.repeated, 0
        count = self._tokens(inputs).shape[1]
        if repeated:
            inputs, count = self._slice(inputs, repeated, count), count - repeated
        self.parts = [inputs]
        in_prompt = (self.batch.prompt_length or 0) - self.start
        if self.patch.options.sparse and 0 < in_prompt < count and inputs.get("labels") is None:
            self.parts = [self._slice(inputs, 0, in_prompt), self._slice(inputs, in_prompt, count)]

    def _refuse_what_cannot_be_honoured(self, inputs: dict[str, Any]) -> None:
        config = self.patch.configs[0][0]
        wanted = inputs.get("output_attentions")
        if config.output_attentions or self.patch.model.config.output_attentions if wanted is None else wanted:
            raise UnsupportedModelError("output_attentions is not supported: the weights are never materialized")
        if inputs.get("is_causal", getattr(config, "is_causal", True)) is False:
            raise UnsupportedModelError("is_causal=False is not supported")
        if config._attn_implementation != IMPLEMENTATION:
            raise UnsupportedModelError(
                f"the attention implementation was set to {config._attn_implementation!r} after kvstore.patch:"
                " patch the model again, or unpatch it"
            )
        positions = inputs.get("position_ids")
        unmasked = inputs.get("attention_mask") is None
        if not self.returns_cache and unmasked and positions is not None and (positions.diff(dim=-1) != 1).any():
            raise UnsupportedModelError("texts packed into one row by position_ids are not supported: use Scheduler")

    def _tokens(self, inputs: dict[str, Any]) -> torch.Tensor:
        """The input whose first two dimensions are the decoder's [rows, slots]."""
        for name in (self.prefix + "input_ids", self.prefix + "inputs_embeds", *(["labels"] if self.prefix else [])):
            if (tokens := inputs.get(name)) is not None:
                if tokens.ndim < 2 or 0 in tokens.shape:
                    raise ValueError(f"{name} has shape {list(tokens.shape)}, but needs a row with at least one token")
                return tokens
        raise ValueError(f"a forward pass needs {self.prefix}input_ids or {self.prefix}inputs_embeds")

    def _slice(self, inputs: dict[str, Any], start: int, stop: int) -> dict[str, Any]:
        """`inputs` for its tokens from `start` to `stop`."""
        part, later = dict(inputs), self._tokens(inputs).shape[1] - stop
        for name in ("input_ids", "inputs_embeds", *TOKEN_TYPES):
            if part.get(self.prefix + name) is not None:
                part[self.prefix + name] = part[self.prefix + name][:, start:stop]
        if (positions := part.get(self.prefix + "position_ids")) is not None:
            part[self.prefix + "position_ids"] = positions[..., start:stop]
        if (mask := part.get(self.prefix + "attention_mask")) is not None and later:
            if mask.ndim != 2:
                raise UnsupportedModelError("a pass with a 4D mask cannot span the end of a sparse cache's prompt")
            part[self.prefix + "attention_mask"] = mask[:, :-later]
        return part

    @torch.compiler.disable
    def plan(self, inputs: dict[str, Any]) -> Transaction:
        """Check `inputs` against the cache, and prepare their pass."""
        batch, tokens = self.batch, self._tokens(inputs)
        rows, count = tokens.shape[:2]
        if batch.rows and len(batch.rows) != rows:
            raise ValueError(f"the input has {rows} rows, but the cache has {len(batch.rows)}")
        known = inputs.get(self.prefix + "input_ids") is not None
        ids = tokens.cpu() if known else torch.full((rows, count), UNKNOWN, device="cpu")
        mask = inputs.get(self.prefix + "attention_mask")
        if isinstance(mask, torch.Tensor) and mask.ndim == 2:
            if mask.shape[0] != rows or mask.shape[1] < batch.slots + count:
                raise ValueError(
                    f"{self.prefix}attention_mask has shape {list(mask.shape)}, but it must cover the cached and the"
                    f" new tokens: {[rows, batch.slots + count]}"
                )
            mask = mask[:, : batch.slots + count].cpu() != 0
            ids = ids.where(mask[:, batch.slots :], PAD)
        elif mask is None and any(row.length < batch.slots for row in batch.rows):
            raise ValueError(f"the cache holds padded rows, so the pass needs its {self.prefix}attention_mask")
        else:
            mask = None
        if not batch.rows:
            with batch.pool.lock:
                batch.replace([batch.pool.new_row() for _ in range(rows)])
        if isinstance(self.argument, EncoderDecoderCache):
            self.argument.is_updated = dict.fromkeys(range(len(self.cache._cross_layers)), batch.cross_slots > 0)
        prompt_end = batch.prompt_length
        if prompt_end is None:
            prompt_end = batch.slots if count == 1 and batch.slots else batch.slots + count
        packing = Packing(batch.rows, ids.tolist(), mask)
        stamps = None if self.patch.model.config.is_encoder_decoder else self._stamps(inputs, ids, packing)
        current = Pass(self.patch, batch.pool, packing, [prompt_end] * rows, inputs.get("position_ids"), stamps)
        return Transaction(self.cache, current)

    def _stamps(self, inputs: dict[str, Any], ids: torch.Tensor, packing: Packing) -> torch.Tensor:
        stamps = stamps_of(self.patch.model, inputs, ids, packing.rows)
        mask = inputs.get("attention_mask")
        # A stock cache stores its padding, so hiding that is no more than a prompt's own mask does.
        hides_tokens = packing.shown is not None and COPIED not in packing.rows[0].stamps[:1]
        if hides_tokens or (mask is not None and getattr(mask, "ndim", None) != 2):
            stamps[(stamps != MEDIA) & (ids != PAD)] = UNMATCHED
        return stamps

    @torch.compiler.disable
    def undo(self) -> None:
        """Take back what outlasts a failed pass: the rows made for it, and an earlier pass of the same call."""
        if not self.had_rows:
            self.batch.replace([])
        elif self.batch.slots > self.start:
            self.batch.select(range(len(self.batch.rows)), self.start)

    @torch.compiler.disable
    def result(self, outputs: list[Any]) -> Any:
        output = outputs[-1]
        if len(outputs) == 2:
            output = _join(outputs[0], output, self.parts[0].get("logits_to_keep", 0))
        if self.returns_cache:
            return output
        if isinstance(output, ModelOutput):
            return type(output)(**{name: value for name, value in output.items() if name != "cache"})
        return tuple(value for value in output if value is not self.argument)


def _join(first: Any, second: Any, logits_to_keep: Any) -> Any:
    """The output of one pass over the tokens of two."""
    if not isinstance(second, ModelOutput) or not isinstance(logits_to_keep, int):
        raise UnsupportedModelError("a pass that spans the end of a sparse cache's prompt needs return_dict=True")
    for name in ("logits", "last_hidden_state"):
        if name in second:
            both = torch.cat((first[name], second[name]), dim=1)
            second[name] = both[:, -logits_to_keep:] if name == "logits" else both
    for name in ("hidden_states", "decoder_hidden_states"):
        if name in second:
            second[name] = tuple(torch.cat(pair, dim=-2) for pair in zip(first[name], second[name], strict=True))
    return second
