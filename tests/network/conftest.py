import pytest

from network.serving import serving
from treadle import Engine


@pytest.fixture(scope="session")
def shared_server(tiny_model):
    with serving(tiny_model) as served:
        yield served


@pytest.fixture
def served(shared_server):
    shared_server.events.clear()
    return shared_server


@pytest.fixture(scope="session")
def engine(tiny_model):
    """What the same requests give with no network in between."""
    with Engine(tiny_model, threads=1) as engine:
        yield engine


@pytest.fixture(autouse=True)
def no_keys(monkeypatch):
    for name in ("TREADLE_API_KEY", "OPENAI_API_KEY", "OPENAI_BASE_URL"):
        monkeypatch.delenv(name, raising=False)
