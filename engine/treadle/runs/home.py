"""Where results go when the user names no file."""

import itertools
import os
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec
import platformdirs
import xxhash

from treadle.runs.errors import FileInUseError, OutputFileError
from treadle.runs.results import ResultsFile
from treadle.runs.schedule import Ticket

# An empty file of this kind stands beside a results file until its last job has finished.
UNFINISHED = ".unfinished"
NAME_CHARACTERS = 40


def runs_folder() -> Path:
    return Path(os.environ.get("TREADLE_DATA") or platformdirs.user_data_path("treadle")) / "runs"


def fingerprint(model: str, settings: dict[str, Any], tickets: Sequence[Ticket]) -> str:
    """The same for the same command on the same prompts."""
    digest = xxhash.xxh3_64(msgspec.json.encode((os.fsencode(model), settings), order="sorted"))
    for ticket in tickets:
        digest.update(msgspec.json.encode(ticket.key))
    return digest.hexdigest()


@contextmanager
def file_at_home(name: str, command: str, *, afresh: bool, finished_too: bool) -> Iterator[ResultsFile]:
    """The latest unfinished file of this command that no run holds, or else a new one."""
    folder = runs_folder()
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        file = _earlier(folder, command, finished_too)
        if file and afresh:  # its results stay, but nothing resumes it
            mark_finished(file)
            file.close()
            file = None
        file = file or _new(folder, name, command)
        file.path.with_suffix(UNFINISHED).touch()
    except OSError as error:
        raise OutputFileError(f"cannot write in {folder}: {error.strerror}. Name a file with -o") from None
    try:
        with file:
            yield file
    finally:
        if not file.path.exists():
            mark_finished(file)


def mark_finished(file: ResultsFile) -> None:
    file.path.with_suffix(UNFINISHED).unlink(missing_ok=True)


def _earlier(folder: Path, command: str, finished_too: bool) -> ResultsFile | None:
    for path in sorted(folder.glob(f"*-{command}.jsonl"), key=lambda path: -path.stat().st_mtime):
        if finished_too or path.with_suffix(UNFINISHED).exists():
            with suppress(FileInUseError):
                return ResultsFile(path)
    return None


def _new(folder: Path, name: str, command: str) -> ResultsFile:
    label = re.sub(r"[^\w-]+", "-", Path(name).name.partition(".")[0])[:NAME_CHARACTERS]
    for attempt in itertools.count(1):
        moment = time.strftime("%Y%m%d-%H%M%S") + (f"-{attempt}" if attempt > 1 else "")
        if not (path := folder / f"{moment}-{label}-{command}.jsonl").exists():
            with suppress(FileInUseError):
                return ResultsFile(path)
    raise AssertionError
