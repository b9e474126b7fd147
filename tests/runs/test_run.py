import json
import math
import statistics
from itertools import pairwise

import pytest

from runs.scripted import START, scripted_run
from treadle.errors import OptionError
from treadle.events import Failed, Finished, Halted, Rewound, Waiting
from treadle.request import Request
from treadle.runs.results import Results
from treadle.runs.schedule import Entry, Level, Load, schedule
from treadle.runs.synthetic import synthetic_entries


def prompts(source):
    return [request.prompt for request in source.requests]


def finish(source, *jobs, **fields):
    for job in jobs:
        source.finish(job, **fields)
    source.run.advance()


def test_nothing_is_released_before_the_model_is_ready():
    source, run = scripted_run(3)
    run.advance()
    assert not source.requests
    source.now += 60
    source.start()
    assert source.released == [START + 60] * 3


def test_arrivals_at_a_rate_do_not_wait_for_answers():
    source, run = scripted_run(4, levels=(Level(request_rate=2),), burstiness=math.inf)
    source.start()
    for _ in range(8):
        source.now += 0.25
        run.advance()
    assert [moment - START for moment in source.released] == [0, 0.5, 1, 1.5]


def test_a_file_added_to_an_idle_run_keeps_the_rate_and_gets_its_own_seeds():
    entries = [Entry(Request(prompt=text)) for text in "ab"]
    source, run = scripted_run(entries, levels=(Level(request_rate=2),), burstiness=math.inf)
    source.start()
    for seconds in (0.5, 600):
        source.now += seconds
        run.advance()
    run.add(entries, "file")
    for _ in range(3):
        run.advance()
        source.now += 0.25
    assert [moment - START for moment in source.released] == [0, 0.5, 600.5, 601]
    assert [request.occurrence for request in source.requests] == [0, 0, 1, 1]


@pytest.mark.parametrize("burstiness", [0.25, 1, 4])
def test_gaps_have_the_mean_and_spread_of_a_gamma_distribution(burstiness):
    draws = Load(burstiness=burstiness).gaps(Level(request_rate=5))
    gaps = [next(draws) for _ in range(20_000)]
    assert statistics.fmean(gaps) == pytest.approx(0.2, rel=0.04)
    assert statistics.pstdev(gaps) == pytest.approx(0.2 / math.sqrt(burstiness), rel=0.05)


def test_a_jobs_clock_starts_when_a_place_is_free():
    source, _ = scripted_run(4, levels=(Level(max_concurrency=2),))
    source.start()
    source.now += 7
    finish(source, 2)
    assert source.released == [START, START, START + 7]


def test_a_sweep_drains_and_clears_the_cache_between_levels():
    source, _ = scripted_run(2, levels=(Level(max_concurrency=2), Level(max_concurrency=1)))
    source.start()
    finish(source, 1)
    assert len(source.requests) == 2 and not source.cleared_before
    finish(source, 2)
    assert len(source.requests) == 3 and source.cleared_before == [3]
    finish(source, 3)
    assert source.requests[2:] == source.requests[:2]  # so each level draws the same tokens


def test_warm_ups_leave_no_result_no_event_and_no_cache():
    source, run = scripted_run(2, num_warmups=3)
    source.start()
    finish(source, 1, 2)
    assert len(source.requests) == 3 and run.why_held(1) == "warming up"
    finish(source, 3)
    assert source.cleared_before == [4] and prompts(source)[3:] == ["question 1", "question 2"]
    assert run.ledger.done == 0 and [type(event).__name__ for event in run.poll()] == ["Ready"]


def test_a_later_turn_follows_the_models_own_answer_in_the_same_place():
    entries = [Entry(Request(id="a", prompt="One"), ("Two", "Three")), Entry(Request(prompt="Other"))]
    source, _ = scripted_run(entries, levels=(Level(max_concurrency=1),))
    source.start()
    finish(source, 1, text="first")
    finish(source, 2, text="second")
    third = source.requests[2]
    assert (third.id, third.prompt, third.meta) == ("a/3", None, {"turn": 3})
    assert [turn["content"] for turn in third.messages] == ["One", "first", "Two", "second", "Three"]
    assert [turn["role"] for turn in third.messages[:2]] == ["user", "assistant"]
    finish(source, 3)
    assert prompts(source)[3:] == ["Other"]


