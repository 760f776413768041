import pytest

from tests.server import models
from tests.server.running import running


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return models.save(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def own(folder):
    with running(folder) as server:
        yield server


@pytest.fixture(autouse=True)
def no_key_from_outside(monkeypatch):
    monkeypatch.delenv("KVSTORE_API_KEY", raising=False)
