"""Treadle: a paged, dynamically batching LLM engine whose jobs replay exactly."""

from typing import TYPE_CHECKING, Any

from treadle.errors import CheckpointError, OptionError, RequestError, TreadleError
from treadle.events import Result
from treadle.request import Request, Sampling

if TYPE_CHECKING:
    from treadle.engine import Engine

__all__ = [
    "CheckpointError",
    "Engine",
    "OptionError",
    "Request",
    "RequestError",
    "Result",
    "Sampling",
    "TreadleError",
]


def __getattr__(name: str) -> Any:
    # The engine brings numpy and the tokenizer, which a front end's first screen should not wait for.
    if name == "Engine":
        from treadle.engine import Engine

        return Engine
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
