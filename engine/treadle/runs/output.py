"""Reports and exports: files that are written whole."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Self

from treadle.runs.errors import OutputFileError, naming

# A report names its run this near to its start.
OPENING_BYTES = 512


def is_stream(path: Path) -> bool:
    """A pipe, a device, or one of the process's own descriptors, wherever the shell has sent that."""
    own = str(path) in {"/dev/stdout", "/dev/stderr"} or path.parent == Path("/dev/fd")
    return own or path.is_fifo() or path.is_char_device()


class OutputFile:
    """A file that is claimed before a run, but changed only once there is something to put in it.

    So a bad path is found at the start, and a run that gives nothing neither destroys nor leaves a file.
    A resumed run may replace its own earlier report, which it knows by `run_id`.
    """

    def __init__(self, path: Path, overwrite: bool = False, run_id: str | None = None):
        self.path = path
        self.written = False
        with naming("write", path):
            self._created = not path.exists()
            self._replacing = not (self._created or is_stream(path))  # a stream holds nothing to lose
            if self._replacing and not (overwrite or _is_replaceable(path, run_id)):
                raise OutputFileError(f"{path} already exists. Choose another name, or pass --overwrite")
            self._file = path.open("xb" if self._created else "ab")

    def write(self, pieces: Iterable[bytes]) -> None:
        with naming("write", self.path), suppress(BrokenPipeError):  # as after `| head`
            if self._replacing:
                self._file.truncate(0)
            self._file.writelines(pieces)
            self._file.flush()
            self.written = True

    def close(self) -> None:
        with suppress(OSError):  # only a write that has already been reported can fail here
            self._file.close()
        if self._created and not self.written:
            self.path.unlink(missing_ok=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _is_replaceable(path: Path, run_id: str | None) -> bool:
    """An empty file is what a killed run leaves."""
    with path.open("rb") as file:
        opening = file.read(OPENING_BYTES)
    return not opening or bool(run_id and f'"run": "{run_id}"'.encode() in opening)
