import datetime
import gzip
import io
import json
from pathlib import Path

import pytest

from treadle.request import Request, Unreadable
from treadle.runs.errors import PromptFileError
from treadle.runs.files import prompts as prompt_files
from treadle.runs.files.prompts import Reading, read_prompt_file, read_prompts
from treadle.runs.records import MAX_NESTING, MAX_RECORD_CHARACTERS

PUBLIC_FILES = Path(__file__).parents[3] / "shared" / "prompt-files"
TEXT = "Why is the sky blue?\nÇa va, 世界?\n"
JSONL = '{"prompt": "Why is the sky blue?"}\n{"prompt": "Ça va, 世界?"}\n'
CSV = 'id,prompt\n1,"Why is the sky blue?"\n2,"Ça va, 世界?"\n'
BLOCKS = "Why is the sky blue?\n---\nÇa va, 世界?\n"
PROMPTS = ["Why is the sky blue?", "Ça va, 世界?"]
RECORDS = [{"prompt": prompt} for prompt in PROMPTS]


def read(content, name="a", format=None, field=None, **defaults):
    data = content if isinstance(content, bytes) else content.encode()
    return read_prompts(io.BytesIO(data), Reading(defaults, format, field), name)


def read_record(record, **defaults):
    (request,) = read(json.dumps(record), "a.jsonl", **defaults).requests
    return request


@pytest.mark.parametrize("content", [TEXT, JSONL, CSV, BLOCKS, json.dumps(RECORDS, indent=1)])
@pytest.mark.parametrize(
    "saved",
    [
        pytest.param(lambda text: text, id="clean"),
        pytest.param(lambda text: "\ufeff" + text, id="byte order mark"),
        pytest.param(lambda text: "\ufeff" + text.replace("\n", "\n\ufeff"), id="joined with cat"),
        pytest.param(lambda text: text.replace("\n", "\r\n"), id="CRLF"),
        pytest.param(lambda text: text.replace("\n", "\r"), id="CR"),
        pytest.param(lambda text: "\n" + text.replace("\n", "\n \t\n\n"), id="blank lines"),
        pytest.param(lambda text: text.replace("\n", "  \n"), id="trailing spaces"),
        pytest.param(lambda text: text.rstrip(), id="no final newline"),
        pytest.param(lambda text: gzip.compress(text.encode()), id="gzip"),
    ],
)
def test_files_as_people_save_them(content, saved):
    assert [each.prompt for each in read(saved(content)).requests] == PROMPTS


@pytest.mark.parametrize("name", ["a.csv", "stdin"])
@pytest.mark.parametrize(
    "content",
    [
        'id,prompt,top_p\n1,"Say ""a, b""\nnow",0.5\n',
        'ID;Prompt;Top P\r\n1;"Say ""a, b""\r\nnow";0,5\r\n;;\r\n',
        'id\tprompt\ttop_p\n1\t"Say ""a, b""\nnow"\t0.5',
        'Questions,,\n,,\nid, prompt, top_p\n\n1, "Say ""a, b""\nnow", 0.5 \n',
        'sep=;\n;id;prompt;top_p;\n;1;"Say ""a, b""\nnow";0.5;\n;id;prompt;top_p;\n',
    ],
)
def test_tables_as_spreadsheets_save_them(name, content):
    (request,) = read(content, name).requests
    assert (request.id, request.prompt, request.sampling.top_p, request.meta) == (
        "1",
        'Say "a, b"\nnow',
        0.5,
        {},
    )


def test_a_table_of_one_column_needs_no_quotes():
    assert [each.prompt for each in read('Prompt\nWell, why?\n"a\nb"\n', "a.csv").requests] == [
        "Well, why?",
        "a\nb",
    ]


@pytest.mark.parametrize("place", range(3))
@pytest.mark.parametrize(("name", "head"), [("a.txt", ""), ("a.csv", "prompt\n")])
def test_a_prompt_that_lists_a_column_name_is_no_header(name, head, place):
    prompts = ["Hi, who are you?", "Why?"]
    prompts.insert(place, "Compare audio, text, and video")
    assert [each.prompt for each in read(head + "\n".join(prompts), name).requests] == prompts


