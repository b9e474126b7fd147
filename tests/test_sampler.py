"""The native sampler against transformers' own processors and the plain formulas in sampler_oracle.py."""

from array import array
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from transformers import generation

import sampler_oracle as oracle
from treadle import Request, Sampling, _cpu
from treadle.backends.batch import Span, Steering
from treadle.checkpoint import Checkpoint
from treadle.decoding.samplers import Samplers, failure
from treadle.sampling import DEFAULT_SAMPLING, check_sampling

NEUTRAL = replace(DEFAULT_SAMPLING, temperature=1.0, top_k=0, top_p=1.0)
VOCABULARY = 5003
EOS, NEWLINE, STOP = 2, 10, 11
HISTORY = [3, 3, 700, 41, 999, 5, 6, 7, 700, STOP, 6, 7, 41, 4, 5, 6, 7, NEWLINE, 3, 4, 5, 6, 7]
LOGITS = np.random.default_rng(0).normal(0, 2.5, VOCABULARY).astype(np.float32)
LOGITS[[3, 700, 41, 999, NEWLINE, 5]] = [9.5, 9, 8.6, 8, 9.2, -1]
TEXTS = {NEWLINE: "x\n", STOP: "."}
SAMPLERS = Samplers(
    SimpleNamespace(
        eos_ids={EOS},
        config={"vocab_size": VOCABULARY + 21},
        tokenizer=SimpleNamespace(
            size=VOCABULARY,
            special_ids={"</s>": EOS},
            encode=lambda text, _: [0],
            decode=lambda ids: "".join(TEXTS.get(token, "a") for token in ids),
        ),
    )
)
SETS = {"breakers": {0, EOS, NEWLINE, STOP}, "protected": {EOS, NEWLINE}}

CONTROLS = [
    {},
    {"temperature": 2.5},
    {"top_k": 1},
    {"top_k": 5},
    {"top_k": 50, "temperature": 3.0},
    {"top_k": 700},
    {"top_k": 9000},
    {"top_p": 0.01},
    {"top_p": 0.7},
    {"top_p": 0.9, "temperature": 2.0},
    {"top_p": 0.9, "temperature": 2.0, "temperature_last": True},
    {"min_p": 0.1},
    {"min_p": 0.001, "top_p": 0.99},
    {"top_a": 0.3},
    {"tfs": 0.7},
    {"tfs": 0.99},
    {"tfs": 0.95, "top_k": 20},
    {"typical_p": 0.2},
    {"typical_p": 0.9},
    {"typical_p": 0.5, "top_k": 40, "min_p": 0.01},
    {"mirostat_tau": 5.0},
    {"mirostat_tau": 0.5},
    {"dynatemp_low": 0.5, "dynatemp_high": 2.0, "dynatemp_exponent": 1.5, "temperature": 1.2},
    {"dynatemp_high": 2.0, "top_k": 30, "temperature_last": True},
    {"smoothing_factor": 0.3},
    {"smoothing_factor": 0.2, "smoothing_curve": 2.0, "temperature": 1.5, "top_k": 200, "top_p": 0.9},
    {"xtc_probability": 1.0, "xtc_threshold": 0.02},
    {"xtc_probability": 0.4, "xtc_threshold": 0.05, "top_k": 10},
    {"repetition_penalty": 1.3},
    {"repetition_penalty": 0.8},
    {"frequency_penalty": 0.4, "presence_penalty": -0.7},
    {"repetition_penalty": 1.5, "presence_penalty": 1.0, "repetition_range": 5},
    {"repetition_penalty": 1.5, "frequency_penalty": 0.5, "repetition_range": 6, "repetition_decay": 15},
    {"dry_multiplier": 0.8},
    {"dry_multiplier": 2.0, "dry_base": 1.2, "dry_allowed_length": 1, "dry_range": 15},
    {"logit_bias": {3: -2.0, 4000: 12.0}, "banned_tokens": [700, 5002]},
    {"allowed_tokens": [5002, *range(600, 900)], "top_p": 0.9},
    {"temperature": 0.8, "top_k": 50, "top_p": 0.8, "min_p": 0.02, "repetition_penalty": 1.1},
]


def sampler(*, branches=0, trace=0, stop_tokens=(), seed=0, **fields):
    controls = {name: fields.pop(name) for name in Sampling.__struct_fields__ if name in fields}
    request = Request(seed=seed, sampling=replace(NEUTRAL, **controls), **fields)
    return SAMPLERS.make(
        request, prompt_tokens=len(HISTORY), stop_tokens=stop_tokens, branches=branches, trace=trace
    )


def span(chooser, history=HISTORY, draft=(), steering=None):
    count = len(history)
    return Span(array("i", history), count - 1, count, draft, array("i"), 1 + len(draft), chooser, steering)


def sample(logits, spans, instruction_set=None):
    rows = np.broadcast_to(logits, (sum(each.outputs for each in spans), np.shape(logits)[-1]))
    return _cpu.sample(rows.astype(np.float32, order="C"), spans, instruction_set)


def draw(logits, seeds, history=HISTORY, **fields):
    return sample(logits, [span(sampler(seed=seed, **fields), history) for seed in seeds])


def outcome(logits, history=HISTORY, steering=None, instruction_set=None, **fields):
    steering = steering or Steering()
    sample(logits, [span(sampler(**fields), history, (), steering)], instruction_set)
    return steering.outcomes[0]


def final_distribution(logits, history=HISTORY, **fields):
    """Look-ahead draws every survivor, and says how likely each was."""
    tokens, scores, _ = zip(*outcome(logits, history, beams=2, branches=9999, **fields).branches, strict=True)
    assert len(set(tokens)) == len(tokens)
    return np.bincount(tokens, np.exp(scores), VOCABULARY)


def masks(*rows):
    allowed = np.array([np.isin(np.arange(-(-VOCABULARY // 32) * 32), row) for row in rows])
    return np.packbits(allowed, axis=1, bitorder="little").view(np.int32)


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


def test_no_distribution_is_a_named_failure():
    (token,), _ = draw(LOGITS, [0], stop_tokens=range(VOCABULARY), min_new_tokens=9)
    assert "no token is left" in failure(token)
    for bad in (np.nan, np.inf):
        (token,), _ = draw(np.where(np.arange(VOCABULARY) == 5001, bad, LOGITS), [0])
        assert "not finite" in failure(token)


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
