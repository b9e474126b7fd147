import pytest

from treadle.events import Failed, Waiting
from treadle.request import Request
from treadle_tui.pace import recent
from treadle_tui.run_board import JOBS_REMEMBERED
from tui.sessions import scripted_session


def test_a_preempted_job_waits_and_is_counted_once():
    source, session = scripted_session(1)
    board = session.board
    source.start()
    source.prefill(1, cached=10)
    source.generate(1, "a")
    source.emit(Waiting(1, "preempted for pages", preempted=True))
    session.update()
    job = board.job(1)
    assert (job.stage, board.why_waiting(job), board.running) == ("waiting", "preempted for pages", 0)
    source.prefill(1, computed=41, total=41, cached=10)
    source.generate(1, "b")
    session.update()
    assert (job.stage, board.why_waiting(job), job.text) == ("generating", "", "ab")
    assert (board.hit_rate, board.output_tokens, board.preemptions) == (0.25, 2, 1)


def test_speed_and_time_left_at_a_steady_pace():
    source, session = scripted_session([Request(prompt="a", max_new_tokens=100)] * 2)
    source.start()
    for job in (1, 2):
        source.prefill(job)
    session.update()
    assert session.board.seconds_left() is None
    for _ in range(20):
        for job in (1, 2):
            source.generate(job, "x")
        source.step(0.25)
    session.update()
    assert recent(session.board.pace.output_rates) == pytest.approx(8)
    assert session.board.seconds_left() == pytest.approx(20)


def test_finished_jobs_leave_memory_and_are_read_back():
    source, session = scripted_session(1000)
    source.start()
    for job in range(1, 1001):
        source.finish(job, text=f"answer {job}", prompt_tokens=40)
    session.update()
    assert sum(len(each) for each in vars(session.board).values() if type(each) is dict) <= JOBS_REMEMBERED
    job = session.board.job(2)
    assert (job.text, job.stage, job.turns(), job.computed) == (
        "answer 2",
        "stop_token",
        [("user", "question 2")],
        40,
    )


def test_a_resumed_run_shows_what_was_finished_before(tmp_path):
    source, session = scripted_session(3, path=tmp_path / "out")
    source.start()
    source.finish(2, "error", error="too long")
    session.close()
    session.run.ledger.file.close()
    board = scripted_session(3, path=tmp_path / "out")[1].board
    assert (board.finished, board.stages["waiting"], board.job(2).error) == (1, 2, "too long")


@pytest.mark.parametrize(
    ("endings", "failure", "status"),
    [
        (["length", "cancelled"], None, 0),
        (["length", "error"], None, 1),
        (["error"], None, 130),
        ([], Failed("no such model", bad_input=True), 2),
        (["error", "error"], Failed("a fault", bad_input=False), 1),
    ],
)
def test_exit_status(endings, failure, status):
    source, session = scripted_session(2)
    source.start()
    for job, reason in enumerate(endings, 1):
        source.finish(job, reason)
    source.emit(*filter(None, [failure]))
    session.close()
    assert session.exit_status == status
