import json
from pathlib import Path

import pytest

from treadle.runs.errors import OutputFileError
from treadle.runs.output import OutputFile


@pytest.fixture
def path(tmp_path):
    return tmp_path / "results.jsonl"


def test_each_line_can_be_read_as_soon_as_it_is_appended(path):
    with OutputFile(path) as file:
        file.append({"text": "a\nb", "logprob": float("-inf")})
        assert path.read_text() == '{"text":"a\\nb","logprob":null}\n'
        file.append({"id": 2})
    assert len(path.read_text().splitlines()) == 2


def test_an_existing_file_is_refused(path):
    path.write_text("precious")
    with pytest.raises(OutputFileError, match="--overwrite"):
        OutputFile(path)
    assert path.read_text() == "precious"


def test_overwriting_waits_for_something_to_write(path):
    path.write_text("precious")
    OutputFile(path, overwrite=True).close()
    assert path.read_text() == "precious"
    with OutputFile(path, overwrite=True) as file:
        file.write_document({"completed": 1})
    assert json.loads(path.read_text()) == {"completed": 1}


def test_a_run_that_writes_nothing_leaves_nothing(path):
    OutputFile(path).close()
    assert not path.exists()


def test_a_bad_path_is_found_at_once(tmp_path):
    with pytest.raises(OutputFileError, match="No such file"):
        OutputFile(tmp_path / "missing" / "results.jsonl")
    with pytest.raises(OutputFileError, match="Is a directory"):
        OutputFile(tmp_path, overwrite=True)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_disk_is_named(path):
    path.symlink_to("/dev/full")
    with OutputFile(path) as file, pytest.raises(OutputFileError, match="No space left"):
        file.append({"id": 1})
