"""One module an engine, each run as `python -m benchmarks.runners.NAME OUTPUT` with a task on its input."""

import re
import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple

import msgspec

from benchmarks.trial import Outcome, Scoring, Setup, Timing, Workload

WARM_UP_PROMPT_TOKENS = 64
WARM_UP_NEW_TOKENS = 16


class Loaded(NamedTuple):
    generate: Callable[[Workload], list[int]]  # gives the number of tokens in each answer
    pid: int  # of the process that holds the model


Load = Callable[[Setup, Workload], AbstractContextManager[Loaded]]
Score = Callable[[Setup, list[int], Path], None]


def _warm_up(workload: Workload) -> Workload:
    """A full batch that shares no prefix with a real prompt, so that the prefix cache stays cold."""
    starts = range(1000, 1000 + workload.at_once)
    prompts = [list(range(start, start + WARM_UP_PROMPT_TOKENS)) for start in starts]
    return Workload("warm-up", prompts, workload.at_once, WARM_UP_NEW_TOKENS, natural=False)


def _peak_bytes(pid: int) -> int:
    # getrusage would count the memory of the parent that this process was forked from.
    status = Path(f"/proc/{pid}/status").read_text()
    return int(re.findall(r"VmHWM:\s*(\d+) kB", status)[0]) * 1024


def serve(load: Load, score: Score) -> None:
    task = msgspec.json.decode(sys.stdin.buffer.read(), type=Timing | Scoring)
    output = Path(sys.argv[1])
    if isinstance(task, Scoring):
        score(task.setup, task.token_ids, output)
        return
    with load(task.setup, task.workload) as engine:
        engine.generate(_warm_up(task.workload))
        start = time.perf_counter()
        answer_tokens = engine.generate(task.workload)
        seconds = time.perf_counter() - start
        output.write_bytes(msgspec.json.encode(Outcome(seconds, answer_tokens, _peak_bytes(engine.pid))))
