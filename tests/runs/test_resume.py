import json
import resource
from pathlib import Path

import msgspec
import pytest

from runs.scripted import ENGINE, scripted_run
from treadle.events import Failed, Finished
from treadle.options import Options
from treadle.request import Request, Sampling, Unreadable
from treadle.runs.errors import FileInUseError, OutputFileError, ResumeError
from treadle.runs.report import Report
from treadle.runs.results import Results, ResultsFile
from treadle.runs.resume import run_settings
from treadle.runs.schedule import Entry, Level, Load

FORMAT_1 = Path(__file__).with_name("format_1.jsonl")
DAY_S = 86_400


@pytest.fixture
def path(tmp_path):
    return tmp_path / "out.jsonl"


def sitting(path, jobs=3, finish=None, ending=None, **settings):
    """Finishes the first `finish` of the jobs that are released, or all. Returns those released."""
    source, run = scripted_run(jobs, path, **settings)
    with run.ledger.file:
        source.start()
        if probes := len(run.ledger.probes):
            source.finish(1)
            run.advance()
        for job in range(probes + 1, len(source.requests) + 1)[:finish]:
            source.finish(job, **ending or {})
        run.advance()
    return source.requests[probes:]


def ids(path):
    return [json.loads(line)["id"] for line in path.read_text().splitlines()]


def test_only_what_is_missing_runs_again(path):
    sitting(path, finish=1)
    assert [request.number for request in sitting(path)] == [2, 3]
    assert ids(path) == ["1", "2", "3"] and not sitting(path)


def test_a_job_is_known_by_its_content_and_not_its_line(path):
    sitting(path, [Request(prompt=text) for text in "aab"])
    again = sitting(path, [Request(prompt=text) for text in "cbaaa"])
    assert [(request.prompt, request.occurrence) for request in again] == [("c", 0), ("a", 2)]


def test_a_cut_anywhere_in_the_last_line_loses_only_that_job(path):
    sitting(path, 2)
    whole = path.read_bytes()
    first = whole.index(b"\n") + 1
    for end in [
        *range(1, 20),
        *range(first - 2, first + 20),
        *range(first + 20, len(whole), 97),
        len(whole) - 1,
    ]:
        for zeros in (b"", b"\0" * 30):
            path.write_bytes(whole[:end] + zeros)
            kept = (end >= first - 1 + bool(zeros)) + (end == len(whole) - 1 and not zeros)
            assert len(sitting(path, 3)) == 3 - kept
            assert ids(path) == ["1", "2", "3"]


def test_a_second_turn_resumes_from_the_recorded_answer(path):
    entries = [Entry(Request(prompt="One"), ("Two",))]
    sitting(path, entries, ending={"text": "the answer"})
    (second,) = sitting(path, entries)
    assert [turn["content"] for turn in second.messages] == ["One", "the answer", "Two"]


def interrupted_with_additions(path):
    """Killed with a typed prompt and most of an added file unfinished. Returns what had been released."""
    source, run = scripted_run(1, path)
    with run.ledger.file:
        source.start()
        sampling = Sampling(logit_bias={5: 1.0})
        added = [
            Entry(Request(prompt="Done")),
            Entry(Request(prompt="One"), ("Two",)),
            Entry(Request(prompt="Both", n=2, sampling=sampling, meta={"seed": 1}, origin="b:3")),
            Entry(Unreadable(error="bad", origin="b:4")),
        ]
        run.add(added, "file")
        run.add([Entry(Request(id="chat-6", prompt="Typed"))], "typed")
        run.advance()
        for job in (1, 2, 3):
            source.finish(job, text="an answer")
        run.advance()
    return source.requests


def test_added_jobs_that_were_interrupted_run_in_the_next_sitting(path):
    released = interrupted_with_additions(path)
    with path.with_name(".out.jsonl.added").open("ab") as file:
        file.write(b'{"run":"cut off')
    again = sitting(path, 1)
    assert sorted(map(repr, again)) == sorted(map(repr, released[3:])) and len(again) == 5
    assert sorted(ids(path)) == ["1", "2", "3", "3/2", "4", "4", "5", "chat-6"]
    _, run = scripted_run(1, path)
    with run.ledger.file:
        assert run.ended and run.ledger.next_position == 7
        run.ledger.close()
    assert list(path.parent.iterdir()) == [path]


