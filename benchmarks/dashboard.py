"""What the dashboard costs with few jobs and with many: a frame, and the answer to each key."""

import argparse
import asyncio
import gc
import random
import time
from pathlib import Path
from statistics import median

from treadle.events import Event, Finished, Generated, Provenance, Queued, Ready, Result, Stepped
from treadle.request import Request, Unreadable
from treadle.runs.results import ResultsFile
from treadle.runs.resume import Ledger
from treadle.runs.run import Run
from treadle.runs.schedule import Entry, Level, Load, schedule
from treadle_tui.dashboard import app
from treadle_tui.dashboard.app import Dashboard
from treadle_tui.session import Session
from treadle_tui.terminal import Interruption

ENGINE = Provenance("benchmark", "0", "stored", "f16", "cpu", "none", "0")
RUNNING = 20
FRAMES = 30
SETTLE_S = 0.15
KEYS = {
    "move": ["j", "k", "pagedown", "pageup", "G", "g"],
    "sort": [*"ssssss", "r", "r"],
    "filter": ["slash", *"error", "escape", "slash", *"pear", "enter", "j", "k", "escape"],
    "others": ["f", "f", "enter", "right", "escape"],
}


class Simulated:
    """A source that costs nothing, so that only the dashboard is timed."""

    def __init__(self) -> None:
        self.events: list[Event] = [Ready(ENGINE, 1, 8192, 64, 100, RUNNING, time.perf_counter())]
        self.running: dict[int, int] = {}
        self._submitted = 0
        self._rng = random.Random(0)

    def submit(self, request: Request | Unreadable) -> int:
        self._submitted += 1
        self.running[self._submitted] = 0
        self.events.append(Queued(self._submitted, str(self._submitted), request, 40, time.perf_counter()))
        return self._submitted

    def step(self, finishing: int) -> None:
        now = time.perf_counter()
        for index, job in enumerate(list(self.running)):
            self.running[job] += 1
            self.events.append(Generated(job, " a pear" * 3, self.running[job], 0, 0, now))
            if index < finishing:
                figures = {
                    "new_tokens": self.running.pop(job),
                    "prompt_tokens": 40,
                    "decode_s": self._rng.random(),
                }
                result = Result(
                    id=str(job),
                    text="a pear " * 60,
                    finish_reason="length",
                    released_at=0,
                    engine=ENGINE,
                    **figures,
                )
                self.events.append(Finished(job, result, now))
        self.events.append(Stepped(1, 0, RUNNING, 0, 50, 10, "", 0.0, now))

    def poll(self, timeout: float = 0.0) -> list[Event]:
        events, self.events = self.events, []
        return events


class Timed(Dashboard):
    CSS_PATH = Path(app.__file__).with_suffix(".tcss")
    painted_at = 0.0

    def take_events(self) -> None:
        """The benchmark draws the frames, so whatever is painted after a key is its effect."""

    def post_display_hook(self) -> None:
        self.painted_at = time.perf_counter()

    async def answer(self, key: str) -> float:
        """From the key's arrival to the last paint that it causes."""
        from textual.events import Key  # not before the dashboard, which sets Textual up

        start = time.perf_counter()
        self.post_message(Key(key, "/" if key == "slash" else key if len(key) == 1 else None))
        await asyncio.sleep(SETTLE_S)
        return max(0.0, self.painted_at - start)


async def measure(jobs: int) -> dict[str, float]:
    """Half of the jobs have finished, and one more finishes in each frame."""
    load, source = Load(levels=(Level(max_concurrency=RUNNING),)), Simulated()
    tickets = schedule([Entry(Request(prompt=f"question {number}")) for number in range(jobs)], load)
    run = Run(source, Ledger(ResultsFile(Path("/dev/null")), tickets, load, {}))
    session = Session(run, ENGINE.model)
    while session.board.finished < jobs // 2 - FRAMES:
        source.step(RUNNING)
        run.advance()
        session.update()
    gc.freeze()
    dashboard, seconds = Timed(session, Interruption()), {}
    async with dashboard.run_test(size=(200, 60)) as pilot:
        await pilot.pause(0.3)
        frames = []
        for _ in range(FRAMES):
            source.step(1)
            run.advance()
            start = time.thread_time()
            Dashboard.take_events(dashboard)
            await asyncio.sleep(0.04)
            frames.append(time.thread_time() - start)
        seconds["frame"] = median(frames)
        for name, keys in KEYS.items():
            seconds[name] = max([await dashboard.answer(key) for key in keys])
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.dashboard", description=__doc__)
    parser.add_argument("--jobs", type=int, nargs="+", default=[100, 100_000])
    for jobs in parser.parse_args().jobs:
        figures = ", ".join(
            f"{name} {1000 * value:.1f} ms" for name, value in asyncio.run(measure(jobs)).items()
        )
        print(f"{jobs:,} jobs: {figures}", flush=True)


if __name__ == "__main__":
    main()
