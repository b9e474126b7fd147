"""Any mix of controls replays exactly, and any mix that cannot work is refused by name."""

import random
import time
from collections import Counter

import pytest

from stepping import drain, results_of, run
from tiny_adapters import make_adapter
from tiny_models import make_tiny_llama
from treadle import Engine, Request, RequestError
from treadle.events import Generated, Waiting

LETTERS = list(range(81, 91))  # a to j
CONTROLS = [
    {"temperature": 0},
    {"temperature": 1.3, "top_k": 0, "top_p": 0.95},
    {"min_p": 0.1},
    {"top_a": 0.3},
    {"tfs": 0.9},
    {"typical_p": 0.7},
    {"mirostat_tau": 2.0, "mirostat_eta": 0.3},
    {"temperature_last": True},
    {"dynatemp_low": 0.3, "dynatemp_high": 1.5},
    {"smoothing_factor": 0.4},
    {"dry_multiplier": 0.8, "allowed_tokens": LETTERS},
    {"xtc_probability": 0.5, "xtc_threshold": 0.05},
    {"repetition_penalty": 1.2, "repetition_range": 12, "repetition_decay": 6},
    {"frequency_penalty": 0.3, "presence_penalty": 0.2},
    {"logit_bias": {"81": 4.0, "82": -3.0}},
    {"banned_tokens": LETTERS[:3], "ban_eos": True},
    {"allowed_tokens": LETTERS[:4]},
    {"n": 2},
    {"top_logprobs": 3},
    {"prompt_logprobs": True},
    {"json_schema": {"type": "array", "items": {"enum": ["abc def", 12]}, "minItems": 4}},
    {"regex": "(abcab[a-d]){5}"},
    {"forced_prefix": "a bad cab"},
    {"token_healing": True},
    {"banned_strings": ["ab", "bba", "cdc", "dd"], "allowed_tokens": LETTERS[:5]},
    {"stop": ["dab"], "min_new_tokens": 5},
    {"loop_window": 9},
    {"negative_prompt": "a b c " * 20, "guidance_scale": 1.7},
    {"num_beams": 3},
    {"beams": 3},
    {"endless": True, "context_window": 100, "discard": 20, "truncate_prompt_tokens": 90},
    {"priority": 2},
    {"forced_tokens": LETTERS[:3]},
    {"lora": 0},
    {"lora": 1, "lora_scale": 0.5},
]


def outputs(results):
    names = "token_ids", "text", "logprobs", "top_logprobs", "prompt_logprobs", "finish_reason", "error"
    return [[getattr(result, name) for name in names] for result in results]


@pytest.fixture(scope="module")
def trial(tmp_path_factory):
    """A model; each control alone and in random company; and what each gives by itself on a cold cache."""
    folder = make_tiny_llama(tmp_path_factory.mktemp("mixed"), vocab_size=1003)
    adapters = [str(make_adapter(tmp_path_factory.mktemp("lora"), folder, seed=seed)) for seed in (0, 1)]
    rng, engine = random.Random(0), Engine(folder, draft="off", threads=1)
    requests, expected = [], []
    for seed, controls in enumerate(
        [[each] for each in CONTROLS] + [rng.sample(CONTROLS, 4) for _ in range(150)]
    ):
        prompt = (LETTERS * 20)[: rng.randrange(150)] + rng.choices(LETTERS, k=3)
        fields = {"token_ids": prompt, "seed": seed, "logprobs": True, "max_new_tokens": rng.randint(20, 50)}
        fields |= {name: value for control in controls for name, value in control.items()}
        if "lora" in fields:
            fields["lora"] = adapters[fields["lora"]]
        engine.clear_cache()
        results = run(engine, [Request.from_fields(fields)])
        if results[0].prompt_tokens:
            requests += [Request.from_fields(result.request) for result in results]
            expected += results
        else:
            assert len(controls) > 1 and (
                "cannot be used" in results[0].error
                or "no effect" in results[0].error
                or "must complete" in results[0].error
            )
    assert len(requests) > 130
    return folder, requests, outputs(expected)


