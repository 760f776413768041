"""Without a host sync nothing can be raised: a sequence with a bad length or id writes nothing and gives NaN."""

import pytest
import torch

from tests.support.accuracy import assert_same
from tests.support.op_calls import ints, ops, valid_calls

BAD_PAGING = [
    ("block_table", (0, 2), 10),
    ("block_table", (0, 2), -1),
    ("cache_seqlens", 0, 161),
    ("cache_seqlens", 0, -1),
    ("released_blocks", 0, -1),
]


def good_and_bad(gpu, name, argument, index, value, **changes):
    """Two calls on separate tensors. The second spoils the first sequence, which has one query, or the step."""
    call = valid_calls("q8_0", "sketch")[name] | changes
    good, bad = (
        {key: x.to(gpu.device, copy=True) if isinstance(x, torch.Tensor) else x for key, x in call.items()}
        for _ in range(2)
    )
    bad[argument][index] = value
    return good, bad


@pytest.mark.parametrize("fault", [*BAD_PAGING, ("cache_seqlens", 0, 149)], ids=str)
def test_update_leaves_out_the_bad_sequence_alone(gpu, fault):
    good, bad = good_and_bad(gpu, "update", *fault)
    pools, others = ("k_pool", "v_pool", "summaries"), good["block_table"][1].long()
    for name in pools:
        good[name].zero_(), bad[name].zero_()
    with gpu.active():
        ops.update(**good), ops.update(**bad)
    for name in pools:
        assert good[name][others].any()
        assert_same(bad[name], torch.zeros_like(bad[name]).index_copy(0, others, good[name][others]))


@pytest.mark.parametrize(
    "fault",
    [
        *BAD_PAGING,
        ("visible", (0, 1, 2), 150),
        ("visible", (0, 0, 0), -2),
        ("visible", (0, 1, 3), 3),
        ("q_positions", 0, 150),
        ("k_positions", (0, 100), -1),
        ("tree_mask", (0, 0), False),
    ],
    ids=str,
)
def test_attend_gives_nan_for_the_bad_sequence_alone(gpu, fault):
    good, bad = good_and_bad(gpu, "attend", *fault)
    with gpu.active():
        for actual, expected in zip(ops.attend(**bad), ops.attend(**good), strict=True):
            assert actual[0].isnan().all()
            assert expected.isfinite().all()
            torch.testing.assert_close(actual[1:], expected[1:])


@pytest.mark.parametrize(
    "fault", [("cu_seqlens_q", 0, 1), ("cu_seqlens_q", 2, 22), ("relative_buckets", 1, 3)], ids=str
)
def test_a_bad_step_gives_nan_for_every_sequence(gpu, fault):
    _, bad = good_and_bad(gpu, "attend", *fault)
    with gpu.active():
        assert all(result.isnan().all() for result in ops.attend(**bad))


@pytest.mark.parametrize("fault", [*BAD_PAGING, ("modes", 0, 3)], ids=str)
def test_select_gives_the_bad_sequence_a_list_that_attend_refuses(gpu, fault):
    good, bad = good_and_bad(gpu, "select", *fault)
    with gpu.active():
        actual, expected = ops.select(**bad), ops.select(**good)
    assert (actual[0] == -2).all()
    assert_same(actual[1:], expected[1:])


@pytest.mark.parametrize("fault", BAD_PAGING, ids=str)
def test_get_and_mass_give_nan_for_what_they_cannot_read(gpu, fault):
    _, get = good_and_bad(gpu, "get", *fault, start=64, stop=96)
    _, mass = good_and_bad(gpu, "_mass", *fault)
    with gpu.active():
        assert all(result.isnan().all() for result in ops.get(**get))
        ops._mass(**mass)
        assert mass["mass"].isnan().flatten(1).float().mean(1).tolist() == [1, 0]


@pytest.mark.parametrize(
    ("keys", "refused"),
    [([5, 5], True), ([5, -1, 5], True), ([131_077, 9, 131_077], True), ([131_077, -1, 5], False), ([5, 6, -1], False)],
    ids=str,
)
def test_a_key_listed_twice_is_found_anywhere_in_a_long_sequence(gpu, keys, refused):
    with gpu.active():
        pool, table = torch.ones(1, 32, 1, 8), torch.zeros(1, 5000, dtype=torch.int32)
        out, _ = ops.attend(pool[0, :1], pool, pool, table, ints(160_000), ints(0, 1), visible=ints([keys]))
    assert (out.isnan() if refused else out == 1).all()
