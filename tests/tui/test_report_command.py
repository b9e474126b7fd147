import json
from html.parser import HTMLParser

import pytest
from typer.testing import CliRunner

from runs.scripted import scripted_run
from treadle.errors import TreadleError
from treadle.request import Request
from treadle.runs.schedule import Level
from treadle_tui.cli import app
from treadle_tui.plain import Completions
from treadle_tui.text import UNPRINTABLE
from tui.sessions import scripted_session

TEXT = "<b>[/]\x1b[2J&"
SHOWN = "<b>[/]␛[2J&"


@pytest.fixture(autouse=True)
def two_sweeps(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    requests = [Request(id=f"{TEXT}{index}", prompt="Hi", meta={"topic": TEXT}) for index in range(5)]
    for name in "ab":
        source, run = scripted_run(requests, tmp_path / name, levels=(Level(None, 1), Level(None, 2)))
        source.start()
        for job in range(1, 11):
            for piece in ("Yes. ", TEXT + name * (job == 3)):
                source.step()
                source.generate(job, piece)
            source.finish(job)
            run.advance()
        run.ledger.file.close()


def report(*arguments):
    return CliRunner().invoke(app, ["report", *arguments], catch_exceptions=False).stdout


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.text += data


def test_the_terminal_and_the_page_say_the_same_and_keep_text_as_text(tmp_path):
    shown = report("a", "b", "--by", "topic", "--goodput", "ttft:150", "--html", "page", "--report", "json")
    page = Page((tmp_path / "page").read_text())
    for text in (shown, page.text):
        for part in ("latency", "sweep curves", "2 at once", "by topic", "histograms", "timeline", "slowest"):
            assert part in text
        assert "9 the same, 1 different" in text and f"Yes. {SHOWN}b" in text
        assert not UNPRINTABLE.search(text.replace("\n", ""))
    assert page.tags.count("b") == 1 and page.tags.count("svg") == 12
    assert "script" not in page.tags and not page.attributes & {"src", "href"}
    document = json.loads((tmp_path / "json").read_text())
    assert [run["completed"] for run in document["runs"]] == [10, 10]
    assert document["answers"]["different"][0]["second"] == f"Yes. {TEXT}b"


def test_an_unfinished_file_has_a_report(tmp_path):
    (tmp_path / "cut").write_bytes((tmp_path / "a").read_bytes()[:-100])
    assert "9 completed" in report("cut")


@pytest.mark.parametrize("ending", [{"reason": "error", "error": "no"}, {"reason": "cancelled"}, {}])
def test_a_run_with_nothing_to_measure_has_a_report(tmp_path, ending):
    source, run = scripted_run(9, tmp_path / "c")
    source.start()
    for job in range(1, 10):
        source.finish(job, **ending)
    run.advance()
    assert "9 " in report("c", "--goodput", "tpot:1", "--html", "one")
    assert "A: c" in report("c", "a", "--by", "topic", "--html", "two")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("a --export b", "b already exists"),
        ("a --export a --overwrite", "is also a results file"),
        ("a --by colour", "the extra columns are: topic"),
        ("missing", "cannot read missing"),
    ],
)
def test_bad_usage(arguments, message):
    with pytest.raises(TreadleError, match=message):
        report(*arguments.split())


def test_an_exports_form_follows_its_name(tmp_path):
    report("a", "--export", "out.csv")
    assert (tmp_path / "out.csv").read_text("utf-8-sig").startswith('"id",')


@pytest.mark.parametrize(
    ("text", "shown"), [('{"a":1}', '{\n  "a": 1\n}'), ('{"a":', 'not valid JSON\n{"a":')]
)
def test_print_lays_out_json_and_marks_what_is_not(text, shown, capsys):
    source, session = scripted_session([Request(prompt="a", json_schema={})])
    source.start()
    source.finish(1, text=text)
    Completions().show(session, type("Uninterrupted", (), {"requested": False}))
    assert shown in capsys.readouterr().out