@pytest.mark.parametrize("draft", ["off", "auto", "model"])
@pytest.mark.parametrize(
    "options", [{"threads": 2}, {"cache_tokens": 12 * 64, "step_tokens": 40, "threads": 1}]
)
def test_random_combinations_replay_exactly(trial, eager_drafts, draft, options):
    folder, requests, expected = trial
    results = run(Engine(folder, draft=str(folder) if draft == "model" else draft, **options), requests)
    assert outputs(results) == expected
    totals = Counter()
    for result in results:
        totals.update(
            kept=result.accepted_draft_tokens, lost=result.draft_tokens - result.accepted_draft_tokens
        )
        totals.update(preempted=result.preemptions, cached=result.cached_tokens)
    assert (totals["kept"] > 100 and totals["lost"] > 100) == (draft != "off")
    assert (totals["preempted"] > 5) == ("cache_tokens" in options) and totals["cached"] > 1000


def test_pausing_and_resuming_at_random_changes_nothing(trial):
    folder, requests, expected = trial
    engine, rng, events = Engine(folder, max_batch=200, threads=1), random.Random(0), []
    jobs = [engine.submit(request) for request in requests]
    while engine.busy:
        paused = rng.sample(jobs, 30)
        for job in paused:
            engine.pause(job)
        events += engine.step()
        for job in paused if len(results_of(events)) < len(jobs) else ():
            engine.resume(job)
    by_job = {event.job: event.result for event in events if hasattr(event, "result")}
    assert outputs(by_job[job] for job in jobs) == expected
    assert sum(isinstance(event, Waiting) and event.paused for event in events) > 500


def test_a_paused_job_gets_no_work_and_its_clock_stands_still(tiny):
    job, other = (tiny.submit(Request(prompt="Hi", max_new_tokens=5, seed=seed)) for seed in (0, 1))
    tiny.step()
    tiny.pause(job)
    tiny.pause(other)
    assert not any(isinstance(event, Generated) for event in drain(tiny))
    time.sleep(0.5)
    tiny.resume(job)
    tiny.cancel(other)
    cancelled, resumed = results_of(drain(tiny))
    assert (cancelled.finish_reason, resumed.new_tokens) == ("cancelled", 5) and resumed.decode_s < 0.5


def test_beams_that_fill_the_cache_are_shortened_and_still_finish(tiny_model):
    engine = Engine(tiny_model, cache_tokens=5 * 64, threads=1)
    request = {"token_ids": [7] * 100, "ignore_eos": True}
    mixes = [{"num_beams": 2}, {"beams": 2}, {"guidance_scale": 2}, {"num_beams": 5}]
    *fitting, wide = run(engine, [Request(**request, **each) for each in mixes])
    assert [result.new_tokens for result in fitting] == [92, 92, 92]
    assert "5 sequences" in wide.error


@pytest.mark.parametrize(
    ("fields", "names"),
    [
        ({"num_beams": 2, "beams": 2}, ["num_beams", "beams"]),
        ({"num_beams": 2, "temperature": 0.7}, ["num_beams", "temperature"]),
        ({"num_beams": 2, "n": 3}, ["num_beams", "n"]),
        ({"beams": 2, "negative_prompt": "x"}, ["beams", "negative_prompt"]),
        ({"endless": True, "guidance_scale": 2}, ["endless", "guidance_scale"]),
        ({"regex": "a", "token_healing": True}, ["regex", "token_healing"]),
        ({"length_penalty": 2}, ["length_penalty", "num_beams"]),
        ({"discard": 5}, ["discard", "endless"]),
        ({"endless": True, "keep": 2000, "discard": 48}, ["keep", "discard"]),
        ({"endless": True, "context_window": 9999}, ["context_window"]),
        ({"dry_base": 3}, ["dry_base", "dry_multiplier"]),
        ({"logit_bias": {"70000": 1}}, ["logit_bias"]),
        ({"banned_strings": [""]}, ["banned_strings"]),
        ({"choice": 1}, ["choice", "n"]),
        ({"token_healing": True, "forced_tokens": [500]}, ["token_healing", "forced_tokens"]),
        ({"lora": "no/such/folder"}, ["lora"]),
    ],
)
def test_refusals_name_the_fields(tiny, fields, names):
    result = run(tiny, [Request.from_fields({"prompt": "Hi"} | fields)])[0]
    assert all(f"`{name}`" in result.error for name in names) and result.prompt_tokens == 0


def test_a_stream_has_one_sample(tiny):
    with pytest.raises(RequestError, match="`n`"):
        next(tiny.stream(Request(prompt="Hi", n=2)))