def test_added_jobs_outlast_a_sitting_that_leaves_them_but_join_no_other_run(path):
    interrupted_with_additions(path)
    _, run = scripted_run(1, path)
    with run.ledger.file:
        run.ledger.close()
    assert len(sitting(path, 1, finish=0)) == 5
    path.unlink()
    assert len(sitting(path, 1)) == 1 and not sitting(path, 1)


def test_damaged_added_jobs_are_named(path):
    interrupted_with_additions(path)
    added = path.with_name(".out.jsonl.added")
    added.write_bytes(added.read_bytes().replace(b'"Typed"', b"7"))
    with pytest.raises(OutputFileError, match=r"out\.jsonl\.added:2: these added jobs are damaged"):
        sitting(path, 1)


def test_a_full_disk_stops_the_run_and_shows_no_lost_job(path):
    sitting(path, finish=1)
    before = path.read_bytes()
    source, run = scripted_run(3, path)
    source.start()
    source.finish(1)
    run.advance()
    source.finish(2)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) + 50, limits[1]))
    try:
        run.advance()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    run.ledger.file.close()
    events = run.poll()
    assert Finished not in map(type, events) and f"cannot write {path}" in events[-1].message
    assert path.read_bytes() == before and len(sitting(path)) == 2


def test_changed_flags_are_named(path):
    def settings(threads=1, seed=0, limit=None, **defaults):
        return run_settings(Options(threads=threads, seed=seed), defaults, Load(levels=(Level(None, limit),)))

    sitting(path, finish=1, settings=settings(top_k=5))
    with pytest.raises(ResumeError) as refusal:
        sitting(path, settings=settings(seed=3, limit=4, top_k=6, system="Hi"))
    for change in (
        "--top-k was 5 and is now 6",
        "--seed was the default and is now 3",
        "--max-concurrency was",
        "--system was",
    ):
        assert change in str(refusal.value)
    assert len(sitting(path, settings=settings(threads=8, top_k=5))) == 2


def test_a_changed_line_is_named(path):
    sitting(path, [Request(prompt="a", origin="a.jsonl:1")])
    with pytest.raises(ResumeError, match=r"`temperature` was the default and is now 0\.5 at a\.jsonl:1"):
        sitting(path, [Request(prompt="a", sampling=Sampling(temperature=0.5), origin="a.jsonl:1")])


def test_the_results_of_other_prompts_are_not_added_to(path):
    sitting(path)
    with pytest.raises(ResumeError, match="other prompts"):
        sitting(path, [Request(prompt="something else")])


@pytest.mark.parametrize(
    ("engine", "probe", "message"),
    [
        ({"checkpoint": "def", "model": "other"}, {}, "--model was someone/tiny and is now other"),
        ({"instruction_set": "neon"}, {}, 'instruction_set was "avx2" and is now "neon"'),
        ({"model": "moved", "version": "9"}, {}, None),
        ({}, {"prompt_token_ids": [*range(30), 7]}, "chat template or tokenizer"),
        ({}, {"adapter": "another"}, "adapter"),
        ({}, {"request": {"top_p": 0.5}}, "default top_p was 0.8 and is now 0.5"),
        ({}, {"prompt_token_ids": [0, 1, 99, *range(3, 30)], "day": 1}, None),
        ({}, {"prompt_token_ids": [7] * 30, "day": 1}, "chat template or tokenizer"),
    ],
)
def test_a_changed_model_is_found_before_any_job_runs(path, engine, probe, message):
    prepared = {"prompt_token_ids": [*range(30)], "request": {"top_p": 0.8}, "adapter": None}
    sitting(path, finish=1, ending=prepared)
    source, run = scripted_run(3, path)
    source.now += DAY_S * probe.get("day", 0)
    source.start(engine=msgspec.structs.replace(ENGINE, **engine))
    if source.requests:
        source.finish(1, **{name: probe.get(name, value) for name, value in prepared.items()})
    run.advance()
    failures = [event.message for event in run.poll() if type(event) is Failed]
    if message:
        assert message in failures[0] and len(source.requests) <= 1
    else:
        assert not failures and len(source.requests) == 3


