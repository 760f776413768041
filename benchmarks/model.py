"""The models that the whole-model suites run, their text, and one step of decoding."""

import copy
from collections.abc import Callable
from typing import Any

import torch
import transformers

import kvstore
from benchmarks import quality
from kvstore.bench.timing import Case
from kvstore.hf import PagedCache
from tests.support.accuracy import relative_rms

LONG_MODEL = "ibm-granite/granite-4.0-350m"  # for contexts of up to 32,768 tokens


def load_model(dtype: torch.dtype, name: str = quality.MODEL) -> Any:
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    model.generation_config.eos_token_id = None  # every case generates equally many tokens
    return model


def load_tokenizer(name: str = quality.MODEL) -> Any:
    return transformers.AutoTokenizer.from_pretrained(name)


def text_ids(tokens: int, name: str = quality.MODEL) -> torch.Tensor:
    """[1, tokens]"""
    return quality.text(load_tokenizer(name), tokens)[None]


def patched(stock: Any, **options: Any) -> Any:
    """A patched twin that shares the weights, so that no case has luckier pages."""
    return kvstore.patch(copy.deepcopy(stock, {id(weight): weight for weight in stock.parameters()}), **options)


class Steps:
    """Cases that each decode `token` [1, 1] after `past`, every layer's keys and values.

    A case's error is that of its first logits, against those of the stock model and cache.
    """

    def __init__(self, stock: Any, past: list[tuple[torch.Tensor, torch.Tensor]], token: torch.Tensor) -> None:
        self.model, self.past, self.token = stock, past, token
        self.logits = stock(token, cache=self._filled(transformers.DynamicCache)).logits

    def _filled(self, make_cache: Callable[..., Any]) -> Any:
        cache = make_cache(config=self.model.config)
        for layer, (k, v) in enumerate(self.past):
            cache.update(k, v, layer)
        return cache

    def _case(self, model: Any, cache: Any) -> Case:
        error = relative_rms(model(self.token, cache=cache).logits, self.logits.double())
        return Case([lambda: model(self.token, cache=cache)], error)

    def stock(self, make_cache: Callable[..., Any] = transformers.DynamicCache) -> Case:
        return self._case(self.model, self._filled(make_cache))

    def ours(self, **options: Any) -> Case:
        model = patched(self.model, **options)
        return self._case(model, PagedCache.from_dynamic(self._filled(transformers.DynamicCache), model))
