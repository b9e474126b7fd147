"""`treadle serve`: claims the port and the files, starts the engine, and shows the clients' jobs."""

import os
import sys
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path

from treadle.errors import OptionError
from treadle.network.server.journal import Journal
from treadle.network.server.server import Server
from treadle.network.server.settings import Settings
from treadle.network.server.traffic import Traffic
from treadle.runs.output import OutputFile
from treadle.runs.report import Report
from treadle.runs.results import ResultsFile
from treadle.worker import Worker
from treadle_tui import terminal
from treadle_tui.serve_board import ServeBoard
from treadle_tui.session import ExitStatus, Session
from treadle_tui.terminal import Interruption
from treadle_tui.watching import Watching


class ServeSession(Session):
    def __init__(self, traffic: Traffic, model: str, url: str):
        self._follow(traffic, ServeBoard(model, url, traffic.clock))

    @property
    def exit_status(self) -> ExitStatus:
        """Being stopped is a server's ordinary end, and its clients' errors are their own."""
        return super().exit_status if self.board.failure else ExitStatus.FINISHED


def named_adapters(pairs: Sequence[str]) -> dict[str, str]:
    adapters: dict[str, str] = {}
    for pair in pairs:
        name, _, folder = pair.partition("=")
        if not (name and folder):
            raise OptionError(f"--adapter: expected NAME=FOLDER, not {pair}")
        if name in adapters:
            raise OptionError(f"--adapter: two are named {name}")
        if not Path(folder).expanduser().is_dir():
            raise OptionError(f"--adapter: {folder} is not a folder")
        adapters[name] = folder
    return adapters


def launch(
    settings: Settings, results: Path | None, report: Path | None, overwrite: bool, watching: Watching
) -> ExitStatus:
    with ExitStack() as stack:
        server = stack.enter_context(closing(Server(settings)))
        journal = report_file = None
        if results or report:
            file = stack.enter_context(ResultsFile(results or Path(os.devnull), overwrite))
            journal = Journal(file, settings.options)
            if report:
                report_file = stack.enter_context(OutputFile(report, overwrite, journal.run_id))
        terminal.tell(f"serving {settings.served_name} at {server.url}/v1")
        interruption, show = stack.enter_context(Interruption()), watching.view()
        traffic = Traffic(server, Worker(settings.model, settings.options), journal)
        session = ServeSession(traffic, settings.served_name, server.url)
        watching.watch(session, settings.options, show, interruption)
        if failure := session.board.failure:
            terminal.complain(failure.message)
        if journal and not journal.file.empty:
            from treadle_tui.report.command import publish

            screen = None if watching.mode == "quiet" else sys.stderr
            publish({str(results or server.url): Report(journal.file)}, None, report_file, None, screen)
        return session.exit_status
