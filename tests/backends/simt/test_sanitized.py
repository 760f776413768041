"""The CUDA kernels' known answers, and cases of their own under AddressSanitizer."""

import pytest

from kvstore.native import selfcheck
from tests.backends.simt.gpu import PLAIN, SANITIZED, kernel_names
from tests.kernels.test_operators import fuzz
from tests.support.batch import Batch
from tests.support.op_calls import OPERATORS


@pytest.mark.slow
def test_the_known_answers():
    with PLAIN.active():
        assert not list(selfcheck.failures(selfcheck.HOST))


def test_the_first_use_check_starts_every_kernel():
    with PLAIN.launches() as started:
        assert not list(selfcheck.failures(selfcheck.HOST, short=True))
    assert {name for name, _ in started} == {*kernel_names().values()}


@pytest.mark.slow
def test_the_first_use_check_stays_within_its_memory():
    with SANITIZED.active():
        assert not list(selfcheck.failures(selfcheck.HOST, short=True))


@pytest.mark.slow
@pytest.mark.parametrize("kv_dtype", ["f32", "bf16", "q8_0", "q4_1", "rot4"])
def test_odd_shapes_in_a_full_pool_stay_within_their_memory(kv_dtype):
    with SANITIZED.active():
        shape = {"heads": 3, "kv_heads": 1, "head_dim": 7, "v_head_dim": 261, "max_tokens": 160}
        Batch(SANITIZED, [33, 96], kv_dtype, **shape).check([1, 90], window=40, sink_tokens=3)


@pytest.mark.slow
@pytest.mark.parametrize("name", OPERATORS)
def test_spoiled_arguments_stay_within_their_memory(name):
    with SANITIZED.active():
        fuzz(name, 60)
