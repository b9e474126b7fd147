"""A request's tokens and logprobs are bit-equal whatever else the engine is doing."""

import pytest

import oracle
from tiny_models import make_tiny_llama
from treadle import Engine, Request, Sampling, _cpu
from treadle.decoding.drafting import costs
from treadle.events import Finished, Stepped

SAMPLINGS = [
    Sampling(temperature=0),
    Sampling(temperature=0.7),
    Sampling(temperature=0, repetition_penalty=1.1),
    Sampling(temperature=0.9, top_k=0, top_p=0.9, min_p=0.02, repetition_penalty=1.05),
]
SETUPS = [pytest.param(("smol", _cpu.instruction_sets()[0], "stored", "f16"), marks=pytest.mark.slow)] + [
    ("tiny", instruction_set, weights, kv)
    for instruction_set in _cpu.instruction_sets()
    for weights, kv in [("stored", "f16"), ("q8", "q8"), ("q4", "q6"), ("q4", "q4")]
]
SHARED = "The pump on line four stopped, and then the pump on line four started again. " * 5


class Trial:
    def __init__(self, model, weights, kv):
        self._options = {"model": model, "weights": weights, "kv": kv, "draft": "off", "threads": 2}
        encode = self.engine().encode
        texts = [
            SHARED[: 40 * (number % 11)] + f"Report {number}: " + "red green blue " * 4
            for number in range(20)
        ]
        self.requests = [
            Request(
                token_ids=[token % 997 for token in encode(text)]
                if "Smol" not in str(model)
                else encode(text),
                max_new_tokens=24 + number,
                ignore_eos=True,
                seed=number,
                logprobs=True,
                sampling=SAMPLINGS[number % len(SAMPLINGS)],
            )
            for number, text in enumerate(texts)
        ]
        # The truth is each job alone, on a cache with nothing in it.
        engine, self.expected = self.engine(), []
        for request in self.requests:
            engine.clear_cache()
            [result] = engine.generate([request])
            assert result.cached_tokens == 0 and len(result.logprobs) == request.max_new_tokens
            self.expected.append((result.token_ids, result.logprobs, result.text))

    def engine(self, **options):
        return Engine(**self._options | options)

    def check(self, engine):
        """Returns the results and the steps, to show that the feature in question fired."""
        jobs = [engine.submit(request) for request in self.requests]
        events = []
        while engine.busy:
            events += engine.step()
        by_job = {event.job: event.result for event in events if isinstance(event, Finished)}
        results = [by_job[job] for job in jobs]
        assert [(result.token_ids, result.logprobs, result.text) for result in results] == self.expected
        return results, [event for event in events if isinstance(event, Stepped)]


@pytest.fixture(scope="module", params=SETUPS, ids="-".join)
def trial(request, smol, tmp_path_factory):
    model, instruction_set, weights, kv = request.param
    if model == "tiny":
        smol = make_tiny_llama(
            tmp_path_factory.mktemp("replay"), vocab_size=1003, hidden_size=192, head_dim=64
        )
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TREADLE_ISA", instruction_set)
        yield Trial(smol, weights, kv)


def test_batch_of_one(trial):
    _, steps = trial.check(trial.engine(max_batch=1))
    assert max(step.decode_rows for step in steps) == 1


def test_batch_of_twenty_in_large_steps(trial):
    _, steps = trial.check(trial.engine(max_batch=20, step_tokens=512))
    assert max(step.decode_rows for step in steps) == 20
    assert max(step.prefill_rows for step in steps) > 64


def test_small_steps(trial):
    _, steps = trial.check(trial.engine(step_tokens=16))
    assert max(step.prefill_rows + step.decode_rows for step in steps) == 16
    assert any(step.prefill_rows and step.decode_rows for step in steps)


@pytest.mark.parametrize("threads", [1, 3])
def test_threads(trial, threads):
    engine = trial.engine(threads=threads)
    trial.check(engine)
    assert engine.ready.threads == threads


def test_warm_cache(trial):
    engine = trial.engine()
    trial.check(engine)
    results, _ = trial.check(engine)
    assert all(result.cached_tokens == result.prompt_tokens - 1 for result in results)


def test_drafts(trial, monkeypatch):
    monkeypatch.setattr(costs, "MARGIN", 0.02)  # so that it drafts whatever this computer's timings are
    results, _ = trial.check(trial.engine(draft="auto"))
    assert (
        0
        < sum(result.accepted_draft_tokens for result in results)
        < sum(result.draft_tokens for result in results)
    )


@pytest.mark.parametrize("draft", ["off", "auto"])
def test_preemption(trial, draft, monkeypatch):
    monkeypatch.setattr(costs, "MARGIN", 0.02)
    results, _ = trial.check(trial.engine(cache_tokens=6 * 64, draft=draft))
    assert sum(result.preemptions for result in results) > 0


@pytest.mark.slow
def test_the_stress_set_shares_its_prefixes_and_each_job_replays_from_its_record(smol):
    requests = [Request.from_fields(line | {"max_new_tokens": 40}) for line in oracle.prompt_set("stress")]
    results = Engine(smol, max_batch=20).generate(requests)
    assert sum(result.cached_tokens for result in results) >= 0.4 * sum(
        result.prompt_tokens for result in results
    )
    alone = Engine(smol, seed=99)
    for result in results[::-7]:
        assert alone.generate([Request.from_fields(result.request)])[0].token_ids == result.token_ids
