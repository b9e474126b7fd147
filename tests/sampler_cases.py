"""A small vocabulary, a row of logits, a setting for each control, and short ways to sample them."""

from array import array
from types import SimpleNamespace

import numpy as np
from msgspec.structs import replace

from treadle import Request, Sampling, _cpu
from treadle.backends.batch import Span, Steering
from treadle.decoding.samplers import Samplers
from treadle.sampling import DEFAULT_SAMPLING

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
        real_tokens=VOCABULARY,
        tokenizer=SimpleNamespace(
            special_ids={"</s>": EOS},
            encode=lambda text, add_special_tokens: [0],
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
