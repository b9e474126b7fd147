"""The flags that stand for fields of `Options`, `Request` and `Sampling`.

A flag is one line in a table here. Its name, type, default and limits come from the field.
"""

import inspect
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, TypeVar, get_type_hints

import msgspec
import typer

from treadle.combinations import clashes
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
    "step_tokens": "The most tokens computed in one step. 0 is 256, or 2,048 on a GPU.",
    "draft": "auto drafts tokens from n-grams when that pays; off never does; or name a draft model.",
    "prefill": "On a GPU, fast uses library kernels for long prompts, and gives up exact replay.",
    "gpu_split": "Gigabytes for each GPU, such as 20,24. By default, by free memory.",
    "max_seq_len": "The context, in tokens. By default the model's, times --rope-scale.",
    "rope_scale": "Stretch the context by dividing positions by this.",
    "rope_alpha": "Stretch the context by raising the base of RoPE (NTK scaling).",
    "experts_per_token": "How many experts each token goes through. By default the model's.",
    "chat_template": "A Jinja file or a common format, such as chatml, llama3 or alpaca.",
    "seed": "Jobs with no seed of their own derive one from this.",
}
JOB_PANELS = {
    "Jobs (a line's own fields win)": {
        "system": "System message for chats that have none.",
        "chat_template_kwargs": "A JSON object of variables for the chat template.",
        "raw": "Complete prompts as they are, with no chat template.",
        "add_bos": "Start a raw prompt with the BOS token. By default, as the tokenizer does.",
        "token_healing": "Take the prompt's last token back, and let the model complete it.",
        "forced_tokens": "A JSON list of the token ids that the answer starts with.",
        "max_new_tokens": "The most tokens to generate. It is lowered to the space left.",
        "min_new_tokens": "Do not stop before this many tokens.",
        "ignore_eos": "Go on past the model's end-of-text tokens.",
        "stop": "Stop at this string. Repeat the flag for several.",
        "loop_window": "Stop when this many tokens are one phrase, three times or more.",
        "n": "Samples for each prompt.",
        "choice": "Run only this one of them, counted from 0.",
        "priority": "Higher goes first.",
        "logprobs": "Record the log-probability of each token.",
        "top_logprobs": "Record this many of the likeliest tokens at each place.",
        "prompt_logprobs": "Record the log-probability of each token of the prompt.",
        "lora": "A PEFT adapter's folder.",
        "lora_scale": "The adapter's strength.",
    },
    "Sampling": {
        "temperature": "0 is greedy. By default the checkpoint's, or 0.8.",
        "top_k": "Keep the k likeliest tokens; 0 is off. By default the checkpoint's, or 50.",
        "top_p": "Keep tokens up to this total probability. By default the checkpoint's, or 0.8.",
        "min_p": "Drop tokens less likely than this share of the best.",
        "top_a": "Drop tokens less likely than this share of the best one's square.",
        "tfs": "Tail-free sampling; 1 is off.",
        "typical_p": "Typical sampling; 1 is off.",
        "mirostat_tau": "Mirostat v2's target surprise, in bits; 0 is off.",
        "mirostat_eta": "Its learning rate.",
        "temperature_last": "Apply the temperature after the cuts.",
        "dynatemp_low": "Dynamic temperature where the model is sure.",
        "dynatemp_high": "Dynamic temperature where it is not.",
        "dynatemp_exponent": "The curve between the two.",
        "smoothing_factor": "Quadratic smoothing; 0 is off.",
        "smoothing_curve": "Above 1, makes it cubic.",
        "xtc_probability": "How often the likeliest tokens are excluded.",
        "xtc_threshold": "The probability from which a token is one of them.",
    },
    "Penalties and bans": {
        "repetition_penalty": "Above 1, discourages tokens already seen.",
        "frequency_penalty": "Taken off a logit for each time that its token was seen.",
        "presence_penalty": "Taken off a logit if its token was seen.",
        "repetition_range": "Those three look back this many tokens; 0 is all.",
        "repetition_decay": "And then fade over this many.",
        "dry_multiplier": "Discourages continuing a repeat; 0 is off.",
        "dry_base": "How fast that grows with the repeat's length.",
        "dry_allowed_length": "The length from which it applies.",
        "dry_range": "It looks back this many tokens; 0 is all.",
        "dry_sequence_breakers": "Text that ends a repeat. Repeat the flag for several.",
        "logit_bias": "A JSON object of token ids and what to add to their logits.",
        "banned_tokens": "A JSON list of token ids that are never chosen.",
        "allowed_tokens": "A JSON list of the only token ids that are chosen.",
        "ban_eos": "Never choose an end-of-text token.",
        "banned_strings": "Never write this, in any letter case. Repeat the flag for several.",
    },
    "Constraints (at most one)": {
        "json_schema": "Answer with JSON of this schema, or of the one in @FILE.",
        "regex": "Answer with text that matches this.",
        "choices": "Answer with this. Repeat the flag for each choice.",
        "grammar": "Answer in this Lark grammar, or the one in @FILE.",
        "forced_prefix": "Start the answer with this. Repeat the flag to offer several.",
    },
    "Guidance and beams": {
        "negative_prompt": "Steer away from the answer to this.",
        "guidance_scale": "How strongly; 1 is not at all. By default 1.5.",
        "num_beams": "Search over whole answers with this many beams.",
        "length_penalty": "Above 0, that search favours longer answers.",
        "early_stopping": "End it as soon as that many answers are complete.",
        "beams": "Look ahead with this many beams, and stream the answer.",
        "beam_length": "How many tokens ahead. By default 4.",
    },
    "Long contexts": {
        "truncate_prompt_tokens": "Cut longer prompts from the left to this length; -1 is whatever fits.",
        "endless": "When the context is full, drop old tokens and go on.",
        "context_window": "When it counts as full. By default, the model's context.",
        "keep": "The first tokens, which are never dropped or cut.",
        "discard": "How many are dropped at a time. By default half.",
    },
}
JOB_FLAGS = {name: text for panel in JOB_PANELS.values() for name, text in panel.items()}
SINGLE_JOB_FLAGS = {
    "prompt": "Run this prompt.",
    "messages": "Run this chat, a JSON list of messages.",
    "token_ids": "Run these tokens, a JSON list of ids.",
    "id": "That job's id.",
}
_JSON_FLAGS = (
    "chat_template_kwargs",
    "forced_tokens",
    "messages",
    "token_ids",
    "json_schema",
    "logit_bias",
    "banned_tokens",
    "allowed_tokens",
)
_FILE_FLAGS = ("json_schema", "grammar")
_REPEATED_FLAGS = ("stop", "banned_strings", "choices", "forced_prefix", "dry_sequence_breakers")
_TYPES_ON_A_COMMAND_LINE = dict.fromkeys(_REPEATED_FLAGS, list[str]) | dict.fromkeys(
    (*_JSON_FLAGS, "gpu_split"), str
)

