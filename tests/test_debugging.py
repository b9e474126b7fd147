"""Halting, stepping, breakpoints and inspection, as a debugger uses them."""

import math
import time

import pytest
from msgspec.structs import replace

from stepping import drain, results_of, run
from treadle import Engine, OptionError, Request, Sampling
from treadle.commands import Breakpoint, Configure, Go, Halt, Inspect, MapCache, SetBreakpoints
from treadle.decoding.drafting import costs
from treadle.events import CacheMap, Drafted, Finished, Generated, Halted, Inspection, Rewound, Stepped
from treadle.options import Options
from treadle.worker import Worker

LETTERS = Sampling(temperature=2, allowed_tokens=[81, 82, 83])
REQUESTS = [
    Request(token_ids=[*range(400, 500), number], max_new_tokens=60, seed=number, sampling=LETTERS)
    for number in range(4)
]


@pytest.fixture(autouse=True)
def eager_drafts(monkeypatch):
    monkeypatch.setattr(costs, "MARGIN", 0.002)


@pytest.fixture(scope="module")
def engine(tiny_model):
    return Engine(tiny_model, threads=1)


class Debugger:
    def __init__(self, worker):
        self.worker, self.events = worker, []
        self.until(Halted, Halt())
        for request in REQUESTS:
            worker.submit(request)

    def until(self, kind, command):
        start = len(self.events)
        self.worker.debug(command)
        while not any(isinstance(event, kind) for event in self.events[start:]):
            news = self.worker.poll(30)
            assert news
            self.events += news
        return self.events[start:]

    def finish(self):
        self.worker.debug(SetBreakpoints([]))
        while len(results_of(self.events)) < len(REQUESTS):
            self.until(Finished, Go())
        return sorted(results_of(self.events), key=lambda result: result.id)


@pytest.fixture
def debugger(tiny_model):
    worker = Worker(tiny_model, Options(threads=1, cache_tokens=4 * 64, step_tokens=64))
    yield Debugger(worker)
    worker.close()


def test_a_stepped_and_inspected_run_gives_the_tokens_and_timings_of_a_free_one(debugger, engine):
    for count in (1, 1, 3, 5, 8):
        events = debugger.until(Halted, Go(steps=count))
        steps = [event for event in events if isinstance(event, Stepped)]
        assert len(steps) == count and events[-1].reason == "stepped"
        assert all(sum(rows[1] for rows in step.batch) == step.prefill_rows for step in steps)
        [before] = debugger.until(CacheMap, MapCache())
        [inspection] = debugger.until(Inspection, Inspect(job=1, key=count))
        assert (inspection.key, inspection.error) == (count, None)
        assert debugger.until(CacheMap, MapCache()) == [before]
    assert len(inspection.tokens) > 10 and 0 not in before.holders and max(before.holders) > 1
    time.sleep(1)
    results = debugger.finish()
    assert [result.token_ids for result in results] == [result.token_ids for result in run(engine, REQUESTS)]
    assert max(results[0].itl_ms) < 1000


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("3:start", "job 3 started"),
        ("2:first-token", "job 2 gave its first token"),
        ("end", "job 1 ended as length"),
        ("1:text=ab+c", "job 1 wrote 'ab"),
        ("prob<0.5", "job 1 chose a token of probability"),
        ("reject", "rejected the draft token"),
        ("preempt", "was preempted"),
        ("slow>0.001", "step 1 took"),
        ("4:change", "job 4 changed"),
    ],
)
def test_a_breakpoint_halts_the_engine_at_the_step_that_met_it(debugger, text, reason):
    assert str(Breakpoint.parse(text)) == text
    debugger.worker.debug(SetBreakpoints([Breakpoint.parse(text)]))
    *_, step, halted = debugger.until(Halted, Go())
    assert isinstance(step, Stepped) and reason in halted.reason
    assert debugger.worker.poll(0.05) == []


@pytest.mark.parametrize("text", ["", "begin", "text=(", "prob<2", "slow>", "x:end"])
def test_a_bad_breakpoint_is_refused(text):
    with pytest.raises(OptionError):
        Breakpoint.parse(text)


def test_the_batch_limit_and_drafting_change_without_a_reload(debugger):
    debugger.worker.debug(Configure(max_batch=1, drafts=False))
    debugger.finish()
    steps = [event for event in debugger.events if isinstance(event, Stepped)]
    assert {(len(step.batch), step.draft_rows) for step in steps} == {(1, 0)}


