"""Mixed controls on windows, experts and narrow caches, while everything that can disturb a job does."""

import random
import re
from collections import Counter

import pytest

from stepping import assert_no_page_is_held, audit_pages, run
from tiny_adapters import make_adapter
from tiny_families import make_family
from tiny_models import write_sentencepiece_tokenizer
from treadle import Engine, Request
from treadle.events import Finished, Generated

from .test_combinations import outputs

# Of the tokenizer: a to f, a space, "he", " the", " cat", and the bytes of é and 東.
WORDS = [*range(260, 266), 259, 287, 288, 291, *(3 + byte for byte in "é東".encode())]
CONTROLS = [
    {"temperature": 0},
    {"mirostat_tau": 2.0},
    {"dry_multiplier": 0.8, "repetition_penalty": 1.2},
    {"allowed_tokens": WORDS},
    {"logit_bias": {"2": 3.0}, "min_new_tokens": 4},
    {"n": 2},
    {"top_logprobs": 2, "prompt_logprobs": True},
    {"regex": "( cat[a-dé]東?){3,9}"},
    {"forced_prefix": ["the cat", "東"]},
    {"token_healing": True},
    {"banned_strings": ["ab", "e t", "É", "at ", "dd"], "allowed_tokens": WORDS},
    {"stop": ["a the", "fe"], "allowed_tokens": WORDS},
    {"loop_window": 6},
    {"negative_prompt": "a cat " * 30},
    {"num_beams": 3},
    {"beams": 2, "beam_length": 3},
    {"endless": True, "context_window": 80, "discard": 9, "truncate_prompt_tokens": 70},
    {"priority": 1},
    {"forced_tokens": [288, 260]},
    {"lora_scale": 0.7},
]


def mixed_request(rng, adapter):
    fields = {
        "token_ids": (WORDS * 10)[: rng.choice([0, 30, 60, 61, 62, 100, 125])] + rng.choices(WORDS[:10], k=3),
        "seed": rng.randrange(1000),
        "logprobs": True,
        "max_new_tokens": rng.randint(5, 70),
    }
    for control in rng.sample(CONTROLS, rng.randint(1, 4)):
        fields |= control
    return Request.from_fields(fields | {"lora": adapter if "lora_scale" in fields else None})


def disturb(engine, rng, paused, seen):
    jobs = engine._generator.jobs
    job = rng.choice([*(each.number for each in engine._generator.scheduler.running), rng.choice(list(jobs))])
    match rng.randrange(40):
        case 0:
            engine.cancel(job)
        case 1 | 2 | 3:
            engine.pause(job)
            paused.append(job)
        case 4:
            engine.clear_cache()
        case 5:
            engine.configure(max_batch=rng.choice([2, 64]), drafts=rng.random() < 0.8)
        case 6:
            tokens, inspection = jobs[job].answer.tokens.tolist(), engine.inspect(job)
            assert (inspection.error, [each.token for each in inspection.tokens]) == (None, tokens)
            seen["inspected"] += 1
    if paused and rng.random() < 0.3:
        engine.resume(paused.pop())


def check_upheaval(model, adapter, options, seed, draft):
    """Returns what happened, to show that the features fired."""
    rng, alone, expected = random.Random(seed), Engine(model, draft="off", threads=1, **options), []
    for _ in range(60):
        alone.clear_cache()
        expected += [each for each in run(alone, [mixed_request(rng, adapter)]) if each.prompt_tokens]
    for result in expected:
        assert not any(ban.casefold() in result.text.casefold() for ban in result.request["banned_strings"])
        assert (
            not any(stop in result.text for stop in result.request["stop"])
            or result.request["min_new_tokens"]
        )
        assert result.finish_reason != "grammar" or re.fullmatch(result.request["regex"], result.text)

    step_tokens = rng.choice([7, 40, 256])
    engine = Engine(model, draft=draft, cache_tokens=10 * 64, step_tokens=step_tokens, threads=1, **options)
    generator, paused, seen, results = engine._generator, [], Counter(), {}
    jobs = [engine.submit(Request.from_fields(result.request)) for result in expected]
    streamed = dict.fromkeys(jobs, "")
    while len(results) < len(jobs):
        disturb(engine, rng, paused, seen)
        for event in engine.step():
            assert getattr(event, "job", None) not in results
            if isinstance(event, Generated):
                streamed[event.job] += event.text
            elif isinstance(event, Finished):
                results[event.job] = event.result
        pool = generator.scheduler.pool
        audit_pages(pool, [each for job in generator.jobs.values() for each in job.sequences])
        generator.backend._pages[pool.free] = 0xFF  # every scale is NaN
    assert_no_page_is_held(engine)

    for job, truth in zip(jobs, expected, strict=True):
        result = results[job]
        assert streamed[job] == result.text
        assert result.finish_reason == "cancelled" or outputs([result]) == outputs([truth]), truth.request
        seen.update({result.finish_reason: 1, "preempted": result.preemptions})
        seen.update(cached=result.cached_tokens, drafted=result.accepted_draft_tokens)
    return seen


def make_model(folder, family):
    model = make_family(folder / "model", family, vocab_size=320)
    write_sentencepiece_tokenizer(model)
    layers = r".*(attn|attention)\.\w*(proj|value|attn|dense|Wqkv|pack)"
    return str(model), str(make_adapter(folder / "adapter", model, target_modules=layers))


@pytest.mark.parametrize(
    ("family", "options", "drafts_for_itself"),
    [
        ("mixtral", {"weights": "q8", "kv": "q4"}, True),
        ("gemma3_text", {"weights": "q4", "kv": "q6"}, False),
        ("bloom", {}, True),
    ],
)
def test_nothing_changes_a_job_or_loses_a_page(tmp_path, eager_drafts, family, options, drafts_for_itself):
    model, adapter = make_model(tmp_path, family)
    seen = check_upheaval(model, adapter, options, 0, model if drafts_for_itself else "auto")
    assert all(seen[each] for each in ("cancelled", "inspected", "preempted", "cached", "drafted", "length"))
