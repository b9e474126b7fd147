"""Failures of a run's files."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from treadle.errors import TreadleError


class PromptFileError(TreadleError):
    """A prompt file as a whole cannot be used."""


class OutputFileError(TreadleError):
    """A results file or report cannot be read or written."""


class FileInUseError(OutputFileError):
    """Another run is writing to the results file."""


class ResumeError(TreadleError):
    """A results file belongs to another run than this one."""


@contextmanager
def naming(verb: str, path: Path | str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OutputFileError(f"cannot {verb} {path}: {error.strerror}") from None
