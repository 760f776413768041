"""The short kernels for a plain `sketch` step. A window that hides nothing sends the same call to the general ones."""

import dataclasses

import pytest
import torch

from tests.backends.cuda.test_bad_contents import BAD_PAGING
from tests.backends.simt.gpu import PLAIN, SANITIZED
from tests.support.accuracy import assert_attention, assert_same
from tests.support.backends import DEFAULT
from tests.support.batch import Batch
from tests.support.op_calls import ints, ops
from tests.support.retrieval import chosen, decode_step, key_lists, reading, small_sparse

# The general kernels take at least seven launches.
SHORT, SHORT_SANITIZED = (dataclasses.replace(each, most_launches=5) for each in (PLAIN, SANITIZED))
FIXED = 44  # sink and local tokens of `small_sparse`


@pytest.fixture(params=["simt", pytest.param("simt-asan", marks=pytest.mark.slow), "cuda"])
def plain(request):
    simulated = {"simt": SHORT, "simt-asan": SHORT_SANITIZED}
    return simulated.get(request.param) or request.getfixturevalue("real_gpu")


def batch_of(backend, k, sparse, heads=4, kv_dtype="bf16", **options):
    batch = Batch(backend, kv_dtype=kv_dtype, heads=heads, kv_heads=k.shape[1], head_dim=128, sparse=sparse, **options)
    batch.add(k.to(backend.device), k.to(backend.device))
    return batch


def choice(backend, k, q, sparse, kv_dtype="bf16", **options):
    batch = batch_of(backend, k, sparse, q.shape[1], kv_dtype)
    with backend.active():
        return chosen(batch, batch.seqs[0], q.to(backend.device), **options)


@pytest.mark.parametrize(("group", "kv_dtype"), [(1, "f32"), (2, "q8_0"), (3, "rot4"), (4, "bf16")])
@pytest.mark.parametrize("budget", [300, 3000])
@pytest.mark.parametrize("compensate", [False, True])
def test_they_choose_nearly_the_keys_of_the_general_kernels(plain, group, kv_dtype, budget, compensate):
    sparse = small_sparse(budget, compensate=compensate)
    call = torch.randn(9001, 2, 128) + 5, torch.randn(1, 2 * group, 128), sparse, kv_dtype
    general = choice(PLAIN if plain.device == "cpu" else plain, *call, window=10**6)
    for actual, expected in zip(choice(plain, *call), general, strict=True):
        assert len(actual) == budget and {*range(4), *range(9001 - 40, 9001)} < {*actual}
        assert len({*actual} & {*expected}) >= 0.95 * budget


@pytest.mark.parametrize("kv_dtype", ["bf16", "q4_1", "rot4"])
@pytest.mark.parametrize("scale", [0.1, -0.1])
def test_keys_without_a_usable_sketch_are_scored_exactly(plain, kv_dtype, scale):
    """One wide channel, which the query does not look at, leaves every sketch unusable. The last one is unfinished."""
    k, q = torch.randn(3030, 1, 128), torch.randn(1, 1, 128)
    k[..., 7] *= 40
    q[..., 7] = 0
    batch = batch_of(plain, k, small_sparse(305, local_tokens=1), 1, kv_dtype)
    assert not batch.cache.storage(0).summaries.view(torch.int32)[..., 0].any()
    best = (scale * batch.stored()[0][0][4:-1, 0].cpu() @ q[0, 0]).topk(280).indices + 4
    with plain.active():
        (keys,) = chosen(batch, batch.seqs[0], q.to(plain.device), scale=scale)
    assert len(keys) == 305 and {*best.tolist()} < {*keys}


@pytest.mark.parametrize("budget", [FIXED + 32, 300, 6000])
def test_thousands_of_equal_scores_go_to_the_later_keys(plain, budget):
    (keys,) = choice(plain, torch.randn(20_000, 1, 128), torch.zeros(1, 2, 128), small_sparse(budget))
    assert keys == [*range(4), *range(20_004 - budget, 20_000)]


@pytest.mark.parametrize("offset", [0, 3000])
def test_each_head_gets_its_share_of_the_keys_whatever_its_scores(plain, offset):
    """Three heads look at a channel each. Their keys are planted by strength, and the fourth has only ties."""
    k, q = torch.zeros(20_000, 1, 128), torch.zeros(1, 4, 128)
    places = (100 + torch.randperm(15_000))[: 3 * 400].view(3, 400)
    for head, loudness in enumerate([0.1, 1, 100]):
        k[places[head], 0, head], q[0, head, head] = torch.linspace(20, 4, 400), loudness
    k[..., 31], q[0, :3, 31] = offset, 1
    (keys,) = choice(plain, k, q, small_sparse(FIXED + 4 * 200, compensate=False))
    assert all(170 <= count <= 230 for count in torch.isin(places, torch.tensor(keys)).sum(1).tolist())
    assert 170 <= sum(key >= 19_000 for key in keys) - 40 <= 230


