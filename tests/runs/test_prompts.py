import gzip
import io
import json
from pathlib import Path

import pytest

from treadle.request import Request, Unreadable
from treadle.runs.errors import PromptFileError
from treadle.runs.prompts import MAX_RECORD_CHARACTERS, read_prompt_file, read_prompts
from treadle.runs.records import MAX_NESTING

PUBLIC_FILES = Path(__file__).parents[3] / "shared" / "prompt-files"
TEXT = "Why is the sky blue?\nÇa va, 世界?\n"
JSONL = '{"prompt": "Why is the sky blue?"}\n{"prompt": "Ça va, 世界?"}\n'


def read(content, name="a", **defaults):
    data = content if isinstance(content, bytes) else content.encode()
    return read_prompts(io.BytesIO(data), defaults, name)


def read_record(record, **defaults):
    (request,) = read(json.dumps(record), "a.jsonl", **defaults).requests
    return request


@pytest.mark.parametrize("content", [TEXT, JSONL])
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
    ],
)
def test_files_as_people_save_them(content, saved):
    assert [each.prompt for each in read(saved(content)).requests] == ["Why is the sky blue?", "Ça va, 世界?"]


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
        ('{"question": "Why?"}', "the record has question"),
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
        ("a", gzip.compress(TEXT.encode(), mtime=0), "compressed or binary"),
        ("a", json.dumps([{"prompt": "a"}]), "JSON array"),
        ("a", json.dumps(["a", "b"]), "JSON array"),
        ("a.jsonl", json.dumps([{"prompt": "a"}], indent=2), "JSON array"),
        ("a", json.dumps({"prompt": "a"}, indent=2), "spread over lines"),
        ("a", '"act","prompt"\n"poet","Write"\n', "CSV"),
        ("a", "ID;Question\n1;Why?\n", "CSV"),
        ("a.CSV", "Why?\n", "CSV"),
        ("a", "one\ntwo\n---\nthree\n", "a:3: `---`"),
    ],
    ids=lambda value: ascii(value)[:24],
)
def test_a_file_that_would_be_misread_is_refused_with_the_cause(name, content, message):
    with pytest.raises(PromptFileError, match=message):
        read(content, name)


def test_a_file_that_cannot_be_opened(tmp_path):
    with pytest.raises(PromptFileError, match=r"missing\.txt: No such file"):
        read_prompt_file(tmp_path / "missing.txt", {})
    with pytest.raises(PromptFileError, match="Is a directory"):
        read_prompt_file(tmp_path, {})


@pytest.mark.skipif(not PUBLIC_FILES.is_dir(), reason="the public prompt files are not beside the checkout")
@pytest.mark.parametrize(
    ("name", "count"),
    [("plain_lines.txt", 32), ("ifeval.jsonl", 40), ("chat_messages.jsonl", 40), ("humaneval.jsonl", 40)],
)
def test_public_files(name, count):
    assert [type(each) for each in read_prompt_file(PUBLIC_FILES / name, {}).requests] == [Request] * count
