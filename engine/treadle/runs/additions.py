"""Jobs that were added to a live run. No prompt file has them, so a hidden file beside the results does."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Self

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from treadle.errors import RequestError
from treadle.request import Request, Unreadable
from treadle.runs.errors import OutputFileError, naming
from treadle.runs.schedule import Addition, Ticket


class _Saved(Struct):
    """A ticket, with its request as flat fields."""

    request: dict[str, Any]
    unreadable: Unreadable | None
    meta: dict[str, Any]
    origin: str | None
    content: str
    occurrence: int
    position: int
    turn: int
    level: Annotated[int, Meta(ge=0)]
    added: Addition

    @classmethod
    def of(cls, ticket: Ticket) -> Self:
        request = ticket.request
        assert ticket.added
        fields, unreadable = (request.given_fields(), None) if isinstance(request, Request) else ({}, request)
        place = ticket.content, ticket.occurrence, ticket.position, ticket.turn, ticket.level, ticket.added
        return cls(fields, unreadable, dict(request.meta), request.origin, *place)

    def ticket(self) -> Ticket:
        request = self.unreadable or replace(Request.from_fields(self.request, self.origin), meta=self.meta)
        return Ticket(
            request, self.content, self.occurrence, self.position, self.turn, self.level, self.added
        )


class _Line(Struct):
    run: str
    jobs: list[_Saved]


class Additions:
    """The file has a line for each addition, and lasts until its jobs have all finished."""

    def __init__(self, results: Path):
        self.path = results.with_name(f".{results.name}.added")
        self._end = 0  # of this run's last whole line

    def read(self, run_id: str) -> list[Ticket]:
        """None of another run, as one that was overwritten, and none of a line that was cut off."""
        with naming("read", self.path):
            data = self.path.read_bytes() if self.path.exists() else b""
        tickets: list[Ticket] = []
        for number, line in enumerate(data.split(b"\n")[:-1], 1):
            try:
                if (saved := msgspec.json.decode(line, type=_Line)).run != run_id:
                    break
                tickets += (each.ticket() for each in saved.jobs)
            except (ValueError, RecursionError, RequestError) as error:
                raise OutputFileError(
                    f"{self.path}:{number}: these added jobs are damaged ({error}). "
                    "Delete the line to go on without them"
                ) from None
            self._end += len(line) + 1
        return tickets

    def append(self, run_id: str, tickets: Sequence[Ticket]) -> None:
        """They are on the disk when this returns. Lines that `read` has not given are dropped."""
        line = msgspec.json.encode(_Line(run_id, list(map(_Saved.of, tickets)))) + b"\n"
        with naming("write", self.path), open(self.path, "ab", opener=_for_its_owner) as file:
            file.truncate(self._end)
            file.write(line)
            file.flush()
            os.fsync(file.fileno())
        self._end += len(line)

    def remove(self) -> None:
        with suppress(OSError):  # if it stays, the next sitting finds nothing in it to run
            self.path.unlink()


def _for_its_owner(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
