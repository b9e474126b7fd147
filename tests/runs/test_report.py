import json

import pytest

from treadle.events import Provenance, Result
from treadle.runs.report import Tally

ENGINE = Provenance("tiny", "abc123", "stored", "f16", "cpu", "avx2", "0.1.0")


def result(finish_reason="length", released_at=1000.0, **fields):
    return Result(id="1", finish_reason=finish_reason, released_at=released_at, engine=ENGINE, **fields)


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
    report = Tally(results).report()
    assert {name: report[name] for name in expected} == pytest.approx(expected)


@pytest.mark.parametrize("results", [[], [result("error")], [result("stop_token")]])
def test_undefined_figures_are_null(results):
    report = json.loads(json.dumps(Tally(results).report(), allow_nan=False))
    assert report["duration"] == 0
    for name in ("output_throughput", "p99_itl_ms", "mean_tpot_ms", "spec_decode_acceptance_rate"):
        assert report[name] is None
