"""A call that fails leaves the cache as it was, however many passes it had and whatever it rolled back first."""

import contextlib
import copy
import random

import pytest
import torch

import kvstore
from kvstore import CacheFullError, UnsupportedModelError
from kvstore.hf import PagedCache
from tests.hf.models import assert_close, assert_same_run, build, patched, run, tokens
from tests.hf.test_identity import with_second_adapter

SPARSE = kvstore.Sparse(64, sink_tokens=0, local_tokens=16, dense_layers=0)


class InjectedError(Exception):
    pass


@contextlib.contextmanager
def failing(module, after_calls):
    calls = iter(range(after_calls))

    def fail(*_):
        if next(calls, None) is None:
            raise InjectedError

    with module.register_forward_hook(fail):
        yield


def state_of(cache):
    """All that a cache holds."""
    stock = cache.to_dynamic().layers
    tensors = [[layer.keys, layer.values] for layer in stock if getattr(layer, "keys", None) is not None]
    states = [getattr(layer, name, {}).values() for layer in stock for name in ("conv_states", "recurrent_states")]
    tensors += [[state for state in own if state is not None] for own in states]
    return cache.token_ids, cache.prompt_length, cache.stats().tokens, [[x.tolist() for x in own] for own in tensors]


@pytest.mark.parametrize(
    ("prompt", "options", "error"),
    [
        (tokens(1, 2, seed=1), {"output_attentions": True}, UnsupportedModelError),
        (tokens(1, 600, seed=1), {}, CacheFullError),
        (tokens(1, 390), {"max_new_tokens": 200}, CacheFullError),
    ],
)
def test_a_refused_generate_keeps_the_document(prompt, options, error):
    model = patched("llama", max_tokens=512)
    cache = PagedCache(model).prefill(model, tokens(1, 400))
    before = state_of(cache), cache.stats()
    with pytest.raises(error):
        run(model, prompt, cache=cache, **options)
    with pytest.raises(CacheFullError):
        cache.prefill(model, tokens(1, 600, seed=2), chunk_tokens=64)
    assert (state_of(cache), cache.stats()) == before


def test_what_is_kept_for_an_undo_does_not_count_toward_max_tokens():
    model = patched("llama", max_tokens=512)
    cache, other = PagedCache(model).prefill(model, tokens(1, 500)), tokens(1, 500, seed=1)
    assert_same_run(run(model, other, cache=cache), run(model, other))


@pytest.mark.parametrize("family", ["lfm2", "qwen3_next", "gemma2"])
@torch.no_grad()
def test_a_call_of_two_passes_that_fails_in_the_second(family):
    model, text = patched(family, sparse=SPARSE), tokens(1, 700)
    cache = PagedCache(model).prefill(model, text[:, :100])
    cache.prompt_length = 690
    before, expected = state_of(cache), model(text[:, 100:], cache=copy.deepcopy(cache)).logits
    with failing(model.lm_head, after_calls=1), pytest.raises(InjectedError):
        model(text[:, 100:], cache=cache)
    assert state_of(cache) == before
    assert torch.equal(model(text[:, 100:], cache=cache).logits, expected)


@torch.no_grad()
def test_a_copy_that_writes_during_a_call_does_not_harm_its_undo():
    model = patched("llama")
    cache = PagedCache(model).prefill(model, tokens(1, 50))
    twin, before = copy.deepcopy(cache), state_of(cache)
    twin.crop(-10)

    def write_and_fail(ids, scores):
        model(tokens(1, 5, seed=3), cache=twin)
        raise InjectedError

    with pytest.raises(InjectedError):
        run(model, tokens(1, 60), cache=cache, logits_processor=[write_and_fail])
    assert state_of(cache) == before


class Story:
    """Random uses of a few caches, beside a stock twin that gets the same changes."""

    def __init__(self, family, seed, folder):
        self.rng, self.folder, self.hybrid = random.Random(seed), folder, family == "qwen3_next"
        self.stock, self.model = (with_second_adapter(build(family)) for _ in range(2))
        self.caches = [PagedCache(kvstore.patch(self.model))]

    def prompt_for(self, cache):
        """Mostly one that continues the cache, or parts from it near its end."""
        held = (cache.token_ids or [[]])[0]
        kept = self.rng.choice([len(held), len(held), len(held) * (not self.hybrid) * 3 // 4, 0]) * (len(held) < 150)
        fresh = [self.rng.choice([token for token in range(3, 97) if [token] != held[:1]])]
        return torch.tensor([held[:kept] + fresh + [self.rng.randrange(3, 97) for _ in range(self.rng.randrange(40))]])

    def generate(self, cache):
        inputs = {"input_ids": self.prompt_for(cache), "max_new_tokens": 3, "suppress_tokens": [0]}
        found = run(self.model, **inputs, cache=cache)
        assert_same_run(found, run(self.stock, **inputs))

    def forward(self, cache):
        new = tokens(1, self.rng.choice([1, 7]), seed=self.rng.randrange(99))
        whole = torch.tensor([(cache.token_ids or [[]])[0] + new[0].tolist()])
        assert_close(self.model(new, cache=cache).logits, self.stock(whole).logits[:, -new.shape[1] :])

    def fail(self, cache):
        before, action = state_of(cache), self.rng.choice([self.generate, self.forward])
        layer = self.rng.choice(self.model.get_decoder().layers)
        with failing(layer, self.rng.randrange(3) if action == self.generate else 0), pytest.raises(InjectedError):
            action(cache)
        assert state_of(cache) == before

    def change_weights(self, _):
        noise = torch.randn(32) / 10
        for model in (self.stock, self.model):
            model.get_input_embeddings().weight.add_(noise)

    def change_adapter(self, _):
        name = self.rng.choice(["default", "second"])
        for model in (self.stock, self.model):
            model.set_adapter(name)

    def copy(self, cache):
        self.caches = [*self.caches[-2:], copy.deepcopy(cache)]

    def save(self, cache):
        cache.save(self.folder / "saved")

    def load(self, _):
        try:
            self.caches = [*self.caches[-2:], PagedCache.load(self.folder / "saved", self.model)]
        except ValueError as error:
            assert "weights" in str(error) or "adapters" in str(error)


@pytest.mark.parametrize("family", ["llama", "gemma2", "qwen3_next"])
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 8))])
@torch.no_grad()
def test_any_story_gives_fresh_answers_and_loses_nothing(family, seed, tmp_path):
    story = Story(family, seed, tmp_path)
    story.save(story.caches[0])
    actions = [story.generate, story.forward, story.fail] * 2
    actions += [story.change_weights, story.change_adapter, story.copy, story.save, story.load]
    for _ in range(100):
        story.rng.choice(actions)(story.rng.choice(story.caches))
    pools = story.caches[0].runner.store.pools
    for cache in story.caches:
        cache.reset()
    assert [kind.cache.pool.allocator.used for kind in pools.kinds] == [0] * len(pools.kinds)
