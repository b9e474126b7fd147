"""Failures that are the input's fault. Each message is complete enough to show as it is."""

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
