import json
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from treadle.options import Options
from treadle.request import FIELDS
from treadle.runs.report import Report
from treadle.runs.results import Results
from treadle_tui import flags

SHORT = ("--max-new-tokens", "6", "--ignore-eos", "--threads", "1")
MIXED = '{"id": 7, "prompt": "Hello", "topic": "x"}\n{"prompt": \n{"prompt": "Hi", "max_new_tokens": 3}\n'


@pytest.fixture
def treadle(tmp_path, tiny_model):
    """Runs the command in an empty folder, with no terminal."""

    def run(*arguments, stdin="", model=tiny_model):
        command = [sys.executable, "-m", "treadle_tui", *arguments, "-m", str(model)]
        return subprocess.run(command, input=stdin, capture_output=True, text=True, cwd=tmp_path, timeout=120)

    return run


def json_lines(text):
    return [json.loads(line) for line in text.split("\n") if line]


def test_every_field_has_a_flag():
    tables = flags.ENGINE_FLAGS | flags.JOB_FLAGS | flags.SINGLE_JOB_FLAGS
    assert tables.keys() == FIELDS | set(Options.__struct_fields__)


def test_the_first_screen_waits_for_no_heavy_import():
    code = "import sys, treadle_tui.cli, treadle_tui.dashboard.app; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"numpy", "torch", "tokenizers", "huggingface_hub", "blessed"} & set(modules.split())


def test_a_bad_line_fails_alone_and_the_report_follows_from_the_results(treadle, tmp_path):
    (tmp_path / "a.jsonl").write_text(MIXED)
    done = treadle(
        "run", "a.jsonl", *SHORT, "--stop", "@@", "--stop", "##", "-o", "out", "--report", "report"
    )
    assert done.returncode == 1
    results = list(Results.open(tmp_path / "out"))
    by_id = {result.id: result for result in results}
    assert {name: result.new_tokens for name, result in by_id.items()} == {"7": 6, "2": 0, "3": 3}
    assert by_id["7"].meta == {"topic": "x"} and by_id["7"].request["stop"] == ["@@", "##"]
    assert by_id["2"].error.startswith("a.jsonl:2: not valid JSON")
    assert json.loads((tmp_path / "report").read_text()) == Report(results).figures()
    assert sorted(line.split()[:2] for line in done.stdout.splitlines()) == [["3", "length"], ["7", "length"]]
    assert done.stderr.count("a.jsonl:2") == 1
    assert "kept as meta: topic" in done.stderr and "2 completed, 1 failed" in done.stderr
    assert "\x1b" not in done.stdout + done.stderr


def test_print_shows_each_completion_with_its_figures(treadle):
    done = treadle("run", "-", "--ui", "print", *SHORT, stdin='{"id": "a\\u001b[2J", "prompt": "Hello"}')
    assert done.returncode == 0
    for part in ("── a␛[2J ── length", "6 new tokens", "0 cached", "queue", "prefill", "decode", "drafts"):
        assert part in done.stdout


def test_quiet_writes_nothing_of_its_own(treadle):
    done = treadle("--token-ids", "[5, 6]", "--id", "mine", "--ui", "quiet", "-o", "/dev/stdout", *SHORT)
    assert (done.returncode, done.stderr) == (0, "")
    assert [(line["id"], line["prompt_token_ids"]) for line in json_lines(done.stdout)] == [("mine", [5, 6])]


def test_a_model_that_does_not_load_neither_destroys_nor_leaves_a_file(treadle, tmp_path):
    (tmp_path / "old").write_text("precious")
    done = treadle(
        "--prompt", "Hi", "-o", "old", "--report", "new", "--overwrite", model=tmp_path / "nothing"
    )
    assert done.returncode == 2 and len(done.stderr.splitlines()) == 1 and "nothing" in done.stderr
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"old": "precious"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("a.txt --top-p 2", "--top-p: expected float <= 1"),
        ("a.txt --threads 0", "--threads: expected int >= 1"),
        ("a.txt --weights q3", "'q3' is not one of"),
        ("a.txt --stop=", "--stop: the string is empty"),
        ("a.txt --min-new-tokens 600", "above --max-new-tokens (500)"),
        ("--messages [", "--messages: not valid JSON"),
        ("missing.txt", "missing.txt: No such file"),
        ("-", "stdin: there are no prompts"),
        ("a.txt -o old", "old is not a results file"),
        ("a.txt -o new --html old", "old already exists"),
        ("a.txt --request-rate 0", "--request-rate: expected numbers above 0"),
        ("a.txt --goodput ttft:5 speed:3", "not speed:3"),
        ("a.txt --by topic", "no prompt has `topic`"),
        ("a.txt -o new --report no/report", "cannot write no/report"),
        ("a.txt -o ./a.txt --overwrite", "is also a prompt file"),
        ("a.txt -o new --report new", "is also the file of --output"),
    ],
)
def test_bad_usage_exits_2_before_loading(treadle, tmp_path, arguments, message):
    files = {"a.txt": "Hello", "old": "precious"}
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    done = treadle("run", *arguments.split(), model=tmp_path / "never-opened")
    assert done.returncode == 2 and message in done.stderr and "Traceback" not in done.stderr
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == files


def test_a_dry_run_needs_no_weights(treadle, tiny_model, tmp_path):
    model = shutil.copytree(tiny_model, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    lines = MIXED + '{"token_ids": [70, 71]}\n{"prompt": "a\\u009bb", "raw": true, "add_bos": false}\n'
    done = treadle("run", "-", "--dry-run", "-o", "out", stdin=lines, model=model)
    chat, bad, _, tokens, raw = json_lines(done.stdout)
    assert done.returncode == 1 and not Path(tmp_path / "out").exists()
    assert chat["id"] == "7" and "Hello" in chat["prompt"] and chat["prompt"] != "Hello"
    assert bad["id"] == "2" and bad["error"].startswith("stdin:2: ")
    assert tokens["prompt"] and tokens["prompt_tokens"] == 2
    assert raw["prompt"] == "a\x9bb" and "\x9b" not in done.stdout


def test_with_no_file_the_bundled_set_runs(treadle, smol):
    done = treadle("--dry-run", model=smol)
    assert done.returncode == 0 and len(json_lines(done.stdout)) == 48


def test_a_file_needs_no_command(treadle, tmp_path):
    (tmp_path / "questions.txt").write_text("Why?\nHow?\n")
    assert [line["id"] for line in json_lines(treadle("questions.txt", "--dry-run").stdout)] == ["1", "2"]


def test_the_version_is_that_of_the_package():
    output = subprocess.check_output([sys.executable, "-m", "treadle_tui", "--version"], text=True)
    assert output == f"treadle {version('treadle')}\n"
