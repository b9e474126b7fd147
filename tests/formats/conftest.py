import pytest

from tiny_families import make_family

from .checks import SIZES


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    """A random Llama with an untied head."""
    return make_family(tmp_path_factory.mktemp("source"), "llama", **SIZES)
