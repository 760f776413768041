"""The steps of `generate` that a patched model takes differently. Each gets the stock method first."""

from collections.abc import Callable
from contextvars import copy_context
from typing import Any

import torch

from kvstore.engine.identity import MIXED, PER_CALL
from kvstore.engine.rows import PAD, UNKNOWN
from kvstore.errors import UnsupportedModelError
from kvstore.hf import compat
from kvstore.hf.cache import PagedCache, adopt, plan_checkpoints, restart, roll_back
from kvstore.hf.model.state import Patch, checked_salt
from kvstore.hf.reuse.digests import has_media
from kvstore.hf.reuse.prefixes import Prompt
from kvstore.hf.reuse.sharing import resume
from kvstore.hf.step.forward import Generation, generation
from kvstore.retrieval.settings import reads_sparsely

_PER_ROW = ("attention_mask", "position_ids", "inputs_embeds", "token_type_ids")


def generate(stock: Callable[..., Any], patch: Patch, *args: Any, cache_salt: Any = None, **kwargs: Any) -> Any:
    """Refuse the options that would take the model off the paged cache, and leave that as it was if the call fails."""
    config = kwargs.get("generation_config") or patch.model.generation_config
    if kwargs.get("return_token_timestamps", getattr(config, "return_token_timestamps", False)):
        raise UnsupportedModelError("return_token_timestamps is not supported: it needs attention weights")
    name = kwargs.get("cache_implementation", config.cache_implementation)
    if name not in (None, "dynamic", "hybrid"):
        raise UnsupportedModelError(
            f"cache_implementation={name!r} is not supported: a patched model has its own cache"
        )

    def has(*names: str) -> bool:
        return any(kwargs.get(name) is not None for name in names)

    salt = checked_salt(cache_salt, patch.model, args[1] if len(args) > 1 else kwargs.get("generation_config"))
    calls_back = len(args) > 2 or has(
        "logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn", "custom_generate"
    )
    call = Generation(has("cache", "past_key_values"), salt, calls_back)

    def work() -> Any:
        generation.set(call)
        output = stock(*args, **kwargs)
        _settle(patch, call)
        return output

    return copy_context().run(call.snapshot.run, work)


def _settle(patch: Patch, call: Generation) -> None:
    """Note whose keys the call has computed so far, and give them to the prefix cache."""
    if (runner := call.snapshot.runner) is None or not (call.key or call.keeps_cache) or call.settled == runner.slots:
        return
    call.settled = runner.slots
    with patch.runtime.lock:  # the weights may have changed on the way, and even changed back
        has_answer = bool(call.key) and runner.slots > (runner.prompt_length or 0)
        writes, now = patch.runtime.watcher.writes, patch.identity(whole=has_answer)
        weights = now.weights if writes == patch.runtime.watcher.writes else MIXED
    for row in runner.read_ids():
        row.identity = row.identity and row.identity.joined(
            row.identity._replace(weights=weights, structure=now.structure)
        )
        if patch.prefix_cache and call.key and row.identity == call.identity:
            patch.prefix_cache.publish(call.key, row, (runner.prompt_length or 0) - row.left_padding)


def _mask_of(patch: Patch, model_kwargs: dict[str, Any], config: Any) -> torch.Tensor | None:
    """The decoder's mask. Its last slot must be a token, since nothing attends for padding."""
    mask = model_kwargs.get("decoder_attention_mask" if patch.model.config.is_encoder_decoder else "attention_mask")
    if config.is_assistant:  # a generated token may look like padding to it, and its drafts are only guesses
        return mask
    if mask is not None and mask.ndim == 2 and len(padded := (mask[:, -1] == 0).nonzero()):
        raise UnsupportedModelError(
            f"row {int(padded[0])} of the prompt ends in padding, so generate would continue the padding and not the"
            " text: set the tokenizer's padding_side to 'left'"
        )
    return mask


def position_ids(stock: Callable[..., Any], patch: Patch, inputs: torch.Tensor, model_kwargs: dict[str, Any]) -> Any:
    """A whole prompt with images is placed as if there were no cache, which may yet roll back."""
    mask = model_kwargs.get("attention_mask")
    whole = mask is not None and mask.shape == model_kwargs.get("input_ids", inputs).shape[:2]
    return stock(inputs, {**model_kwargs, "cache": None} if whole and has_media(model_kwargs) else model_kwargs)


def _may_share(patch: Patch, ids: torch.Tensor, config: Any) -> bool:
    """Whether a prompt's keys depend on nothing but what the prefix cache compares."""
    if patch.prefix_cache is None or config.is_assistant or compat.adds_virtual_tokens(patch.model):
        return False
    # Under sparse prefill they depend on where the passes end.
    return not (reads_sparsely(patch.options.sparse) and (config.prefill_chunk_size or PAD in ids))


