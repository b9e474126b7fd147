"""The native sampler against transformers' own processors and the plain formulas in sampler_oracle.py."""

import numpy as np
import pytest
from msgspec.structs import replace

import sampler_oracle as oracle
from sampler_cases import (
    CONTROLS,
    HISTORY,
    LOGITS,
    NEUTRAL,
    SETS,
    VOCABULARY,
    draw,
    final_distribution,
    sample,
    sampler,
    span,
)
from treadle import Request, Sampling, _cpu
from treadle.backends.batch import Steering
from treadle.checkpoint import Checkpoint
from treadle.decoding.samplers import Samplers, failure
from treadle.sampling import DEFAULT_SAMPLING, check_sampling


@pytest.mark.parametrize("controls", CONTROLS, ids=str)
def test_each_control_follows_its_formula(controls):
    expected = oracle.distribution(LOGITS, HISTORY, replace(NEUTRAL, **controls), **SETS)
    if controls and controls != {"top_k": 9000}:
        assert not np.allclose(expected, oracle.softmax(LOGITS), rtol=1e-3, atol=0)
    for instruction_set in _cpu.instruction_sets():
        found = final_distribution(LOGITS, instruction_set=instruction_set, **controls)
        np.testing.assert_allclose(found, expected, rtol=2e-4, atol=1e-30)


def test_controls_combine_in_order():
    random = np.random.default_rng(1)
    for _ in range(60):
        controls = {k: v for i in random.choice(len(CONTROLS), 4) for k, v in CONTROLS[i].items()}
        logits = random.gumbel(0, random.uniform(1, 3), VOCABULARY).astype(np.float32)
        history = random.choice(np.argsort(-logits)[:4], 60).tolist()
        expected = oracle.distribution(logits, history, replace(NEUTRAL, **controls), **SETS)
        found = final_distribution(logits, history, **controls)
        assert abs(found - expected).sum() < 1e-3, controls


@pytest.mark.parametrize(
    "controls", [{}, {"top_p": 0.9}, {"top_k": 50}, {"xtc_probability": 0.5, "xtc_threshold": 0.03}], ids=str
)
def test_draws_follow_the_distribution(controls):
    count, chooser = 10_000, sampler(logprobs=True, **controls)
    expected = oracle.distribution(LOGITS, HISTORY, replace(NEUTRAL, **controls), **SETS) * count
    spans = [span(chooser, steering=Steering(discarded=position)) for position in range(count)]
    tokens, logprobs = sample(LOGITS, spans)
    seen = np.bincount(tokens, minlength=VOCABULARY)
    assert not seen[expected == 0].any()
    assert (abs(seen - expected) <= 5 * np.sqrt(expected) + 3).all()
    np.testing.assert_allclose(logprobs, oracle.log_softmax(LOGITS)[tokens], atol=1e-5)


@pytest.mark.parametrize(
    ("controls", "kept"),
    [({"top_k": 7}, 7), ({"top_k": 300}, 300), ({"top_p": 0.5}, 2502), ({"tfs": 0.5}, 5003)],
)
def test_ties_go_to_the_lower_token(controls, kept):
    assert final_distribution(np.zeros(VOCABULARY), **controls).nonzero()[0].tolist() == list(range(kept))


def test_a_draw_depends_on_seed_choice_and_position():
    flat = np.zeros(VOCABULARY)
    first = draw(flat, range(20))[0]
    assert len(set(first)) > 15
    assert draw(flat, range(20), history=[9] * len(HISTORY))[0] == first
    assert draw(flat, range(20), history=[*HISTORY, 9])[0] != first
    assert not set(draw(flat, range(20), choice=1)[0]) & set(first)
    shifted = [span(sampler(seed=seed), HISTORY[5:], (), Steering(discarded=5)) for seed in range(20)]
    assert sample(flat, shifted)[0] == first


@pytest.mark.parametrize("controls", CONTROLS, ids=str)
def test_logprobs_are_the_models_own_and_change_no_token(controls):
    tokens, logprobs = draw(LOGITS, range(20), top_logprobs=3, **controls)
    assert tokens == draw(LOGITS, range(20), **controls)[0]
    np.testing.assert_allclose(logprobs, oracle.log_softmax(LOGITS)[tokens], atol=1e-5)


@pytest.mark.parametrize("temperature", [0, 1e-30, 1e-5])
@pytest.mark.parametrize("last", [False, True])
def test_cold_is_greedy(temperature, last):
    assert set(draw(LOGITS, range(20), temperature=temperature, temperature_last=last)[0]) == {
        LOGITS.argmax()
    }


