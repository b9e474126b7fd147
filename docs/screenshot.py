"""Makes docs/dashboard.png from a real run of the stress set. Needs rsvg-convert and the Fira Code font.

Run it as `.venv/bin/python docs/screenshot.py`.
"""

import asyncio
import os
import re
import subprocess
from pathlib import Path

from treadle.options import DEFAULT_MODEL, Options
from treadle.runs.files.prompts import Reading, read_bundled_set
from treadle.runs.results import ResultsFile
from treadle.runs.resume import Ledger
from treadle.runs.run import Run
from treadle.runs.schedule import Load, schedule
from treadle.worker import Worker
from treadle_tui.board import Board
from treadle_tui.dashboard.app import Dashboard
from treadle_tui.session import Session
from treadle_tui.terminal import Interruption

PICTURE = Path(__file__).with_name("dashboard.png")
SIZE = (150, 46)
# Fewer than the set's jobs, so that every stage is on the screen at once.
MAX_BATCH = 20


def worth_showing(board: Board) -> bool:
    return board.finished >= 12 and board.stages["prefill"] > 0


async def capture(session: Session) -> str:
    dashboard = Dashboard(session, Interruption())
    async with dashboard.run_test(size=SIZE) as pilot:
        await pilot.pause(0.1)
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
    ledger = Ledger(
        ResultsFile(Path(os.devnull)), schedule(read_bundled_set(Reading()).entries, Load()), Load(), {}
    )
    session = Session(Run(Worker(DEFAULT_MODEL, Options(max_batch=MAX_BATCH)), ledger), DEFAULT_MODEL)
    session.run.start()
    try:
        svg = asyncio.run(capture(session))
    finally:
        session.close()
    subprocess.run(["rsvg-convert", "--output", PICTURE], input=for_rsvg(svg).encode(), check=True)


if __name__ == "__main__":
    main()
