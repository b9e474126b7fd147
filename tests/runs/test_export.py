import csv
import io
import json

import pytest

from runs.scripted import scripted_run
from treadle.request import Request
from treadle.runs.compare import compare
from treadle.runs.export import export
from treadle.runs.schedule import Entry


def answered(requests, answers, **load):
    """The results file of a run that finishes its jobs last first. An answer of None is an error."""
    source, run = scripted_run(requests, **load)
    source.start()
    for job, request in reversed(list(enumerate(source.requests, 1))):
        text = answers[request.number - 1]
        source.finish(
            job, **{"reason": "error", "error": "no"} if text is None else {"text": text, "new_tokens": 2}
        )
    run.advance()
    return run.ledger.file


def lines(results, kind):
    return [json.loads(line) for line in export(results, kind)]


def test_jsonl_is_in_input_order_however_the_run_went():
    results = answered(6, "abcdef", shuffle=True, repeat=2)
    assert "".join(line["text"] for line in lines(results, "jsonl")) == "aabbccddeeff"


def test_openai_batch_output():
    requests = [
        Request(id="a", prompt="x", n=2),
        Request(id="b", prompt="y", raw=True),
        Request(id="c", prompt="z"),
    ]
    chat, raw, failed = lines(answered(requests, ["yes", "more", None]), "openai")
    assert [line["custom_id"] for line in (chat, raw, failed)] == ["a", "b", "c"]
    body = chat["response"]["body"]
    assert (chat["response"]["status_code"], chat["error"], body["object"]) == (200, None, "chat.completion")
    assert [
        (each["index"], each["message"]["content"], each["finish_reason"]) for each in body["choices"]
    ] == [
        (0, "yes", "stop"),
        (1, "yes", "stop"),
    ]
    assert body["usage"]["completion_tokens"] == 4
    assert raw["response"]["body"]["choices"][0]["text"] == "more"
    assert (failed["response"], failed["error"]["message"]) == (None, "no")


def test_each_turn_is_a_line_of_batch_output():
    source, run = scripted_run([Entry(Request(id="a", prompt="x", n=2), ("y",))])
    source.start()
    for job in range(1, 5):
        source.finish(job)
        run.advance()
    found = [
        (line["custom_id"], len(line["response"]["body"]["choices"]))
        for line in lines(run.ledger.file, "openai")
    ]
    assert found == [("a", 2), ("a/2", 2)]


@pytest.mark.parametrize("text", ["=1+1", "+1", "-2", "@A1", " =1", "\tx", "\n=1"])
def test_text_stays_text_in_a_spreadsheet(text):
    results = answered([Request(id=text, prompt=text, meta={text: text, "text": -2})], [text])
    (row,) = csv.DictReader(io.StringIO(b"".join(export(results, "csv")).decode("utf-8-sig"), newline=""))
    assert [row[name] for name in ("id", "prompt", "text", f"'{text}")] == [f"'{text}"] * 4
    assert row["meta.text"] == "-2"


def test_two_runs_are_paired_by_content_and_then_by_id():
    first = answered([Request(prompt=text) for text in "abc"], ["same", "the cat", "gone"])
    second = answered([Request(prompt=text) for text in "ba"], ["the dog", "same"])
    comparison = compare(first, second)
    assert (comparison.same, comparison.only_first, comparison.only_second) == (1, 1, 0)
    assert [(each.id, each.at, each.second) for each in comparison.different] == [("2", 4, "the dog")]
    reworded = answered([Request(prompt=text, system="Be brief.") for text in "abc"], ["same", "x", "gone"])
    assert compare(first, reworded).same == 2
