"""Caches share one pool, cost next to nothing while empty, and give their pages back."""

import sys

import pytest
import torch

import kvstore
from kvstore.hf import PagedCache
from tests.backends.test_process import run_python
from tests.hf.models import assert_close, assert_same_run, count_tokens, patched, run, stock, tokens

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
PRELUDE = """
import resource, torch, kvstore
from kvstore.hf import PagedCache
from tests.hf.models import build, tokens

def megabytes(name):
    return int(next(line for line in open("/proc/self/status") if line.startswith(name)).split()[1]) >> 10

def mappings():
    return len(open("/proc/self/maps").readlines())
"""


def run_alone(source):
    result = run_python(PRELUDE + source)
    assert result.returncode == 0, result.stderr


@linux_only
def test_ten_thousand_empty_caches_and_three_under_an_address_limit_leave_the_process_healthy():
    run_alone("""
model = kvstore.patch(build("llama", num_hidden_layers=30))
expected = model.generate(tokens(1, 9), max_new_tokens=3)
addresses, maps = megabytes("VmSize"), mappings()
caches = [PagedCache(model) for _ in range(10_000)] + [kvstore.KVCache(30, 8, 128) for _ in range(10_000)]
assert megabytes("VmSize") < addresses + 600 and mappings() < maps + 500, (megabytes("VmSize") - addresses, mappings())
assert torch.equal(model.generate(tokens(1, 9), cache=caches[5000], max_new_tokens=3), expected)

resource.setrlimit(resource.RLIMIT_AS, ((megabytes("VmSize") + 1000) << 20, resource.RLIM_INFINITY))
caches = [kvstore.KVCache(4, 8, 128) for _ in range(3)]
for cache in caches:
    cache.extend([cache.new_sequence()], [1])
torch.empty(800 << 20, dtype=torch.uint8)
keys = torch.randn(1024, 8, 128).bfloat16()
try:
    while True:
        cache.update(3, cache.extend([0], [1024]), keys, keys)
except kvstore.CacheFullError:
    assert cache.stats().used_bytes > 450 << 20, cache.stats()  # moving needs the old addresses and the new
assert torch.equal(cache.get(3, 0, 1, 1025, dtype=keys.dtype)[0], keys)
""")


@linux_only
def test_freed_pages_go_back_and_growing_copies_none():
    run_alone("""
cache, keys = kvstore.KVCache(1, 8, 128), torch.randn(4096, 8, 128).bfloat16()
seq, before = cache.new_sequence(), megabytes("VmRSS")
open("/proc/self/clear_refs", "w").write("5")
for _ in range(20):  # past the addresses that were reserved first
    cache.update(0, cache.extend([seq], [4096]), keys, keys)
assert 320 <= megabytes("VmHWM") - before < 360, megabytes("VmHWM") - before
cache.truncate(seq, 4096)
assert megabytes("VmRSS") - before < 50
assert torch.equal(cache.get(0, seq, dtype=keys.dtype)[1], keys)
cache.extend([seq], [4096])
assert not cache.get(0, seq, 4096)[0].any()

model = kvstore.patch(build("llama", num_hidden_layers=16, num_key_value_heads=4, head_dim=256))
kept, dropped = (PagedCache(model).prefill(model, tokens(length)) for length in (9, 1024))
before = megabytes("VmRSS")
del dropped
assert before - megabytes("VmRSS") > 120
""")


def test_caches_share_a_pool_and_each_has_its_own_cap():
    model = patched("llama", max_tokens=64)
    caches = [PagedCache(model).prefill(model, tokens(60, seed=seed)) for seed in range(4)]
    assert len({id(cache.runner.store.caches[0].pool) for cache in caches}) == 1
    assert {cache.stats().used_bytes for cache in caches} == {2 * 64 * 2 * 2 * 16 * 4}
    with pytest.raises(kvstore.CacheFullError):
        model(tokens(1, 5), cache=caches[0])
    for seed, cache in enumerate(caches):
        prompt = tokens(1, 60, seed=seed)
        assert_same_run(
            run(model, prompt, cache=cache, max_new_tokens=3), run(stock("llama"), prompt, max_new_tokens=3)
        )


@pytest.mark.parametrize(("family", "options"), [("llama", {"streaming": kvstore.Streaming(12, 3)}), ("mistral", {})])
@torch.no_grad()
def test_a_long_prompt_passes_through_a_window_under_a_small_cap(family, options):
    model, text = patched(family, max_tokens=640, **options), tokens(1, 1500)
    counts, found = count_tokens(model), model(text, output_hidden_states=True)
    expected = patched(family, **options)(text, output_hidden_states=True)
    assert len(counts) > 2 and sum(counts) == 1500
    assert_close((found.logits, found.hidden_states), (expected.logits, expected.hidden_states))


@pytest.mark.parametrize("family", ["mistral", "llama4_text"])
@torch.no_grad()
def test_padding_inside_a_window_needs_no_mask(family):
    masks = []
    model = patched(family, on_attend=lambda *_, mask=None, **__: masks.append(mask))
    inputs = {"input_ids": tokens(3, 150), "attention_mask": (torch.rand(3, 150) < 0.7).long()}
    real = inputs["attention_mask"].bool()
    assert_close(model(**inputs).logits[real], stock(family)(**inputs).logits[real])
    assert masks == [None, None]


@torch.no_grad()
def test_a_long_call_returns_all_the_outputs_that_were_asked_for():
    model = patched("mixtral", streaming=kvstore.Streaming(1020))
    states = model(tokens(1, 700), output_hidden_states=[1]).hidden_states
    assert [None if x is None else x.shape[1] for x in states] == [None, 700, None]
    model.config.output_router_logits = True
    assert len(model(tokens(1, 700)).router_logits[0]) == 700


def test_a_cache_that_outlives_the_modules_goes_quietly():
    result = run_python(f"""{PRELUDE}
import sys
model = kvstore.patch(build("llama"))
resource.kept = PagedCache(model).prefill(model, [1, 2, 3])
sys.kept = resource, sys.modules["kvstore.hf.compat"]  # Python empties modules that are still held, the latest first
""")
    assert result.returncode == 0 and "Exception ignored" not in result.stderr, result.stderr
