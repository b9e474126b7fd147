import json
import math

import pytest

from runs.scripted import ENGINE, scripted_run
from treadle.request import Request
from treadle.runs.report import Questions, Report
from treadle.runs.results import Place, Record
from treadle.runs.schedule import Level


def result(finish_reason="length", released_at=1000.0, **fields):
    return Record(id="1", finish_reason=finish_reason, released_at=released_at, engine=ENGINE, **fields)


def assert_has(figures, expected):
    assert {name: figures[name] for name in expected} == pytest.approx(expected)


def test_a_run_on_a_scripted_clock_gives_the_figures_worked_out_on_paper():
    """Jobs arrive at 0, 1 and 2 s, two at once, so the third is released at 2.5 s, when the first ends."""
    requests = [
        Request(prompt=name, meta={"Topic": {"kind": kind}}) for name, kind in zip("abc", "xyx", strict=True)
    ]
    source, run = scripted_run(requests, levels=(Level(1, 2),), burstiness=math.inf)
    tokens = {0.5: [1], 1.5: [1, 1], 2.0: [2], 2.5: [1], 3.0: [2, 3], 4.0: [3]}  # two at 1.5 s: a draft
    ends = {2.5: 1, 3.0: 2, 4.0: 3}
    source.start()
    for half_seconds in range(1, 9):
        source.step(0.5)
        for job in tokens.get(half_seconds / 2, []):
            source.generate(job, "x")
        if job := ends.get(half_seconds / 2):
            source.finish(job, prompt_tokens=10)
        run.advance()
    questions = Questions(goodput={"ttft": 500, "tpot": 700}, percentiles=(75,), by=("topic.kind",))
    figures = Report(run.ledger.file, questions).figures()
    expected = {
        "duration": 4,
        "output_throughput": 8 / 4,
        "total_token_throughput": 38 / 4,
        "mean_ttft_ms": (500 + 1000 + 500) / 3,
        "p75_ttft_ms": 750,
        "mean_tpot_ms": (2000 / 3 + 1000 + 1000) / 3,
        "mean_itl_ms": 1000,
        "count_itl": 4,
        "median_e2el_ms": 2000,
        "request_goodput": 1 / 4,
        "goodput_rate": 100 / 3,
    }
    assert_has(figures, expected)
    assert [(job["id"], job["e2el_ms"]) for job in figures["slowest"]] == [
        ("1", 2500),
        ("2", 2000),
        ("3", 1500),
    ]
    split = figures["by"]["topic.kind"]
    assert {kind: (each["completed"], each["mean_ttft_ms"]) for kind, each in split.items()} == {
        "x": (2, 500),
        "y": (1, 1000),
    }


def test_downtime_and_pauses_are_left_out():
    def job(released_at, seconds, **place):
        return result(released_at=released_at, decode_s=seconds, new_tokens=3, run=Place(**place))

    report = Report([job(1000, 2), job(9000, 1, sitting=2), job(9000, 3, sitting=2, paused=True)])
    assert_has(report.figures(), {"duration": 5, "completed": 3, "max_e2el_ms": 2000, "sittings": 2})
    assert [start for start, _ in report.timeline()] == [0, 2]


def test_each_level_of_a_sweep_has_its_own_figures():
    places = [Place(level=level, load=Level(None, limit)) for level, limit in enumerate((1, 4))]
    records = [
        result(released_at=1000 * (1 + place.level), new_tokens=8, decode_s=4 - 3 * place.level, run=place)
        for place in places
    ]
    levels = Report(reversed(records)).figures()["levels"]
    assert [(level["max_concurrency"], level["output_throughput"]) for level in levels] == [(1, 2), (4, 8)]


def test_figures_match_those_worked_out_on_paper():
    drafted = {"draft_tokens": 4, "accepted_draft_tokens": 1, "draft_steps": 2, "itl_ms": [100, 0, 500]}
    results = [
        result(prompt_tokens=30, new_tokens=4, queue_s=0.1, prefill_s=0.3, decode_s=0.6, **drafted),
        result("stop_token", 1001.0, prompt_tokens=10, cached_tokens=8, new_tokens=1, prefill_s=1.0),
        result("error", error="bad"),
        result("cancelled", prompt_tokens=99, new_tokens=99, decode_s=99.0),
    ]
    expected = {
        "duration": 2.0,
        "completed": 2,
        "failed": 1,
        "cancelled": 1,
        "total_input_tokens": 40,
        "total_output_tokens": 5,
        "request_throughput": 1.0,
        "output_throughput": 2.5,
        "total_token_throughput": 22.5,
        "prefix_cache_hit_rate": 20.0,
        "median_ttft_ms": 700.0,
        "std_ttft_ms": 300.0,
        "p99_ttft_ms": 994.0,
        "mean_tpot_ms": 200.0,  # a single token has no TPOT
        "mean_itl_ms": 300.0,  # tokens that arrive together have no gap
        "max_e2el_ms": 1000.0,
        "spec_decode_acceptance_rate": 25.0,
        "spec_decode_acceptance_length": 1.5,
    }
    assert_has(Report(results).figures(), expected)


@pytest.mark.parametrize("results", [[], [result("error")], [result("stop_token")]])
def test_undefined_figures_are_null(results):
    report = json.loads(json.dumps(Report(results).figures(), allow_nan=False))
    assert report["duration"] == 0
    for name in ("output_throughput", "p99_itl_ms", "mean_tpot_ms", "spec_decode_acceptance_rate"):
        assert report[name] is None
