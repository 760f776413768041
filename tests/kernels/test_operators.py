"""`torch.ops.kvstore` on block tables that the caller manages."""

import contextlib
import random
import sys
import threading

import pytest
import torch
from torch.utils._pytree import tree_leaves

import kvstore
from tests.support.accuracy import assert_attention, assert_same
from tests.support.op_calls import CPU_ONLY, EVERYWHERE, FUSED, OPERATORS, doubles, ints, ops, valid_calls

REFUSED = (ValueError, IndexError)


def run(name, arguments):
    """Raises ValueError for a wrong argument under every version of torch, as the raw operator cannot."""
    return kvstore.native.operators.call(getattr(ops, name).default, **arguments)


def test_every_operator_has_a_call_here():
    registered = {
        name.removeprefix("kvstore::") for name in torch._C._dispatch_get_all_op_names() if "kvstore::" in name
    }
    assert {name for name in registered if "backward" not in name} == {*OPERATORS, FUSED, CPU_ONLY}


@pytest.mark.parametrize("name", OPERATORS)
@pytest.mark.parametrize("kv_dtype", ["bf16", "rot4"])
def test_opcheck(name, kv_dtype):
    torch.library.opcheck(getattr(ops, name).default, (), valid_calls(kv_dtype, "minmax")[name])