def test_a_header_within_a_quoted_prompt_is_text_and_a_spaced_one_below_a_title_is_not():
    quoted = "Parse this:\nid,text,label\n1,a,b"
    assert [each.prompt for each in read(f'prompt\n"{quoted}"\nWhy?', "a.csv").requests] == [quoted, "Why?"]
    assert [each.prompt for each in read("Prompts\nid, prompt\n1, a\n2, b", "a.txt").requests] == ["a", "b"]


def test_a_number_that_may_mean_thousands_is_not_guessed():
    assert "may mean thousands" in read("prompt;max_new_tokens\nHi;2.000").requests[0].error


def test_bad_rows_are_named_by_their_first_line():
    rows = ['1,"two\nlines"', "2,Well, why?", "3,", '4,"Hi" she said', "5," + "x" * 200_000]
    first, *bad, last = read("\n".join(["id,prompt", *rows]), "a.csv").requests
    assert (first.origin, last.origin, len(last.prompt)) == ("a.csv:2", "a.csv:7", 200_000)
    for each, line, cause in zip(bad, (4, 5, 6), ("3 cells", "is empty", "quote mark"), strict=True):
        assert each.origin == f"a.csv:{line}" and cause in each.error


@pytest.mark.parametrize(
    "content",
    [
        json.dumps(PROMPTS),
        json.dumps(RECORDS),
        json.dumps({"version": 1, "data": RECORDS}),
        json.dumps({"prompts": PROMPTS}, indent=2),
        "\n".join(json.dumps(record, indent=2) for record in RECORDS),
        "[\n" + ",\n".join(map(json.dumps, RECORDS)) + "\n]",
        "[" + ",\n".join(map(json.dumps, RECORDS)) + "]",
    ],
)
def test_json_documents(content):
    assert [each.prompt for each in read(content).requests] == PROMPTS


def test_records_of_a_json_array_are_named_by_their_line():
    requests = read(json.dumps([{"prompt": "a"}, {"prompt": "a"}, {"x": 1}], indent=1)).requests
    assert [each.origin for each in requests] == ["a:2", "a:5", "a:8"] and "--field" in requests[2].error


def test_blocks_keep_their_lines():
    first, second = read("---\n\ndef f():\n\n    pass\n---\n---\nNext").requests
    assert (first.prompt, first.origin, second.origin) == ("def f():\n\n    pass", "a:3", "a:8")


def test_format_and_field_override():
    assert len(read(BLOCKS, format="text").requests) == 3
    assert read('{"a": 1}', format="text").requests[0].prompt == '{"a": 1}'
    (request,) = read("My Task,prompt,seed\nDo it,no,3", field="my task").requests
    assert (request.prompt, request.seed, request.meta) == ("Do it", None, {"prompt": "no", "seed": "3"})


def user(text):
    return {"role": "user", "content": text}


@pytest.mark.parametrize(
    ("record", "layout", "expected"),
    [
        (
            {"instruction": "Add.", "input": "1, 2", "output": "3"},
            "Alpaca",
            {"prompt": "Add.\n\n1, 2", "meta": {"output": "3"}},
        ),
        ({"instruction": "Add.", "input": ""}, "Alpaca", {"prompt": "Add.", "meta": {}}),
        (
            {"id": "s", "conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yo"}]},
            "ShareGPT",
            {"id": "s", "messages": [user("Hi")], "meta": {}},
        ),
        (
            {"question": "Which?", "choices": ["a"], "n": 4, "seed": 1},
            "the field `question`",
            {"prompt": "Which?", "n": 1, "seed": None, "meta": {"choices": ["a"], "n": 4, "seed": 1}},
        ),
        (
            {"question_id": 8, "turns": ["a", "b"]},
            "MT-Bench",
            {"id": "8", "prompt": "a", "meta": {"turn": 1}},
        ),
        (
            {"custom_id": "c", "body": {"model": "m", "messages": [user("Hi")], "max_tokens": 9, "n": 2}},
            "OpenAI Batch",
            {"id": "c", "messages": [user("Hi")], "max_new_tokens": 9, "n": 2, "meta": {"model": "m"}},
        ),
        (
            {"custom_id": "c", "url": "/v1/completions", "body": {"prompt": "Once", "logprobs": 2}},
            "OpenAI Batch",
            {"prompt": "Once", "raw": True, "logprobs": True, "top_logprobs": 2},
        ),
    ],
)
def test_data_set_layouts(record, layout, expected):
    prompts = read(json.dumps(record), "a.jsonl")
    assert prompts.recognised == f"JSONL, {layout}"
    assert {name: getattr(prompts.requests[0], name) for name in expected} == expected


