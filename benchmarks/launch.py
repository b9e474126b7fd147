"""Runs one task on one engine, in a process of its own."""

import os
import subprocess
import tempfile
from pathlib import Path

import msgspec
import psutil

from benchmarks.trial import Outcome, Scoring, Timing

ROOT = Path(__file__).parent.parent
LOG_TAIL_CHARACTERS = 2000


class EngineError(Exception):
    """An engine failed, or did not do the work that it was given."""


def launch(python: Path, runner: str, task: Timing | Scoring) -> bytes:
    with tempfile.NamedTemporaryFile() as output:
        process = subprocess.run(
            [python, "-m", f"benchmarks.runners.{runner}", output.name],
            input=msgspec.json.encode(task),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            cwd=ROOT,
        )
        if process.returncode:
            log = process.stdout.decode(errors="replace")[-LOG_TAIL_CHARACTERS:]
            raise EngineError(f"exit status {process.returncode}:\n{log}")
        return Path(output.name).read_bytes()


def _foreign_cpu_seconds() -> float:
    """A running total of the time that others took on this process's cores."""
    cores, own = psutil.cpu_times(percpu=True), os.times()
    busy = sum(
        cores[core].user + cores[core].nice + cores[core].system + cores[core].steal
        for core in psutil.Process().cpu_affinity()
    )
    return busy - own.user - own.system - own.children_user - own.children_system


def time_engine(python: Path, runner: str, task: Timing) -> Outcome:
    foreign_before = _foreign_cpu_seconds()
    outcome = msgspec.json.decode(launch(python, runner, task), type=Outcome)
    workload, lengths = task.workload, outcome.answer_tokens
    if not workload.natural and lengths != [workload.new_tokens] * len(workload.prompts):
        raise EngineError(f"every answer should have {workload.new_tokens} tokens, but they have {lengths}")
    return msgspec.structs.replace(outcome, foreign_cpu_seconds=_foreign_cpu_seconds() - foreign_before)
