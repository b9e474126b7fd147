"""The native sampler against transformers' own processors."""

from array import array

import numpy as np
import pytest
import torch
from transformers import generation

from treadle import _cpu
from treadle.backends.batch import Span

NEUTRAL = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}
VOCABULARY = 1000
HISTORY = [3, 3, 700, 41, 999]
LOGITS = np.random.default_rng(0).normal(0, 2.5, VOCABULARY).astype(np.float32)
LOGITS[HISTORY] = [8, 8, 7, -1, 6]


def draw(logits, seeds, history=HISTORY, **settings):
    rest = {"vocabulary": VOCABULARY, "logprobs": True, "blocked": [], "blocked_before": 0}
    tokens, pages = array("i", history), array("i")
    spans = [
        Span(
            tokens,
            len(tokens) - 1,
            len(tokens),
            (),
            pages,
            1,
            _cpu.Sampler(seed=seed, **NEUTRAL | rest | settings),
        )
        for seed in seeds
    ]
    return _cpu.sample(np.tile(logits, (len(spans), 1)), spans)


def expected_distribution(temperature, top_k, top_p, min_p, repetition_penalty):
    processors = [
        generation.RepetitionPenaltyLogitsProcessor(repetition_penalty),
        generation.TemperatureLogitsWarper(temperature),
        generation.TopKLogitsWarper(top_k or VOCABULARY),
        generation.TopPLogitsWarper(top_p),
        generation.MinPLogitsWarper(min_p),
    ]
    scores = generation.LogitsProcessorList(processors)(torch.tensor([HISTORY]), torch.tensor(LOGITS[None]))
    return scores[0].double().softmax(-1).numpy()


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 2.5},
        {"top_k": 1},
        {"top_k": 5},
        {"top_k": 50, "temperature": 3.0},
        {"top_k": 5000},
        {"top_p": 0.01},
        {"top_p": 0.7},
        {"top_p": 0.9, "temperature": 2.0},
        {"min_p": 0.05},
        {"min_p": 0.1, "top_p": 0.99},
        {"repetition_penalty": 1.3},
        {"temperature": 0.8, "top_k": 50, "top_p": 0.8, "min_p": 0.02, "repetition_penalty": 1.1},
    ],
    ids=str,
)
def test_draws_follow_the_distribution(settings):
    count = 20_000
    expected = expected_distribution(**NEUTRAL | settings) * count
    tokens, logprobs = draw(LOGITS, range(count), **settings)
    seen = np.bincount(tokens, minlength=VOCABULARY)
    assert not seen[expected == 0].any()
    assert (abs(seen - expected) <= 5 * np.sqrt(expected) + 3).all()
    np.testing.assert_allclose(logprobs, torch.tensor(LOGITS).log_softmax(-1)[tokens], atol=1e-5)


def test_a_draw_depends_on_seed_and_position():
    flat = np.zeros(VOCABULARY, np.float32)
    first = draw(flat, range(20))[0]
    assert draw(flat, range(20), history=[9] * len(HISTORY))[0] == first
    assert draw(flat, range(20), history=[*HISTORY, 9])[0] != first
    assert len(set(first)) > 15


@pytest.mark.parametrize("temperature", [0, 1e-30, 1e-5])
def test_cold_is_greedy(temperature):
    assert set(draw(LOGITS, range(20), temperature=temperature)[0]) == {LOGITS.argmax()}


@pytest.mark.parametrize("settings", [{"temperature": 0}, {}, {"top_k": 900}, {"top_p": 0.99}], ids=str)
def test_padding_and_blocked_tokens_are_never_chosen(settings):
    logits = np.concatenate([np.zeros(VOCABULARY), np.full(24, 50)]).astype(np.float32)
    blocked = {"blocked": list(range(998)), "blocked_before": len(HISTORY) + 1}
    assert set(draw(logits, range(200), **blocked, **settings)[0]) <= {998, 999}
    assert min(draw(logits, range(200), history=[*HISTORY, 1], **blocked, **settings)[0]) < 998


def test_no_distribution_is_a_named_failure():
    assert draw(LOGITS, [0], blocked=list(range(VOCABULARY)), blocked_before=99)[0] == [_cpu.NO_TOKEN_ALLOWED]
    for bad in (np.nan, np.inf):
        assert draw(np.where(np.arange(VOCABULARY) == 990, bad, LOGITS), [0])[0] == [_cpu.NON_FINITE_LOGITS]
