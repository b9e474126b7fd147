"""Makes reports and exports, for `treadle report` and at the end of a run."""

import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TextIO

import msgspec

from treadle.errors import OptionError
from treadle.runs.compare import Comparison, compare
from treadle.runs.errors import OutputFileError
from treadle.runs.export import ExportFormat, export
from treadle.runs.output import OutputFile, is_stream
from treadle.runs.report import NO_VALUE, Questions, Report
from treadle.runs.results import Results
from treadle_tui import terminal
from treadle_tui.report import console
from treadle_tui.report.content import Run, sections


def report_on(
    paths: Sequence[Path], questions: Questions, report: Path | None, html: Path | None, overwrite: bool
) -> None:
    with ExitStack() as stack:
        files = [stack.enter_context(Results.open(path)) for path in paths]
        outputs = [
            stack.enter_context(OutputFile(path, overwrite)) if path else None for path in (report, html)
        ]
        names = [f"{letter}: {file.name}" for letter, file in zip("AB", files, strict=False)]
        reports = {
            name if len(files) > 1 else file.name: Report(file, questions)
            for name, file in zip(names, files, strict=True)
        }
        for file, each in zip(files, reports.values(), strict=True):
            if not each.records:
                raise OutputFileError(f"{file.name}: there are no results in it")
        for column in questions.by:
            if all(each.values_of(column) == [NO_VALUE] for each in reports.values()):
                columns = ", ".join({name: None for each in reports.values() for name in each.columns})
                raise OptionError(
                    f"--by: no result has `{column}`; the extra columns are: {columns or 'none'}"
                )
        # A file that goes to standard output must have it to itself.
        taken = any(path and is_stream(path) for path in (report, html))
        publish(
            reports,
            compare(*files) if len(files) > 1 else None,
            outputs[0],
            outputs[1],
            None if taken else sys.stdout,
        )


def publish(
    reports: Mapping[str, Report],
    comparison: Comparison | None,
    report: OutputFile | None,
    html: OutputFile | None,
    screen: TextIO | None,
) -> None:
    runs = [Run(name, each, each.figures()) for name, each in reports.items()]
    if report:
        document = (
            {"runs": [run.figures for run in runs], "answers": comparison} if comparison else runs[0].figures
        )
        report.write([msgspec.json.format(msgspec.json.encode(document)), b"\n"])
    if html:
        from treadle_tui.report.page import page

        html.write([page(runs, sections(runs, comparison, brief=False)).encode()])
    if screen:
        try:
            screen.write(console.drawn(sections(runs, comparison, brief=True), screen))
            screen.flush()
        except BrokenPipeError:  # as after `| head`
            terminal.discard(screen.fileno())


def export_results(path: Path, target: Path, kind: ExportFormat | None, overwrite: bool) -> None:
    kind = kind or ("csv" if target.suffix.lower() == ".csv" else "jsonl")
    target = Path("/dev/stdout") if str(target) == "-" else target
    with Results.open(path) as results, OutputFile(target, overwrite) as output:
        output.write(export(results, kind))