def test_an_inspection_has_the_models_probabilities_and_names_what_removed_a_token(engine):
    request = Request(prompt="Hi", max_new_tokens=12, logprobs=True, sampling=Sampling(top_k=3, top_p=1))
    [result] = run(engine, [request])
    inspection = engine.inspect(result)
    assert inspection.prompt == engine.decode(result.prompt_token_ids) and inspection.error is None
    assert [each.probability for each in inspection.tokens] == pytest.approx(
        list(map(math.exp, result.logprobs))
    )
    logits = engine.logits(result.prompt_token_ids + result.token_ids)[result.prompt_tokens - 1 :]
    for each, row in zip(inspection.tokens, logits, strict=False):
        assert [candidate.token for candidate in each.candidates] == (-row).argsort()[:10].tolist()
        assert [candidate.removed_by for candidate in each.candidates] == [""] * 3 + ["top_k"] * 7
        assert sum(candidate.final for candidate in each.candidates) == pytest.approx(1)
    assert engine.inspect(replace(result, token_ids=[5, 6])).error == "the replay gave other tokens"


def test_an_inspection_says_how_each_token_came(engine):
    requests = [
        Request(prompt="http:", raw=True, token_healing=True, max_new_tokens=2),
        Request(prompt="Hi", regex="The answer is [0-9]+", sampling=Sampling(logit_bias={2: 50})),
        Request(prompt="Hi", forced_tokens=[500, 600], max_new_tokens=3),
        Request(prompt="Hi", num_beams=3, max_new_tokens=3),
        REQUESTS[0],
    ]
    results = run(engine, requests)
    *origins, drafted = [[each.origin for each in engine.inspect(result).tokens] for result in results]
    assert origins == [
        ["healed", "sampled"],
        ["forced"] * 4 + ["sampled", "stop"],
        ["forced", "forced", "sampled"],
        ["sampled"] * 3,
    ]
    assert drafted.count("drafted") == results[-1].accepted_draft_tokens > 0


def test_any_beam_can_be_inspected(engine):
    unlikely = Request(prompt="Hi", num_beams=16, n=16, max_new_tokens=1)
    ending = Request(
        prompt="Hi", num_beams=4, sampling=Sampling(allowed_tokens=[2, 81, 82]), max_new_tokens=30
    )
    *_, last, stopped = run(engine, [unlikely, replace(ending, length_penalty=0.5)])
    assert stopped.finish_reason == "stop_token"
    for result in (last, stopped):
        inspection = engine.inspect(result)
        assert inspection.error is None
        assert [each.token for each in inspection.tokens if each.origin != "stop"] == result.token_ids


def test_drafts_held_text_and_rewinds_are_told(engine):
    sampling = replace(LETTERS, temperature=50, top_p=1)
    request = replace(REQUESTS[0], banned_strings="aba", stop="cccccc", sampling=sampling)
    engine.configure(drafts=False)  # an accepted draft can pass over any one state of the held text
    engine.submit(request)
    held = {event.held for event in drain(engine) if isinstance(event, Generated)}
    engine.configure(drafts=True)
    job = engine.submit(request)
    events = drain(engine)
    [result] = results_of(events)
    drafts = [event for event in events if isinstance(event, Drafted)]
    assert sum(len(draft.pieces) for draft in drafts) == result.draft_tokens > 0
    assert sum(draft.accepted for draft in drafts) == result.accepted_draft_tokens
    assert {"a", "ab", "c"} <= held
    rewinds = [event for event in events if isinstance(event, Rewound)]
    assert rewinds and {(each.job, each.text) for each in rewinds} == {(job, "aba")}
    inspection = engine.inspect(result)
    assert [each.place for each in inspection.rewinds] == [each.place for each in rewinds]
    removed = {each.text: each.removed_by for each in inspection.tokens[rewinds[0].place].candidates}
    assert inspection.error is None and set(removed.values()) <= {
        "",
        "allowed_tokens",
        "banned_strings",
        "top_p",
    }


def test_a_character_that_spans_tokens_is_shown_whole(engine):
    forced = engine.encode("À 世界 🧵", add_special_tokens=False)
    [result] = run(engine, [Request(prompt="Hi", forced_tokens=forced, max_new_tokens=len(forced) + 1)])
    texts = [each.text for each in engine.inspect(result).tokens[: len(forced)]]
    assert "".join(texts) == "À 世界 🧵" and "" in texts
