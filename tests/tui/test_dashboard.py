from contextlib import asynccontextmanager

import pytest
from rich.cells import cell_len
from textual import events

from treadle.events import Failed, Gpu, Loading, Waiting
from treadle.options import Options
from treadle.request import Request, Sampling
from treadle.runs.run import Run
from treadle.worker import Worker
from treadle_tui.dashboard import table
from treadle_tui.dashboard.app import Dashboard
from treadle_tui.session import Session
from treadle_tui.terminal import Interruption
from treadle_tui.text import UNPRINTABLE
from tui.sessions import scripted_session

SMALL, LARGE = (80, 24), (200, 60)
both_sizes = pytest.mark.parametrize("size", [SMALL, LARGE])


class Viewer:
    def __init__(self, pilot):
        self.pilot, self.app = pilot, pilot.app

    async def look(self, *keys):
        """The screen's text after these keys and the next frame."""
        await self.pilot.press(*keys)
        self.app.take_events()
        await self.pilot.pause()
        self.lines = [strip.text for strip in self.app.screen._compositor.render_strips()]
        return "\n".join(self.lines)

    def row(self, number):
        return next(
            (line for line in self.lines if line[1:].split()[:1] == [str(number)] and line[0] != "│"), ""
        )

    @property
    def cursor(self):
        return int(next(line for line in self.lines if line.startswith("▌"))[1:].split()[0])


@asynccontextmanager
async def viewing(session, size=SMALL, notice=""):
    async with Dashboard(session, Interruption(), notice).run_test(size=size) as pilot:
        await pilot.pause()
        yield Viewer(pilot)


async def test_download_and_load_have_bars():
    source, session = scripted_session()
    async with viewing(session) as viewer:
        assert "opening" in await viewer.look()
        assert "the model is loading" in viewer.row(1)
        source.emit(Loading("download", 50_000_000, 200_000_000))
        screen = await viewer.look()
        assert "downloading" in screen and "50 of 200 MB" in screen and screen.count("━") == 76 // 4
        source.emit(Loading("load", 100_000_000, 200_000_000))
        screen = await viewer.look()
        assert "downloading" not in screen and screen.count("━") == 76 // 2


@both_sizes
async def test_each_row_says_what_its_job_is_doing(size):
    source, session = scripted_session(6)
    source.start()
    source.prefill(1, cached=20)
    source.generate(1, "The sky")
    source.step(0.5)
    source.generate(1, " is blue", drafted=4, accepted=3)
    source.prefill(2, computed=20)
    source.emit(Waiting(3, "needs 60 pages, 41 free"))
    source.finish(5, "error", error="a.jsonl:5: too long")
    source.generate(6, "Done.")
    source.finish(6)
    source.step(held=71, queue_reason="the batch is full")
    async with viewing(session, size) as viewer:
        screen = await viewer.look()
        assert all(part in viewer.row(1) for part in ("generating", "2/500", "2.0", "75%", "The sky is blue"))
        assert "prefill" in viewer.row(2) and "━─" in viewer.row(2)
        assert "needs 60 pages, 41 free" in viewer.row(3)
        assert "the batch is full" in viewer.row(4)
        assert "error" in viewer.row(5) and "a.jsonl:5: too long" in viewer.row(5)
        assert "stop_token" in viewer.row(6) and "Done." in viewer.row(6)
        for total in (
            "tiny",
            "cpu avx2 ×2",
            "2/6",
            "2 waiting",
            "1 failed",
            "71% held",
            "25% hits",
            "75% drafts",
        ):
            assert total in screen


@both_sizes
async def test_text_from_models_and_files_is_literal(size):
    text = "[/][b]\x1b[2J\x9b:smile:"
    source, session = scripted_session(
        [Request(id=text, prompt=text, meta={text: "\u202e"}, origin=text)] * 2
    )
    source.start()
    source.generate(1, text)
    source.emit(Waiting(2, text))
    async with viewing(session, size, notice=text) as viewer:
        shown = "[/][b]␛[2J<U+009B>:smile:"
        assert (await viewer.look()).count(shown) >= 3
        assert not UNPRINTABLE.search("".join(viewer.lines))
        assert (await viewer.look("enter")).count(shown) >= 4
        assert not UNPRINTABLE.search("".join(viewer.lines))


