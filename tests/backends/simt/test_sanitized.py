"""The CUDA kernels' known answers, and cases of their own under AddressSanitizer."""

import dataclasses

import pytest

from kvstore.native import selfcheck
from tests.backends.cuda import fake_driver
from tests.backends.simt.gpu import PLAIN, SANITIZED, kernel_names
from tests.kernels.test_operators import fuzz
from tests.support.batch import Batch
from tests.support.op_calls import EVERYWHERE

FIRST_USE = selfcheck.checks(short=True, gpu=True)


@pytest.mark.slow
def test_the_known_answers():
    with fake_driver.active(), PLAIN.active():
        selfcheck.require_right_answers(selfcheck.HOST, selfcheck.checks(short=False, gpu=True))


def test_the_first_use_check_starts_every_kernel():
    with PLAIN.launches() as started:
        selfcheck.require_right_answers(selfcheck.HOST, FIRST_USE)
    assert {name for name, _ in started} == {*kernel_names().values()}


def test_the_first_use_check_cuts_the_keys_of_a_few_queries():
    with dataclasses.replace(PLAIN, processors=20).launches() as started:
        FIRST_USE["a few queries after many keys"](selfcheck.HOST)
    (grid,) = (grid for name, grid in started if "TensorMath<2" in name)
    assert grid == 2 * 3 * 2, "runs, blocks of rows and KV heads"


@pytest.mark.slow
def test_the_first_use_check_stays_within_its_memory():
    with SANITIZED.active():
        selfcheck.require_right_answers(selfcheck.HOST, FIRST_USE)


@pytest.mark.slow
@pytest.mark.parametrize("kv_dtype", ["f32", "bf16", "q8_0", "q4_1", "rot4"])
def test_odd_shapes_in_a_full_pool_stay_within_their_memory(kv_dtype):
    with SANITIZED.active():
        shape = {"heads": 3, "kv_heads": 1, "head_dim": 7, "v_head_dim": 261, "max_tokens": 160}
        Batch(SANITIZED, [33, 96], kv_dtype, **shape).check([1, 90], window=40, sink_tokens=3)


@pytest.mark.slow
@pytest.mark.parametrize("name", EVERYWHERE)
def test_spoiled_arguments_stay_within_their_memory(name):
    with SANITIZED.active():
        fuzz(name, 60)
