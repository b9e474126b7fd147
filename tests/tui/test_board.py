import pytest

from treadle.events import Failed, Waiting
from treadle.request import Request
from treadle_tui.pace import recent
from tui.scripted import scripted_session


def test_a_preempted_job_waits_and_is_counted_once():
    source, session = scripted_session(1)
    board, job = session.board, session.board.jobs[1]
    source.start()
    source.prefill(1, cached=10)
    source.generate(1, "a")
    source.emit(Waiting(1, "preempted for pages", preempted=True))
    session.update()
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
    for job, reason in enumerate(endings, 1):
        source.finish(job, reason)
    source.emit(*filter(None, [failure]))
    session.close()
    assert session.exit_status == status
