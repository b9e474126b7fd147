"""What a command line asks for, read and checked before any model is loaded."""

import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from treadle.errors import OptionError
from treadle.options import Options
from treadle.runs.files.layouts import read_record
from treadle.runs.files.prompts import PromptSet, Reading, read_bundled_set, read_prompt_file, read_prompts
from treadle.runs.schedule import Entry, Load, Ticket, schedule
from treadle_tui import terminal
from treadle_tui.sources import Destination
from treadle_tui.text import counted

COMMAND_LINE = "command line"
COLUMNS_LISTED = 30


@dataclass(frozen=True)
class Plan:
    model: str
    options: Options
    prompt_sets: list[PromptSet]
    defaults: Mapping[str, Any]
    load: Load
    destination: Destination = field(default_factory=Destination)

    @cached_property
    def entries(self) -> list[Entry]:
        return [entry for prompt_set in self.prompt_sets for entry in prompt_set.entries]

    @cached_property
    def tickets(self) -> list[Ticket]:
        return schedule(self.entries, self.load)

    def announce(self) -> None:
        """Says how each file was read, so that a wrong guess or a misspelt field is seen."""
        for each in self.prompt_sets:
            if each.name != COMMAND_LINE:
                line = f"{each.name}: {counted(len(each.entries), 'prompt')}, read as {each.recognised}"
                terminal.tell("; ".join(filter(None, [line, extra_columns_note([each])])))
        if (wanted := self.load.num_prompts or 0) > len(self.entries):
            terminal.tell(
                f"there are fewer than {wanted:,} prompts; --repeat runs each of them several times"
            )
        if len(self.tickets) != len(self.entries):
            terminal.tell(f"{counted(len(self.tickets), 'job')} in all")


def check_paths(inputs: Sequence[str | Path], kind: str, outputs: Mapping[str, Path | None]) -> None:
    """Not even --overwrite lets one of a command's files take the place of another."""
    taken = {_identity(Path(file)): kind for file in inputs}
    for flag, path in outputs.items():
        with suppress(OSError):  # opening it names the cause
            if path and not path.is_char_device():
                if other := taken.get(_identity(path)):
                    raise OptionError(f"{flag}: {path} is also {other}")
                taken[_identity(path)] = f"the file of {flag}"


def read_prompt_sets(
    files: Sequence[str], single_job: Mapping[str, Any], reading: Reading
) -> list[PromptSet]:
    if files.count("-") > 1:
        raise OptionError("standard input can be read only once")
    prompt_sets = [_read(file, reading) for file in files]
    if single_job:
        entry, _ = read_record(dict(single_job), reading.defaults, COMMAND_LINE)
        prompt_sets.append(PromptSet(COMMAND_LINE, "", [entry]))
    return prompt_sets or [read_bundled_set(reading)]


def extra_columns_note(prompt_sets: Sequence[PromptSet]) -> str:
    columns = list(dict.fromkeys(column for each in prompt_sets for column in each.extra_columns))
    if len(columns) > COLUMNS_LISTED:
        columns[COLUMNS_LISTED:] = [f"and {len(columns) - COLUMNS_LISTED:,} more"]
    return f"extra columns, kept as meta: {', '.join(columns)}" if columns else ""


def _identity(path: Path) -> object:
    try:
        status = path.stat()
    except OSError:
        return path.resolve()
    return status.st_dev, status.st_ino


def _read(file: str, reading: Reading) -> PromptSet:
    if file != "-":
        return read_prompt_file(Path(file), reading)
    with open(sys.stdin.fileno(), "rb", closefd=False) as stream:
        return read_prompts(stream, reading, "stdin")
