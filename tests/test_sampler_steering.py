"""What the sampler takes and reports besides a token: masks, guidance, beams, traces and candidates."""

from array import array

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from transformers import generation

import sampler_oracle as oracle
from sampler_cases import (
    CONTROLS,
    EOS,
    HISTORY,
    LOGITS,
    NEUTRAL,
    SETS,
    VOCABULARY,
    draw,
    masks,
    outcome,
    sample,
    sampler,
    span,
)
from treadle import _cpu
from treadle.backends.batch import Span, Steering


@pytest.mark.parametrize("count", [1, 20, 1000])
def test_top_logprobs(count):
    tokens, logprobs = zip(*outcome(LOGITS, top_logprobs=count, banned_tokens=[3]).top, strict=True)
    assert list(tokens) == np.argsort(-LOGITS)[:count].tolist()
    np.testing.assert_allclose(logprobs, oracle.log_softmax(LOGITS)[list(tokens)], atol=1e-5)


def test_known_tokens_are_scored_and_not_drawn():
    tokens, chooser = array("i", [1, 20, 30, 40]), sampler(temperature=0, banned_tokens=[20])
    spans = [Span(tokens, 0, 2, (), array("i"), 2, chooser), Span(tokens, 2, 4, (), array("i"), 2, chooser)]
    chosen, logprobs = sample(LOGITS, spans)
    assert chosen == [20, 30, 40, LOGITS.argmax()]
    np.testing.assert_allclose(logprobs[:3], oracle.log_softmax(LOGITS)[[20, 30, 40]], atol=1e-5)


def test_masks_are_by_row_and_exclusions_only_at_the_first():
    steering = Steering(masks=masks([3, 41, 5002], [3, 41], [5002]), excluded=[3])
    assert sample(LOGITS, [span(sampler(top_k=1), HISTORY, [41, 3], steering)])[0] == [41, 3, 5002]
    assert len(steering.outcomes) == 3


def test_a_finished_grammar_beats_the_minimum_length_but_not_a_ban():
    def token(allowed, **controls):
        chooser = sampler(stop_tokens=[EOS, 3], min_new_tokens=5, **controls)
        return sample(LOGITS, [span(chooser, steering=Steering(masks=masks(allowed)))])[0][0]

    assert token([EOS, 3, 5]) == 5
    assert token([EOS]) == EOS
    assert token([EOS], ban_eos=True) == _cpu.NO_TOKEN_ALLOWED


def test_draft_rows_equal_single_steps_and_mirostat_learns():
    controls = {"mirostat_tau": 4.0, "mirostat_eta": 0.3, "frequency_penalty": 0.5, "dry_multiplier": 1.0}
    history, states = list(HISTORY), [None]
    for _ in range(6):
        steering = Steering(state=states[-1])
        (token,), _ = sample(LOGITS, [span(sampler(**controls), history, (), steering)])
        p = oracle.distribution(LOGITS, history, replace(NEUTRAL, **controls), state=states[-1], **SETS)
        expected = (states[-1] or 8) - 0.3 * (-np.log2(p[token]) - 4)
        assert steering.outcomes[0].state == pytest.approx(expected, abs=1e-4)
        history.append(token)
        states.append(steering.outcomes[0].state)
    steering = Steering()
    assert sample(LOGITS, [span(sampler(**controls), HISTORY, history[-6:-1], steering)])[0] == history[-6:]
    assert [each.state for each in steering.outcomes] == states[1:]


