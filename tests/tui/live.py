"""The dashboard on a real engine, driven by keys."""

import asyncio
import time
from contextlib import asynccontextmanager

from textual import events

from treadle.options import Options
from treadle.runs.results import ResultsFile
from treadle.runs.resume import Ledger
from treadle.runs.run import Run
from treadle.runs.schedule import Entry, Load, schedule
from treadle.worker import Worker
from treadle_tui.dashboard.app import Dashboard
from treadle_tui.session import Session
from treadle_tui.terminal import Interruption

PATIENCE_S = 60


class Driver:
    def __init__(self, pilot, session):
        self.pilot, self.app, self.session = pilot, pilot.app, session
        self.board, self.debugger = session.board, session.debugger

    @property
    def screen(self):
        return "\n".join(strip.text for strip in self.app.screen._compositor.render_strips())

    def record(self, job):
        return self.session.run.ledger.read(job)

    async def press(self, *keys):
        await self.pilot.press(*keys)

    async def paste(self, text):
        self.app.post_message(events.Paste(text))
        await self.pilot.pause()

    async def answer(self, key, text):
        await self.press(key)
        await self.paste(text)
        await self.press("enter")

    async def choose(self, key, name):
        """From the command palette, or the list of settings."""
        await self.press(key)
        await self.paste(name)
        await self.until(lambda: self.app.screen.query_one("CommandList").highlighted is not None)
        await self.press("enter")
        await self.until(lambda: len(self.app.screen_stack) == 1)
        await self.pilot.pause()

    async def until(self, *wanted):
        """Each is text on the screen, or a function."""
        deadline = time.monotonic() + PATIENCE_S
        while True:
            self.app.take_events()
            await asyncio.sleep(0.01)
            screen = self.screen
            if all(each() if callable(each) else each in screen for each in wanted):
                return screen
            assert time.monotonic() < deadline, screen

    async def finish(self):
        await self.until(lambda: self.board.ready and self.board.over)


@asynccontextmanager
async def driving(model, path, requests, *, size=(80, 24), load=None, defaults=None, **options):
    """With requests it starts halted, like `treadle debug`, and with none it is `treadle chat`."""
    load = load or Load()
    with ResultsFile(path) as file:
        ledger = Ledger(file, schedule([Entry(each) for each in requests], load), load, {})
        session = Session(Run(Worker(model, Options(threads=1, **options)), ledger), model, defaults)
        if requests:
            session.debugger.halt()
        session.run.start()
        try:
            async with Dashboard(session, Interruption(), chatting=not requests).run_test(size=size) as pilot:
                driver = Driver(pilot, session)
                await driver.until("before the first step" if requests else "ready")
                yield driver
        finally:
            session.close()
