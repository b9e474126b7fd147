import pytest


@pytest.fixture(autouse=True)
def data_folder(tmp_path_factory, monkeypatch):
    """Stands in for the user's, where a run without -o writes."""
    folder = tmp_path_factory.mktemp("data")
    monkeypatch.setenv("TREADLE_DATA", str(folder))
    return folder / "runs"
