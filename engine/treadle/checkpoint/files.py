"""Reading a checkpoint's small files, so that every fault names the file."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from treadle.errors import CheckpointError, explained, panics_as_errors

T = TypeVar("T")
MOST_BYTES = 200 * 10**6  # several times the largest tokenizers


class HubUnreachableError(CheckpointError):
    """There is no network, or the hub is down. What is cached can still be used."""


@contextmanager
def reading(path: Path, *faults: type[Exception]) -> Iterator[None]:
    """Turns a failure to open or parse `path` into a `CheckpointError`."""
    expected: tuple[type[Exception], ...] = (OSError, ValueError, RecursionError, *faults)
    try:
        with panics_as_errors():
            yield
    except CheckpointError:
        raise
    except FileNotFoundError:
        raise CheckpointError(f"{path} is missing") from None
    except expected as error:
        raise CheckpointError(f"cannot read {path}: {error}") from None


def read_bytes(path: Path) -> bytes:
    with reading(path):
        if path.stat().st_size > MOST_BYTES:
            raise ValueError(f"it is larger than {MOST_BYTES // 10**6} MB")
        return path.read_bytes()


def read_text(path: Path) -> str:
    with reading(path):
        return read_bytes(path).decode("utf-8-sig").replace("\r\n", "\n")


def read_json(path: Path, *, optional: bool = False) -> dict[str, Any]:
    """A JSON object. An optional file that is not there reads as an empty one."""
    if optional and not path.exists():
        return {}
    with reading(path):
        # transformers writes Infinity and NaN, which only the standard library's parser accepts.
        content = json.loads(read_bytes(path))
        json.dumps(content, ensure_ascii=False).encode()  # it also accepts lone surrogates, which are no text
    if not isinstance(content, dict):
        raise CheckpointError(f"cannot read {path}: it is not a JSON object")
    return content


def checked(content: object, kind: type[T], source: object) -> T:
    """`content` as a `kind`. `source` says where it came from, should it not be one."""
    try:
        return msgspec.convert(content, kind)
    except msgspec.ValidationError as error:
        raise CheckpointError(f"{source}: {explained(error)}") from None