def test_guidance_mixes_log_softmaxes_before_the_penalties():
    negative = np.random.default_rng(3).normal(0, 1, VOCABULARY).astype(np.float32)
    steering = Steering(guided=True)
    chooser = sampler(guidance_scale=1.7, repetition_penalty=1.4, beams=2, branches=9999)
    tokens, logprobs = sample([LOGITS, negative], [span(chooser, steering=steering), span(None, [8])])
    assert tokens[0] == tokens[1] and logprobs[0] == pytest.approx(
        oracle.log_softmax(LOGITS)[tokens[0]], 1e-5
    )

    guidance = generation.UnbatchedClassifierFreeGuidanceLogitsProcessor(1.7, None)
    guidance.get_unconditional_logits = lambda _: torch.tensor(negative)[None, None]
    mixed = oracle.processed(guidance, LOGITS)
    expected = oracle.distribution(mixed, HISTORY, replace(NEUTRAL, repetition_penalty=1.4))
    drawn, scores, _ = zip(*steering.outcomes[0].branches, strict=True)
    np.testing.assert_allclose(np.exp(scores), expected[list(drawn)], rtol=2e-4)

    negative[77] = np.nan
    spans = [span(chooser, steering=steering), span(None, [8])]
    assert sample([LOGITS, negative], spans)[0] == [_cpu.NON_FINITE_LOGITS] * 2
    with pytest.raises(ValueError, match="guided span"):
        sample(LOGITS, spans[:1])


@pytest.mark.parametrize("search", [{"num_beams": 4, "top_k": 2}, {"beams": 4, "temperature": 0}], ids=str)
def test_the_best_branches(search):
    controls = {"repetition_penalty": 1.3, "logit_bias": {8: 9.0}, "banned_tokens": [700]}
    own, resolved = oracle.log_softmax(LOGITS), replace(NEUTRAL, **controls)
    expected = oracle.adjusted(own, HISTORY, resolved)
    if "beams" in search:
        expected = oracle.log_softmax(oracle.adjusted(LOGITS, HISTORY, resolved))
    best = np.argsort(-expected)[:8]
    found = outcome(LOGITS, branches=8, **search, **controls).branches
    np.testing.assert_allclose(found, np.transpose([best, expected[best], own[best]]), atol=1e-5)
    assert len(outcome(LOGITS, branches=8, allowed_tokens=[1, 2, 3], **search).branches) == 3


def test_look_ahead_draws_without_replacement():
    p, logits = np.array([0.5, 0.3, 0.2]), np.zeros(VOCABULARY)
    logits[:3] = np.log(p)
    seen = np.zeros((3, 3))
    for seed in range(3000):
        first, second = outcome(logits, seed=seed, beams=2, branches=2, allowed_tokens=[0, 1, 2]).branches
        seen[first[0], second[0]] += 1 / 3000
    np.testing.assert_allclose(seen, np.outer(p / (1 - p), p) * (1 - np.eye(3)), atol=0.03)


@pytest.mark.parametrize("controls", CONTROLS, ids=str)
def test_a_trace_has_the_final_distribution_and_changes_no_token(controls):
    expected = oracle.distribution(LOGITS, HISTORY, replace(NEUTRAL, **controls), **SETS)
    chosen, own = draw(LOGITS, range(10), logprobs=True, **controls), oracle.log_softmax(LOGITS)
    assert draw(LOGITS, range(10), trace=8, **controls) == chosen
    before, after = np.argsort(-LOGITS)[:8], np.argsort(-expected)[:8]
    shown = sorted({*before, *after[expected[after] > 0], chosen[0][0]}, key=lambda token: -own[token])
    tokens, logprobs, probabilities, removed_by = zip(
        *outcome(LOGITS, trace=8, **controls).trace, strict=True
    )
    assert list(tokens) == shown
    np.testing.assert_allclose([logprobs, probabilities], [own[shown], expected[shown]], rtol=2e-4)
    assert [bool(name) for name in removed_by] == (expected[shown] == 0).tolist()
    assert set(removed_by) <= {"", *controls}


