"""The Python API, and the worker thread over it."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec.structs import replace

from stepping import assert_no_page_is_held, drain, results_of
from tiny_models import edit_json
from treadle import Engine, OptionError, Request, RequestError, Sampling, TreadleError
from treadle.events import Failed, Finished, Generated, Loading, Prefilled, Queued, Ready, Stepped
from treadle.options import Options
from treadle.request import Unreadable
from treadle.worker import Worker

GREEDY = Sampling(temperature=0)
HELLO = Request(prompt="Hello", max_new_tokens=20, sampling=GREEDY)
COUNTING = Request(
    prompt="one two three four five " * 5 + "one two", raw=True, max_new_tokens=30, sampling=GREEDY
)


@pytest.fixture
def engine(tiny_model):
    with Engine(tiny_model, cache_tokens=512, step_tokens=32) as engine:
        yield engine


@pytest.fixture(scope="module")
def real(smol):
    with Engine(smol) as engine:
        yield engine


def test_a_real_answer_streams_and_ends_by_itself(real):
    request = Request(prompt="What is the capital of France?", sampling=GREEDY)
    [result] = real.generate([request])
    assert "Paris" in result.text and result.finish_reason == "stop_token"
    assert result.text == real.decode(result.token_ids) == "".join(real.stream(request))
    assert len(result.itl_ms) == result.new_tokens - 1 == len(result.token_ids) - 1
    assert result.decode_s == pytest.approx(sum(result.itl_ms) / 1000, abs=1e-3)

    [longer] = real.generate([replace(request, min_new_tokens=result.new_tokens + 5, max_new_tokens=60)])
    assert longer.new_tokens >= result.new_tokens + 5 and 2 not in longer.token_ids
    [endless] = real.generate([replace(request, ignore_eos=True, max_new_tokens=result.new_tokens + 5)])
    assert endless.finish_reason == "length" and endless.token_ids[result.new_tokens] == 2


def test_drafts_are_on_by_default_and_counted_live(real):
    real.submit(COUNTING)
    events = drain(real)
    [result] = results_of(events)
    counts = [event.accepted_draft_tokens for event in events if isinstance(event, Generated)]
    assert len(set(counts)) > 2 and counts[-1] == result.accepted_draft_tokens > 15
    assert len(counts) == result.new_tokens - result.accepted_draft_tokens


@pytest.mark.parametrize("stop", [" one", " five", "ee fo", " two three"])
def test_a_stop_inside_an_accepted_draft_ends_the_job(real, stop):
    [whole] = real.generate([COUNTING])
    stops = [stop, *(real.encode(stop) if len(real.encode(stop)) == 1 else [])]
    for given, result in zip(stops, real.generate([replace(COUNTING, stop=[s]) for s in stops]), strict=True):
        assert result.text == whole.text[: whole.text.index(stop)]
        assert result.finish_reason == ("stop_string" if given == stop else "stop_token")
        assert result.token_ids == whole.token_ids[: result.new_tokens]


def test_every_eos_id_ends_a_job(engine, model_copy):
    [result] = engine.generate([HELLO])
    edit_json(model_copy / "generation_config.json", eos_token_id=[2, result.token_ids[4]])
    [ended] = Engine(model_copy).generate([HELLO])
    assert (ended.finish_reason, ended.token_ids) == ("stop_token", result.token_ids[:4])


def test_bad_jobs_fail_alone(engine):
    requests = [
        Request(prompt="", origin="a.jsonl:1"),
        Request(token_ids=[5] * 600),
        HELLO,
        Request(prompt="x", sampling=Sampling(top_p=7)),
        Unreadable(error="not JSON", origin="a.jsonl:5"),
    ]
    empty, long, good, invalid, unreadable = engine.generate(requests)
    assert empty.error.startswith("a.jsonl:1: ") and "empty" in empty.error
    assert "600 tokens" in long.error and "512" in long.error
    assert "top_p" in invalid.error and unreadable.error == "a.jsonl:5: not JSON"
    assert (good.finish_reason, good.id) == ("length", "3")
    with pytest.raises(RequestError, match="empty"):
        list(engine.stream(requests[0]))


def test_a_job_may_fill_the_whole_cache(engine):
    [result] = engine.generate([Request(token_ids=[5] * 500, ignore_eos=True)])
    assert (result.finish_reason, result.new_tokens, result.request["max_new_tokens"]) == ("length", 12, 12)


@pytest.mark.parametrize("steps", range(8))
def test_cancelling_at_any_step_leaves_a_sound_cache(engine, tiny_model, steps):
    request = Request(token_ids=list(range(10, 110)), max_new_tokens=20, logprobs=True, sampling=GREEDY)
    job = engine.submit(request)
    events = [event for _ in range(steps) for event in engine.step()]
    engine.cancel(job)
    engine.cancel(job)
    events += drain(engine)
    [result] = results_of(events)
    assert result.finish_reason == "cancelled" and events[-1].result is result
    assert result.text == "".join(event.text for event in events if isinstance(event, Generated))
    assert_no_page_is_held(engine)
    [warm], [cold] = engine.generate([request]), Engine(tiny_model).generate([request])
    assert warm.cached_tokens == min(32 * steps, 99) and warm.logprobs == cold.logprobs


def test_a_job_tells_its_progress(engine):
    engine.submit(Request(token_ids=list(range(10, 80)), max_new_tokens=2))
    events = drain(engine)
    assert [(event.computed, event.total) for event in events if isinstance(event, Prefilled)] == [
        (32, 70),
        (64, 70),
        (70, 70),
    ]
    kinds = [type(event) for event in events if not isinstance(event, Stepped)]
    assert kinds == [Queued, Prefilled, Prefilled, Prefilled, Generated, Generated, Finished]


def test_streams_and_submitted_jobs_keep_their_own_events(engine):
    other = replace(HELLO, prompt="Goodbye")
    expected = [result.text for result in engine.generate([HELLO, other])]
    engine.submit(other)
    first, second, abandoned = engine.stream(HELLO), engine.stream(other), engine.stream(HELLO)
    starts = next(first), next(second)
    next(abandoned)
    abandoned.close()
    assert [starts[0] + "".join(first), starts[1] + "".join(second)] == expected
    assert [result.text for result in results_of(drain(engine))] == expected[1:]
    assert_no_page_is_held(engine)


def test_threads_may_share_an_engine(engine):
    requests = [replace(HELLO, prompt=f"Hello {number}") for number in range(8)]
    with ThreadPoolExecutor(4) as pool:
        texts = list(pool.map(lambda request: "".join(engine.stream(request)), requests))
    assert texts == [result.text for result in engine.generate(requests)]


def test_a_failed_step_ends_every_job_and_the_engine_goes_on(engine, monkeypatch):
    engine.submit(HELLO)
    engine.step()
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(engine._generator.backend, "sample", lambda _: 1 / 0)
        engine.step()
    [result] = results_of(drain(engine))
    assert result.finish_reason == "error" and "ZeroDivisionError" in result.error
    assert engine.generate([HELLO])[0].finish_reason == "length"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": "q3"}, "weights"),
        ({"max_batch": 0}, "max_batch"),
        ({"max_bach": 2}, "max_bach"),
        ({"backend": "reference", "kv": "q4"}, "float32"),
        ({"cache_tokens": 10**13}, "do not fit"),
        ({"cache_tokens": 10**13, "backend": "reference"}, "do not fit"),
    ],
)
def test_bad_options_are_named(tiny_model, options, message):
    with pytest.raises(OptionError, match=message):
        Engine(tiny_model, **options)


def test_logits_refuse_what_does_not_fit_and_a_closed_engine_says_so(engine):
    for ids, message in [([5] * 513, "513 tokens"), ([10**6], "out of range"), ([], "empty")]:
        with pytest.raises(RequestError, match=message):
            engine.logits(ids)
    assert engine.logits([5] * 512).shape == (512, 49152)
    assert_no_page_is_held(engine)
    engine.close()
    with pytest.raises(TreadleError, match="closed"):
        engine.generate([HELLO])


def test_the_native_path_never_imports_torch(tiny_model):
    code = "import sys, treadle; treadle.Engine(sys.argv[1]).logits([1]); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code, tiny_model], check=False).returncode == 0


def poll_until(worker, done):
    events = []
    while not done(events):
        news = worker.poll(30)
        assert news
        events += news
    worker.close()
    return events


def test_a_worker_runs_a_long_queue_and_cancels_in_it(tiny_model):
    worker = Worker(tiny_model, Options())
    jobs = [worker.submit(replace(HELLO, max_new_tokens=2, n=2)) for _ in range(150)]
    worker.cancel(jobs[-1] + 1)
    events = poll_until(worker, lambda events: len(results_of(events)) == 300)
    assert isinstance(events[0], Loading) and sum(isinstance(event, Ready) for event in events) == 1
    assert [result.id for result in results_of(events) if result.finish_reason == "cancelled"] == ["300"]


def test_a_worker_keeps_a_huge_queue_to_itself_but_not_what_is_urgent(tiny_model):
    worker = Worker(tiny_model, Options(max_batch=2))
    worker.submit(replace(HELLO, prompt="Later", priority=-1, max_new_tokens=500, ignore_eos=True))
    jobs = [worker.submit(replace(HELLO, max_new_tokens=500, ignore_eos=True)) for _ in range(20_000)]
    worker.cancel(jobs[-1])
    urgent = worker.submit(replace(HELLO, priority=1))
    events = poll_until(worker, lambda events: len(results_of(events)) >= 2)
    assert [event.job for event in events if isinstance(event, Finished)][:2] == [jobs[-1], urgent]
    assert sum(isinstance(event, Queued) for event in events) < 1100


def test_a_worker_reports_a_model_that_it_cannot_open(tmp_path):
    [failed] = poll_until(Worker(str(tmp_path), Options()), bool)
    assert isinstance(failed, Failed) and failed.bad_input and "config.json" in failed.message
