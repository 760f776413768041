"""`torch.compile(fullgraph=True)` under Inductor: the eager result, few compilations, and no copy of a pool."""

import random
import re

import pytest
import torch
from torch._inductor.utils import run_and_get_code

import kvstore
from tests.support.accuracy import assert_same
from tests.support.batch import Batch
from tests.support.flash_cases import Features, check_with_kvcache, random_call
from tests.support.random_options import NAMES, RandomOptions
from tests.support.retrieval import small_sparse


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def largest_allocation(function, *args, **kwargs):
    """The most bytes that any one allocation of a call takes."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        function(*args, **kwargs)
    return max(max(event.cpu_memory_usage, event.self_cpu_memory_usage) for event in profile.events())


def compiling_at_most(times):
    """Under `fullgraph=True`, one compilation more raises."""
    return torch._dynamo.config.patch(recompile_limit=times)


def two_layers(cache, step, q, k, v):
    for layer in range(2):
        cache.update(layer, step, k, v)
        q = q + cache.attend(layer, step, q)
    return q


@compiling_at_most(1)
def test_the_checks_here_would_notice_a_copy_and_a_second_compilation():
    compiled, x = torch.compile(lambda x: x + 1, fullgraph=True), torch.ones(2**20)
    compiled(x)
    assert largest_allocation(compiled, x) >= 2**22
    with pytest.raises(torch._dynamo.exc.FailOnRecompileLimitHit):
        compiled(x[:5])


@pytest.mark.parametrize(
    "options",
    [
        {"kv_dtype": "f32"},
        {"kv_dtype": "rot4", "window": 100, "exact_tokens": 9},
        {"kv_dtype": "q8_0", "sparse": small_sparse(100)},
    ],
    ids=["dense", "windowed", "sparse"],
)
@compiling_at_most(4)
def test_600_steps_with_sequences_joining_and_leaving(default_backend, options):
    rng, compiled = random.Random(0), torch.compile(two_layers, fullgraph=True)
    ours, twin = (Batch(default_backend, layers=2, **options) for _ in range(2))
    for index in range(600):
        if not ours.seqs or (len(ours.seqs) < 6 and rng.random() < 0.04):
            prompt = ours.tokens(rng.randrange(300))
            ours.add(*prompt), twin.add(*prompt)
        elif len(ours.seqs) > 1 and rng.random() < 0.03:
            row = rng.randrange(len(ours.seqs))
            ours.cache.free(ours.seqs.pop(row)), twin.cache.free(twin.seqs.pop(row))
        counts = [1] * len(ours.seqs)
        inputs = ours.queries(len(counts)), *ours.tokens(len(counts))
        step = ours.cache.extend(ours.seqs, counts)
        expected = two_layers(twin.cache, twin.cache.extend(twin.seqs, counts), *inputs)
        assert_same(compiled(ours.cache, step, *inputs), expected)
        if index % 150 == 149:
            assert largest_allocation(compiled, ours.cache, step, *inputs) < ours.cache.storage(0).k_pool.nbytes / 4


def test_an_update_of_one_layer_of_a_gigabyte_pool_is_in_place(default_backend):
    batch = Batch(default_backend, [40], "bf16", heads=8, kv_heads=8, head_dim=128, layers=4, max_tokens=2**16)
    assert batch.cache.stats().block_bytes * 2**16 // 32 == 2**30
    step, (k, v) = batch.cache.extend(batch.seqs, [1]), batch.tokens(1)
    compiled = torch.compile(lambda k, v: batch.cache.update(2, step, k, v), fullgraph=True)
    _, (code,) = run_and_get_code(compiled, k, v)
    assert not re.search(r"empty_strided_cpu\(|\.clone\(|copy_\(", code)
    assert_same(batch.cache.get(2, batch.seqs[0], 40, dtype=torch.bfloat16), (k.bfloat16(), v.bfloat16()))
    assert largest_allocation(compiled, k, v) < 2**20


@compiling_at_most(1)
def test_a_static_step_compiles_once(default_backend):
    compiled = torch.compile(two_layers, fullgraph=True, dynamic=False)
    ours, twin = (Batch(default_backend, [0, 0, 0], layers=2, max_tokens=1024) for _ in range(2))
    step = ours.cache.static_step(3, 8, 300)
    for counts in [[8], [1, 7], [1, 1, 1], [2, 3]] * 10:
        inputs, used = (ours.queries(8), *ours.tokens(8)), sum(counts)
        ours.cache.extend(ours.seqs[: len(counts)], counts, out=step)
        expected = two_layers(
            twin.cache, twin.cache.extend(twin.seqs[: len(counts)], counts), *(x[:used] for x in inputs)
        )
        assert_same(compiled(ours.cache, step, *inputs)[:used], expected)


@compiling_at_most(1)
def test_sparse_prefill_compiles_once_on_a_static_step(default_backend):
    compiled, sparse = torch.compile(two_layers, fullgraph=True, dynamic=False), small_sparse(prefill_mass=0.5)
    ours, twin = (Batch(default_backend, [0, 0], layers=2, max_tokens=2048, sparse=sparse) for _ in range(2))
    step = ours.cache.static_step(2, 257, 1536)
    for _ in range(5):
        inputs = ours.queries(257), *ours.tokens(257)
        ours.cache.extend(ours.seqs, [256, 1], out=step)
        expected = two_layers(twin.cache, twin.cache.extend(twin.seqs, [256, 1]), *inputs)
        assert_same(compiled(ours.cache, step, *inputs), expected)
    read, dense = ours.cache.read_counts()
    assert (read, dense) == twin.cache.read_counts() and read < 0.9 * dense


def test_every_option_compiles(default_backend):
    batch, counts = Batch(default_backend, [100, 40], "q8_0"), [1, 5]
    step, q, options = batch.cache.view(batch.seqs, counts), batch.queries(6), RandomOptions(batch, counts).draw(NAMES)
    del options["window"], options["visible"]  # With the mask, either would leave hardly a key.
    for more in ({}, {"window": 30}, RandomOptions(batch, counts).visible()):
        out = torch.compile(batch.cache.attend, fullgraph=True)(0, step, q, return_lse=True, **options, **more)
        assert_same(out, batch.cache.attend(0, step, q, return_lse=True, **options, **more))


def test_a_compiled_forward_pass_works_with_gradients_and_its_backward_pass_raises(default_backend):
    batch = Batch(default_backend, [40], layers=2)
    inputs = [x.requires_grad_() for x in (batch.queries(1), *batch.tokens(1))]
    step = batch.cache.extend(batch.seqs, [1])
    out = torch.compile(two_layers, fullgraph=True)(batch.cache, step, *inputs)
    assert_same(out, two_layers(batch.cache, step, *inputs))
    with pytest.raises(RuntimeError, match=r"(?i)inference|backward"):
        out.sum().backward()


@pytest.mark.parametrize("axis", [0, 1])
def test_the_drop_in_writes_two_views_of_one_tensor_in_place(default_backend, axis):
    def attend(kv, **call):
        return kvstore.flash_attn_with_kvcache(k_cache=kv.select(axis, 0), v_cache=kv.select(axis, 1), **call)

    call = random_call(64, 3, 1, 4000, Features("paged", "plain", causal=True), torch.float32)
    kv = torch.stack([call.pop("k_cache"), call.pop("v_cache")], axis)
    eager_kv, compiled = kv.clone(), torch.compile(attend, fullgraph=True)
    assert_same(compiled(kv, **call), attend(eager_kv, **call))
    assert_same(kv, eager_kv)
    assert largest_allocation(compiled, kv, **call) < kv.nbytes / 100

    views = {"k_cache": kv.select(axis, 0), "v_cache": kv.select(axis, 1)}
    call["k"], call["v"] = call["v"], call["k"]
    compiled = torch.compile(kvstore.flash_attn_with_kvcache, fullgraph=True)
    assert_same(compiled(**views, **call), attend(eager_kv, **call))
    assert_same(kv, eager_kv)
    assert largest_allocation(compiled, **views, **call) < kv.nbytes / 100


def test_the_drop_in_compiles_with_every_feature_and_still_refuses_bad_lengths(default_backend):
    compiled = torch.compile(kvstore.flash_attn_with_kvcache, fullgraph=True)
    features = Features("leftpad, batch index", "rotary, partial", window=True, alibi=True)
    call = random_call(32, 3, 3, 100, features, torch.float32)
    call["window_size"] = torch.tensor(call["window_size"])
    check_with_kvcache(compiled, call)
    before = call["k_cache"].clone()
    call["cache_leftpad"][0] = -1
    with pytest.raises((ValueError, RuntimeError), match="cache_seqlens"):
        compiled(**call)
    assert_same(call["k_cache"], before)


@compiling_at_most(1)
def test_varlen_compiles_once_for_any_lengths(default_backend):
    compiled = torch.compile(kvstore.flash_attn_varlen_func, fullgraph=True, dynamic=True)
    for bounds in ([0, 5, 30], [0, 9, 10, 77]):
        (q, k, v), starts = (torch.randn(bounds[-1], 2, 16) for _ in range(3)), torch.tensor(bounds, dtype=torch.int32)
        call = (q, k, v, starts, starts, 80, 80)
        assert_same(compiled(*call, causal=True), kvstore.flash_attn_varlen_func(*call, causal=True))