def test_extreme_settings_still_give_a_real_token():
    extremes = {
        "temperature": [1e-6, 1e6],
        "top_k": [1, 2**31 - 1],
        "top_p": [1e-300, 0.9999999],
        "min_p": [1e-40, 1.0],
        "top_a": [1e-40, 1.0],
        "tfs": [1e-300, 0.9999999],
        "typical_p": [1e-300, 0.9999999],
        "mirostat_tau": [1e-9, 100.0],
        "temperature_last": [True],
        "dynatemp_high": [1e-30, 1e6],
        "dynatemp_exponent": [0.0, 100.0],
        "smoothing_factor": [1e-40, 1e6],
        "smoothing_curve": [3.0],
        "xtc_probability": [1e-9, 1.0],
        "xtc_threshold": [1e-300, 0.5],
        "repetition_penalty": [1e-6, 1e6],
        "frequency_penalty": [-1e6, 1e6],
        "repetition_range": [1, 2**31 - 1],
        "repetition_decay": [2**31 - 1],
        "dry_multiplier": [1e6],
        "dry_base": [1.0, 1e6],
        "allowed_tokens": [[7], [7, 8, 5002], list(range(5, 500))],
    }
    random = np.random.default_rng(2)
    for seed in range(1500):
        controls = {k: v[random.integers(len(v))] for k, v in extremes.items() if random.random() < 0.3}
        logits = np.round(LOGITS) * random.choice([0, 1e-6, 1, 1e4])
        steering = Steering()
        chooser = sampler(seed=seed, beams=2, branches=3, **controls)
        (token,), (logprob,) = sample(logits, [span(chooser, [7] * 200, (), steering)])
        assert token in controls.get("allowed_tokens", range(VOCABULARY)), controls
        found = steering.outcomes[0]
        assert np.isfinite([logprob, found.state or 0, *np.ravel(found.branches)]).all(), controls


@pytest.mark.parametrize("controls", [{"temperature": 0}, {}, {"top_k": 900}, {"top_p": 0.99}], ids=str)
def test_padding_and_blocked_tokens_are_never_chosen(controls):
    logits = np.concatenate([np.zeros(VOCABULARY), np.full(21, 50)])
    blocked = {"stop_tokens": range(VOCABULARY - 2), "min_new_tokens": 1, **controls}
    assert set(draw(logits, range(50), **blocked)[0]) <= {VOCABULARY - 2, VOCABULARY - 1}
    assert min(draw(logits, range(50), history=[*HISTORY, 1], **blocked)[0]) < VOCABULARY - 2


def test_no_distribution_is_a_named_failure():
    (token,), _ = draw(LOGITS, [0], stop_tokens=range(VOCABULARY), min_new_tokens=9)
    assert "no token is left" in failure(token)
    for bad in (np.nan, np.inf):
        (token,), _ = draw(np.where(np.arange(VOCABULARY) == 5001, bad, LOGITS), [0])
        assert "not finite" in failure(token)


def test_breakers_come_from_a_real_vocabulary(tiny_model):
    checkpoint = Checkpoint.open(tiny_model)
    samplers, encode = Samplers(checkpoint), checkpoint.tokenizer.encode

    def discourages(text, **controls):
        *history, following = encode(text, False)
        logits = np.zeros(checkpoint.tokenizer.size)
        logits[following] = 1
        request = Request(seed=0, sampling=replace(NEUTRAL, temperature=0, dry_multiplier=5, **controls))
        return sample(logits, [span(samplers.make(request, prompt_tokens=1, stop_tokens=()), history)])[
            0
        ] != [following]

    assert discourages(" red cat sat red cat sat")
    assert not discourages(" red). sat red). sat")
    assert not discourages(" red<|im_end|> sat red<|im_end|> sat", dry_sequence_breakers=[])
    assert discourages(" red). sat red). sat", dry_sequence_breakers=[])
    assert not discourages(" red cat sat red cat sat", dry_sequence_breakers=[" red cat"])


@pytest.mark.parametrize(
    ("controls", "named"),
    [
        ({"logit_bias": {100: 1.0}}, "logit_bias"),
        ({"banned_tokens": [100]}, "banned_tokens"),
        ({"allowed_tokens": []}, "allowed_tokens"),
        ({"allowed_tokens": [4], "banned_tokens": [4, 5]}, "allowed_tokens"),
        ({"dry_base": 2.0}, "dry_base"),
        ({"dry_multiplier": 1.0, "dry_sequence_breakers": [""]}, "dry_sequence_breakers"),
        ({"mirostat_eta": 0.5}, "mirostat_eta"),
        ({"dynatemp_low": 1.0, "dynatemp_high": 0.5}, "dynatemp_low"),
        ({"smoothing_curve": 2.0}, "smoothing_curve"),
        ({"xtc_threshold": 0.2}, "xtc_threshold"),
        ({"xtc_probability": 0.5, "xtc_threshold": 0.6}, "xtc_probability"),
        ({"xtc_probability": 0.5, "temperature": 0}, "xtc_probability"),
        ({"repetition_range": 9}, "repetition_range"),
        ({"repetition_decay": 9, "presence_penalty": 1.0}, "repetition_decay"),
    ],
    ids=str,
)
def test_what_cannot_work_is_refused_by_name(controls, named):
    with pytest.raises(ValueError, match=f"`{named}`"):
        check_sampling(Sampling(**controls), replace(DEFAULT_SAMPLING, **controls), 100)


def test_a_resolved_request_is_accepted_again():
    breakers = list(DEFAULT_SAMPLING.dry_sequence_breakers)  # as JSON gives them back
    for controls in (*CONTROLS, {"temperature": 0, "top_p": 0.5, "dry_sequence_breakers": breakers}):
        resolved = replace(DEFAULT_SAMPLING, **controls)
        check_sampling(resolved, resolved, VOCABULARY)
    of_checkpoint = replace(DEFAULT_SAMPLING, typical_p=0.9)
    resolved = replace(of_checkpoint, temperature=0)
    check_sampling(resolved, resolved, VOCABULARY, of_checkpoint)