def test_a_key_that_is_not_a_number_displaces_none(plain):
    k, q = torch.randn(2048, 1, 128), torch.randn(1, 1, 128)
    k[[500, 1024]], k[1030] = torch.nan, 3 * q[0]
    (keys,) = choice(plain, k, q, small_sparse())
    assert len(keys) == 200 and 1030 in keys and not {500, 1024} & {*keys}


@pytest.mark.parametrize("block_size", [32, 128])
def test_a_ragged_step_reads_what_each_query_would_choose_alone(plain, block_size):
    lengths, counts = [2100, 90, 201, 700, 300], [3, 1, 2, 0, 1]
    with plain.active():
        batch = Batch(plain, lengths, "bf16", heads=8, head_dim=128, sparse=small_sparse(), block_size=block_size)
        q, step = batch.queries(7), decode_step(batch, counts)
        keys = (read := reading(batch.cache, 0, step, q))["visible"]
        assert_attention(*batch.cache.attend(0, step, q, return_lse=True), q, batch.stored(), counts, "bf16", **read)
        lists = key_lists(keys)
        assert [len(own[0]) for own in lists] == [200, 200, 200, 90, 200, 200, 200]
        assert [own[1][-1] for own in lists] == [2097, 2098, 2099, 89, 199, 200, 299]
        assert chosen(batch, batch.cache.fork(batch.seqs[0], 2098), q[:1]) == lists[0]


def test_the_size_of_the_gpu_and_the_order_of_its_threads_change_no_key():
    call = torch.randn(20_000, 1, 128), torch.randn(1, 4, 128), small_sparse(0.1)
    choices = [choice(dataclasses.replace(SHORT, processors=count, seed=count), *call) for count in (1, 7, 132)]
    assert choices[0] == choices[1] == choices[2] and len(choices[0][0]) == 2000


def raw_call(device):
    batch = Batch(DEFAULT, [150, 140], "bf16", head_dim=128, sparse=small_sparse(), max_tokens=320)
    step, (k_pool, v_pool, summaries) = decode_step(batch, [1, 1]), batch.cache.storage(0)
    call = {"q": batch.queries(3), "k_pool": k_pool, "summaries": summaries, "modes": ints(1, 1, 1)}
    call |= {name: getattr(step, name) for name in ("block_table", "cache_seqlens", "cu_seqlens_q")}
    call = {name: x.to(device, copy=True) for name, x in call.items()}
    rule = {"selector": "sketch", "lists": 2, "budget": 60, "width": 70, "keep_sink": 2, "keep_local": 8}
    return call | rule, v_pool.to(device)


@pytest.mark.parametrize("fault", [*BAD_PAGING[:4], ("modes", 0, 2), ("cu_seqlens_q", 0, 1)], ids=str)
def test_a_bad_sequence_is_refused_and_then_gets_nan(plain, fault):
    (call, v_pool), (name, index, value) = raw_call(plain.device), fault
    with plain.active():
        good = ops._retrieve(**call, v_pool=v_pool, compensate=True)[:3]
        call[name][index] = value
        out, lse, keys = ops._retrieve(**call, v_pool=v_pool, compensate=True)[:3]
    assert (good[2] >= 0).sum(2).tolist() == [[60, 60], [60, 60], [0, 0]]
    bad = 3 if name == "cu_seqlens_q" else 1
    assert (keys[:bad] == -2).all() and out[:bad].isnan().all() and lse[:bad].isnan().all()
    assert_same([x[bad:] for x in (out, lse, keys)], [x[bad:] for x in good])


def test_a_width_below_the_sink_and_local_tokens_keeps_the_nearest(plain):
    with plain.active():
        assert ops.select(**raw_call(plain.device)[0] | {"width": 9})[0, 0].tolist() == [0, *range(142, 150)]


def test_more_tokens_than_the_workspace_holds_take_several_rounds(gpu):
    call, _ = raw_call(gpu.device)
    wide = torch.nn.functional.pad(call["block_table"], (0, 2**18))  # 150 MB a token
    with gpu.active():
        assert_same(ops.select(**call | {"block_table": wide}), ops.select(**call))