def test_a_batch_line_means_what_it_would_to_the_server():
    def line(**fields):
        return read_record({"body": {"messages": [user("Hi")], **fields}})

    request = line(guided_choice=["a"], min_tokens=2, top_k=-1, stop_token_ids=[7])
    assert (request.choices, request.min_new_tokens, request.sampling.top_k) == (["a"], 2, 0)
    assert (request.stop, request.meta) == ([7], {})
    assert line(tools=[{"type": "function"}]).error == "`tools` is not supported"


def test_parquet():
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    columns = {"prompt": [[user("Hi")], None], "day": [datetime.date(2020, 1, 2)] * 2}
    parquet.write_table(pyarrow.table(columns), file := io.BytesIO())
    good, bad = read(file.getvalue()).requests
    assert (good.messages, good.meta, bad.origin) == ([user("Hi")], {"day": "2020-01-02"}, "a:2")
    with pytest.raises(PromptFileError, match="Parquet file cannot be read"):
        read(file.getvalue()[:-20])
    beyond_9999 = pyarrow.array([2**30], pyarrow.date32())
    parquet.write_table(pyarrow.table({"prompt": ["Hi"], "day": beyond_9999}), file := io.BytesIO())
    with pytest.raises(PromptFileError, match="Parquet file cannot be read"):
        read(file.getvalue())


def test_what_unpacks_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(prompt_files, "MAX_FILE_BYTES", 10_000)
    with pytest.raises(PromptFileError, match="more than 10,000 bytes"):
        read(gzip.compress(b"a\n" * 10_000))


@pytest.mark.parametrize("line", ["a\u2028b\x85c", '{"prompt": "a\u2028b\x85c"}'])
def test_only_newlines_end_a_record(line):
    assert [each.prompt for each in read(line).requests] == ["a\u2028b\x85c"]


@pytest.mark.parametrize(
    "line", ["[INST] Hello [/INST]", "{name} is a", "Answer this question, please", "[1] says so", "question"]
)
def test_prompts_that_look_like_other_formats_are_text(line):
    assert [each.prompt for each in read(f"{line}\nNext\n").requests] == [line, "Next"]


def test_a_lines_own_fields_win_and_null_is_not_given():
    record = {"prompt": "Hi", "temperature": 0, "top_k": None}
    request = read_record(record, temperature=1.5, top_k=3, max_new_tokens=9)
    assert (request.sampling.temperature, request.sampling.top_k, request.max_new_tokens) == (0, 3, 9)


def test_an_integer_id_is_text():
    assert read_record({"id": 0, "prompt": "Hi"}).id == "0"


def test_a_closing_answer_is_dropped():
    turns = [{"role": role, "content": "x"} for role in ("user", "assistant", "user", "assistant")]
    assert (
        read_record({"messages": [*turns[:3], {"role": "Assistant", "content": "x"}]}).messages == turns[:3]
    )
    assert read_record({"messages": turns}).messages == turns[:3]
    assert read_record({"messages": turns[:3]}).messages == turns[:3]


