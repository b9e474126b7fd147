"""Failures of a run's files."""

from treadle.errors import TreadleError


class PromptFileError(TreadleError):
    """A prompt file as a whole cannot be used."""


class OutputFileError(TreadleError):
    """A results file or report cannot be read or written."""


class FileInUseError(OutputFileError):
    """Another run is writing to the results file."""


class ResumeError(TreadleError):
    """A results file belongs to another run than this one."""
