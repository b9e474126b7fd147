"""Banned strings, token healing, loop detection and the stopping callback."""

import random
from array import array

import numpy as np
import pytest
from msgspec.structs import replace

from stepping import run
from treadle import Request, Sampling
from treadle.decoding.answer import _loops

GREEDY = Sampling(temperature=0)
COUNTING = Request(
    prompt="one two three four five " * 5 + "one two", raw=True, max_new_tokens=24, sampling=GREEDY
)


def test_a_banned_string_is_rewound_in_any_case_and_through_drafts(real, eager_drafts):
    free, banned, unmet = run(
        real, [replace(COUNTING, banned_strings=bans) for bans in ([], ["Five ONE t"], ["five one three"])]
    )
    assert "five one t" in free.text and "five one t" not in banned.text.lower()
    assert banned.text.startswith(" three four") and banned.new_tokens == 24 and banned.accepted_draft_tokens
    assert banned.text == real.decode(banned.token_ids)
    assert unmet.token_ids == free.token_ids


def test_overlapping_bans_never_appear(tiny, eager_drafts):
    rng, pieces = random.Random(0), ["a", "b", "c", "ab", "ba", "ca", "A", "aa", "x"]
    allowed = [token for piece in pieces for token in tiny.encode(piece)]
    sampling = Sampling(temperature=3, top_k=0, top_p=1, allowed_tokens=allowed)
    requests = [
        Request(
            prompt="Hi",
            seed=seed,
            max_new_tokens=90,
            sampling=sampling,
            logprobs=True,
            banned_strings=["".join(rng.choices("abc", k=rng.randint(2, 5))) for _ in range(5)],
        )
        for seed in range(30)
    ]
    for request, result in zip(requests, run(tiny, requests), strict=True):
        assert not any(ban in result.text.lower() for ban in request.banned_strings)
        assert result.text == tiny.decode(result.token_ids)
        assert len(result.logprobs) == len(result.itl_ms) + 1 == 90
    logits = tiny.logits(result.prompt_token_ids + result.token_ids)[result.prompt_tokens - 1 : -1]
    logprobs = logits[range(90), result.token_ids] - np.logaddexp.reduce(logits, axis=1)
    assert result.logprobs == pytest.approx(logprobs.tolist(), abs=1e-3)


def test_a_ban_takes_back_a_whole_character(real):
    request = replace(COUNTING, prompt="a 🦜 b 🦜 c 🦜 d 🦜 e", max_new_tokens=4)
    free, banned = run(real, [request, replace(request, banned_strings="🦜")])
    assert "🦜" in free.text and len(real.encode(" 🦜")) > 1
    assert banned.token_ids[0] != free.token_ids[0]


def test_bans_work_inside_a_grammar(tiny, eager_drafts):
    request = Request(prompt="Hi", choices=["yes", "no", "maybe"], banned_strings=["YES", "maybe"], n=8)
    assert {result.text for result in run(tiny, [request])} == {"no"}
    [impossible] = run(tiny, [replace(request, choices=["yes"], n=1)])
    assert "no token is left" in impossible.error and impossible.text == ""


def test_healing_completes_the_last_token(real):
    request = Request(prompt="The capital of France is Par", raw=True, max_new_tokens=3, sampling=GREEDY)
    [result] = run(real, [replace(request, token_healing=True)])
    assert result.text.startswith("is") and real.decode(result.token_ids[:1]) == " Paris"
    assert real.decode(result.prompt_token_ids + result.token_ids) == request.prompt + result.text


@pytest.mark.parametrize("prompt", ["http:", "a <", "Done<|im_end|>", "a 🦜", "x"])
def test_healing_loses_nothing_of_the_prompt(tiny, prompt):
    request = Request(
        prompt=prompt, raw=True, token_healing=True, n=6, max_new_tokens=1, sampling=Sampling(temperature=5)
    )
    for result in run(tiny, [request]):
        assert tiny.decode(result.prompt_token_ids + result.token_ids) == prompt + result.text
        assert (result.prompt_token_ids != tiny.encode(prompt)) == (prompt[-1] in ":<")


def test_a_loop_ends_a_job(real):
    [result] = run(real, [replace(COUNTING, loop_window=15)])
    assert (result.finish_reason, result.new_tokens) == ("loop", 15)


def test_loops_are_what_the_definition_says():
    rng = random.Random(0)
    for _ in range(3000):
        window, unit = rng.randint(3, 14), rng.choices([0, 1, 256, 257, 65536], k=rng.randint(1, 5))
        tokens = rng.choices(unit, k=2) + unit * rng.randint(1, 6)
        recent = tokens[-window:]
        expected = len(recent) == window and any(recent[p:] == recent[:-p] for p in range(1, window // 3 + 1))
        assert _loops(array("i", tokens), window) == expected


def test_a_callback_sees_each_token_and_its_failure_is_its_own(real, eager_drafts):
    seen = []

    def until_five(text, token_ids):
        seen.append(len(token_ids))
        return text.count("five") == 2

    callbacks = [until_five, lambda *_: 1 / 0, lambda *_: real.generate([COUNTING]), None]
    stopped, failed, nested, plain = run(real, [replace(COUNTING, stop_when=each) for each in callbacks])
    assert (stopped.finish_reason, stopped.token_ids, seen) == (
        "callback",
        plain.token_ids[:8],
        [*range(1, 9)],
    )
    assert "ZeroDivisionError" in failed.error and "inside its own step" in nested.error
