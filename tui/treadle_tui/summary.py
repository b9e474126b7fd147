"""The few lines that stay in the scrollback after a run."""

import itertools
import sys
from collections.abc import Mapping
from typing import Any

from treadle.runs.output import OutputFile
from treadle.runs.report import ratio
from treadle_tui import terminal
from treadle_tui.board import Board
from treadle_tui.styles import styles_for
from treadle_tui.text import counted, draft_outcome, duration, percent, rate, visible

ERRORS_LISTED = 10


def print_errors(board: Board) -> None:
    errors = (job.error for job in board.jobs.values() if job.error)
    for error in itertools.islice(errors, ERRORS_LISTED):
        terminal.complain(visible(error))
    if (more := board.stages["error"] - ERRORS_LISTED) > 0:
        terminal.complain(f"and {counted(more, 'more error')}")


def print_summary(board: Board, report: Mapping[str, Any], files: Mapping[str, OutputFile | None]) -> None:
    outcomes = {name: report[name] for name in ("completed", "failed", "cancelled")}
    outcomes["not finished"] = len(board.jobs) - board.finished
    rows = {"jobs": ", ".join(f"{count:,} {name}" for name, count in outcomes.items() if count)}
    if report["completed"]:
        rows["jobs"] += f", in {duration(report['duration'])}"
        rows |= _figures(report)
    rows |= {name: str(file.path) for name, file in files.items() if file and file.written}
    style = styles_for(terminal.STDERR)
    print(file=sys.stderr)
    for label, value in rows.items():
        print(f"{style.bold(f'{label:<12}')} {visible(value)}", file=sys.stderr)


def _figures(report: Mapping[str, Any]) -> dict[str, str]:
    prompt_tokens, output_tokens = report["total_input_tokens"], report["total_output_tokens"]
    cached = percent(ratio(report["total_cached_tokens"], prompt_tokens))
    rows = {
        "prompt": f"{counted(prompt_tokens, 'token')}, {cached} from the cache",
        "output": f"{counted(output_tokens, 'token')}, {rate(report['output_throughput'])} tok/s",
    }
    for label, name in (("first token", "ttft"), ("per token", "tpot")):
        if (median := report[f"median_{name}_ms"]) is not None:
            rows[label] = f"median {duration(median / 1000)}, p99 {duration(report[f'p99_{name}_ms'] / 1000)}"
    if drafted := report["spec_decode_draft_tokens"]:
        rows["drafts"] = draft_outcome(report["spec_decode_accepted_tokens"], drafted)
    if report["preemptions"]:
        rows["preemptions"] = f"{report['preemptions']:,}"
    return rows
