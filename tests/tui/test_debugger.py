"""The debugger's keys, on a real engine."""

import asyncio
import time
import tracemalloc

import pytest
from msgspec.structs import replace

from runs.scripted import ENGINE
from treadle import Engine, Request, Sampling
from treadle.decoding.drafting import costs
from treadle.events import Drafted, Ready
from treadle.runs.report import Report
from treadle.runs.results import Results
from treadle.runs.schedule import Level, Load
from treadle_tui import history
from treadle_tui.dashboard.actions import GROUPS
from tui.live import driving
from tui.sessions import scripted_session
from tui.test_dashboard import LARGE, viewing

LETTERS = Sampling(temperature=2, top_k=2, top_p=1, allowed_tokens=[81, 82, 83])
REQUESTS = [
    Request(token_ids=[*range(400, 500), number], max_new_tokens=60, seed=number, sampling=LETTERS)
    for number in range(3)
]


@pytest.fixture(autouse=True)
def eager_drafts(monkeypatch):
    monkeypatch.setattr(costs, "MARGIN", 0.002)


@pytest.fixture(scope="module")
def engine(tiny_model):
    return Engine(tiny_model, threads=1)


@pytest.fixture
def debugging(tiny_model, tmp_path):
    return lambda requests=REQUESTS, **settings: driving(tiny_model, tmp_path / "out", requests, **settings)


async def test_a_stepped_and_inspected_run_has_the_tokens_and_latencies_of_a_free_one(debugging, engine):
    # The warm-up makes the engine's numbers differ from the rows'.
    began = time.perf_counter()
    async with debugging(max_batch=2, load=Load(num_warmups=1)) as user:
        await user.press("n")
        await user.until("HALTED", "admitted  job 1", "101 prefill", "compute", "read 101 of 101")
        first = user.debugger.history.last_number
        await user.press("n", "n")
        await user.until(f"after step {first + 2}", "the batch is full", "•2 generating")
        await user.answer("N", "4")
        await user.until(f"after step {first + 6}")
        await user.press("[", "[")
        await user.until(f"looking back at step {first + 4}")
        await user.press("{")
        await user.until("admitted  job 1")
        await user.press("}", "2")
        await user.until('Generated {"job":1', f"after step {first + 6}")
        await user.press("5")
        await user.until("1 shared", "1 with job 2", "◆")
        await user.press("3")
        await user.until("or cut by", "allowed_tokens")
        stood_at = user.board.elapsed(user.board.clock())
        await asyncio.sleep(1.5)
        assert user.board.elapsed(user.board.clock()) == stood_at
        await user.press("1", "G", "u")
        await user.until("job 3 changed")
        assert user.board.job(3).stage != "waiting" or user.board.job(3).reason
        await user.press("c")
        await user.finish()
        records = [user.record(job) for job in (1, 2, 3)]
        at_most = time.perf_counter() - began - 1.5
        assert user.board.elapsed(user.board.clock()) < at_most
    assert [each.token_ids for each in records] == [each.token_ids for each in engine.generate(REQUESTS)]
    assert max(records[0].itl_ms) < 1500 and Report(records).figures()["duration"] < at_most


async def test_breakpoints_halt_at_their_jobs_and_the_load_pattern_waits(debugging):
    load = Load(levels=(Level(request_rate=2),), burstiness=float("inf"), num_warmups=1)
    async with debugging(load=load, size=LARGE) as user:
        await user.answer("b", "begin")
        await user.until("is no breakpoint", "break begin")
        await user.press("escape")
        await user.answer("b", "3:first-token")  # which has not been released
        await user.answer("b", "reject")
        await asyncio.sleep(0.6)
        assert "not yet released" in user.board.why_waiting(user.board.job(2))
        await user.press("c")
        await user.until("job 1 rejected the draft token", "● 3:first-token  ● reject")
        await user.press("4")
        await user.until("by position, job 1", "✗ ", "from ngram")
        await user.answer("b", "reject")
        await user.press("c")
        await user.until("job 3 gave its first token")
        assert user.app.job.number == 3
        await user.press("B", "space")
        await user.finish()
        record, drafts = user.record(1), user.debugger.history.story(1).drafts
        assert (drafts.proposed, drafts.accepted) == (record.draft_tokens, record.accepted_draft_tokens)
        assert user.record(2).released_at - record.released_at > 0.25


