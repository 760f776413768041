"""The lean decode kernel. On the simulated GPU a call that takes more than two launches fails."""

import dataclasses

import pytest
import torch

from tests.backends.simt.gpu import PLAIN
from tests.support.accuracy import FORMATS, QUANTIZED_FORMATS, ROTATED_FORMATS, assert_attention, assert_same
from tests.support.backends import DEFAULT
from tests.support.batch import Batch, ExactBatch
from tests.support.op_calls import ints, ops
from tests.support.retrieval import small_sparse

LEAN = dataclasses.replace(PLAIN, most_launches=2)


@pytest.fixture(params=["simt", "cuda"])
def lean(request):
    backend = LEAN if request.param == "simt" else request.getfixturevalue("real_gpu")
    with backend.active():
        yield backend


def lists_of(lengths, lists, width):
    """For one query of each sequence: some of its keys in any order, with gaps."""
    keys = torch.stack([torch.randperm(max(length, width))[:width] for length in lengths for _ in range(lists)])
    keys = keys.view(len(lengths), lists, width)
    return keys.where((keys < torch.tensor(lengths)[:, None, None]) & (torch.rand(keys.shape) < 0.9), -1).int()


def test_the_general_kernel_takes_more_launches():
    with LEAN.active(), pytest.raises(ValueError, match="the call took 4 launches"):
        Batch(LEAN, [40], "bf16", head_dim=96).check([1])


@pytest.mark.parametrize("kv_dtype", FORMATS)
@pytest.mark.parametrize("head_dim", [64, 128, 256, 512])
def test_every_format_at_every_head_size(lean, kv_dtype, head_dim):
    batch = Batch(lean, [150, 1, 33], kv_dtype, heads=4, kv_heads=1, head_dim=head_dim)
    batch.check([1, 1, 1])
    batch.check([1, 1, 1], visible=lists_of([150, 1, 33], 1, 70))


@pytest.mark.parametrize(
    "shift", [pytest.param(n, marks=[pytest.mark.slow] * (n != 3)) for n in range(1, len(FORMATS))]
)
def test_every_pair_of_formats(lean, shift):
    for pair in zip(FORMATS, FORMATS[shift:] + FORMATS[:shift], strict=True):
        Batch(lean, [75], pair, heads=2, kv_heads=1, head_dim=128).check([1])


@pytest.mark.parametrize(("group", "tokens"), [(1, 1), (1, 8), (3, 1), (7, 1), (9, 1), (16, 1), (4, 4), (3, 3), (7, 4)])
@pytest.mark.parametrize(
    ("kv_dtype", "head_dim"), [("bf16", 64), ("q4_1", 128), ("rot4", 256), ("f16", 512), ("f32", 128)]
)
def test_groups_and_speculated_tokens(lean, kv_dtype, head_dim, group, tokens):
    Batch(lean, [97, 2], kv_dtype, heads=2 * group, head_dim=head_dim).check([tokens, tokens])


@pytest.mark.parametrize("kv_dtype", ["f32", "bf16", "q8_0", "rot3"])
@pytest.mark.parametrize("tokens", [1, 3])
def test_windows_softcap_and_sink_logits(lean, kv_dtype, tokens):
    batch = Batch(lean, [300, 70], kv_dtype, heads=2, head_dim=128, block_size=64)
    for options in (
        {"window": 100, "sink_tokens": 4},
        {"window": 9, "sink_tokens": 50, "softcap": 2.0},
        {"causal": False, "sink_logits": torch.tensor([3.0, -torch.inf])},
    ):
        batch.check([tokens, tokens], **options)


@pytest.mark.parametrize("lists", [1, 2, 6])
def test_a_list_for_the_layer_the_kv_head_or_the_head(lean, lists):
    batch = Batch(lean, [900, 50], "rot4", heads=6, head_dim=128)
    visible = lists_of([900, 50], lists, 333)
    visible[0, :, 40:200] = -1
    batch.check([1, 1], visible=visible, window=700, sink_tokens=30)


@pytest.mark.parametrize("lists", [1, 2, 8])
@pytest.mark.parametrize("counts", [[1, 1, 1], [1, 0, 2]], ids=str)
@pytest.mark.parametrize("kv_dtype", ["bf16", "q8_0"])
def test_some_sequences_read_a_list_and_the_others_every_key(lean, kv_dtype, counts, lists):
    batch = Batch(lean, [900, 200, 333], kv_dtype, heads=8, head_dim=128, block_size=64)
    step, q, visible = batch.cache.view(batch.seqs, counts), batch.queries(3), lists_of([900] * 3, lists, 333)
    paging = step.block_table, step.cache_seqlens, step.cu_seqlens_q, kv_dtype, kv_dtype, 128
    result = ops.attend(q, *batch.cache.storage(0)[:2], *paging, visible=visible, use_visible=ints(1, 0, 0))
    visible[1:] = torch.arange(333)
    visible[1, :, 200 if counts[1] else 333 :] = -1
    assert_attention(*result, q, batch.stored(), counts, kv_dtype, visible=visible)