@pytest.mark.parametrize("size", [(12, 4), (40, 10), (100, 30), (135, 45)])
async def test_every_line_fills_the_width_at_any_size(size):
    source, session = scripted_session([Request(id="名前" * 20, prompt="日本語 " * 200)] * 60)
    source.start(prompt_tokens=12_345)
    source.generate(1, "漢字👨‍👩‍👧\tx" * 50)
    async with viewing(session, size) as viewer:
        for keys in ([], ["enter"]):
            await viewer.look(*keys)
            assert {cell_len(line) for line in viewer.lines} == {size[0]}


async def test_keys_and_mouse_move_through_the_jobs():
    source, session = scripted_session(100)
    source.start()
    async with viewing(session) as viewer:
        for keys, job in [
            (["j", "down", "k"], 2),
            (["pagedown"], 19),
            (["G"], 100),
            (["j"], 100),
            (["g"], 1),
        ]:
            await viewer.look(*keys)
            assert viewer.cursor == job
        await viewer.pilot.click(viewer.app.table, offset=(20, 5))
        await viewer.look()
        assert viewer.cursor == 5
        for _ in range(5):
            viewer.app.table.post_message(events.MouseScrollDown(None, 5, 5, 0, 0, 0, False, False, False))
        await viewer.look()
        assert not viewer.row(5) and viewer.cursor == 11
        await viewer.pilot.double_click(viewer.app.table, offset=(20, 2))
        assert "job 12" in await viewer.look()


async def test_the_table_follows_the_run_until_it_is_moved():
    source, session = scripted_session(100)
    source.start()
    async with viewing(session) as viewer:
        for job in range(1, 41):
            source.finish(job)
        assert "following" in await viewer.look()
        assert viewer.row(41) and not viewer.row(1)
        await viewer.look("j")
        for job in range(41, 71):
            source.finish(job)
        assert "following" not in await viewer.look()
        assert viewer.row(41) and not viewer.row(71)
        await viewer.look("f")
        assert viewer.row(71)


@both_sizes
async def test_details_show_the_prompt_settings_and_live_output(size):
    request = Request(
        prompt="Why?", system="Be brief.", sampling=Sampling(top_k=7), seed=11, meta={"topic": "sky"}
    )
    source, session = scripted_session([request, Request(prompt="And then?")])
    source.start()
    source.emit(Waiting(2, "shares a prefix with job 1"))
    async with viewing(session, size) as viewer:
        screen = await viewer.look("enter")
        assert all(
            part in screen for part in ("Be brief.", "Why?", "top_k=7", "seed=11", 'topic="sky"', "queue")
        )
        for line in range(100):
            source.generate(1, f"line {line}.\n")
        screen = await viewer.look()
        assert "│ line 99." in screen and "line 0." not in screen
        await viewer.look("home")
        source.generate(1, "more")
        assert "│ line 0." in await viewer.look()
        screen = await viewer.look("right")
        assert "And then?" in screen and "waiting: shares a prefix with job 1" in screen
        assert "settings" not in await viewer.look("escape")
        assert viewer.cursor == 2


async def test_running_jobs_stay_in_view_however_far_apart():
    source, session = scripted_session(500)
    source.start()
    source.generate(3, "a long answer")
    for job in [1, 2, *range(4, 400)]:
        source.finish(job)
    source.generate(450, "a late one")
    async with viewing(session) as viewer:
        await viewer.look()
        assert viewer.row(3) and viewer.row(450) and viewer.cursor == 3


@pytest.mark.parametrize("jobs", [60, 12_000])
async def test_sort_filter_and_follow_keep_the_cursor_on_its_job(jobs):
    source, session = scripted_session(jobs)
    source.start()
    for job in range(1, 51):
        source.finish(job, "length" if job % 10 else "error", decode_s=job * 7 % 50, text=f"pear{job}.")
    async with viewing(session) as viewer:
        await viewer.look("g", "j", "j")
        assert "by slowest" in await viewer.look("s", "s") and viewer.cursor == 3
        assert [viewer.app.table.listing[index] for index in range(3)] == [7, 14, 21]
        assert "by slowest ↑" in await viewer.look("r") and viewer.cursor == 3
        await viewer.look("r", "/", *"error", "enter")
        assert [job for job in range(1, 61) if viewer.row(job)] == [10, 20, 30, 40, 50]
        source.finish(55, "error")
        await viewer.look()
        assert viewer.row(55)
        await viewer.look("escape")
        assert viewer.cursor == 3
        await viewer.look("f")
        assert viewer.row(7) and viewer.app.table.selected.number == 3
        line = (await viewer.look("f")).index("▌")
        source.finish(56, decode_s=99)
        assert (await viewer.look()).index("▌") == line and viewer.cursor == 3


