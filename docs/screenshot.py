"""Makes docs/dashboard.png from a real run of the stress set. Needs rsvg-convert and the Fira Code font.

Run it as `.venv/bin/python docs/screenshot.py`.
"""

import asyncio
import re
import subprocess
from pathlib import Path

from treadle.options import DEFAULT_MODEL, Options
from treadle.runs.prompts import read_bundled_set
from treadle.worker import Worker
from treadle_tui.board import Board
from treadle_tui.dashboard.app import Dashboard
from treadle_tui.session import Session
from treadle_tui.terminal import Interruption

PICTURE = Path(__file__).with_name("dashboard.png")
SIZE = (150, 44)
# Fewer than the set's jobs, so that every stage is on the screen at once.
MAX_BATCH = 20


def worth_showing(board: Board) -> bool:
    prefilling = any(job.stage == "prefill" and job.computed < job.to_compute for job in board.jobs.values())
    return board.finished >= 12 and prefilling


async def capture(session: Session) -> str:
    dashboard = Dashboard(session, Interruption())
    async with dashboard.run_test(size=SIZE) as pilot:
        await pilot.pause(0.1)
        dashboard.table.action_end(1)
        dashboard.table.action_move(-16)
        while not worth_showing(session.board):
            if session.board.over:
                failure = session.board.failure
                raise SystemExit(failure.message if failure else "the run ended with nothing to show")
            await asyncio.sleep(0.04)
            dashboard.take_events()  # a prefill can be over between two of the dashboard's own frames
        return dashboard.export_screenshot()


def for_rsvg(svg: str) -> str:
    """It drops leading spaces and ignores `textLength`, so the font has to fit the cells by itself."""
    svg = re.sub(r"@font-face \{.*?\}", "", svg, flags=re.DOTALL)
    svg = svg.replace("<text ", '<text xml:space="preserve" ')
    return svg.replace("font-size: 20px", "font-size: 19.825px")


def main() -> None:
    worker = Worker(DEFAULT_MODEL, Options(max_batch=MAX_BATCH))
    try:
        svg = asyncio.run(capture(Session(worker, DEFAULT_MODEL, read_bundled_set({}).requests)))
    finally:
        worker.close()
    subprocess.run(["rsvg-convert", "--output", PICTURE], input=for_rsvg(svg).encode(), check=True)


if __name__ == "__main__":
    main()