def test_errors_run_again_only_when_asked_and_then_stand_once(path):
    sitting(path, finish=1)
    sitting(path, finish=1, ending={"reason": "error", "error": "no"})
    sitting(path, ending={"reason": "cancelled"})
    assert not sitting(path)
    assert len(sitting(path, retry_errors=True)) == 2
    assert ids(path) == ["1", "2", "3"] and 'error":"' not in path.read_text()
    assert list(path.parent.iterdir()) == [path]


def test_a_retry_keeps_the_text_of_jobs_that_it_does_not_run(path):
    sitting(path, ending={"reason": "cancelled", "text": "so far"})
    assert len(sitting(path, 1, retry_errors=True)) == 1
    assert ids(path) == ["2", "3", "1"]


def test_two_runs_are_kept_off_one_file(path):
    sitting(path, finish=1, ending={"reason": "error", "error": "no"})
    _, run = scripted_run(3, path, retry_errors=True)  # which has put a new file in its place
    with run.ledger.file, pytest.raises(FileInUseError):
        ResultsFile(path, overwrite=True)
    ResultsFile(path).close()


@pytest.mark.parametrize("content", [b"precious", b'{"prompt": "a"}\n', b"\0\1\2", b'{"format":1,"name":'])
def test_another_kind_of_file_is_left_alone(path, content):
    path.write_bytes(content)
    with pytest.raises(OutputFileError, match=r"not a results file.*--overwrite"):
        sitting(path)
    assert path.read_bytes() == content


def test_a_damaged_line_and_a_later_format_are_named(path):
    sitting(path)
    first, second, third = path.read_bytes().splitlines(keepends=True)
    for line, message in [
        (second[:50] + b"\n", "damaged"),
        (second.replace(b":1", b":2", 1), "newer Treadle"),
    ]:
        path.write_bytes(first + line + third)
        with pytest.raises(OutputFileError, match=rf"out\.jsonl:2: .*{message}"):
            sitting(path)


def test_a_damaged_first_line_does_not_disown_the_others(path):
    sitting(path)
    path.write_bytes(path.read_bytes().replace(b'"queue_s":0.0', b'"queue_s":1e308', 1))
    with pytest.raises(OutputFileError, match=r"out\.jsonl:1: this result is damaged.*queue_s"):
        sitting(path)


def test_results_that_have_lost_their_newlines_are_not_dropped_as_a_cut_line(path):
    sitting(path)
    path.write_bytes(joined := path.read_bytes().replace(b"\n", b"\r"))
    with pytest.raises(OutputFileError, match="damaged"):
        sitting(path)
    assert path.read_bytes() == joined


def test_overwriting_waits_for_something_to_write(path):
    path.write_text("precious")
    ResultsFile(path, overwrite=True).close()
    assert path.read_text() == "precious"
    with Results.open(FORMAT_1) as results, ResultsFile(path, overwrite=True) as file:
        file.append(records := list(results))
        assert list(file) == records


def contains(whole, part):
    if isinstance(part, dict):
        return all(name in whole and contains(whole[name], value) for name, value in part.items())
    return whole == part


def test_format_1_opens_whole():
    """This file stands for those that users have. It is never changed or made again."""
    lines = [json.loads(line) for line in FORMAT_1.read_text().splitlines()]
    with Results.open(FORMAT_1) as results:
        read = [json.loads(msgspec.json.encode(record)) for record in results]
        figures = Report(results).figures()
    assert len(read) == 5 and all(map(contains, read, lines))
    assert (figures["completed"], figures["failed"], figures["total_output_tokens"]) == (4, 1, 12)


def test_the_jobs_of_format_1_are_still_recognised(path):
    path.write_bytes(FORMAT_1.read_bytes())
    jobs = [Request(id="sky", prompt="Why?", n=1, max_new_tokens=3, logprobs=True, seed=7)]
    _, run = scripted_run(jobs, path, settings=run_settings(Options(), {"max_new_tokens": 3}, Load()))
    assert run.ledger.done == 1
