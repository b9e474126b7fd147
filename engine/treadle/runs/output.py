"""The files that a run writes."""

from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import msgspec

from treadle.runs.errors import OutputFileError


class OutputFile:
    """A JSON file that is claimed before a run, but changed only once there is something to put in it.

    So a bad path is found at the start, and a run that gives nothing neither destroys nor leaves a file.
    """

    def __init__(self, path: Path, overwrite: bool = False):
        self.path = path
        self.written = False
        try:
            self._created = not path.exists()
            self._replacing = path.is_file()  # a pipe or a device holds nothing to lose
            if self._replacing and not overwrite:
                raise OutputFileError(f"{path} already exists. Choose another name, or pass --overwrite")
            self._file = path.open("xb" if self._created else "ab")
        except OSError as error:
            raise self._failure(error) from None

    def append(self, record: Any) -> None:
        """Adds one line. It has reached the operating system when this returns."""
        self._write(msgspec.json.encode(record))

    def write_document(self, document: Any) -> None:
        self._write(msgspec.json.format(msgspec.json.encode(document)))

    def close(self) -> None:
        with suppress(OSError):  # only a write that has already been reported can fail here
            self._file.close()
        if self._created and not self.written:
            self.path.unlink(missing_ok=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _write(self, encoded: bytes) -> None:
        try:
            if self._replacing and not self.written:
                self._file.truncate(0)
            self._file.write(encoded + b"\n")
            self._file.flush()
        except OSError as error:
            raise self._failure(error) from None
        self.written = True

    def _failure(self, error: OSError) -> OutputFileError:
        return OutputFileError(f"cannot write {self.path}: {error.strerror}")
