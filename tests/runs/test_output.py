from pathlib import Path

import pytest

from treadle.runs.errors import OutputFileError
from treadle.runs.output import OutputFile


@pytest.fixture
def path(tmp_path):
    return tmp_path / "report.json"


def test_an_existing_file_is_refused_unless_it_is_this_runs_own(path):
    path.write_text('{\n  "run": "abc"}')
    for run_id in (None, "other"):
        with pytest.raises(OutputFileError, match="--overwrite"):
            OutputFile(path, run_id=run_id)
    with OutputFile(path, run_id="abc") as file:
        file.write([b"new"])
    assert path.read_text() == "new"


def test_overwriting_waits_for_something_to_write(path):
    path.write_text("precious")
    OutputFile(path, overwrite=True).close()
    assert path.read_text() == "precious"


def test_a_run_that_writes_nothing_leaves_nothing(path):
    OutputFile(path).close()
    assert not path.exists()


def test_a_bad_path_is_found_at_once(tmp_path):
    with pytest.raises(OutputFileError, match="No such file"):
        OutputFile(tmp_path / "missing" / "report.json")
    with pytest.raises(OutputFileError, match="Is a directory"):
        OutputFile(tmp_path, overwrite=True)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_disk_is_named(path):
    path.symlink_to("/dev/full")
    with OutputFile(path) as file, pytest.raises(OutputFileError, match="No space left"):
        file.write([b"{}"])
