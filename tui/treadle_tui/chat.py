"""The jobs that a person adds to a live run: typed prompts, replies, second tries, branches and files."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from treadle.combinations import clashes
from treadle.errors import OptionError, RequestError
from treadle.request import PROMPT_FIELDS, Request, is_chat
from treadle.runs.conversation import follow_up, messages_of, turn
from treadle.runs.files.prompts import Reading, read_prompt_file
from treadle.runs.output import OutputFile
from treadle.runs.records import parse_json
from treadle.runs.schedule import Entry, given_fields
from treadle_tui.job import Job
from treadle_tui.run_board import RunBoard

AHEAD = 1_000_000  # the priority of a job that a person waits for
_SEARCH_FIELDS = ("num_beams", "length_penalty", "early_stopping", "beams", "beam_length")
_OF_A_CONVERSATION = ("system", "chat_template_kwargs", "lora", "lora_scale")
_TEXT_SETTINGS = {"system", "regex", "grammar", "negative_prompt", "lora"}

Fields = dict[str, Any]


class Chat:
    """Each method that adds jobs returns their numbers."""

    def __init__(self, board: RunBoard, defaults: Mapping[str, Any]):
        self._board = board
        self._defaults = dict(defaults)
        self._changes: Fields = {}  # since the start. None takes a setting back to Treadle's default.

    @property
    def settings(self) -> Fields:
        """Those that are not at their defaults."""
        return Request.from_fields(self._defaults | self._changes).given_fields()

    def written(self, name: str) -> str:
        """A setting as `change` reads it."""
        value = self.settings.get(name, "")
        return value if isinstance(value, str) else msgspec.json.encode(value).decode()

    def change(self, name: str, text: str) -> None:
        """`text` is JSON, or plain text for a setting that takes it. None at all is the default."""
        value: Any = text or None
        if text and name not in _TEXT_SETTINGS:
            with suppress(RequestError):
                value = parse_json(text)
        for problem in clashes(Request.from_fields(self._defaults | self._changes | {name: value})):
            raise RequestError(problem)
        self._changes[name] = value

    def ask(self, text: str) -> range:
        return self._add_typed(self.settings | {"prompt": text})

    def reply(self, job: Job, text: str) -> range:
        earlier = _request(job)
        if earlier.token_ids is not None:
            raise RequestError(f"job {job.number} was given as token ids, so it takes no reply")
        fields = self.settings
        if is_chat(earlier):
            fields |= {name: getattr(earlier, name) for name in _OF_A_CONVERSATION} | self._changes
            fields |= {"raw": None, "add_bos": None}
        return self._add_typed(fields | follow_up(earlier, job.text, text))

    def again(self, job: Job, edited: str | None = None) -> range:
        """With another seed, the settings that have been changed since, and any other last turn."""
        earlier = _request(job)
        fields = given_fields(self._board.given(job.number)) | {"seed": None, "system": earlier.system}
        if self._board.added(job.number) == "branch":
            fields |= {"forced_tokens": None, "n": None}
        fields |= {name: getattr(earlier, name) for name in PROMPT_FIELDS} | self._changes
        if edited is not None and earlier.messages:
            fields["messages"] = [*earlier.messages[:-1], {**earlier.messages[-1], "content": edited}]
        elif edited is not None:
            fields |= {"prompt": edited, "token_ids": None}
        return self._add_typed(fields)

    def branch(self, job: Job, tokens: Sequence[int]) -> range:
        """The job once more, with these as its first tokens."""
        earlier = _request(job)
        fields = earlier.to_fields() | dict.fromkeys(_SEARCH_FIELDS) | self._first_in_line()
        name = f"{job.id.partition('@')[0]}@{self._next_number()}"
        request = Request.from_fields(fields | {"id": name, "forced_tokens": list(tokens)})
        origin = f"job {job.number}, from token {len(tokens)}"
        return self._board.add([Entry(replace(request, meta=earlier.meta, origin=origin))], "branch")

    def add_file(self, name: str) -> range:
        prompts = read_prompt_file(_path(name), Reading(self.settings))
        return self._board.add(prompts.entries, "file")

    def _add_typed(self, fields: Fields) -> range:
        request = Request.from_fields(fields | self._first_in_line())
        return self._board.add([Entry(replace(request, id=f"chat-{self._next_number()}"))], "typed")

    def _first_in_line(self) -> Fields:
        return {} if self._board.remote else {"priority": AHEAD}  # not every server takes one

    def _next_number(self) -> int:
        return self._board.run.ledger.next_position


def save_text(job: Job, name: str) -> None:
    _save(name, job.text.encode())


def save_conversation(job: Job, name: str) -> None:
    """As a prompt file that gives this answer again. A chat ends with the answer, which a run leaves out."""
    request = _request(job)
    fields = request.given_fields() | {"id": job.id, "priority": None}
    if is_chat(request):
        fields |= {"prompt": None, "messages": [*messages_of(request), turn("assistant", job.text)]}
    line = {name: value for name, value in fields.items() if value is not None}
    _save(name, msgspec.json.encode(line) + b"\n")


def _save(name: str, data: bytes) -> None:
    path = _path(name)
    with suppress(OSError):  # opening it names the cause
        if path.exists():
            raise OptionError(f"{name} already exists; choose another name")
    with OutputFile(path) as file:
        file.write([data])


def _path(name: str) -> Path:
    with suppress(RuntimeError):  # no such user
        return Path(name).expanduser()
    return Path(name)


def _request(job: Job) -> Request:
    if not isinstance(job.request, Request):
        raise RequestError(f"job {job.number} is no valid request")
    return job.request
