import pytest

from tests import backends
from tests.simt.gpu import PLAIN


@pytest.fixture
def real_gpu():
    if backends.NO_GPU:
        pytest.skip(f"needs a GPU: {backends.NO_GPU}")
    return backends.GPU


@pytest.fixture(params=["simt", "cuda"])
def gpu(request):
    """A back end with the CUDA kernels. It is not yet active, so that a test can ask the CPU first."""
    return PLAIN if request.param == "simt" else request.getfixturevalue("real_gpu")
