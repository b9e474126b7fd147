"""Treadle against itself: what its features cost, how it starts, and how it scales."""

import argparse
import json
import os
import pty
import random
import subprocess
import sys
import tempfile
import termios
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.workloads import PROMPTS
from treadle import Engine, Request, Sampling
from treadle.events import Finished, Stepped
from treadle.options import DEFAULT_MODEL

COMMAND = [sys.executable, "-m", "treadle_tui", "run"]
GREEDY = Sampling(temperature=0)
Lines = Iterator[str]


def prompt_set(name: str, **fields: Any) -> list[Request]:
    return [Request.from_fields(json.loads(line) | fields) for line in (PROMPTS / f"{name}.jsonl").open()]


def in_step(engines: list[Engine], request_sets: list[list[Request]]) -> list[tuple[float, float]]:
    """Each engine's seconds, and the part of them spent outside the backend.

    The one that is behind takes the next steps, so a slow moment of the computer falls on all alike.
    """
    for engine, requests in zip(engines, request_sets, strict=True):
        for request in requests:
            engine.submit(request)
    seconds, computing = [0.0] * len(engines), [0.0] * len(engines)
    while busy := [index for index, engine in enumerate(engines) if engine.busy]:
        index = min(busy, key=seconds.__getitem__)
        start = time.perf_counter()
        while engines[index].busy and time.perf_counter() - start < 0.1:
            computing[index] += sum(
                event.compute_s for event in engines[index].step() if type(event) is Stepped
            )
        seconds[index] += time.perf_counter() - start
    return [(total, total - inside) for total, inside in zip(seconds, computing, strict=True)]


def drafts(model: str, weights: str, _: int) -> Lines:
    for name, count, at_once, temperature in [
        ("chat", 6, 1, 0),
        ("chat", 6, 1, 0.8),
        ("chat", 40, 20, 0),
        ("chat", 40, 20, 0.8),
        ("stress", 48, 20, 0.8),
        ("edit", 6, 1, 0),
    ]:
        requests = prompt_set(name, temperature=temperature, max_new_tokens=128)[:count]
        engines = [
            Engine(model, weights=weights, max_batch=at_once, draft=draft) for draft in ("off", "auto")
        ]
        (off, python_off), (auto, python_auto) = in_step(engines, [requests, requests])
        yield (
            f"{name}, {at_once} at once, temperature {temperature}: drafts take {auto / off:.3f}x the time; "
            f"Python's share is {python_off / off:.1%} without and {python_auto / auto:.1%} with them"
        )


def on_a_terminal(arguments: list[Any], marks: list[bytes]) -> list[float]:
    """Runs the dashboard at 200x60 until it has shown each mark, and returns when it showed them."""
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(ours, (60, 200))
    start, seen = time.perf_counter(), []
    environment = os.environ | {"TERM": "xterm-256color"}
    with subprocess.Popen(
        [*COMMAND, *arguments], stdin=theirs, stdout=theirs, stderr=theirs, env=environment
    ) as process:
        os.close(theirs)
        screen = b""
        for mark in marks:
            while mark not in screen:
                screen = screen[-100:] + os.read(ours, 1 << 16)
            seen.append(time.perf_counter() - start)
        os.write(ours, b"q")
        try:
            while os.read(ours, 1 << 16):
                pass
        except OSError:  # the terminal's other end has closed
            process.wait()
    os.close(ours)
    return seen


def start_up(flags: list[Any]) -> tuple[float, float]:
    """Seconds from the command to its first screen, and to the first token of the stress set."""
    with tempfile.NamedTemporaryFile() as output:
        started = time.time()
        run = [*flags, "--max-new-tokens", "1", "-o", output.name, "--overwrite"]
        screen, _ = on_a_terminal(run, [b"treadle", b"finished"])
        first = json.loads(Path(output.name).read_text().partition("\n")[0])
    return screen, first["released_at"] + first["queue_s"] + first["prefill_s"] - started


