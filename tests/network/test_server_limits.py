"""Who may call, and what one client can and cannot do to the others."""

import gc
import re
import socket
import threading
import tracemalloc

import openai
import pytest

from network.serving import OPTIONS, serving, wait_until
from tiny_adapters import make_adapter
from treadle import Request
from treadle.errors import OptionError
from treadle.events import Finished, Generated, Queued
from treadle.network.arrivals import Arrived
from treadle.network.server import completions, model
from treadle.network.server.server import Server
from treadle.network.server.settings import MAX_BODY_BYTES, Settings
from treadle.worker import Worker

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the package's word on /v1/completions

ROUTE = "/v1/completions"
SHORT = {"prompt": "Hello", "max_tokens": 2}
LONG = {"prompt": "Hello", "max_tokens": 60_000, "ignore_eos": True, "endless": True}


class Noting(Worker):
    """It tells when it is asked to cancel."""

    def __init__(self, model):
        self.cancelled = threading.Event()
        super().__init__(model, OPTIONS)

    def cancel(self, job):
        super().cancel(job)
        self.cancelled.set()


@pytest.fixture(scope="module")
def guarded(tiny_model, tmp_path_factory):
    adapters = {"broken": str(tmp_path_factory.mktemp("private-folder"))}
    with serving(tiny_model, Noting(tiny_model), api_key="sesame", max_queue=3, adapters=adapters) as served:
        yield served


KEY = {"Authorization": "Bearer sesame"}


def test_it_listens_on_loopback_and_elsewhere_only_with_a_key(served):
    assert served.url.startswith("http://127.0.0.1:")
    with pytest.raises(OptionError, match="needs a key"):
        Server(Settings(model="any", host="0.0.0.0", port=0))
    with pytest.raises(OptionError, match="already in use"):
        Server(Settings(model="any", port=int(served.url.rpartition(":")[2])))


def test_the_key_guards_all_but_health(guarded):
    assert guarded.client.completions.create(model="tiny", **SHORT).usage.completion_tokens == 2
    with pytest.raises(openai.AuthenticationError):
        guarded.client.with_options(api_key="sesam").models.list()
    assert [guarded.call(path)[0] for path in ("/metrics", "/v1/models", "/health")] == [401, 401, 200]
    assert guarded.call("/tokenize", SHORT, {"Authorization": "Bearer é"})[0] == 401


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "https://page.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Sec-Fetch-Site": "cross-site"}, 403),
        ({"Host": "page.example:8000"}, 403),
        ({"Host": "127.0.0.1.page.example"}, 403),
        ({"Content-Type": "text/plain"}, 415),
        ({"Host": "localhost:8000", "Content-Type": "application/json; charset=utf-8"}, 200),
        ({"Host": "[::1]:8000"}, 200),
    ],
)
def test_a_web_page_cannot_call(served, headers, status):
    assert served.call(ROUTE, SHORT, headers)[0] == status
    assert len(served.seen(Arrived)) == (status == 200)


def test_a_client_learns_nothing_about_files(guarded, tiny_model, tmp_path):
    replies = [
        guarded.call(ROUTE, SHORT | {field: name}, KEY)
        for field in ("lora", "model")
        for name in (tiny_model, str(tmp_path / "missing"))
    ]
    assert replies[0][0] == 404 and all(reply == replies[0] for reply in replies)
    status, reply = guarded.call(ROUTE, SHORT | {"model": "broken"}, KEY)
    assert status == 500 and "private-folder" not in str(reply)
    assert "private-folder" in guarded.seen(Finished)[-1].result.error
    told = guarded.call("/v1/models", headers=KEY), guarded.call(ROUTE, SHORT | {"return_result": True}, KEY)
    assert "broken" in str(told) and "private-folder" not in str(told) and tiny_model not in str(told)


