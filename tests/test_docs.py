"""The manual against the product. Commands run as they are written, on a hub whose every model is tiny."""

import json
import os
import re
import shlex
import socket
import subprocess
import sys
import urllib.request
from contextlib import ExitStack, suppress
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
import typer
from msgspec import field

from mock_hub import MockHub
from network.serving import wait_until
from tiny_adapters import make_adapter
from tiny_models import edit_json, make_tiny_llama
from treadle.checkpoint import Checkpoint
from treadle.models import design
from treadle.models.rope import rotation_of
from treadle.options import DEFAULT_MODEL
from treadle.request import FIELDS
from treadle_tui.cli import app
from tui.pseudo_terminal import PseudoTerminal

ROOT = Path(__file__).parent.parent
PAGES = {
    str(path.relative_to(ROOT)): path.read_text()
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
}
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
MODELS = [DEFAULT_MODEL, "HuggingFaceTB/SmolLM2-360M-Instruct", "Qwen/Qwen3-0.6B"]
# Setting up, which test_packaging.py covers, and other projects' tools.
NOT_RUN = ("make ", "pip ", "source ", "guidellm ", "lm_eval ")
OTHER_COMPUTERS = ("gpu-box", "head-node")


def blocks(page, *languages):
    return [text for language, text in BLOCK.findall(PAGES[page]) if language in languages]


def commands(page):
    """Each with the output that the page shows for it, if any."""
    scripts = blocks(page, "sh") + [text for text in blocks(page, "") if text.startswith("treadle ")]
    found = [(line, None) for script in scripts for line in script.replace("\\\n", "").splitlines()]
    found += [tuple(text.removeprefix("$ ").split("\n", 1)) for text in blocks(page, "console")]
    return [(line, output) for line, output in found if not line.startswith(NOT_RUN)]


def anchors(path):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", path.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


class Reader:
    """Someone who types examples into a shell, in a folder with the files that they name."""

    def __init__(self, folder, cleanup):
        self._folder, self._cleanup = folder, cleanup
        self._serving = False
        with socket.create_server(("127.0.0.1", 0)) as free:
            self._port = free.getsockname()[1]

    def type(self, line):
        words = shlex.split(line, comments=True)
        if any(name in line for name in OTHER_COMPUTERS):
            return self._run(f"{line} --help")  # which still refuses an unknown flag
        if words[:2] == ["treadle", "serve"]:
            return self._serve(words)
        if ":8000" in line and not self._serving:
            self._serve(["treadle", "serve"])
        line = line.replace(":8000", f":{self._port}")
        if words[:2] == ["treadle", "chat"]:
            return self._chat(shlex.split(line))
        output = self._run(line)
        if words[0] == "curl":
            assert json.loads(output)["choices"]
        return output

    def _run(self, line):
        command = ["bash", "-o", "pipefail", "-c", line]
        done = subprocess.run(
            command, cwd=self._folder, input="", capture_output=True, text=True, timeout=180
        )
        assert done.returncode == 0, f"{line}\n{done.stderr}"
        return done.stdout

    def _serve(self, words):
        server = subprocess.Popen([*words, "--port", str(self._port)], cwd=self._folder)
        self._cleanup.enter_context(server)
        self._cleanup.callback(server.terminate)
        self._serving = True

        def healthy():
            assert server.poll() is None, words
            with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{self._port}/health"):
                return True

        wait_until(healthy, 60)

    def _chat(self, words):
        terminal = PseudoTerminal(words, self._folder)
        self._cleanup.callback(terminal.close)
        terminal.wait_for("ready")
        terminal.type("Hello\r")
        terminal.wait_for("reply to job 1")
        terminal.type("\x03")
        assert terminal.wait_for_exit() == 0


def write_examples(folder):
    rows = [{"prompt": "What is Python?", "category": "code"}, {"prompt": "Name a bird.", "category": "life"}]
    for name in ("evals.jsonl", "big.jsonl"):
        (folder / name).write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    for name in ("questions.txt", "people.txt"):
        (folder / name).write_text("".join(f"{row['prompt']}\n" for row in rows))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), folder / "chat.parquet")
    (folder / "person.json").write_text('{"type": "object", "properties": {"alive": {"type": "boolean"}}}')
    (folder / "prompts").mkdir()
    first, *_ = (ROOT / "prompts/chat.jsonl").read_text().splitlines()
    (folder / "prompts/chat.jsonl").write_text(first)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its context holds the stress set, and so many tokens end an answer that few are long."""
    shape = {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
    folder = make_tiny_llama(tmp_path_factory.mktemp("published"), max_position_embeddings=8192, **shape)
    edit_json(folder / "generation_config.json", eos_token_id=[2, *range(45_000, 49_152)])
    return folder


@pytest.fixture
def reader(model, tmp_path, monkeypatch):
    with ExitStack() as cleanup:
        hub = MockHub()
        cleanup.callback(hub.stop)
        hub.repositories = dict.fromkeys(MODELS, model)
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
        write_examples(tmp_path)
        yield Reader(tmp_path, cleanup)


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)])
def test_the_commands_run(page, reader):
    if page == "docs/report.md":
        reader.type("treadle run evals.jsonl --max-new-tokens 4 -o answers.jsonl")
        reader.type("cp answers.jsonl before.jsonl && cp answers.jsonl after.jsonl")
    for line, shown in commands(page):
        output = reader.type(line)
        assert shown in (None, output)


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "jsonl")])
def test_the_prompt_files_run(page, reader, model, tmp_path):
    lines = "".join(blocks(page, "jsonl"))
    (tmp_path / "page.jsonl").write_text(lines)
    if "adapters/support" in lines:
        make_adapter(tmp_path / "adapters/support", model)
    reader.type("treadle run page.jsonl --max-new-tokens 4 -o out.jsonl")
    results = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert len(results) == lines.count("\n")
    # A misspelt field would become an extra column.
    assert {column for result in results for column in result["meta"]} <= {"topic"}


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python") and page != "docs/models.md"]
)
def test_the_python_examples_run(page, capsys):
    exec("\n".join(blocks(page, "python")), {})
    assert capsys.readouterr().out.strip()


def test_the_example_family_describes_a_model(tiny_model):
    names = vars(design) | {"rotation_of": rotation_of, "field": field, "__name__": __name__}
    exec("\n".join(blocks("docs/models.md", "python")), names)
    assert names["example"](Checkpoint.open(tiny_model)).layer_norm


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", BLOCK.sub("", PAGES[page])):
        target = (ROOT / page).parent / file if file else ROOT / page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


def test_every_flag_is_documented():
    manual = "".join(PAGES.values())
    named = set(re.findall(r"--[\w-]+", manual))
    named |= {f"--{name.replace('_', '-')}" for name in FIELDS if f"`{name}`" in manual}
    flags = {
        flag
        for command in typer.main.get_command(app).commands.values()
        for parameter in command.params
        for flag in parameter.opts
        if flag.startswith("--")
    }
    assert flags - named == set()
