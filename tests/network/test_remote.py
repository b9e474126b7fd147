"""`--url`'s source, against Treadle's own server and against one that misbehaves to order."""

import socket
from contextlib import closing

import pytest

from network.mock_server import GOOD, HANG, chunk, mock_server
from network.serving import follow, results_of
from treadle import OptionError, Request, Sampling
from treadle.events import Failed, Generated, Ready, Waiting
from treadle.network.remote.address import base_url, key_for
from treadle.network.remote.source import Patience, Remote
from treadle.request import Unreadable

HASTY = Patience(retries=2, first_wait_s=0.001)
HELLO = Request(prompt="Hi")


def run(url, *requests, patience=HASTY, **settings):
    with closing(Remote(url, patience=patience, **settings)) as remote:
        for request in requests:
            remote.submit(request)
        return follow(remote, sum(len(request.samples()) for request in requests))


def test_treadles_server_gives_the_results_of_a_local_run(served, engine):
    requests = [
        Request(id="a", prompt="Why?", system="Be brief.", n=2, max_new_tokens=7, top_logprobs=2),
        Request(
            id="b", prompt="Once", raw=True, max_new_tokens=5, logprobs=True, sampling=Sampling(top_a=0.1)
        ),
        Request(id="c", messages=[{"role": "user", "content": "Pick."}], choices=["yes", "no"]),
        *[Request(id="d", token_ids=[5, 6, 7], max_new_tokens=4)] * 2,
    ]
    events = run(served.url, *requests)
    same = (
        "id",
        "choice",
        "occurrence",
        "text",
        "token_ids",
        "prompt_token_ids",
        "finish_reason",
        "logprobs",
    )
    for job, (remote, local) in enumerate(zip(results_of(events), engine.generate(requests), strict=True), 1):
        assert [getattr(remote, name) for name in same] == [getattr(local, name) for name in same]
        assert (remote.absent, remote.top_logprobs) == ([], local.top_logprobs)
        assert remote.request["seed"] == local.request["seed"]
        assert remote.engine.checkpoint == local.engine.checkpoint
        assert (
            "".join(each.text for each in events if type(each) is Generated and each.job == job) == local.text
        )


def test_what_a_server_does_not_tell_is_absent():
    with mock_server(GOOD) as server:
        events = run(server.url, Request(prompt="Hi", stop="END"))
    (result,) = results_of(events)
    assert (result.text, result.finish_reason, result.engine.model) == ("Hello 🦜", "stop", "mock")
    assert {"prompt_tokens", "new_tokens", "cached_tokens", "token_ids", "queue_s"} <= set(result.absent)
    assert [(each.text, each.new_tokens) for each in events if type(each) is Generated] == [
        ("Hello ", 0),
        ("🦜", 0),
    ]
    assert len(result.itl_ms) == 1, "the chunks for the role and the end are no tokens"


def test_a_refusal_is_text_and_other_servers_words_for_an_end_are_known():
    with mock_server([{"choices": [{"delta": {"refusal": "No."}}]}, chunk(finish="eos")]) as server:
        (result,) = results_of(run(server.url, HELLO))
    assert (result.text, result.finish_reason) == ("No.", "stop_token")


def test_what_it_tells_is_kept():
    usage = {"prompt_tokens": 9, "completion_tokens": 5, "prompt_tokens_details": {"cached_tokens": 4}}
    with mock_server([*GOOD, {"choices": [], "usage": usage}]) as server:
        (result,) = results_of(run(server.url, HELLO))
    assert (result.prompt_tokens, result.new_tokens, result.cached_tokens) == (9, 5, 4)
    assert result.finish_reason == "stop_token"
    assert "new_tokens" not in result.absent and "draft_tokens" in result.absent


