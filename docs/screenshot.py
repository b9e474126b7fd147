"""Makes the pictures of the docs from real runs. Needs rsvg-convert and the Fira Code font.

Run it as `.venv/bin/python docs/screenshot.py [NAME...]`.
"""

import asyncio
import os
import re
import subprocess
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

from textual import events

from treadle.options import DEFAULT_MODEL, Options
from treadle.request import Request
from treadle.runs.files.prompts import Reading, read_bundled_set, read_prompt_file
from treadle.runs.results import ResultsFile
from treadle.runs.resume import Ledger
from treadle.runs.run import Run
from treadle.runs.schedule import Entry, Load, schedule
from treadle.worker import Worker
from treadle_tui.dashboard.app import Dashboard
from treadle_tui.session import Session
from treadle_tui.terminal import Interruption

DOCS = Path(__file__).parent
ZOOM = 0.7


class Stage:
    def __init__(self, app: Dashboard):
        self.app, self.board, self.debugger = app, app.session.board, app.session.debugger

    async def type(self, text: str) -> None:
        for character in text:
            key = {"\n": "enter", "<": "less_than_sign", " ": "space"}.get(character, character)
            self.app.post_message(events.Key(key, character))
        await asyncio.sleep(0.5)

    async def until(self, reached: Callable[[], object]) -> None:
        while not reached():
            if self.board.failure:
                raise SystemExit(self.board.failure.message)
            await asyncio.sleep(0.04)
            self.app.take_events()  # a prefill can be over between two of the dashboard's own frames

    async def settle(self, keys: str = "") -> None:
        await self.type(keys)
        await self.until(lambda: (self.debugger.halted or self.board.over) and not self.debugger.answer_due)
        await asyncio.sleep(0.3)

    def save(self, name: str) -> None:
        """rsvg drops leading spaces and ignores `textLength`, so the font has to fit the cells by itself."""
        svg = re.sub(r"@font-face \{.*?\}", "", self.app.export_screenshot(), flags=re.DOTALL)
        svg = svg.replace("<text ", '<text xml:space="preserve" ')
        svg = svg.replace("font-size: 20px", "font-size: 19.825px; font-variant-ligatures: none")
        command = ["rsvg-convert", "--zoom", str(ZOOM), "--output", str(DOCS / f"{name}.png")]
        subprocess.run(command, input=svg.encode(), check=True)


@asynccontextmanager
async def staged(
    entries: list[Entry], size: tuple[int, int], halted: bool = True, **options: Any
) -> AsyncIterator[Stage]:
    ledger = Ledger(ResultsFile(Path(os.devnull)), schedule(entries, Load()), Load(), {})
    session = Session(Run(Worker(DEFAULT_MODEL, Options(**options)), ledger), DEFAULT_MODEL)
    if halted:
        session.debugger.halt()
    session.run.start()
    try:
        app = Dashboard(session, Interruption(), chatting=not entries)
        async with app.run_test(size=size):
            stage = Stage(app)
            await stage.until(lambda: session.board.ready and not session.debugger.halting)
            yield stage
    finally:
        session.close()


def one(**fields: Any) -> list[Entry]:
    return [Entry(Request.from_fields(fields))]


async def dashboard() -> None:
    # The batch is smaller than the set, so that every stage is on the screen at once.
    async with staged(read_bundled_set(Reading()).entries, (150, 46), halted=False, max_batch=20) as stage:
        board = stage.board
        await stage.until(lambda: (board.finished >= 12 and board.stages["prefill"]) or board.over)
        stage.save("dashboard")


async def stall() -> None:
    entries = read_prompt_file(DOCS.parent / "prompts" / "chat.jsonl", Reading()).entries[:12]
    async with staged(entries, (180, 42), cache_tokens=1024) as stage:
        await stage.settle("bpreempt\nc")
        await stage.settle("5")
        stage.save("stall")


async def drafts() -> None:
    prompt = "The square of 1 is 1. The square of 2 is 4."
    async with staged(one(prompt=prompt, raw=True, temperature=0, max_new_tokens=100), (100, 24)) as stage:
        await stage.settle("c")
        await stage.settle("4")
        stage.save("drafts")


async def token() -> None:
    prompt = "Why is the sky blue?"
    async with staged(
        one(prompt=prompt, temperature=1.5, top_p=1, top_k=6, max_new_tokens=90), (120, 21)
    ) as stage:
        await stage.settle("c")
        await stage.settle("3")
        await stage.settle("<" * 6)
        stage.save("token")


async def chat() -> None:
    async with staged([], (120, 30), halted=False) as stage:
        conversation = stage.app.session.chat
        assert conversation
        conversation.change("max_new_tokens", "70")
        await stage.settle("What is a treadle? Answer in one sentence.\n")
        conversation.change("n", "3")
        await stage.settle("Write two lines of verse about it.\n")
        stage.save("chat")


if __name__ == "__main__":
    for picture in (dashboard, stall, drafts, token, chat):
        if picture.__name__ in sys.argv[1:] or not sys.argv[1:]:
            asyncio.run(picture())