async def test_a_branch_keeps_the_start_shares_its_pages_and_is_marked(debugging, engine, tmp_path):
    async with debugging(REQUESTS[:1], draft="off") as user:
        await user.answer("N", "10")
        await user.until("after step 10")
        await user.press("3")
        await user.until("token 10 of 10")
        await user.press("g", "right", "right", "m")
        await user.until("token 3 of 10  sampled", "drafted forced healed")
        await user.answer("=", "83")
        await user.until("job 2 branches from job 1 at token 3")
        await user.press("n", "5")
        await user.until("1 with job 1")
        await user.answer("N", "999")
        await user.until(lambda: user.board.over and user.debugger.halted)
        await user.press("c", "3")
        await user.until("of 60")
        await user.press("g", "right", "right")
        await user.until("token 3 of 60  forced")
        await user.press("right", "down", "enter")
        await user.until("job 3 branches from job 2 at token 4", lambda: user.board.finished == 3)
        original, forced, chosen = (user.record(job) for job in (1, 2, 3))
    assert forced.token_ids[:3] == [*original.token_ids[:2], 83] and forced.cached_tokens >= 64
    assert chosen.token_ids[:3] == forced.token_ids[:3] and chosen.token_ids[3] != forced.token_ids[3]
    assert engine.generate([Request.from_fields(chosen.request)])[0].token_ids == chosen.token_ids
    with Results.open(tmp_path / "out") as results:
        assert Report(results).figures()["added"] == {"branch": 2}


async def test_held_text_rewinds_and_preemptions_are_explained(debugging):
    sampling = replace(LETTERS, temperature=50, top_k=0)
    banned = [replace(each, banned_strings="ab", sampling=sampling) for each in REQUESTS]
    async with debugging(banned, cache_tokens=4 * 64, size=LARGE) as user:
        await user.answer("b", "preempt")
        await user.press("c")
        await user.until("was preempted", "│ preempted job")
        await user.press("B", "g", "c")
        await user.finish()
        await user.press("3")
        await user.until("↶")
        steps = user.debugger.history.steps
        held = next(s for s in steps if any(e.job == 1 and getattr(e, "held", "") for e in s.events))
        user.debugger.looking_at = held.stepped.step
        await user.until("holds back “")


async def test_drafting_the_batch_limit_and_the_theme_change_from_keys_and_the_palette(debugging):
    async with debugging() as user:
        await user.answer("L", "0")
        await user.until("expected a whole number")
        await user.press("backspace", "1", "enter", "D")
        dark = user.app.header._strips[0]
        await user.press("t")
        await user.until(lambda: user.app.header._strips[0] != dark)
        await user.choose("ctrl+p", "continue, up to")
        await user.finish()
        steps = [step.stepped for step in user.debugger.history.steps]
        assert {(len(step.batch), step.draft_rows) for step in steps} == {(1, 0)}


async def test_a_server_is_said_not_to_step():
    source, session = scripted_session()
    source.emit(Ready(replace(ENGINE, url="http://127.0.0.1:1/v1"), 0, 0, 0, 0, 0, source.now))
    async with viewing(session, LARGE) as viewer:
        await viewer.look()
        assert "a server cannot be debugged" in await viewer.look("space")
        assert "a server cannot be debugged" in await viewer.look("3")
        screen = await viewer.look("question_mark")
        assert all(action.text in screen for actions in GROUPS.values() for action in actions)


def test_the_history_stays_the_same_size(monkeypatch):
    monkeypatch.setattr(history, "STEPS_KEPT", 50)
    monkeypatch.setattr(history, "STORIES_KEPT", 20)
    source, _ = scripted_session()
    kept, sizes = history.History(), []
    tracemalloc.start()
    for job in range(1, 3001):
        source.emit(Drafted(job, "ngram", ["a", "b"], 1, "c", 0.0))
        source.step()
        kept.fold(source.poll())
        if job % 1000 == 0:
            sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert sizes[-1] - sizes[0] < 20_000 and kept.step(1).stepped.step == 2951
    assert kept.drafts.by_position() == [(3000, 3000), (0, 3000)]
