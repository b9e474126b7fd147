"""Failures that are the input's fault. Each message is complete enough to show as it is."""

from collections.abc import Iterator
from contextlib import contextmanager

import msgspec


class TreadleError(Exception):
    pass


class CheckpointError(TreadleError):
    """A model cannot be found, read or run."""


class OptionError(TreadleError):
    """An engine option is out of range, or does not suit this model or computer."""


class RequestError(TreadleError):
    """One request cannot run. The others are not affected."""


def explained(error: msgspec.ValidationError) -> str:
    """Names a field as users write it, not as a JSON path."""
    return str(error).replace("`$.", "`")


@contextmanager
def panics_as_errors() -> Iterator[None]:
    """A Rust library's panic is no `Exception`, and its class cannot be imported."""
    try:
        yield
    except BaseException as error:
        if type(error).__name__ == "PanicException":
            raise ValueError(str(error)) from None
        raise