def dashboard(model: str, weights: str, repeats: int) -> Lines:
    flags = ["-m", model, "--weights", weights]
    screen, token = map(median, zip(*(start_up(flags) for _ in range(repeats)), strict=True))
    yield f"first screen after {screen:.2f} s, first token after {token:.2f} s"
    with tempfile.NamedTemporaryFile() as report:
        flags += [PROMPTS / "chat.jsonl", "--report", report.name, "--overwrite", "--draft", "off"]
        flags += ["--max-batch", "20", "--max-new-tokens", "128", "--ignore-eos", "--temperature", "0"]
        ratios = []
        for _ in range(repeats):
            subprocess.run([*COMMAND, *flags, "--ui", "quiet"], check=True)
            quiet = json.loads(Path(report.name).read_text())["duration"]
            on_a_terminal(flags, [b"finished"])
            ratios.append(json.loads(Path(report.name).read_text())["duration"] / quiet)
    spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
    yield f"the dashboard takes {median(ratios):.3f} of the time of quiet ({spread})"


def _synthetic(jobs: int, prompt_tokens: int, new_tokens: int) -> list[Request]:
    rng = random.Random(0)
    prompts = ([rng.randrange(100, 30_000) for _ in range(prompt_tokens)] for _ in range(jobs))
    return [
        Request(token_ids=ids, max_new_tokens=new_tokens, ignore_eos=True, sampling=GREEDY) for ids in prompts
    ]


def _resident_mb() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def scaling(model: str, weights: str, _: int) -> Lines:
    def run(requests: list[Request], at_once: int, until: int) -> str:
        with Engine(model, weights=weights, max_batch=at_once, draft="off") as engine:
            loaded, start = _resident_mb(), time.perf_counter()
            for request in requests:
                engine.submit(request)
            submitted, finished = time.perf_counter(), 0
            while finished < until:
                finished += sum(type(event) is Finished for event in engine.step())
            running, grown = time.perf_counter() - submitted, _resident_mb() - loaded
            return f"{submitted - start:.2f} s to submit, {running:.2f} s to run, {grown:.0f} MB more memory"

    for jobs in (20, 200):
        yield f"{jobs} jobs at once, 64 + 64 tokens: {run(_synthetic(jobs, 64, 64), jobs, jobs)}"
    for jobs in (500, 50_000):
        yield f"the first 200 of {jobs} queued, 32 + 16 tokens: {run(_synthetic(jobs, 32, 16), 20, 200)}"
    for context in (2048, 8192):
        yield f"one job, {context - 64} + 64 tokens: {run(_synthetic(1, context - 64, 64), 1, 1)}"


def profile(model: str, weights: str, _: int) -> Lines:
    for name, count, at_once, new_tokens in [
        ("stress", 48, 20, 256),
        ("chat", 80, 20, 128),
        ("chat", 3, 1, 256),
    ]:
        engine = Engine(model, weights=weights, max_batch=at_once, draft="off")
        runner = engine._generator.backend.runner
        requests = prompt_set(name, temperature=0, ignore_eos=True, max_new_tokens=new_tokens)[:count]
        before = runner.seconds
        [(total, python)] = in_step([engine], [requests])
        _, products, store, attention, *_ = (
            now - then for now, then in zip(runner.seconds, before, strict=True)
        )
        parts = {"products": products, "attention": store + attention, "Python": python}
        parts["sampling and the rest"] = total - sum(parts.values())
        shares = ", ".join(f"{part} {seconds / total:.1%}" for part, seconds in parts.items())
        yield f"{name}, {at_once} at once, {total:.2f} s: {shares}"


MEASUREMENTS: dict[str, Callable[[str, str, int], Lines]] = {
    "drafts": drafts,
    "dashboard": dashboard,
    "scaling": scaling,
    "profile": profile,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.costs", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=MEASUREMENTS, default=list(MEASUREMENTS))
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--weights", default="stored", choices=("stored", "q8", "q4"))
    parser.add_argument("--repeats", type=int, default=5, help="of each dashboard run; the median is shown")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as os.environ["TREADLE_DATA"]:  # for the runs' results files
        for name in options.only:
            for line in MEASUREMENTS[name](options.model, options.weights, options.repeats):
                print(f"{name}: {line}", flush=True)


if __name__ == "__main__":
    main()
