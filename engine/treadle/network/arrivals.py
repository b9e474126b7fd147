"""The one event that a server adds to its source's."""

from msgspec import Struct

from treadle.request import Request, Unreadable


class Arrived(Struct, frozen=True):
    """A client has asked for a job. This comes before any of its events."""

    job: int
    request: Request | Unreadable
