"""`treadle serve`, `--url` and `--replicas` as people run them."""

import ipaddress
import json
import re
import signal
import subprocess
import sys
import urllib.request

import psutil
import pytest

from network.mock_server import GOOD, mock_server
from network.serving import wait_until
from treadle import Request
from treadle_tui import cli
from tui.pseudo_terminal import PseudoTerminal

TREADLE = [sys.executable, "-m", "treadle_tui"]


@pytest.fixture
def treadle(monkeypatch, capfd, tmp_path):
    """Runs a command in this process, and returns its exit status and all that it wrote."""
    monkeypatch.chdir(tmp_path)
    interval = sys.getswitchinterval()

    def treadle(*arguments):
        monkeypatch.setattr(sys, "argv", ["treadle", *arguments])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return stop.value.code, "".join(capfd.readouterr())

    yield treadle
    sys.setswitchinterval(interval)


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_a_run_on_a_silent_server_shows_nothing_that_it_was_not_told(treadle, tmp_path, monkeypatch):
    monkeypatch.setenv("TREADLE_API_KEY", "sk-secret")
    (tmp_path / "a.txt").write_text("one\ntwo\nthree\n")
    with mock_server(401, GOOD) as server:
        command = ["run", "a.txt", "--url", server.url, "-o", "out", "--concurrency", "1"]
        status, first = treadle(*command, "--limit", "2")
        assert status == 1 and "1 × 401" in first
        status, second = treadle(*command, "--report", "report", "--html", "page", "--goodput", "tpot:9")
        assert status == 1 and "2 jobs done, 1 to go" in second
        status, third = treadle(
            *command[:-4], "-o", "out", "--concurrency", "1", "-m", "other", "--retry-errors"
        )
        assert status == 2 and "was mock and is now other" in third
    assert re.search(r"stop_token +- tokens +- tok/s +Hello", second)
    assert re.search(r"output +- tokens, - tok/s", second)
    result = lines_of(tmp_path / "out")[-1]
    assert [result[name] for name in ("new_tokens", "cached_tokens", "token_ids", "queue_s")] == [None] * 4
    report = json.loads((tmp_path / "report").read_text())
    assert (report["completed"], report["failed"], report["faults"]) == (2, 1, {"401": 1})
    assert report["median_ttft_ms"] > 0
    unknown = "total_output_tokens", "output_throughput", "median_tpot_ms", "median_queue_ms", "goodput_rate"
    assert [report[name] for name in unknown] == [None] * 5
    assert treadle("report", "out", "--export", "out.csv")[0] == 0
    assert "sk-secret" not in first + second + "".join(path.read_text() for path in tmp_path.iterdir())


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("run --url 127.0.0.1:1 --replicas 2", "choose one"),
        ("run --url 127.0.0.1:1 --weights q8", "--weights sets up"),
        ("run --ray-address auto", "needs --replicas"),
        ("serve --host 0.0.0.0", "needs a key"),
        ("serve --adapter pirate", "NAME=FOLDER"),
        ("serve --adapter pirate=nowhere", "not a folder"),
    ],
)
def test_flags_that_cannot_work_are_refused(treadle, arguments, words):
    status, output = treadle(*arguments.split())
    assert status == 2 and words in output


def test_serve_shows_a_clients_job_and_reports_on_leaving(tiny_model, tmp_path):
    flags = ["-m", tiny_model, "--threads", "1", "--port", "0", "--max-new-tokens", "3", "-o", "out"]
    terminal = PseudoTerminal([*TREADLE, "serve", *flags, "--served-model-name", "tiny"], tmp_path)
    try:
        terminal.wait_for("no client has called yet")
        terminal.wait_for("held")
        url = re.search(r"http://127.0.0.1:\d+", terminal.screen)[0]
        body = json.dumps({"messages": [{"role": "user", "content": "a client's words"}]}).encode()
        call = urllib.request.Request(
            f"{url}/v1/chat/completions", body, {"Content-Type": "application/json"}
        )
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(call) as response:
            reply = json.load(response)
        terminal.wait_for("3/3")
        terminal.type("\r")
        terminal.wait_for("a client's words")
        terminal.type("q")
        assert terminal.wait_for_exit() == 0
        terminal.assert_restored()
        assert "1 completed" in terminal.scrollback
    finally:
        terminal.close()
    (result,) = lines_of(tmp_path / "out")
    assert (result["id"], result["text"]) == (reply["id"], reply["choices"][0]["message"]["content"])


@pytest.mark.slow
def test_two_ray_replicas_one_killed_give_each_job_once_with_the_tokens_of_a_local_run(
    tiny_model, engine, tmp_path
):
    jobs = [{"id": str(n), "prompt": f"Tell me of {n}.", "max_new_tokens": 800} for n in range(40)]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, jobs)))
    out = tmp_path / "out"
    flags = ["-m", tiny_model, "--replicas", "2", "--threads", "1", "--max-batch", "2", "-o", out]
    run = psutil.Popen(
        [*TREADLE, "run", tmp_path / "a.jsonl", *flags], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
    )
    try:
        wait_until(
            lambda: out.exists() and b'"replica":2' in (data := out.read_bytes()) and b'"replica":1' in data,
            120,
        )
        family = [run, *run.children(recursive=True)]
        sockets = [each for process in family for each in process.net_connections()]
        next(each for each in family if each.cmdline()[0].startswith("ray::Actor")).send_signal(
            signal.SIGKILL
        )
        _, output = run.communicate(timeout=120)
    finally:
        if run.poll() is None:
            run.terminate()
    assert run.returncode == 0, output.decode()
    addresses = {
        end.ip.removeprefix("::ffff:") for each in sockets for end in (each.laddr, each.raddr) if end
    }
    assert addresses and all(ipaddress.ip_address(each).is_loopback for each in addresses)
    results = sorted(lines_of(out), key=lambda result: int(result["id"]))
    local = engine.generate([Request.from_fields(job) for job in jobs])
    assert [(each["id"], each["token_ids"]) for each in results] == [
        (each.id, each.token_ids) for each in local
    ]
    assert any(each["faults"] == ["replica"] for each in results)
    _, left = psutil.wait_procs(family[1:], timeout=10)
    assert not [each for each in left if each.status() != psutil.STATUS_ZOMBIE]


@pytest.mark.slow
def test_a_replica_starts_under_the_dashboard(tiny_model, tmp_path):
    flags = ["-m", tiny_model, "--replicas", "1", "--limit", "2", "--max-new-tokens", "3", "-o", "out"]
    terminal = PseudoTerminal([*TREADLE, "run", *flags], tmp_path)
    try:
        terminal.wait_for("finished")
        terminal.type("q")
        assert terminal.wait_for_exit() == 0
    finally:
        terminal.close()
    assert [result["replica"] for result in lines_of(tmp_path / "out")] == [1, 1]