def test_too_large_is_413(guarded):
    assert guarded.call(ROUTE, b"", KEY | {"Content-Length": str(MAX_BODY_BYTES + 1)})[0] == 413
    assert guarded.call(ROUTE, iter([b" " * MAX_BODY_BYTES, b"{}"]), KEY)[0] == 413
    assert guarded.call(ROUTE, SHORT | {"n": 4}, KEY)[0] == 413
    assert guarded.call(ROUTE, {"prompt": "a" * (MAX_BODY_BYTES // 2), "n": 3}, KEY)[0] == 413


def test_a_full_queue_is_429_until_there_is_room(guarded):
    guarded.events.clear()
    connection = guarded.send(ROUTE, LONG | {"n": 2}, KEY)
    wait_until(lambda: len(guarded.seen(Queued)) == 2)
    assert guarded.call(ROUTE, SHORT, KEY)[0] == 200
    with pytest.raises(openai.RateLimitError) as refusal:
        guarded.client.completions.create(model="tiny", n=2, **SHORT)
    assert refusal.value.response.headers["retry-after"] == "1"
    connection.close()
    wait_until(lambda: len(guarded.seen(Finished)) == 3)
    assert guarded.call(ROUTE, SHORT | {"n": 3}, KEY)[0] == 200


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_cancels_its_job_without_waiting_for_a_token(guarded, stream):
    guarded.events.clear()
    connection = guarded.send(ROUTE, LONG | {"stream": stream}, KEY)
    job = wait_until(lambda: guarded.seen(Generated))[0].job
    guarded.source.pause(job)  # so that no failed write can be what gives the client away
    guarded.source.cancelled.clear()
    connection.close()
    assert guarded.source.cancelled.wait(10)
    assert wait_until(lambda: guarded.seen(Finished))[0].result.finish_reason == "cancelled"


def test_a_job_that_the_operator_cancels_says_so(served):
    connection = served.send(ROUTE, LONG)
    served.source.cancel(wait_until(lambda: served.seen(Generated))[0].job)
    assert b'"finish_reason":"abort"' in connection.getresponse().read()
    connection.close()


def test_a_client_that_does_not_read_delays_nobody_and_loses_its_place(guarded, monkeypatch):
    monkeypatch.setattr(completions, "PATIENCE_S", 0.3)
    guarded.events.clear()
    body = {"prompt": "Hello", "max_tokens": 500, "ignore_eos": True, "logprobs": 20, "stream": True, "n": 2}
    stuck = guarded.send(ROUTE, body, KEY)
    stuck.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
    wait_until(lambda: guarded.seen(Generated))
    assert guarded.call(ROUTE, SHORT, KEY)[0] == 200
    wait_until(lambda: len(guarded.seen(Finished)) == 3)
    assert sorted(event.result.new_tokens for event in guarded.seen(Finished)) == [2, 500, 500]
    wait_until(lambda: guarded.call(ROUTE, SHORT | {"n": 3}, KEY)[0] == 200)
    stuck.close()


def test_nothing_is_kept_of_finished_calls(tiny_model):
    def bytes_held_after(calls):
        for index in range(calls):
            served.call(ROUTE, SHORT | {"temperature": 0, "stream": index % 2 == 0})
            served.call(ROUTE, {"prompt": ""})
        served.call(ROUTE, SHORT)
        served.events.clear()
        gc.collect()
        traces = tracemalloc.take_snapshot().statistics("filename")
        # The kernels' caches and the drafter's memory have limits of their own, far above this.
        ours = (each for each in traces if re.search("/treadle/(?!.*drafting|backends)", str(each.traceback)))
        return sum(each.size for each in ours)

    # The server is new, since a table from before tracing would count whole once it was moved.
    tracemalloc.start()
    try:
        with serving(tiny_model) as served:
            before = bytes_held_after(10)
            assert bytes_held_after(50) - before < 50 * 40
    finally:
        tracemalloc.stop()


def test_closing_and_a_model_that_fails_end_calls_with_an_error(tiny_model, tmp_path):
    with serving(tiny_model) as served:
        stream = served.client.completions.create(model="", prompt="Hi", stream=True, extra_body=LONG)
        next(stream)
        served.server.close()
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)
    with serving(str(tmp_path)) as served:
        status, reply = served.call(ROUTE, SHORT)
        assert (status, served.call("/health")[0]) == (503, 503) and str(tmp_path) not in str(reply)


def test_a_schema_cannot_refer_to_a_file(served, tmp_path):
    (tmp_path / "there.json").write_text('{"const": "private"}')
    replies = [
        served.call(ROUTE, SHORT | {"json_schema": {"$ref": (tmp_path / name).as_uri()}})
        for name in ("there.json", "other.json")
    ]
    assert replies[0][0] == 400 and str(replies[0]).replace("there", "other") == str(replies[1])


def test_a_deep_grammar_runs_and_a_slow_one_never_reaches_the_engine(served, monkeypatch):
    monkeypatch.setattr(model, "MAX_COMPILE_S", 60)
    rules = "".join(f"r{depth}: r{depth + 1}\n" for depth in range(4500))
    _, reply = served.call(ROUTE, SHORT | {"grammar": f'start: r0\n{rules}r4500: "a"'})
    assert reply["choices"][0]["text"] == "a"
    monkeypatch.setattr(model, "MAX_COMPILE_S", 0)
    status, reply = served.call(ROUTE, SHORT | {"regex": "a+"})
    assert status == 400 and "too long" in reply["error"]["message"] and len(served.seen(Queued)) == 1


def test_an_adapter_that_the_operator_named_is_applied(tiny_model, engine, tmp_path):
    folder = str(make_adapter(tmp_path / "private-folder", tiny_model))
    requests = [
        Request(prompt="Hello", raw=True, seed=1, max_new_tokens=8, lora=each) for each in (folder, None)
    ]
    with serving(tiny_model, adapters={"pirate": folder}) as served:
        call = {"prompt": "Hello", "seed": 1, "max_tokens": 8, "return_result": True}
        replies = [served.call(ROUTE, call | {"model": name})[1] for name in ("pirate", "tiny")]
    texts = [reply["choices"][0]["text"] for reply in replies]
    assert texts == [result.text for result in engine.generate(requests)] and texts[0] != texts[1]
    assert "private-folder" not in str(replies)