def test_a_trace_blames_the_first_control_that_removed_a_token():
    def blamed(**controls):
        steering = Steering(masks=masks(range(4, 99)), excluded=[0])
        rules = {
            "banned_tokens": [0, 1],
            "allowed_tokens": range(3, 99),
            "stop_tokens": [4],
            "min_new_tokens": 1,
        }
        trace = outcome(-np.arange(VOCABULARY) / 10, steering=steering, trace=9, **rules | controls).trace
        return [name for *_, name in trace]

    ruled_out = ["excluded", "banned_tokens", "allowed_tokens", "mask", "min_new_tokens"]
    assert blamed(top_k=3, top_p=0.5, min_p=0.95) == [*ruled_out, "", "min_p", "top_p", "top_k"]
    assert blamed(temperature=0) == [*ruled_out, "", "greedy", "greedy", "greedy"]
    assert blamed(allowed_tokens=[3])[2:5] == ["allowed_tokens", "mask", "allowed_tokens"]  # none is left
    assert outcome(LOGITS).trace is None


def test_logprobs_can_be_turned_on_later():
    chooser = sampler(temperature=0)
    assert sample(LOGITS, [span(chooser)])[1] == [0]
    chooser.logprobs = True
    assert sample(LOGITS, [span(chooser)])[1] == [pytest.approx(oracle.log_softmax(LOGITS).max(), abs=1e-5)]


def from_candidates(logits, spans, width=_cpu.CANDIDATES):
    """The results with outcomes, and the rows that were fetched."""
    best = np.argsort(-logits, axis=1, kind="stable")[:, :width].astype(np.int32)
    totals, calls = torch.tensor(logits[:, :VOCABULARY]).logsumexp(1).numpy(), []

    def fetch(rows):
        calls.append(rows)
        return logits[rows]

    chosen = _cpu.sample_candidates(best, np.take_along_axis(logits, best, 1), totals, spans, fetch)
    assert len(calls) <= 1
    return (chosen, [each.steering and each.steering.outcomes for each in spans]), calls[0] if calls else []


def test_candidates_decide_exactly_as_whole_rows_do():
    random = np.random.default_rng(4)
    extras = [
        {"temperature": 0},
        {"top_k": 20},
        {"top_k": 60},
        {"min_p": 0.05},
        {"num_beams": 2, "branches": 4},
    ]
    reports = [
        {},
        {"logprobs": True},
        {"top_logprobs": 5},
        {"top_logprobs": 70},
        {"branches": 2},
        {"trace": 3},
    ]
    spans = []
    for seed in range(500):
        fields = CONTROLS[seed % len(CONTROLS)] | random.choice(extras) | random.choice(reports)
        chooser = sampler(seed=seed, stop_tokens=[3], min_new_tokens=seed % 2, guidance_scale=1.5, **fields)
        steering = Steering(excluded=[41], guided=seed % 23 == 0)
        if seed % 5 == 0:
            steering.masks = masks(*random.choice(VOCABULARY, (2, random.choice([9, 9000]))))
        spans += [span(chooser, HISTORY, [6], steering), *[span(None, [1], [6])] * steering.guided]
    # Coarse, like bfloat16, so that ties are common. The last tokens are padding.
    logits = np.round(random.gumbel(0, 1.5, (2 * len(spans), VOCABULARY + 21)) * 8).astype(np.float32) / 8
    logits[:, [3, 700, 41]] += 10

    found, fetched = from_candidates(logits, spans)
    expected, nearly_all = from_candidates(logits, spans, width=1)
    assert found == expected
    assert 0 < len(fetched) < 0.6 * len(logits) < 0.9 * len(logits) < len(nearly_all)
    assert found[0][0] == sample(logits, spans)[0]


def test_greedy_and_the_default_never_fetch_a_row():
    logits = np.stack([LOGITS, np.zeros_like(LOGITS), np.full_like(LOGITS, np.nan)])
    for controls in ({"temperature": 0}, {"temperature": 0.8, "top_k": 50, "top_p": 0.8}):
        chooser = sampler(top_logprobs=5, stop_tokens=[EOS], min_new_tokens=9, **controls)
        ((tokens, _), _), fetched = from_candidates(logits, [span(chooser)] * 3)
        assert not fetched and min(tokens[:2]) >= 0 and tokens[2] == _cpu.NON_FINITE_LOGITS
