import shutil
import signal

import pytest

from tiny_models import make_tiny_llama


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a tiny random Llama. Tests that change files work on a copy."""
    return str(make_tiny_llama(tmp_path_factory.mktemp("tiny-llama")))


@pytest.fixture(scope="session")
def smol():
    return "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture
def model_copy(tiny_model, tmp_path):
    """The path of a copy of `tiny_model` that a test may change."""
    return shutil.copytree(tiny_model, tmp_path / "model")


@pytest.fixture(scope="session", autouse=True)
def private_folders(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TREADLE_CACHE", str(tmp_path_factory.mktemp("treadle-cache")))
        patch.setenv("TREADLE_DATA", str(tmp_path_factory.mktemp("treadle-data")))
        yield


@pytest.fixture(scope="session", autouse=True)
def signals_that_children_obey():
    """Under nohup, or in the background, they are ignored, and every child would inherit that."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