def test_requests_are_put_in_the_servers_words_or_refused():
    chat = Request(
        prompt="Hi", system="S", n=2, seed=7, stop=["x", 3], sampling=Sampling(repetition_penalty=2)
    )
    raw = Request(prompt="Once", raw=True, max_new_tokens=4, ignore_eos=True)
    with mock_server(GOOD, owner="llamacpp") as server:
        events = run(server.url, chat, raw, Request(prompt="Hi", num_beams=2), Unreadable(error="bad line"))
    calls = {body.get("seed"): (path, body) for path, body in server.calls}
    assert calls.keys() == {7, 8, None}
    path, body = calls[7]
    assert path == "/v1/chat/completions" and [each["role"] for each in body["messages"]] == [
        "system",
        "user",
    ]
    assert (body["stop"], body["stop_token_ids"], body["repeat_penalty"]) == (["x"], [3], 2)
    assert not {"n", "temperature"} & body.keys()
    path, body = calls[None]
    assert (path, body["prompt"], body["max_tokens"], body["ignore_eos"]) == (
        "/v1/completions",
        "Once",
        4,
        True,
    )
    *_, beams, unreadable = results_of(events)
    assert "`num_beams` is Treadle's own" in beams.error and unreadable.error == "bad line"


@pytest.mark.parametrize(
    ("failure", "cause"),
    [
        (429, "429"),
        (503, "503"),
        ([chunk("Lost")], "stream"),
        ([chunk("Lost"), {"error": {"message": "out of memory"}}], "stream"),
        ([{"choices": 5}], "stream"),
    ],
)
def test_a_failure_is_retried_within_bounds_and_counted(failure, cause):
    with mock_server(failure, failure, GOOD) as server:
        events = run(server.url, HELLO)
    (result,) = results_of(events)
    assert (result.text, result.error, result.retries, result.faults) == ("Hello 🦜", None, 2, [cause] * 2)
    assert sum(type(each) is Waiting and each.restarted for each in events) == 2
    with mock_server(failure) as server:
        (result,) = results_of(run(server.url, HELLO))
    assert (result.finish_reason, result.faults, len(server.calls)) == ("error", [cause] * 3, 3)
    assert "tried 3 times" in result.error


@pytest.mark.parametrize("failure", [400, 307, 200, [chunk("Half", finish="abort")]])
def test_what_would_fail_again_is_not_retried_or_followed(failure):
    with mock_server(failure) as server:
        (result,) = results_of(run(server.url, HELLO))
    assert (result.finish_reason, result.retries, len(server.calls)) == ("error", 0, 1)


def test_a_refused_connection_fails_the_start_or_the_job():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        (failure,) = run(f"127.0.0.1:{unheard.getsockname()[1]}", HELLO)
    assert type(failure) is Failed and failure.bad_input and "no connection" in failure.message
    with mock_server(GOOD) as server:
        remote = Remote(server.url, patience=HASTY)
        assert type(remote.poll(10)[0]) is Ready
    with closing(remote):
        remote.submit(HELLO)
        assert results_of(follow(remote, 1))[0].faults == ["connection"] * 3


def test_a_silent_server_times_out():
    with mock_server([HANG]) as server:
        (result,) = results_of(run(server.url, HELLO, patience=Patience(retries=0, silence_s=0.5)))
    assert result.faults == ["timeout"]


def test_cancelling_hangs_up():
    with mock_server([chunk("So far"), HANG]) as server, closing(Remote(server.url)) as remote:
        remote.submit(HELLO)
        remote.cancel(remote.submit(HELLO))
        events = follow(remote, 2, lambda event: type(event) is Generated and remote.cancel(event.job))
        assert server.left.wait(10)
    assert [(each.finish_reason, each.text) for each in results_of(events)] == [
        ("cancelled", "So far"),
        ("cancelled", ""),
    ]


def test_the_key_is_sent_and_written_nowhere(monkeypatch):
    monkeypatch.setenv("TREADLE_API_KEY", "sk-secret\n")
    with mock_server(500, 401) as server:
        events = run(server.url, HELLO)
    assert {headers["authorization"] for headers in server.headers} == {"Bearer sk-secret"}
    assert "Bearer [key]" in results_of(events)[0].error and "sk-secret" not in repr(events)


def test_openais_key_goes_to_no_stranger(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret")
    assert key_for("https://api.openai.com/v1") == key_for("http://localhost:8000/v1") == "sk-secret"
    assert key_for("https://other.example/v1") is key_for("http://api.openai.com/v1") is None


def test_addresses_are_taken_as_people_write_them():
    for url in ("box:80", "http://box:80/", "http://box:80/v1/", "http://box:80/v1/chat/completions"):
        assert base_url(url) == "http://box:80/v1"
    for url in ("", "ftp://box", "http://box:port", "http://me:secret@box", "http://box/v1?key=secret"):
        with pytest.raises(OptionError) as refusal:
            base_url(url)
        assert "secret" not in str(refusal.value)
