"""A long run through the real command and its dashboard: is memory flat, and does every page come back?"""

import argparse
import atexit
import json
import random
import statistics
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.dashboard_terminal import treadle_on_a_terminal
from treadle.events import Event, Finished, Queued, Stepped
from treadle.options import DEFAULT_MODEL
from treadle.runs.report import Report
from treadle.runs.results import Results
from treadle.worker import Worker

PROMPTS = 200
SAMPLE_S = 5.0
WINDOWS = 6
# From the second window to the last. The first fills caches and histories.
MOST_GROWTH_MB = 2.0
WORDS = "river lock boat hill canal gate water stone night train oak field walker winter bread clock".split()  # noqa: SIM905


def watch_pages(path: str) -> None:
    """Runs inside the command. After a step that leaves no job in the engine, no page may be held."""
    counts = {"jobs": 0, "idle_steps": 0, "most_leaked": 0}
    jobs: set[int] = set()
    poll = Worker.poll

    def watching(worker: Worker, timeout: float = 0.0) -> list[Event]:
        for event in (events := poll(worker, timeout)):
            if type(event) is Queued:
                jobs.add(event.job)
            elif type(event) is Finished:
                jobs.discard(event.job)
                counts["jobs"] += 1
            elif type(event) is Stepped and not jobs:
                counts["idle_steps"] += 1
                counts["most_leaked"] = max(counts["most_leaked"], event.held_pages)
        return events

    Worker.poll = watching
    atexit.register(lambda: Path(path).write_text(json.dumps(counts)))


def write_prompts(path: Path) -> None:
    """Prompts of many lengths that share three openings. One in five has a second turn."""
    rng = random.Random(0)

    def words(most: int) -> str:
        return " ".join(rng.choices(WORDS, k=rng.randint(most // 8, most)))

    openings = [words(120) for _ in range(3)]
    with path.open("w") as file:
        for index in range(PROMPTS):
            text = f"{rng.choice(openings)} {words(120)}"
            own = {"prompt": text, "max_new_tokens": rng.randint(2, 40), "temperature": rng.choice([0, 0.8])}
            print(json.dumps(own if index % 5 else {"turns": [text, words(16)]}), file=file)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--request-rate", type=float, default=1, help="one that the model keeps up with")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder, seconds = Path(name), 60 * options.minutes
        write_prompts(folder / "prompts.jsonl")
        flags = [folder / "prompts.jsonl", "-m", options.model, "--threads", 1, "--cache-tokens", 768]
        flags += ["--request-rate", options.request_rate, "--burstiness", 0.2, "--max-new-tokens", 20]
        flags += ["--shuffle", "--repeat", 2 + int(1.2 * seconds * options.request_rate / PROMPTS)]
        prelude = f"from benchmarks.soak import watch_pages; watch_pages({str(folder / 'pages')!r})"
        with treadle_on_a_terminal(flags, folder, prelude) as terminal:
            process, resident_mb, start = psutil.Process(terminal.process.pid), [], time.perf_counter()
            while time.perf_counter() - start < seconds:
                terminal.read(SAMPLE_S)
                # Mapped files are left out: the system drops their pages at will, which could hide growth.
                memory = process.memory_info()
                resident_mb.append((memory.rss - getattr(memory, "shared", 0)) / 1e6)
        pages = json.loads((folder / "pages").read_text())
        with Results.open(next(folder.glob("runs/*.jsonl"))) as results:
            figures = Report(results).figures()

    size = len(resident_mb) // WINDOWS
    windows = [statistics.median(resident_mb[size * index :][:size]) for index in range(WINDOWS)]
    growth = windows[-1] - windows[1]
    for name in ("completed", "failed", "total_input_tokens", "total_output_tokens", "preemptions"):
        print(f"{name}: {figures[name]:,}")
    print(f"private MB in each sixth: {' '.join(f'{mb:.1f}' for mb in windows)}; growth {growth:+.1f}")
    print(f"pages held after {pages['idle_steps']:,} steps that left no job: at most {pages['most_leaked']}")
    if growth > MOST_GROWTH_MB or pages["most_leaked"] or not pages["idle_steps"] or figures["failed"]:
        raise SystemExit("the soak failed")


if __name__ == "__main__":
    main()
