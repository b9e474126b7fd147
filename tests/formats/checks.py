"""What every quantised checkpoint must do."""

import numpy as np

import oracle
from treadle import Engine
from treadle.backends.weights import PackedWeights
from treadle.checkpoint import Checkpoint
from treadle.models import build_program

IDS = list(range(3, 83))
MOST_KL = 0.005
# Widths that every format can pack, and a vocabulary that is no multiple of a panel. Every expert is chosen,
# or rounding would decide between two that score alike.
SIZES = {
    "vocab_size": 203,
    "hidden_size": 256,
    "intermediate_size": 512,
    "n_inner": 512,
    "num_attention_heads": 4,
    "num_experts_per_tok": 4,
}


def logits(model, **options):
    with Engine(model, **{"threads": 1, "cache_tokens": 256} | options) as engine:
        return engine.logits(IDS)


def packed_weights(model, weights="stored"):
    checkpoint = Checkpoint.open(str(model))
    tensors = checkpoint.tensors()
    return PackedWeights(build_program(checkpoint, tensors), tensors, weights)


def assert_same_weights(model, plain, tolerance=0.0):
    ours, theirs = (Checkpoint.open(str(each)).tensors() for each in (model, plain))
    assert ours.shapes == theirs.shapes
    for name in theirs.shapes:
        expected = theirs.read(name)
        np.testing.assert_allclose(np.float32(ours.read(name)), expected, 0, tolerance * abs(expected).max())


def assert_runs_packed(model, truth):
    """In its own codes, close to the logits of the weights that they stand for, and the same in any steps."""
    formats = [
        each.format
        for op, each in packed_weights(model).placed.items()
        if op.target not in {"logits", "routes"}
    ]
    assert all(each.carried for each in formats)
    found = logits(model)
    assert oracle.divergence(truth, found).mean() < MOST_KL
    np.testing.assert_array_equal(logits(model, step_tokens=7, threads=2), found)