def test_a_raw_conversation_stays_raw():
    source, run = scripted_run([Entry(Request(prompt="One", raw=True), (" Three",))])
    source.start()
    source.finish(1, text=" Two")
    run.advance()
    assert (source.requests[1].prompt, source.requests[1].messages) == ("One Two Three", None)


def test_turns_after_a_failed_one_fail_too():
    source, run = scripted_run([Entry(Request(prompt="One", origin="a:1"), ("Two", "Three"))])
    source.start()
    finish(source, 1, reason="error", error="too long")
    assert len(source.requests) == 1
    assert [run.ledger.read(job).error for job in (2, 3)] == ["a:1: the turn before this one failed"] * 2


def test_a_job_is_on_disk_before_it_shows_as_finished(tmp_path):
    source, run = scripted_run(2, tmp_path / "out")
    source.start()
    source.finish(2)
    assert not (tmp_path / "out").read_bytes() and Finished not in map(type, run.poll())
    run.advance()
    assert json.loads((tmp_path / "out").read_text())["id"] == "2"
    assert [event.job for event in run.poll() if type(event) is Finished] == [2]


def test_jobs_that_the_engine_took_down_with_it_are_not_recorded(tmp_path):
    source, run = scripted_run(2, tmp_path / "out")
    source.start()
    source.finish(1)
    source.finish(2, "error", error="the engine stopped")
    source.emit(Failed("out of memory", bad_input=False))
    run.advance()
    with Results.open(tmp_path / "out") as results:
        assert [record.id for record in results] == ["1"]


def test_reasons_name_jobs_by_the_runs_numbers():
    source, run = scripted_run(2, num_warmups=1)
    source.start()
    finish(source, 1)
    source.emit(Waiting(3, "job 2 is computing their shared prefix"))
    run.advance()
    assert run.poll()[-1] == Waiting(2, "job 1 is computing their shared prefix")
    source.emit(Rewound(3, 0, "x"), halted := Halted("paused", None, 0.0))
    run.advance()
    assert run.poll() == [Rewound(2, 0, "x"), halted]


def test_a_job_can_be_paused_or_cancelled_before_its_release():
    source, run = scripted_run(4, levels=(Level(max_concurrency=1),))
    source.start()
    run.pause(2)
    run.cancel(3)
    finish(source, 1)
    assert prompts(source) == ["question 1", "question 4"] and run.ledger.read(3).finish_reason == "cancelled"
    run.resume(2)
    run.advance()
    assert prompts(source)[2:] == ["question 2"]


def test_seeds_do_not_depend_on_order_limit_or_repeats():
    entries = [Entry(Request(prompt=text)) for text in "abacad"]

    def seeds(**load):
        requests = [ticket.numbered() for ticket in schedule(entries, Load(**load))]
        return [(request.number, request.prompt, request.occurrence) for request in requests]

    plain = seeds()
    assert [occurrence for _, text, occurrence in plain if text == "a"] == [0, 1, 2]
    assert seeds(shuffle=True) != plain and sorted(seeds(shuffle=True)) == plain
    assert seeds(shuffle=True, seed=1) != seeds(shuffle=True)
    assert seeds(shuffle=True, num_prompts=3) == seeds(shuffle=True)[:3]
    assert seeds(repeat=3)[:6] == plain and len({seed[1:] for seed in seeds(repeat=3)}) == 18
    assert set(seeds(repeat=3, num_prompts=2)) < set(seeds(repeat=3))


def test_each_sample_is_a_job():
    assert [ticket.choice for ticket in schedule([Entry(Request(prompt="a", n=3))], Load())] == [0, 1, 2]


def test_too_many_jobs_are_refused():
    with pytest.raises(OptionError, match="at most 5,000,000"):
        schedule([Entry(Request(prompt="a"))] * 2, Load(repeat=5_000_000))


def test_synthetic_prompts_share_their_prefix_and_nothing_else():
    ids = [entry.request.token_ids for entry in synthetic_entries(5, 20, 8, 0, {})]
    assert {len(each) for each in ids} == {28}
    assert all(one[:8] == other[:8] and one[8] != other[8] for one, other in pairwise(ids))
    assert [entry.request.token_ids for entry in synthetic_entries(2, 20, 8, 0, {})] == ids[:2]
