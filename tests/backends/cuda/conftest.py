import pytest

from tests.backends.simt.gpu import PLAIN


@pytest.fixture(params=["simt", "cuda"])
def gpu(request):
    """A back end with the CUDA kernels. It is not yet active, so that a test can ask the CPU first."""
    return PLAIN if request.param == "simt" else request.getfixturevalue("real_gpu")
