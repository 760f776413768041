"""The steps of `generate` that a patched model takes differently. Each gets the stock method first."""

from collections.abc import Callable
from typing import Any

import torch

from kvstore.errors import UnsupportedModelError
from kvstore.hf.cache import PagedCache, adopt
from kvstore.hf.identity import MIXED_ADAPTERS, adapters_of
from kvstore.hf.layout import Patch
from kvstore.hf.pool import PAD, UNKNOWN
from kvstore.hf.stamps import has_media

_PER_ROW = ("attention_mask", "position_ids", "inputs_embeds", "token_type_ids")


def generate(stock: Callable[..., Any], patch: Patch, *args: Any, **kwargs: Any) -> Any:
    """Refuse, before they alter the model, the options that would take it off the paged cache."""
    config = kwargs.get("generation_config") or patch.model.generation_config
    if kwargs.get("return_token_timestamps", getattr(config, "return_token_timestamps", False)):
        raise UnsupportedModelError("return_token_timestamps is not supported: it needs attention weights")
    name = kwargs.get("cache_implementation", config.cache_implementation)
    if name not in (None, "dynamic", "hybrid"):
        raise UnsupportedModelError(
            f"cache_implementation={name!r} is not supported: a patched model has its own cache"
        )
    try:
        return stock(*args, **kwargs)
    finally:
        cache = kwargs.get("cache", kwargs.get("past_key_values"))
        if isinstance(cache := getattr(cache, "self_attention_cache", cache), PagedCache):
            cache._batch.repeated = 0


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


def _begin(patch: Patch, input_ids: torch.Tensor, model_kwargs: dict[str, Any], config: Any) -> PagedCache:
    """Make the call's cache a paged one that holds nothing but a prefix of the prompt."""
    if config.use_cache is False:
        raise ValueError("use_cache is False, so generate would feed the cache every token again: pass no cache")
    mask, seq2seq = _mask_of(patch, model_kwargs, config), patch.model.config.is_encoder_decoder
    cache = adopt(model_kwargs["cache"], patch.model)
    ids = input_ids.cpu()
    if not seq2seq and model_kwargs.get("inputs_embeds") is not None and not config.is_assistant:
        ids = torch.full(model_kwargs["inputs_embeds"].shape[:2], UNKNOWN, device="cpu")
    covered = mask.shape[1] if mask is not None else getattr(config, "_mask_length", None)
    if seq2seq and not config.is_assistant:
        starts = torch.isin(input_ids, config._decoder_start_token_tensor.to(input_ids.device)).any()
        if starts if covered is None else covered == ids.shape[1]:  # a whole prompt
            cache._batch.pool.check_serves(patch)
            cache.reset()  # every key depends on the encoder's input, which ids do not tell
    if covered == ids.shape[1]:
        ids = ids if mask is None else ids.where(mask.cpu() != 0, PAD)
        # An assistant's cache was filled by this same call of generate.
        cache._reuse(patch, ids, ids.shape[1] - 1, None if seq2seq or config.is_assistant else model_kwargs)
    else:  # the caller passed only the tokens that follow the cache
        cache.prompt_length = cache.get_seq_length() + ids.shape[1]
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
    copies = max(generation_config.num_beams, generation_config.num_return_sequences)
    others = [value for name, value in model_kwargs.items() if name not in (*_PER_ROW, "cache")]
    if (
        copies == 1
        or adapters_of(patch.model) == MIXED_ADAPTERS
        or any(not isinstance(value, int | float | str | None) for value in others)
        or any(model_kwargs[name].shape[0] != len(input_ids) for name in _PER_ROW if model_kwargs.get(name) is not None)
    ):
        _begin(patch, input_ids, model_kwargs, generation_config)
        return stock(input_ids, generation_config, model_kwargs, **kwargs)
    once = {
        name: value[::copies] if name in _PER_ROW and value is not None else value
        for name, value in model_kwargs.items()
    }
    _begin(patch, input_ids[::copies], once, generation_config)
    outputs = stock(input_ids[::copies], generation_config, once, **kwargs)
    outputs.cache.batch_repeat_interleave(copies)
    outputs.logits = outputs.logits.repeat_interleave(copies, dim=0)
    if (states := outputs.get("hidden_states")) is not None:
        outputs.hidden_states = tuple(x.repeat_interleave(copies, dim=x.ndim - 3) for x in states)
    return outputs


def candidate_generator(stock: Callable[..., Any], patch: Patch, **kwargs: Any) -> Any:
    """Assisted decoding skips `_prefill`, and feeds the whole prompt even to a cache that holds part of it."""
    generator = stock(**kwargs)
    cache = _begin(patch, kwargs["input_ids"], kwargs["model_kwargs"], kwargs["generation_config"])
    if cache.prompt_length == kwargs["input_ids"].shape[1]:
        cache._batch.repeated = cache.get_seq_length()
    return generator


HOOKS: dict[str, Callable[..., Any]] = {
    "generate": generate,
    "_prepare_position_ids_for_generation": position_ids,
    "_prefill": prefill,
    "_get_candidate_generator": candidate_generator,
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
