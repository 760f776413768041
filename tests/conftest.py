import re
import zlib

import pytest
import torch
from hypothesis import HealthCheck, settings

from kvstore import _C
from tests.backends.emulated import runners
from tests.backends.simt import gpu
from tests.support import backends

SAMPLED_ONE_IN = 4

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")


def pytest_configure(config):
    config.addinivalue_line("markers", "emulated: is sampled on the emulated back ends by default, not only as `slow`")
    config.addinivalue_line("markers", "native: never runs on a back end in another process")
    config.addinivalue_line("markers", "gpu: needs a GPU; given to `real_gpu` tests and those named for cuda or nccl")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "real_gpu" in item.fixturenames or re.search("cuda|nccl", item.name):
            item.add_marker(pytest.mark.gpu)
    # The back ends that users get here run every case. The others run a fixed sample, with each test's first case.
    whole, seen = (_C.variant(), backends.GPU.name), set()
    for item in items:
        backend = item.callspec.params.get("backend") if hasattr(item, "callspec") else None
        if backend is not None and backend.name not in whole:
            if (item.function, backend) in seen and zlib.crc32(item.name.encode()) % SAMPLED_ONE_IN:
                item.add_marker(pytest.mark.slow)
            seen.add((item.function, backend))


def pytest_generate_tests(metafunc):
    if "backend" not in metafunc.fixturenames:
        return
    marks = {mark.name for mark in metafunc.definition.iter_markers()}
    chosen = list(backends.available())
    if not marks & {"slow", "native"}:
        emulated, sanitized = runners.emulated(), runners.sanitized()
        if "cpu_only" not in metafunc.fixturenames:
            emulated, sanitized = [*emulated, gpu.PLAIN], [*sanitized, gpu.SANITIZED]
        sampled = [each for each in emulated if "emulated" in marks and each.name not in runners.SLOW]
        chosen += [
            pytest.param(each, marks=() if each in sampled else pytest.mark.slow) for each in emulated + sanitized
        ]
    metafunc.parametrize("backend", chosen, indirect=True, ids=lambda backend: backend.name)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture
def backend(request):
    """Run the test once on each back end. Tensors made inside it land on that back end's device."""
    with request.param.active():
        yield request.param


@pytest.fixture
def cpu_only(request):
    """Keeps a test off the CUDA kernels, simulated or real."""
    if "backend" in request.fixturenames and request.getfixturevalue("backend").device != "cpu":
        pytest.skip("this holds on CPUs only")


@pytest.fixture
def default_backend():
    """The back end that users get here, for tests of policy and for those too large to repeat."""
    return backends.DEFAULT


@pytest.fixture
def real_gpu():
    if backends.NO_GPU:
        pytest.skip(f"needs a GPU: {backends.NO_GPU}")
    return backends.GPU


@pytest.fixture
def restore_threads():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)