Command = TypeVar("Command", bound=Callable[..., None])


def with_field_flags(command: Command, single_job: bool = True) -> Command:
    """Gives a command every flag in the tables. It receives them as `**flags`."""
    signature = inspect.signature(command)
    own = [each for each in signature.parameters.values() if each.kind is not each.VAR_KEYWORD]
    added = [
        *_parameters("Engine", ENGINE_FLAGS, Options),
        *(each for panel in JOB_PANELS.items() for each in _parameters(*panel, Request, Sampling)),
        *_parameters("One job, without a file", SINGLE_JOB_FLAGS if single_job else {}, Request),
    ]
    command.__signature__ = signature.replace(parameters=own + added)  # type: ignore[attr-defined]
    command.__annotations__ |= {each.name: each.annotation for each in added}
    return command


def engine_options(flags: Mapping[str, Any]) -> Options:
    try:
        return msgspec.convert(_given(flags, ENGINE_FLAGS), Options, strict=False)
    except msgspec.ValidationError as error:
        raise _naming_the_flag(error) from None


def job_defaults(flags: Mapping[str, Any]) -> dict[str, Any]:
    """The fields that a job takes unless it has its own."""
    fields = _given(flags, JOB_FLAGS)
    # The engine would refuse these too, but once for every job, and only after loading.
    for problem in clashes(_checked(fields)):
        raise OptionError(re.sub(r"`(\w+)`", lambda match: _dashed(match[1]), problem))
    return fields


def single_job(flags: Mapping[str, Any]) -> dict[str, Any]:
    """The record of the job that the command line itself gives. It is empty if there is none."""
    record = _given(flags, SINGLE_JOB_FLAGS)
    if record.keys() == {"id"}:
        raise OptionError("--id names the job of --prompt, --messages or --token-ids, and there is none")
    _checked(record)
    return record


def _parameters(
    panel: str, table: Mapping[str, str], *structs: type[msgspec.Struct]
) -> list[inspect.Parameter]:
    types = {name: hint for struct in structs for name, hint in get_type_hints(struct).items()}
    defaults = {field.name: field.default for struct in structs for field in msgspec.structs.fields(struct)}
    parameters = []
    for name, text in table.items():
        kind, default = _TYPES_ON_A_COMMAND_LINE.get(name, types[name]), defaults[name]
        names = (
            [_dashed(name)] if default is False or name == "n" else []
        )  # a switch that is off needs no --no- form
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
    given = {}
    for name in table:
        try:
            if flags[name] is not None:
                given[name] = _parsed(name, flags[name])
        except UnicodeError:
            raise OptionError(f"{_dashed(name)}: this is not UTF-8 text") from None
        except (RequestError, OSError) as error:
            raise OptionError(f"{_dashed(name)}: {error}") from None
    return given


def _parsed(name: str, value: Any) -> Any:
    msgspec.json.encode(value)
    if name in _FILE_FLAGS and value.startswith("@"):
        value = Path(value[1:]).expanduser().read_text(encoding="utf-8-sig")
    if name in _JSON_FLAGS:
        return parse_json(value)
    return value.split(",") if name == "gpu_split" else value


def _checked(fields: dict[str, Any]) -> Request:
    try:
        return Request.from_fields(fields)
    except RequestError as error:
        raise _naming_the_flag(error) from None


def _naming_the_flag(error: Exception) -> OptionError:
    match = re.fullmatch(r"Expected (.*) - at `(?:\$\.)?(\w+).*", str(error))
    return OptionError(f"{_dashed(match[2])}: expected {match[1].replace('`', '')}" if match else str(error))


def _dashed(field: str) -> str:
    return "--" + field.replace("_", "-")
