import pytest

from treadle import Engine
from treadle.decoding.drafting import costs


@pytest.fixture(scope="package")
def tiny(tiny_model):
    with Engine(tiny_model, threads=1) as engine:
        yield engine


@pytest.fixture(scope="package")
def real(smol):
    with Engine(smol, weights="q8") as engine:
        yield engine


@pytest.fixture
def eager_drafts(monkeypatch):
    """Drafts are made whatever this computer's timings are."""
    monkeypatch.setattr(costs, "MARGIN", 0.002)
