"""However a prompt file or a results file is damaged, reading it ends in a result or a clear error."""

import datetime
import gzip
import io
import json
import random
from collections import Counter
from contextlib import suppress

import msgspec
import pytest

from runs.mutations import damaged_bytes, damaged_values
from runs.scripted import scripted_run
from treadle.errors import TreadleError
from treadle.request import Request
from treadle.runs.compare import compare
from treadle.runs.errors import PromptFileError
from treadle.runs.export import export
from treadle.runs.files.prompts import Reading, read_prompts
from treadle.runs.output import OutputFile
from treadle.runs.report import Questions, Report
from treadle.runs.results import Results
from treadle.runs.schedule import Entry, Level, Load, given_fields, schedule
from treadle_tui.report.command import publish
from treadle_tui.run_board import RunBoard

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
RECORDS = [
    {"id": 1, "prompt": "Why?", "top_p": 0.5, "stop": ["a", 2], "n": 2, "seed": 3, "topic": {"a": [1]}},
    {"messages": CHAT, "json_schema": {"type": "object"}, "logit_bias": {"5": 1}, "max_new_tokens": 9},
    {"custom_id": "c", "url": "/v1/completions", "body": {"prompt": "Once", "logprobs": 2, "max_tokens": 3}},
    {"body": {"messages": CHAT, "response_format": {"type": "json_schema", "json_schema": {"schema": {}}}}},
    {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yo"}], "system": "S"},
    {"question_id": 8, "turns": ["a", "b"]},
    {"instruction": "Add.", "input": "1, 2"},
    {"token_ids": [1, 2, 3]},
]
JSONL = "".join(json.dumps(record) + "\n" for record in RECORDS).encode()
TABLE = b'A title\n\nid,prompt,top_p,stop,max_new_tokens\n1,"Say ""a, b""\nnow",0.5,"[""x""]",9\n2,Hi,,,\n'
PROMPT_FILES = {
    "a.jsonl": JSONL,
    "a.jsonl.gz": gzip.compress(JSONL, mtime=0),
    "a.json": json.dumps({"data": RECORDS}, indent=1).encode(),
    "a.csv": TABLE,
    "a.tsv": TABLE.replace(b",", b"\t"),
    "a.txt": "Ça va?\n---\nTwo\nlines\n".encode(),
}
JOBS = [
    Entry(Request(id="a", prompt="One", n=2, meta={"topic": "x"})),
    Entry(Request(messages=CHAT, logprobs=True)),
    Entry(Request(prompt="Two"), ("Three",)),
]
LEVELS = (Level(), Level(None, 8))


def parquet_file():
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    columns = {"prompt": [CHAT, None], "day": [datetime.date(2020, 1, 2)] * 2, "n": [1, 2]}
    parquet.write_table(pyarrow.table(columns), file := io.BytesIO(), compression="none")
    return file.getvalue()


def read_damaged_prompts(name, data, draws):
    by_value = name == "a.jsonl" and draws.random() < 0.7
    data = (damaged_values if by_value else damaged_bytes)(data, draws)
    name, field = draws.choice([name, "stdin"]), draws.choice([None, None, None, "prompt"])
    try:
        entries = read_prompts(io.BytesIO(data), Reading(field=field), name).entries
    except PromptFileError as error:
        assert str(error).startswith(name)
        return "refused"
    for ticket in schedule(entries, Load()):
        request = ticket.request
        assert request.origin.startswith(f"{name}:") and (isinstance(request, Request) or request.error)
        msgspec.json.encode((ticket.id, request.meta, given_fields(request)))  # as its result will be
    return "read"


@pytest.mark.parametrize("name", [*PROMPT_FILES, "a.parquet"])
def test_prompt_files(name):
    data = PROMPT_FILES.get(name) or parquet_file()
    outcomes = Counter(read_damaged_prompts(name, data, random.Random(seed)) for seed in range(300))
    assert outcomes["read"] and outcomes["refused"]


def results_file(path):
    source, run = scripted_run(JOBS, path, levels=LEVELS)
    with run.ledger.file:
        source.start()
        for job in range(1, len(run.tickets) + 1):
            for text in "abc":
                source.step()
                source.generate(job, text)
            source.finish(job, prompt_tokens=4, draft_tokens=2, accepted_draft_tokens=1, draft_steps=1)
            run.advance()
    return path.read_bytes()


def use_damaged_results(path, data, draws, drawn):
    """Reports on them, exports them, and resumes their run."""
    path.write_bytes(data := (damaged_values if draws.random() < 0.8 else damaged_bytes)(data, draws))
    try:
        with Results.open(path) as results:
            report = Report(results, Questions(by=("topic",), goodput={"tpot": 5}))
            for kind in ("jsonl", "openai", "csv"):
                assert b"".join(export(results, kind)) or not report.records
            comparison = compare(results, results)
    except TreadleError as error:
        assert str(error).startswith(str(path))
        return "refused"
    json.dumps(report.figures(), allow_nan=False)
    if drawn and report.records:
        with OutputFile(path.with_suffix(".html"), overwrite=True) as page:
            publish({"A": report, "B": report}, comparison, None, page, io.StringIO())
    with suppress(TreadleError):
        source, run = scripted_run([*JOBS, Request(prompt="More")], path, levels=LEVELS)
        with run.ledger.file:
            board = RunBoard("model", run)
            source.start()
            if run.ledger.probes and source.requests:
                source.now += 86_400
                source.finish(1, prompt_token_ids=[1])
            run.advance()
            board.fold(run.poll())
            assert all(board.job(job).name is not None and board.words(job) for job in range(1, 11))
    assert path.read_bytes() == data
    return "read"


def test_results_files(tmp_path):
    data = results_file(path := tmp_path / "out")
    outcomes = Counter(
        use_damaged_results(path, data, random.Random(seed), drawn=seed % 20 == 0) for seed in range(300)
    )
    assert outcomes["read"] and outcomes["refused"]