def _begin(patch: Patch, input_ids: torch.Tensor, model_kwargs: dict[str, Any], config: Any) -> PagedCache:
    """Make the call's cache a paged one that holds nothing but a prefix of the prompt."""
    if config.use_cache is False:
        raise ValueError("use_cache is False, so generate would feed the cache every token again: pass no cache")
    mask, seq2seq = _mask_of(patch, model_kwargs, config), patch.model.config.is_encoder_decoder
    cache = adopt(model_kwargs["cache"], patch.model)
    runner, ids, call = cache.runner, input_ids.cpu(), generation.get() or Generation(True, None)
    call.snapshot.take(runner)
    call.identified, call.identity, call.keeps_cache = False, None, call.brings_cache or config.return_dict_in_generate
    if not seq2seq and model_kwargs.get("inputs_embeds") is not None and not config.is_assistant:
        ids = torch.full(model_kwargs["inputs_embeds"].shape[:2], UNKNOWN, device="cpu")
    count, covered = ids.shape[1], mask.shape[1] if mask is not None else compat.dropped_mask_length(config)
    if seq2seq and not config.is_assistant:
        starts = torch.isin(input_ids, compat.decoder_start_tokens(config).to(input_ids.device)).any()
        if starts if covered is None else covered == count:  # a whole prompt
            restart(cache, patch)  # every key depends on the encoder's input, which ids do not tell
    if covered == count:
        ids = ids if mask is None else ids.where(mask.cpu() != 0, PAD)
        shares = not call.brings_cache and _may_share(patch, ids, config)
        # An assistant's cache was filled by this same call of generate.
        plain = seq2seq or config.is_assistant or not (runner.slots or shares)
        prompt = Prompt(patch.model, ids) if plain else Prompt.of(patch.model, ids, model_kwargs)
        positions = model_kwargs.get("position_ids") if patch.rope_limit else None
        length = count if positions is None else int(positions.max()) + 1
        call.identity = patch.identity(length, whole=not plain)
        branch = roll_back(cache, patch, prompt, count - 1, call.identity)
        call.key = patch.prefix_key(runner.store.pools, call.identity, call.salt) if shares else None
        if call.key and not config.output_hidden_states:  # those are returned only for the tokens that are read
            branch = resume(cache, patch, prompt, call.identity, call.key)
        elif shares and patch.prefix_cache and not config.output_hidden_states:
            patch.prefix_cache.count(0, int((ids != PAD).sum()))
        if not config.is_assistant and (call.key or call.keeps_cache):
            plan_checkpoints(cache, patch, ids, branch)
    elif covered in (None, runner.slots + count) or config.is_assistant or not runner.slots:
        cache.prompt_length = runner.slots + count  # the caller passed only the tokens that follow the cache
    else:
        raise ValueError(
            f"attention_mask has {covered} slots, but it must cover the {count} tokens given, as a whole prompt, or"
            f" those and the {runner.slots} in the cache"
        )
    return cache


def prefill(
    stock: Callable[..., Any],
    patch: Patch,
    input_ids: torch.Tensor,
    generation_config: Any,
    model_kwargs: dict[str, Any],
    **kwargs: Any,
) -> Any:
    """Read each prompt once, however many beams or samples start from it."""
    if model_kwargs.get("cache") is None:
        _mask_of(patch, model_kwargs, generation_config)
        return stock(input_ids, generation_config, model_kwargs, **kwargs)

    def read(ids: torch.Tensor, inputs: dict[str, Any]) -> Any:
        _begin(patch, ids, inputs, generation_config)
        outputs = stock(ids, generation_config, inputs, **kwargs)
        if (call := generation.get()) and call.key:  # so that an answer that is broken off loses no prompt
            _settle(patch, call)
        return outputs

    copies = max(generation_config.num_beams, generation_config.num_return_sequences)
    others = [value for name, value in model_kwargs.items() if name not in (*_PER_ROW, "cache")]
    if (
        copies == 1
        or PER_CALL in patch.identity().adapters
        or any(not isinstance(value, int | float | str | None) for value in others)
        or any(model_kwargs[name].shape[0] != len(input_ids) for name in _PER_ROW if model_kwargs.get(name) is not None)
    ):
        return read(input_ids, model_kwargs)
    once = {
        name: value[::copies] if name in _PER_ROW and value is not None else value
        for name, value in model_kwargs.items()
    }
    outputs = read(input_ids[::copies], once)
    outputs.cache.batch_repeat_interleave(copies)
    outputs.logits = outputs.logits.repeat_interleave(copies, dim=0)
    if (states := outputs.get("hidden_states")) is not None:
        outputs.hidden_states = tuple(x.repeat_interleave(copies, dim=x.ndim - 3) for x in states)
    return outputs


def candidate_generator(stock: Callable[..., Any], patch: Patch, **kwargs: Any) -> Any:
    """Assisted decoding skips `_prefill`, and feeds the whole prompt even to a cache that holds part of it."""
    generator = stock(**kwargs)
    cache = _begin(patch, kwargs["input_ids"], kwargs["model_kwargs"], kwargs["generation_config"])
    if (call := generation.get()) and cache.prompt_length == kwargs["input_ids"].shape[1]:
        call.repeated = cache.get_seq_length()
    return generator


HOOKS: dict[str, Callable[..., Any]] = {
    "generate": generate,
    compat.POSITIONS: position_ids,
    compat.PREFILL: prefill,
    compat.CANDIDATES: candidate_generator,
}


class Hook:
    """One of `HOOKS`, bound to a model. An object rather than a closure, so that it follows a deep copy."""

    def __init__(self, patch: Patch, name: str) -> None:
        self.patch, self.__name__ = patch, name
        self.__wrapped__ = getattr(patch.model, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self.patch.active:
            return self.__wrapped__(*args, **kwargs)
        return HOOKS[self.__name__](self.__wrapped__, self.patch, *args, **kwargs)
