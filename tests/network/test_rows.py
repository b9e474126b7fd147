"""How the dashboard draws the jobs of a server, a replica and a client."""

import time

from msgspec.structs import replace

from runs.scripted import ENGINE
from treadle import Request, Result
from treadle.events import Finished, Generated, Placed, Queued, Ready, Waiting
from treadle.network.arrivals import Arrived
from treadle_tui import serve_board
from treadle_tui.serve import ServeSession
from tui.sessions import scripted_session
from tui.test_dashboard import LARGE, viewing


def result(**fields):
    return Result(**{"id": "", "finish_reason": "length", "released_at": 0, "engine": ENGINE} | fields)


async def test_a_row_shows_its_replica_and_starts_again_on_another():
    source, session = scripted_session(2)
    source.emit(Ready(ENGINE, 2, 2048, 64, 10, 4, 0.0, replicas=2))
    session.update()
    source.emit(Placed(1, 2), Queued(1, "1", source.requests[0], 5, 0.0), Generated(1, "Lost", 3, 0, 0, 0.1))
    async with viewing(session) as viewer:
        assert "2 replicas" in await viewer.look()
        assert viewer.row(1)[1:].split()[:3] == ["1", "2", "generating"]
        source.emit(Waiting(1, "replica 2 died", restarted=True), Placed(1, 1))
        await viewer.look()
        assert viewer.row(1)[1:].split()[:3] == ["1", "1", "waiting"] and "replica 2 died" in viewer.row(1)
        source.emit(Generated(1, "Again", 1, 0, 0, 0.2))
        assert "Lost" not in await viewer.look() and session.board.output_tokens == 1


async def test_counts_that_a_server_does_not_tell_are_dashes():
    source, session = scripted_session(1)
    remote = replace(ENGINE, url="http://box/v1")
    source.emit(Ready(remote, 0, 0, 0, 0, 0, 0.0))
    session.update()
    request = replace(source.requests[0], max_new_tokens=50)
    source.emit(Queued(1, "1", request, 0, 0.0), Generated(1, "Hello", 0, 0, 0, 0.25))
    async with viewing(session, LARGE) as viewer:
        screen = await viewer.look()
        assert "http://box/v1" in screen and "0 free" not in screen and "0 tok/s" not in screen
        assert viewer.row(1).split()[-8:] == ["-", "-", "-/50", "-", "-", "250", "ms", "Hello"]
        told = result(text="Hello", prompt_tokens=9, new_tokens=2, absent=["cached_tokens"], engine=remote)
        source.emit(Finished(1, told, 0.3))
        assert "9 prompt, - cached, 2 of 50 new" in await viewer.look("enter")
        assert session.board.hit_rate is None


class Clients:
    clock = staticmethod(time.perf_counter)

    def __init__(self):
        self.events = [Ready(ENGINE, 2, 2048, 64, 10, 4, 0.0)]

    def debug(self, command):
        raise AssertionError("nothing here halts the engine")

    def poll(self):
        events, self.events = self.events, []
        return events

    def call(self, job, finished=True):
        request = Request(id=f"call-{job}", prompt=f"question {job}?")
        self.events += [Arrived(job, request), Queued(job, request.id, request, 5, 0.0)]
        self.events.append(Generated(job, "words", 1, 0, 0, 0.1))
        if finished:
            self.events.append(Finished(job, result(id=request.id, new_tokens=1, decode_s=job % 7), 0.2))


async def test_a_servers_dashboard_keeps_the_running_and_the_latest_rows(monkeypatch):
    monkeypatch.setattr(serve_board, "FINISHED_ROWS", 5)
    session = ServeSession(clients := Clients(), "tiny", "http://127.0.0.1:8000")
    async with viewing(session) as viewer:
        assert "no client has called yet" in await viewer.look("j", "enter", "s", "G")
        listing = viewer.app.table.listing
        clients.call(1, finished=False)
        clients.call(2)
        await viewer.look()
        assert "question 2?" in await viewer.look("G", "enter")
        for job in range(3, 200):
            clients.call(job)
        assert "forgotten" in await viewer.look()
        assert "198/199" in await viewer.look("escape")
        assert list(listing._numbers) == [1, *range(195, 200)]
        await viewer.look("s")
        assert list(listing._numbers) == [1, 195, 199, 198, 197, 196]
        await viewer.look("slash", *"197?")
        assert list(listing._numbers) == [197]
    tables = [*vars(session.board).values(), *session.board.columns.values(), *vars(listing).values()]
    assert max(len(each) for each in tables if isinstance(each, dict | list | set)) < 10
