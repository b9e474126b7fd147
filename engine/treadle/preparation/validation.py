"""What can be refused from a request alone."""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import msgspec
from msgspec.structs import replace

from treadle.combinations import clashes, idle_controls
from treadle.errors import RequestError
from treadle.request import PROMPT_FIELDS, Request, Sampling


def validated(request: Request) -> Request:
    """A copy in plain types that has passed the checks of a JSONL line, and those across its fields."""
    if not isinstance(request.sampling, Sampling):
        raise RequestError(f"`sampling` must be a Sampling, not a {type(request.sampling).__name__}")
    if not (request.stop_when is None or callable(request.stop_when)):
        raise RequestError("`stop_when` must be a function of the text and the token ids")
    try:
        fields = msgspec.to_builtins(
            request.given_fields(), builtin_types=(bytes, bytearray), str_keys=True, enc_hook=_plain
        )
        plain = Request.from_fields(fields)
        msgspec.json.encode(fields)  # what cannot be written to a result is refused now
    except UnicodeEncodeError as error:
        surrogate = ord(error.object[error.start])
        raise RequestError(
            f"the text is not valid Unicode: it has the lone surrogate U+{surrogate:X}"
        ) from None
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"the request cannot be written as JSON: {error}") from None

    given = [name for name in PROMPT_FIELDS if name in fields]
    if len(given) != 1:
        found = " and ".join(f"`{name}`" for name in given) or "none"
        raise RequestError(f"give exactly one of `prompt`, `messages` and `token_ids`; found {found}")
    if not fields[given[0]]:
        raise RequestError(f"`{given[0]}` is empty")
    for problem in chain(clashes(plain), idle_controls(plain)):
        raise RequestError(problem)
    return replace(
        plain,
        stop_when=request.stop_when,
        meta=request.meta,
        origin=request.origin,
        number=request.number,
        occurrence=request.occurrence,
    )


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):  # arrays, tensors and their scalars
        return value.tolist()
    if isinstance(value, str):
        return str(value)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Sequence):
        return list(value)
    raise TypeError(f"it holds a value of type {type(value).__name__}")