@pytest.mark.parametrize("block_size", [1, 7, 16, 1000])
def test_a_float_pool_may_have_any_block_size(backend, block_size):
    blocks = -(-500 // block_size)
    k_pool, v_pool = torch.full((2, 2 * blocks, block_size, 2, 24), torch.nan)
    (k, v), q = torch.randn(2, 590, 2, 24), torch.randn(41, 4, 24)
    paging = torch.randperm(2 * blocks, dtype=torch.int32).view(2, blocks), ints(500, 90)
    ops.update(k_pool, v_pool, k, v, *paging, ints(0, 500, 590))
    stored = [ops.get(k_pool, v_pool, *paging, row, 0, length) for row, length in enumerate([500, 90])]
    assert_same(stored, [(k[:500], v[:500]), (k[500:], v[500:])])
    assert_attention(*ops.attend(q, k_pool, v_pool, *paging, ints(0, 1, 41)), q, stored, [1, 40], "f32")


@pytest.mark.parametrize("width", [0, 1, 2, 37])
def test_the_keys_of_lists_of_any_length_are_counted(backend, width):
    sizes = torch.arange(600).view(300, 2, 1) % (width + 1)
    chosen = torch.arange(width).where(torch.arange(width) < sizes, -1).int()
    ops._count(counts := doubles(0.5, 2**40, 3), chosen, doubles(7))
    assert counts.tolist() == [0.5 + int(sizes.sum()) / 2, 2**40 + 7, 3]


def test_a_pool_past_four_gigabytes_and_2_to_the_31_elements(default_backend):
    pool = torch.empty(2**17 + 2, 32, 8, 128, dtype=torch.bfloat16)  # 8 GiB, of which three blocks are ever touched.
    k, q = torch.randn(90, 8, 128).bfloat16(), torch.randn(20, 8, 128).bfloat16()
    paging = ints([2**17 + 1, 2**16 + 1, 1]), ints(90)
    ops.update(pool, None, k, None, *paging, ints(0, 90))
    assert_same(pool[-1], k[:32])
    for count in (1, 20):
        result = ops.attend(q[:count], pool, pool, *paging, ints(0, count))
        assert_attention(*result, q[:count], [(k, k)], [count], "bf16")


@pytest.mark.parametrize("name", ["update", "get", "attend", "select"])
@pytest.mark.parametrize(
    ("argument", "index", "value", "message"),
    [
        ("block_table", (0, 2), 10, r"block_table\[0, 2\] is 10.*10 blocks"),
        ("block_table", (0, 2), -1, r"block_table\[0, 2\] is -1"),
        ("cache_seqlens", 0, 161, r"cache_seqlens\[0\] is 161"),
        ("cache_seqlens", 0, -1, r"cache_seqlens\[0\] is -1"),
    ],
)
def test_a_bad_id_or_length_is_named_before_anything_is_written(default_backend, name, argument, index, value, message):
    call = valid_calls("q8_0", "sketch")[name]
    call = {key: x for key, x in call.items() if key not in ("use_visible", "visible", "floors", "floored_keys")}
    call[argument][index] = value
    before = call["k_pool"].zero_().clone()
    with pytest.raises(REFUSED, match=message):
        run(name, call)
    assert_same(call["k_pool"], before)


EXTREME_INTS = [-(2**31), -2, -1, 0, 1, 3, 9, 10, 31, 33, 149, 151, 160, 161, 577, 2**31 - 1]


def spoiled_tensor(x, rng):
    dim = rng.randrange(x.ndim) if x.ndim else None
    if dim is None or not x.numel():
        return torch.zeros(3)
    if x.dtype == torch.int32 and rng.random() < 0.7:
        x = x.clone(memory_format=torch.contiguous_format)
        x.view(-1)[rng.randrange(x.numel())] = rng.choice(EXTREME_INTS)
        return x
    return rng.choice(
        [
            lambda: None,
            lambda: x[None],
            lambda: x.select(dim, 0),
            lambda: x.narrow(dim, 0, rng.choice([0, 1, x.shape[dim] - 1])).clone(),
            lambda: torch.cat([x, x], dim),
            lambda: x.transpose(dim, -1),
            lambda: x.transpose(dim, -1).contiguous().transpose(dim, -1),
            lambda: x.narrow(dim, 0, 1).clone().expand_as(x),
            lambda: x.to(rng.choice([torch.float64, torch.float16, torch.int64, torch.int32, torch.uint8, torch.bool])),
            lambda: torch.randint(256, (x.nbytes,), dtype=torch.uint8).view(x.dtype).view(x.shape),
        ][: 9 if x.dtype == torch.bool else 10]
    )()


def spoiled(value, rng):
    if isinstance(value, torch.Tensor):
        return spoiled_tensor(value, rng)
    if isinstance(value, str):
        return rng.choice(["", "f32", "q4_1", "q8_0", "rot4", "sketch", "important", "mean", "nonsense"])
    if isinstance(value, bool):
        return not value
    if isinstance(value, int):
        return rng.choice([*EXTREME_INTS, 2**31, 2**63 - 1, -(2**63)])
    if isinstance(value, float):
        return rng.choice([-1.0, 0.0, 1e-30, 0.5, 1e300, torch.inf, torch.nan])
    return value


def fuzz(name, rounds):
    """Spoil one to three arguments of a valid call. Each must then work or be refused, and write nothing if refused."""
    rng, parameters = random.Random(name), getattr(ops, name).default._schema.arguments
    defaults = {each.name: each.default_value for each in parameters if each.default_value is not None}
    optional = {each.name for each in parameters if "Optional" in str(each.type)}
    settings = [("bf16", "minmax"), ("rot4", "sketch"), ("q5_1", "important")]
    valid = [defaults | valid_calls(*setting)[name] for setting in settings]
    refused = 0
    for _ in range(rounds):
        call = rng.choice(valid)
        call = {key: value for key, value in call.items() if key not in optional or rng.random() < 0.97}
        call |= {each.name: None for each in parameters if each.name not in call}
        for key in rng.sample(sorted(call), rng.choice([1, 1, 2, min(3, len(call))])):
            value = spoiled(call[key], rng)
            call[key] = value if value is not None or key in optional else call[key]
        pools = [call[key] for key in ("k_pool", "v_pool", "summaries", "mass") if call.get(key) is not None]
        before = [pool.contiguous().flatten().view(torch.uint8).clone() for pool in pools]
        try:
            results = run(name, call)
        except REFUSED:
            refused += 1
            assert_same([pool.contiguous().flatten().view(torch.uint8) for pool in pools], before)
        else:
            assert all(result.nbytes < 2**24 for result in tree_leaves(results) if result is not None)
    assert rounds / 10 < refused < rounds


@pytest.mark.parametrize("name", EVERYWHERE)
def test_spoiled_arguments_are_refused_or_harmless(backend, name):
    fuzz(name, 400)


@pytest.mark.slow
@pytest.mark.parametrize("name", EVERYWHERE)
def test_spoiled_arguments_at_length(backend, name):
    fuzz(name, 5000)


@pytest.mark.parametrize("rounds", [400, pytest.param(5000, marks=pytest.mark.slow)])
def test_spoiled_arguments_of_sparse_prefill(backend, cpu_only, rounds):
    fuzz("_prefill", rounds)


@pytest.mark.parametrize(("name", "size"), [("get", "stop"), ("select", "width")])
def test_a_result_larger_than_the_block_table_allows_is_refused_before_it_is_allocated(name, size):
    with pytest.raises(REFUSED, match=size):
        run(name, valid_calls("bf16", "minmax")[name] | {size: 2**31 - 1})


@pytest.mark.parametrize("name", OPERATORS)
def test_no_integer_argument_makes_a_huge_result(name):
    valid = valid_calls("bf16", "minmax")[name]
    for parameter in getattr(ops, name).default._schema.arguments:
        if str(parameter.type) in ("int", "SymInt"):
            with contextlib.suppress(*REFUSED):
                results = run(name, valid | {parameter.name: 2**24})
                assert all(result.nbytes < 2**20 for result in tree_leaves(results) if result is not None)


@pytest.mark.parametrize("name", OPERATORS)
def test_an_operator_lets_other_threads_run(name):
    arguments, operator = valid_calls("bf16", "minmax")[name], getattr(ops, name).default
    seen = threading.Event()

    def work():
        for _ in range(100_000):
            if not seen.is_set():
                operator(**arguments)

    worker, interval = threading.Thread(target=work), sys.getswitchinterval()
    sys.setswitchinterval(3600)  # Now a thread keeps the GIL until it gives it up, or ends.
    try:
        worker.start()
        ran_meanwhile = worker.is_alive()
        seen.set()
        worker.join()
    finally:
        sys.setswitchinterval(interval)
    assert ran_meanwhile


def test_a_result_that_cannot_be_allocated_is_out_of_memory():
    outs, lses = torch.zeros(1, 1, 1).expand(1, 2**31 - 1, 576), torch.zeros(1, 1).expand(1, 2**31 - 1)
    with pytest.raises(torch.OutOfMemoryError, match="no room for its result"):
        run("merge", {"outs": outs, "lses": lses})
