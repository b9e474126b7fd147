"""Runs that are stopped and taken up again, through the real command and engine."""

import json
import random
import signal
import subprocess
import sys
import time

import pytest

from tiny_models import edit_json

PATIENCE_S = 120


@pytest.fixture
def command(tmp_path, tiny_model):
    def command(records, *flags, model=tiny_model):
        (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
        arguments = ["run", tmp_path / "a.jsonl", "-m", model, "--threads", "1", "--ignore-eos", *flags]
        return [sys.executable, "-m", "treadle_tui", *map(str, arguments)]

    return command


def run(command):
    return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_S)


def mixed_records(count):
    """With and without ids, with copies, second turns, samples and a bad one."""
    kinds = [
        lambda index: {"prompt": "The same again"},
        lambda index: {"id": f"q{index}", "prompt": f"Count from {index}", "n": 2},
        lambda index: {"turns": [f"What follows {index}?", "And then?"]},
    ]
    return [{"prompt": ""}, *(kinds[index % 3](index) for index in range(count))]


def tokens(path):
    lines = map(json.loads, path.read_bytes().splitlines())
    return sorted(
        (line["id"], line["occurrence"], line["choice"], line["prompt_token_ids"], line["token_ids"])
        for line in lines
    )


def wait_until(condition, process):
    deadline = time.monotonic() + PATIENCE_S
    while not condition():
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.005)


@pytest.mark.parametrize(("kills", "count"), [(2, 30), pytest.param(20, 240, marks=pytest.mark.slow)])
def test_a_run_killed_at_random_moments_gives_the_tokens_of_an_unbroken_one(command, tmp_path, kills, count):
    records, flags = mixed_records(count), ("--max-new-tokens", 24, "--shuffle", "--repeat", 2)
    assert run(command(records, *flags, "-o", tmp_path / "whole")).returncode == 1
    out, rng = tmp_path / "out", random.Random(0)
    same = command(records, *flags, "--request-rate", 60, "-o", out, "--report", tmp_path / "report")
    for kill in range(kills):
        size = out.stat().st_size if out.exists() else 0
        with subprocess.Popen(same, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
            if kill % 4 != 3:  # the others fall while it starts
                wait_until(lambda size=size: out.exists() and out.stat().st_size > size, process)
            time.sleep(rng.uniform(0, 0.1 if kill % 4 != 3 else 0.6))
            process.kill()
        assert process.returncode == -signal.SIGKILL
        with out.open("r+b") as file:
            file.truncate(max(0, out.stat().st_size - rng.choice([0, 1, 300])))
    last = run(same)
    assert last.returncode == 1 and "resuming" in last.stderr
    assert tokens(out) == tokens(tmp_path / "whole") and len(tokens(out)) == 2 * (1 + count * 5 // 3)
    assert json.loads((tmp_path / "report").read_text())["completed"] == len(tokens(out)) - 2


def test_without_a_file_only_an_unfinished_run_resumes(command, tmp_path, monkeypatch):
    monkeypatch.setenv("TREADLE_DATA", str(tmp_path))
    data_folder = tmp_path / "runs"
    same = command(
        [{"prompt": "Hi"}] * 20, "--max-new-tokens", 2, "--request-rate", 20, "--burstiness", "inf"
    )
    with_page = [*same, "--html", tmp_path / "page"]
    with subprocess.Popen(with_page, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGINT)
        _, said = process.communicate()
    (path,) = data_folder.glob("*.jsonl")
    assert process.returncode == 130 and str(path) in said and "The same command resumes" in said
    assert run(with_page).returncode == 0
    assert list(data_folder.iterdir()) == [path] and len(tokens(path)) == 20
    assert run(same).returncode == 0
    assert [tokens(each) for each in data_folder.iterdir()] == [tokens(path)] * 2


def test_a_trial_grows_into_the_whole_run_unless_the_template_has_changed(command, model_copy, tmp_path):
    same = command(
        [{"prompt": "a"}, {"prompt": "b"}], "--max-new-tokens", 2, "-o", tmp_path / "out", model=model_copy
    )
    assert run([*same, "--limit", "1"]).returncode == 0
    edit_json(model_copy / "tokenizer_config.json", chat_template="{{ messages[0].content }}:")
    refused = run(same)
    assert (
        refused.returncode == 2 and "chat template" in refused.stderr and len(tokens(tmp_path / "out")) == 1
    )


def test_a_complete_file_is_not_shown_as_another_models(command, model_copy, tmp_path):
    arguments = [{"prompt": "Hi", "max_new_tokens": 1}], "-o", tmp_path / "out"
    assert [run(command(*arguments)).returncode for _ in range(2)] == [0, 0]
    other = run(command(*arguments, model=model_copy))
    assert other.returncode == 2 and "--model was" in other.stderr


def test_a_sweep_of_synthetic_prompts_starts_each_level_cold(tiny_model, tmp_path):
    flags = (
        "--input-len 30 --prefix-len 64 --output-len 5 --num-prompts 4 --concurrency 1,1,4 --num-warmups 2"
    )
    paths = ["-m", tiny_model, "--report", tmp_path / "report"]
    done = run([sys.executable, "-m", "treadle_tui", *flags.split(), "--threads", "1", *paths])
    assert done.returncode == 0 and "sweep curves" in done.stderr
    levels = json.loads((tmp_path / "report").read_text())["levels"]
    totals = [
        (each["total_input_tokens"], each["total_cached_tokens"], each["total_output_tokens"])
        for each in levels
    ]
    assert totals == [(4 * 94, 3 * 64, 4 * 5)] * 3
