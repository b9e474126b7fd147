"""The flags that stand for fields of `Options`, `Request` and `Sampling`.

A flag is one line in a table here. Its name, type, default and limits come from the field.
"""

import inspect
import re
from collections.abc import Callable, Mapping
from typing import Annotated, Any, TypeVar, get_type_hints

import msgspec
import typer

from treadle.errors import OptionError, RequestError
from treadle.options import Options
from treadle.request import Request, Sampling
from treadle.runs.records import parse_json

ENGINE_FLAGS = {
    "weights": "Number format of the weights.",
    "kv": "Number format of the cache. By default f16, or q8 beside quantised weights.",
    "device": "Where the model runs.",
    "backend": "Native kernels, or the PyTorch reference.",
    "threads": "Compute threads. By default, as many as the process may use.",
    "max_batch": "The most jobs that run at once.",
    "cache_tokens": "Size of the cache. By default, chosen from the model and the memory.",
    "step_tokens": "The most tokens computed in one step.",
    "draft": "Draft tokens from n-grams when that pays, or never.",
    "seed": "Jobs with no seed of their own derive one from this.",
}
JOB_FLAGS = {
    "system": "System message for chats that have none.",
    "raw": "Complete prompts as they are, with no chat template.",
    "add_bos": "Start a raw prompt with the BOS token. By default, as the tokenizer does.",
    "max_new_tokens": "The most tokens to generate.",
    "min_new_tokens": "Do not stop before this many tokens.",
    "ignore_eos": "Go on past the model's end-of-text tokens.",
    "stop": "Stop at this string. Repeat the flag for several.",
    "logprobs": "Record the log-probability of each token.",
    "temperature": "0 is greedy. By default the checkpoint's, or 0.8.",
    "top_k": "Keep the k likeliest tokens; 0 is off. By default the checkpoint's, or 50.",
    "top_p": "Keep tokens up to this total probability. By default the checkpoint's, or 0.8.",
    "min_p": "Drop tokens less likely than this share of the best.",
    "repetition_penalty": "Above 1, discourages tokens already seen.",
}
SINGLE_JOB_FLAGS = {
    "prompt": "Run this prompt.",
    "messages": "Run this chat, a JSON list of messages.",
    "token_ids": "Run these tokens, a JSON list of ids.",
    "id": "That job's id.",
}
_JSON_FLAGS = ("messages", "token_ids")
_TYPES_ON_A_COMMAND_LINE = {"stop": list[str], **dict.fromkeys(_JSON_FLAGS, str)}

Command = TypeVar("Command", bound=Callable[..., None])


def with_field_flags(command: Command) -> Command:
    """Gives a command every flag in the tables. It receives them as `**flags`."""
    signature = inspect.signature(command)
    own = [each for each in signature.parameters.values() if each.kind is not each.VAR_KEYWORD]
    added = [
        *_parameters("Engine", ENGINE_FLAGS, Options),
        *_parameters("Jobs (a line's own fields win)", JOB_FLAGS, Request, Sampling),
        *_parameters("One job, without a file", SINGLE_JOB_FLAGS, Request),
    ]
    command.__signature__ = signature.replace(parameters=own + added)  # type: ignore[attr-defined]
    command.__annotations__ |= {each.name: each.annotation for each in added}
    return command


def engine_options(flags: Mapping[str, Any]) -> Options:
    try:
        return msgspec.convert(_given(flags, ENGINE_FLAGS), Options)
    except msgspec.ValidationError as error:
        raise _naming_the_flag(error) from None


def job_defaults(flags: Mapping[str, Any]) -> dict[str, Any]:
    """The fields that a job takes unless it has its own."""
    fields = _checked(_given(flags, JOB_FLAGS))
    # The engine would refuse these too, but once for every job, and only after loading.
    if "" in fields.get("stop", ()):
        raise OptionError("--stop: the string is empty")
    if fields["min_new_tokens"] > fields["max_new_tokens"]:
        raise OptionError(f"--min-new-tokens is above --max-new-tokens ({fields['max_new_tokens']})")
    return fields


def single_job(flags: Mapping[str, Any]) -> dict[str, Any]:
    """The record of the job that the command line itself gives. It is empty if there is none."""
    record = _given(flags, SINGLE_JOB_FLAGS)
    if record.keys() == {"id"}:
        raise OptionError("--id names the job of --prompt, --messages or --token-ids, and there is none")
    for name in record.keys() & _JSON_FLAGS:
        try:
            record[name] = parse_json(record[name])
        except RequestError as error:
            raise OptionError(f"{_dashed(name)}: {error}") from None
    return _checked(record)


def _parameters(
    panel: str, table: Mapping[str, str], *structs: type[msgspec.Struct]
) -> list[inspect.Parameter]:
    types = {name: hint for struct in structs for name, hint in get_type_hints(struct).items()}
    defaults = {field.name: field.default for struct in structs for field in msgspec.structs.fields(struct)}
    parameters = []
    for name, text in table.items():
        kind, default = _TYPES_ON_A_COMMAND_LINE.get(name, types[name]), defaults[name]
        names = [_dashed(name)] if default is False else []  # a switch that is off needs no --no- form
        option = typer.Option(*names, help=text, rich_help_panel=panel)
        parameters.append(
            inspect.Parameter(
                name,
                inspect.Parameter.KEYWORD_ONLY,
                default=None if default == () else default,
                annotation=Annotated[kind, option],
            )
        )
    return parameters


def _given(flags: Mapping[str, Any], table: Mapping[str, str]) -> dict[str, Any]:
    given = {name: flags[name] for name in table if flags[name] is not None}
    for name, value in given.items():
        try:
            msgspec.json.encode(value)
        except UnicodeEncodeError:
            raise OptionError(f"{_dashed(name)}: this is not UTF-8 text") from None
    return given


def _checked(fields: dict[str, Any]) -> dict[str, Any]:
    try:
        Request.from_fields(fields)
    except RequestError as error:
        raise _naming_the_flag(error) from None
    return fields


def _naming_the_flag(error: Exception) -> OptionError:
    match = re.fullmatch(r"Expected (.*) - at `(?:\$\.)?(\w+).*", str(error))
    return OptionError(f"{_dashed(match[2])}: expected {match[1].replace('`', '')}" if match else str(error))


def _dashed(field: str) -> str:
    return "--" + field.replace("_", "-")