async def test_a_filter_searches_prompts_and_answers_and_can_be_negated():
    source, session = scripted_session(3)
    source.start()
    source.finish(2, text="A Pear")
    async with viewing(session) as viewer:
        for query, jobs in [("pear", [2]), ("!pear", [1, 3]), ("n 3", [3]), ("qxp", [])]:
            await viewer.look("escape", "/", *query)
            assert [job for job in (1, 2, 3) if viewer.row(job)] == jobs
        assert "no job matches" in await viewer.look("enter", "x", "j", "enter")
        assert not source.cancelled


async def test_pause_and_resume():
    source, session = scripted_session()
    source.start()
    source.generate(1, "a")
    async with viewing(session) as viewer:
        await viewer.look()
        await viewer.look("p")
        assert "paused" in viewer.row(1) and "paused by you" in viewer.row(1)
        await viewer.look("p")
        source.generate(1, "b")
        await viewer.look()
        assert "generating" in viewer.row(1)


@both_sizes
async def test_charts_gpus_and_choices(size):
    source, session = scripted_session([Request(prompt="a", n=2, sampling=Sampling(top_k=7))])
    source.start()
    for seconds in (0.7, 0.6, 0.5):
        source.step(seconds, held=25, gpus=(Gpu("H100", 12_300_000_000, 80_000_000_000, 0.95),))
        source.generate(2, "x")
    async with viewing(session, size) as viewer:
        screen = await viewer.look(*"v" * (size == SMALL))
        for part in ("GPU 12.3/80 GB 95%", "first token", "700 ms", "token gap", "600 ms", "cache held"):
            assert part in screen
        assert "#0" in viewer.row(1) and "#1" in viewer.row(2)
        screen = await viewer.look("g", "enter")
        assert "1, of 0 to 1" in screen and "top_k=7" in screen and "num_beams" not in screen


async def test_cancel_acts_once_on_the_selected_job():
    source, session = scripted_session()
    source.start()
    async with viewing(session) as viewer:
        await viewer.look("j", "x")
        await viewer.look("x")
        assert source.cancelled == [2] and "cancelled" in viewer.row(2)


async def test_help_opens_and_closes_while_the_run_goes_on():
    source, session = scripted_session()
    source.start()
    async with viewing(session) as viewer:
        assert "cancel the job" in await viewer.look("?")
        source.finish(1)
        await viewer.look("x")
        assert session.board.finished == 1 and not source.cancelled
        assert "cancel the job" not in await viewer.look("escape")
        assert "stop_token" in viewer.row(1)


async def test_it_stays_open_at_the_end_and_closes_on_a_failure():
    source, session = scripted_session(1)
    source.start()
    source.step(25)
    source.finish(1)
    async with viewing(session) as viewer:
        assert "finished in 0:25" in await viewer.look()
        assert viewer.app.return_code is None
        source.emit(Failed("the disk is full", bad_input=True))
        viewer.app.take_events()
        assert viewer.app.return_code == 0


@pytest.mark.parametrize("jobs", [100, 20_000])
async def test_only_rows_that_changed_in_view_are_drawn(jobs, monkeypatch):
    drawn, draw_row = [], table.row
    monkeypatch.setattr(table, "row", lambda job, *rest: drawn.append(job.number) or draw_row(job, *rest))
    source, session = scripted_session(jobs)
    source.start()
    async with viewing(session) as viewer:
        await viewer.look()
        assert max(drawn) < 24
        for job in range(1, 91):
            source.generate(job, "a start")
        await viewer.look()
        drawn.clear()
        source.generate(3, "in view")
        source.generate(90, "out of view")
        await viewer.look()
        assert drawn == [3]


async def test_a_run_on_the_real_engine(tiny_model):
    requests = [
        Request(prompt="Hello", max_new_tokens=8, ignore_eos=True),
        Request(prompt="", origin="a.jsonl:2"),
        Request(prompt="Go on", max_new_tokens=20, ignore_eos=True),
    ]
    ledger = scripted_session(requests)[1].run.ledger
    session = Session(Run(Worker(tiny_model, Options(threads=1)), ledger), tiny_model)
    session.run.start()
    try:
        async with viewing(session, LARGE) as viewer:
            for _ in range(600):
                if "finished in" in await viewer.look():
                    break
                await viewer.pilot.pause(0.05)
            assert "length" in viewer.row(1) and "8/8" in viewer.row(1)
            assert "a.jsonl:2: `prompt` is empty" in viewer.row(2)
            assert "20 of 20 new" in await viewer.look("s", "G", "enter")
    finally:
        session.close()
    assert session.board.output_tokens == sum(record.new_tokens for record in ledger.file) == 28