def test_extra_columns_travel_and_are_listed():
    prompts = read('{"prompt": "a", "temprature": 0}\n{"prompt": "b", "tags": [1], "temprature": 1}')
    assert prompts.extra_columns == ["temprature", "tags"]
    assert prompts.requests[1].meta == {"tags": [1], "temprature": 1}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"prompt": "cut off', "not valid JSON"),
        ('{"prompt": "\\ud800"}', "not valid JSON"),
        ("just words", "not valid JSON"),
        ("[1, 2]", "expected a JSON object"),
        ('{"task": "Why?"}', "the record has task"),
        ('{"prompts": ["a", "b"]}', "must be text"),
        (json.dumps({"turns": ["a"] * 101}), "more than 100 turns"),
        ('{"input": "a", "text": "b"}', "both `input` and `text`"),
        ('{"url": "/v1/embeddings", "body": {"input": "a"}}', "/v1/embeddings"),
        ('{"prompt": "a", "top_p": 2}', "top_p"),
        ('{"prompt": "a", "x": ' + "[" * MAX_NESTING + "]" * MAX_NESTING + "}", "64 levels"),
        ('{"x": ' + "[" * 1_000_000, "64 levels"),
        ('{"prompt": "' + "a" * 2 * MAX_RECORD_CHARACTERS + '"}', "longer than 8,000,000"),
    ],
    ids=lambda value: value[:24],
)
def test_a_bad_line_is_named_and_the_others_go_on(line, message):
    before, bad, after = read(f'{{"prompt": "a"}}\n\n{line}\n{{"prompt": "b"}}\n', "a.jsonl").requests
    assert isinstance(bad, Unreadable) and message in bad.error and bad.origin == "a.jsonl:3"
    assert (before.prompt, after.prompt, after.origin) == ("a", "b", "a.jsonl:4")


def test_a_bad_first_line_does_not_turn_jsonl_into_text():
    assert [type(each) for each in read("My prompts\n" + JSONL).requests] == [Unreadable, Request, Request]


def test_a_bad_line_keeps_its_id_and_columns():
    bad = read_record({"id": 7, "prompt": "a", "max_new_tokens": 0, "topic": "sky"})
    assert (type(bad), bad.id, bad.meta) == (Unreadable, "7", {"topic": "sky"})


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a", b"", "a: there are no prompts"),
        ("a", b"\xef\xbb\xbf \r\n\n", "a: there are no prompts"),
        ("a", "fine\nÇa va\n".encode("cp1252"), "a:2: this is not UTF-8"),
        ("a", TEXT.encode("utf-16"), "a:1: this is not UTF-8"),
        ("a", "plain".encode("utf-16-le"), "a:1: this is not UTF-8"),
        ("a", gzip.compress(TEXT.encode(), mtime=0)[:-9], "damaged or cut off"),
        ("a", '[\n{"prompt": "a"}\n{"prompt": "b"}\n]', "a:3: not valid JSON"),
        ("a.json", "[" * 100_000, "64 levels"),
        ("a.CSV", "Why?\n", "no header names a prompt column"),
        ("a.csv", "prompt,Prompt\na,b\n", "two columns are named `prompt`"),
        ("a.csv", 'id,prompt\n1,"open\n2,b\n', "a.csv:2: a cell opens with a quote"),
        ("a.yaml", "prompts:\n- a\n", "this is YAML"),
    ],
    ids=lambda value: ascii(value)[:24],
)
def test_a_file_that_would_be_misread_is_refused_with_the_cause(name, content, message):
    with pytest.raises(PromptFileError, match=message):
        read(content, name)


def test_a_file_that_cannot_be_opened(tmp_path):
    with pytest.raises(PromptFileError, match=r"missing\.txt: No such file"):
        read_prompt_file(tmp_path / "missing.txt", Reading())
    with pytest.raises(PromptFileError, match="Is a directory"):
        read_prompt_file(tmp_path, Reading())


@pytest.mark.skipif(not PUBLIC_FILES.is_dir(), reason="the public prompt files are not beside the checkout")
@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("plain_lines.txt", 32),
        ("ifeval.jsonl", 40),
        ("chat_messages.jsonl", 40),
        ("openai_batch.jsonl", 12),
        ("sharegpt.json", 40),
        ("mt_bench_question.jsonl", 80),
        ("humaneval.jsonl", 40),
        ("gsm8k.jsonl", 50),
        ("awesome_chatgpt_prompts.csv", 30),
        ("gsm8k_verl.parquet", 1319),
    ],
)
def test_public_files(name, count):
    requests = read_prompt_file(PUBLIC_FILES / name, Reading()).requests
    assert [type(each) for each in requests] == [Request] * count
    assert all(each.prompt or each.messages[-1]["role"] == "user" for each in requests)
