"""What a command line asks for, read and checked before any model is loaded."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from treadle.errors import OptionError
from treadle.options import Options
from treadle.request import Request, Unreadable
from treadle.runs.prompts import PromptSet, read_bundled_set, read_prompt_file, read_prompts
from treadle.runs.records import request_from_record
from treadle_tui import terminal
from treadle_tui.text import counted

COMMAND_LINE = "command line"
COLUMNS_LISTED = 30


@dataclass(frozen=True)
class Plan:
    model: str
    options: Options
    prompt_sets: list[PromptSet]
    output: Path | None
    report: Path | None
    overwrite: bool

    @property
    def requests(self) -> list[Request | Unreadable]:
        return [request for prompt_set in self.prompt_sets for request in prompt_set.requests]

    def announce(self) -> None:
        """Says how each file was read, so that a wrong guess or a misspelt field is seen."""
        for each in self.prompt_sets:
            if each.name != COMMAND_LINE:
                line = f"{each.name}: {counted(len(each.requests), 'job')}, read as {each.format}"
                terminal.tell("; ".join(filter(None, [line, extra_columns_note([each])])))

    def check_paths(self, files: Sequence[str]) -> None:
        """Not even --overwrite lets one of a run's files take the place of another."""
        taken = {Path(file).resolve(): "a prompt file" for file in files}
        for flag, path in (("--output", self.output), ("--report", self.report)):
            if path and not path.is_char_device():
                if other := taken.get(path.resolve()):
                    raise OptionError(f"{flag}: {path} is also {other}")
                taken[path.resolve()] = f"the file of {flag}"


def read_prompt_sets(
    files: Sequence[str], single_job: Mapping[str, Any], defaults: Mapping[str, Any]
) -> list[PromptSet]:
    if files.count("-") > 1:
        raise OptionError("standard input can be read only once")
    prompt_sets = [_read(file, defaults) for file in files]
    if single_job:
        request = request_from_record(single_job, defaults, COMMAND_LINE)
        prompt_sets.append(PromptSet(COMMAND_LINE, "text", [request]))
    return prompt_sets or [read_bundled_set(defaults)]


def extra_columns_note(prompt_sets: Sequence[PromptSet]) -> str:
    columns = list(dict.fromkeys(column for each in prompt_sets for column in each.extra_columns))
    if len(columns) > COLUMNS_LISTED:
        columns[COLUMNS_LISTED:] = [f"and {len(columns) - COLUMNS_LISTED:,} more"]
    return f"extra columns, kept as meta: {', '.join(columns)}" if columns else ""


def _read(file: str, defaults: Mapping[str, Any]) -> PromptSet:
    if file != "-":
        return read_prompt_file(Path(file), defaults)
    with open(sys.stdin.fileno(), "rb", closefd=False) as stream:
        return read_prompts(stream, defaults, "stdin")