@pytest.mark.parametrize("kv_dtype", ["q4_0", "rot2", ("bf16", "rot3"), ("rot4", "f32")], ids=str)
@pytest.mark.parametrize("head_dim", [64, 128])
def test_exact_tokens(lean, kv_dtype, head_dim):
    batch = ExactBatch(lean, [400, 3, 77], kv_dtype, heads=2, head_dim=head_dim, exact_tokens=70)
    batch.check([1, 1, 1])
    batch.check([3, 3, 3], window=60, sink_tokens=9, sink_logits=torch.randn(2))
    batch.check([1, 1, 1], visible=lists_of([400, 3, 77], 2, 150))


@pytest.mark.parametrize("selector", ["sketch", "minmax"])
def test_one_token_with_its_copy_and_summary_takes_one_launch(selector):
    def stored(backend):
        torch.manual_seed(0)
        batch = Batch(backend, kv_dtype="rot3", exact_tokens=8, sparse=small_sparse(selector=selector), max_tokens=64)
        seq = batch.cache.new_sequence()
        for _ in range(34):
            batch.append(seq, *batch.tokens(1))
        return *batch.cache.storage(0), *batch.cache.pool.copies.storage[0][:2]

    with dataclasses.replace(PLAIN, most_launches=1).active():
        actual = stored(PLAIN)
    assert_same(actual, stored(DEFAULT))


@pytest.mark.parametrize("processors", [1, 2, 132])
@pytest.mark.parametrize("shared_bytes", [99 * 1024, 227 * 1024])
def test_any_gpu_shares_a_ragged_batch(processors, shared_bytes):
    backend = dataclasses.replace(LEAN, processors=processors, shared_bytes=shared_bytes, seed=processors)
    with backend.active():
        Batch(backend, [2500, 0, 33, 700, 140, 1], "bf16", heads=2, head_dim=128).check([1, 1, 0, 3, 1, 0])


def test_more_sequences_than_a_thread_block_has_threads(lean):
    Batch(lean, [1 + seq % 40 for seq in range(300)], "f16", heads=1, kv_heads=1).check([1] * 300)


@pytest.mark.parametrize("kv_dtype", QUANTIZED_FORMATS)
def test_one_huge_query_channel_and_offset_keys_keep_the_accuracy_promise(lean, kv_dtype):
    batch = Batch(lean, kv_dtype=kv_dtype, head_dim=128)
    (k, v), q = batch.tokens(200), batch.queries(1)
    k[..., 5], q[..., 5] = 0, 10_000
    k[..., 70:74] += 200 * (kv_dtype in ROTATED_FORMATS)
    batch.add(k, v)
    batch.check([1], q)


@pytest.mark.parametrize("kv_dtype", FORMATS)
def test_unused_slots_may_hold_nan(lean, kv_dtype):
    batch = Batch(lean, [5], kv_dtype, head_dim=128)
    batch.append(batch.seqs[0], *(torch.full_like(x, torch.nan) for x in batch.tokens(60)))
    batch.cache.truncate(batch.seqs[0], 5)
    batch.check([1])


@pytest.mark.parametrize(
    "fault",
    [
        ("block_table", (0, 2), 10),
        ("block_table", (0, 2), -1),
        ("cache_seqlens", 0, 161),
        ("released_blocks", 0, 1),
        ("first_keys", 0, -1),
        ("visible", (0, 1, 2), 150),
        ("visible", (0, 0, 0), -2),
        ("visible", (0, 1, 3), 3),
    ],
    ids=str,
)
def test_a_bad_sequence_alone_gets_nan(lean, fault):
    name, index, value = fault
    k_pool, v_pool = torch.randn(2, 10, 32, 2, 128).bfloat16()
    call = {"q": torch.randn(2, 4, 128).bfloat16(), "k_pool": k_pool, "v_pool": v_pool, "cu_seqlens_q": ints(0, 1, 2)}
    call.update(block_table=ints([7, 2, 9, 0, 4], [3, 5, 1, 6, 8]), cache_seqlens=ints(150, 40))
    call.update(released_blocks=ints(0, 0), first_keys=ints(0, 0))
    if name == "visible":
        call["visible"] = ints(3, -1, 20, 9).expand(2, 2, 4).clone()
    good = ops.attend(**call)
    call[name][index] = value
    for actual, expected in zip(ops.attend(**call), good, strict=True):
        assert actual[0].isnan().all() and expected.isfinite().all()
        torch.testing.assert_close(actual[1], expected[1])
    call["cu_seqlens_q"][2] = 3
    assert all(result.isnan().all() for result in ops.attend(**call))


def test_a_static_steps_unused_rows_get_zeros(lean):
    batch = Batch(lean, [70], "q8_0", head_dim=128, max_tokens=256)
    step, q = batch.cache.static_step(3, 3, 128), batch.queries(3)
    batch.cache.update(0, batch.cache.extend(batch.seqs, [1], out=step), *batch.tokens(3))
    out = batch.cache.attend(0, step, q)
    assert_same(out[1:], torch.zeros_like(out[1:]))
    torch.testing.assert_close(out[:1], batch.check([1], q[:1])[0], rtol=0, atol=0.01)
