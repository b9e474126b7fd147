"""These tests run on the emulation, or with TREADLE_TEST_GPU=1 on the real GPU."""

import os

import pytest

from .random_models import write_model

ON_GPU = os.environ.get("TREADLE_TEST_GPU") == "1"


@pytest.fixture
def emulate(monkeypatch):
    """Call it with each GPU's memory in bytes."""
    if ON_GPU:
        pytest.skip("needs the emulation")
    from . import emulated

    def emulate(*memory_bytes):
        return emulated.install(monkeypatch, *memory_bytes)

    return emulate


@pytest.fixture
def gpu(request):
    if not ON_GPU:
        request.getfixturevalue("emulate")(8 * 10**9)


@pytest.fixture(scope="session")
def small_model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("small"))
