"""`treadle replay`, and stepping without a terminal."""

import json
import subprocess
import sys

import pytest
from msgspec.structs import asdict

from runs.test_resume import sitting
from treadle import Engine, Request
from treadle.errors import OptionError
from treadle.network.server.journal import Journal
from treadle.options import Options
from treadle.runs.results import ResultsFile
from treadle_tui import replay
from treadle_tui.watching import Watching
from tui.test_cli import SHORT, json_lines


@pytest.fixture(scope="module")
def stepped(tiny_model, tmp_path_factory):
    """A run's results file, and what it printed after each line of input."""
    path = tmp_path_factory.mktemp("stepped") / "out.jsonl"
    flags = ["--prompt", "Hi", "--id", "a", "--n", "2", "--draft", "off", "--break", "2:end", "-o", path]
    command = [sys.executable, "-m", "treadle_tui", "debug", "-m", tiny_model, *SHORT, *flags]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        answers = []
        for line in ("", "\n", "2\n", "c\n"):
            process.stdin.write(line)
            process.stdin.flush()
            answers.append([])
            while (event := json.loads(process.stdout.readline()))["event"] != "Halted":
                answers[-1].append(event)
            answers[-1].append(event)
        assert process.wait(60) == 0
    return path, answers


@pytest.fixture
def replayed(stepped, tmp_path, capfd):
    """Replays the second sample, with these changes to its record."""

    def run(change=lambda record: {}, **overrides):
        records = json_lines(stepped[0].read_text())
        (path := tmp_path / "r").write_text("".join(json.dumps(r | change(r)) + "\n" for r in records))
        record = replay.find(path, "a", {"choice": 1, "occurrence": None, "level": None})
        return replay.replay(
            record, None, {"threads": 1, **overrides}, Watching("quiet")
        ), capfd.readouterr().err

    return run


def test_each_line_of_input_is_a_step(stepped):
    _, answers = stepped
    steps = [[event["step"] for event in events if event["event"] == "Stepped"] for events in answers]
    assert steps[:3] == [[], [1], [2, 3]] and steps[3][0] == 4
    assert [events[-1]["reason"] for events in answers] == [
        "paused",
        "stepped",
        "stepped",
        "job 2 ended as length",
    ]


def test_the_command_replays_a_job_exactly(stepped):
    command = [
        sys.executable,
        "-m",
        "treadle_tui",
        "replay",
        stepped[0],
        "a",
        "--threads",
        "1",
        "--ui",
        "step",
    ]
    done = subprocess.run(command, input="", capture_output=True, text=True, timeout=120)
    assert done.returncode == 0 and "the same 6 tokens" in done.stderr and "--choice 0" in done.stderr
    assert sum(event["event"] == "Finished" for event in json_lines(done.stdout)) == 1


def test_other_tokens_fail_and_what_differs_is_named(replayed):
    status, told = replayed(lambda record: {"token_ids": [*record["token_ids"][:3], 7, 7, 7]})
    assert status == 1 and "at token 4" in told and "recorded: [7]" in told
    _, told = replayed(lambda record: {"adapter": "abc"}, kv="q8")
    assert "kv differs: it was f16 and is now q8" in told and "adapter differs" in told


def test_a_prompt_that_now_renders_otherwise_replays_from_its_tokens(replayed):
    status, told = replayed(lambda record: {"request": record["request"] | {"system": "It is Tuesday."}})
    assert status == 0 and "the recorded ones are used" in told


def test_a_cancelled_job_is_compared_as_far_as_it_went(replayed):
    status, told = replayed(
        lambda record: {"finish_reason": "cancelled", "token_ids": record["token_ids"][:2]}
    )
    assert status == 0 and "the same 2 tokens" in told


def test_prompts_that_share_an_id_are_told_apart_by_position(tmp_path):
    sitting(path := tmp_path / "out", [Request(id="a", prompt=text) for text in "xy"])
    assert [replay.find(path, "a", {"position": at}).request["prompt"] for at in (1, 2)] == ["x", "y"]


def test_a_served_job_replays_with_its_servers_options(tiny_model, tmp_path, capfd):
    for template in ("alpaca", "llama3"):
        options = Options(threads=1, chat_template=template)
        with Engine(tiny_model, **asdict(options)) as engine, ResultsFile(tmp_path / "out") as file:
            [result] = engine.generate([Request(id="a", prompt="Hi", max_new_tokens=3)])
            Journal(file, options).write([(1, result, False)])
    record = replay.find(tmp_path / "out", "a", {"position": 2})
    assert replay.replay(record, None, {"threads": 1}, Watching("quiet")) == 0
    assert record.token_ids == result.token_ids and "differs" not in capfd.readouterr().err


def test_what_cannot_be_done_is_refused(replayed, stepped):
    with pytest.raises(OptionError, match="never ran: too long"):
        replayed(lambda record: {"request": {}, "error": "too long"})
    with pytest.raises(OptionError, match="no result with the id b"):
        replay.find(stepped[0], "b", {})
    with pytest.raises(OptionError, match="nothing could end a halt"):
        Watching.chosen("quiet", ["end"])
