"""Codes that were quantised elsewhere, through the packed form and the kernels, against numpy."""

from array import array
from itertools import product

import numpy as np
import pytest

import oracle
from formats.checks import packed_weights
from tiny_families import make_family
from tiny_models import make_tiny_llama
from treadle import Engine, _cpu
from treadle.backends import weights as weights_module
from treadle.backends.batch import Span
from treadle.backends.packing import Format, Quantised, pack, quantise, round_up
from treadle.checkpoint.codes import as_order

OUTPUTS, ROWS = 13 * 32, 19  # two threads get bundles of four panels and of three


def random_codes(random, form, inputs):
    """Quantised weights that use every code, and the matrix that they stand for."""
    shape = OUTPUTS, round_up(inputs, form.group)
    if form.bits == 16:
        codes, middle = random.integers(-3000, 3000, shape).astype(np.int16), 0
    else:
        codes, middle = random.integers(0, 2**form.bits, shape).astype(np.uint8), 2 ** (form.bits - 1)
    scales, offsets = (
        random.normal(0, 1, (2, OUTPUTS, shape[1] // form.group)).astype(np.float16).astype(np.float32)
    )
    levels = codes.astype(float) - middle - offsets.repeat(form.group, 1) * form.has_offsets
    weights = np.empty((OUTPUTS, inputs))
    weights[:, form.permutation if form.order else range(inputs)] = (levels * scales.repeat(form.group, 1))[
        :, :inputs
    ]
    return Quantised(form, codes, scales, offsets if form.has_offsets else None), weights


def multiplier(instruction_set, quantised, rows, **settings):
    """A function from row numbers to their products."""
    form, inputs = quantised.format, rows.shape[1]
    matrix, shape = form.matrix(OUTPUTS, inputs), _cpu.CacheShape(1, 1, 1, 2, 16, 16)
    panels = np.empty(matrix.nbytes, np.uint8)
    pack(quantised, panels)
    processor = _cpu.Processor(instruction_set, 2)
    runner = _cpu.Runner(processor, [inputs, OUTPUTS], shape, np.zeros(5 * shape.page_bytes, np.uint8))
    runner.add_embed(0, rows)
    runner.add_linear(runner.linear(0, 1, matrix, panels, permutation=form.permutation, **settings))
    return lambda ids: runner.logits(
        [Span(array("i", ids), 0, len(ids), (), array("i", range(5)), len(ids), None)]
    )


def assert_same_however_cut(multiply, whole):
    for count in range(1, ROWS):
        parts = [multiply(range(ROWS)[row : row + count]) for row in range(0, ROWS, count)]
        np.testing.assert_array_equal(np.concatenate(parts), whole)


@pytest.mark.parametrize("instruction_set", _cpu.instruction_sets())
@pytest.mark.parametrize(
    ("bits", "has_offsets", "group"), [*product([4, 8], [False, True], [16, 32, 64, 192]), (16, False, 128)]
)
def test_foreign_codes_multiply_as_numpy_does(instruction_set, group, bits, has_offsets):
    random = np.random.default_rng(group)
    for inputs, permuted in [
        (group, False),
        (5 * group, True),
        (3 * group - 7, True),
        (3 * group - 7, False),
    ]:
        order = as_order(random.permutation(inputs)) if permuted else b""
        form = Format(bits=bits, group=group, has_offsets=has_offsets, order=order)
        quantised, weights = random_codes(random, form, inputs)
        rows = random.normal(0, 1, (ROWS, inputs)).astype(np.float32)
        multiply, truth = multiplier(instruction_set, quantised, rows), rows @ weights.T
        found = multiply(range(ROWS))
        # What is left is the rounding of the activations.
        assert np.linalg.norm(found - truth) < (3e-4 if bits == 16 else 0.012) * np.linalg.norm(truth)
        assert_same_however_cut(multiply, found)


@pytest.mark.parametrize("instruction_set", _cpu.instruction_sets())
@pytest.mark.parametrize(("group", "inputs"), [(64, 40), (192, 569), (256, 1280)])
def test_twelve_bits_are_all_used_and_cannot_overflow(instruction_set, group, inputs):
    random = np.random.default_rng(group)
    weights = random.normal(0, 1, (OUTPUTS, inputs)).astype(np.float32)
    weights[0], weights[1], weights[2] = 1, np.sign(weights[1]), 0
    weights[3, ::17] = 100
    rows = weights[:ROWS].copy()  # a row's sum is greatest with weights like itself
    quantised = quantise(_cpu.Processor(instruction_set, 2), weights, Format(bits=12, group=group))

    scales = quantised.scales.repeat(group, 1)[:, :inputs]
    misses = quantised.codes[:, :inputs] - weights / scales
    assert np.abs(misses).max() < 8.01 and abs(misses.mean()) < 0.15
    assert np.linalg.norm((misses * scales)[4:]) < 5e-4 * np.linalg.norm(weights[4:])

    multiply, truth = multiplier(instruction_set, quantised, rows), rows.astype(float) @ weights.T
    found, sizes = multiply(range(ROWS)), np.linalg.norm(weights, axis=1)
    assert (np.abs(found - truth) <= 1e-3 * np.outer(sizes[:ROWS], sizes)).all()
    assert np.linalg.norm((found - truth)[4:, 4:]) < 7e-4 * np.linalg.norm(truth[4:, 4:])
    assert_same_however_cut(multiply, found)


def test_only_experts_have_twelve_bits_and_may_be_packed_in_parts(tmp_path, monkeypatch):
    model, ids = make_family(tmp_path, "qwen3_moe, part dense"), list(range(3, 23))
    for op, placed in packed_weights(model).placed.items():
        assert placed.format.bits == (12 if ".experts." in op.weights[0] else 16)
    whole = Engine(model, device="cpu").logits(ids)
    monkeypatch.setattr(weights_module, "WEIGHTS_AT_ONCE", 1)
    np.testing.assert_array_equal(Engine(model, device="cpu").logits(ids), whole)


@pytest.mark.parametrize(
    ("unlike", "limit"),
    [({"order": True}, 2e-5), ({"bits": 8}, 5e-3), ({"rotated": True}, 2e-5), ({"group": 128}, 2e-5)],
)
def test_an_expert_of_another_format_gets_its_own_codes_of_a_row(tmp_path, monkeypatch, unlike, limit):
    def choose_formats(program, *_):
        def choose(op):
            fields = {"bits": 16, "group": 64} | (unlike if ".experts.1." in op.weights[0] else {})
            backwards = as_order(np.arange(program.buffers[op.source])[::-1])
            return Format(**fields | {"order": backwards if "order" in fields else b""})

        return {op: choose(op) for op in program.linears}

    monkeypatch.setattr(weights_module, "choose_formats", choose_formats)
    model, ids = make_family(tmp_path, "mixtral, every expert"), list(range(3, 43))
    together, singly = (Engine(model, device="cpu", step_tokens=step).logits(ids) for step in (40, 1))
    assert oracle.divergence(oracle.logits(model, ids), together).mean() < limit
    np.testing.assert_array_equal(together, singly)


@pytest.mark.parametrize("instruction_set", _cpu.instruction_sets())
@pytest.mark.parametrize(("bits", "group"), list(product([4, 8], [16, 32, 64])))
def test_a_massive_activation_does_not_drown_its_group(instruction_set, bits, group):
    random, inputs, sinks = np.random.default_rng(group), 256, [0, 2, *range(200, 220), 299]
    form = Format(bits=bits, group=group, has_offsets=True)
    quantised, weights = random_codes(random, form, inputs)
    rows = random.normal(0, 1, (300, inputs)).astype(np.float32)  # a long block of rows for each thread
    rows[sinks, 70] = 1000
    multiply = multiplier(instruction_set, quantised, rows, norm_weight=np.ones(inputs, np.float32))
    sizes = np.sqrt(np.square(rows).mean(axis=1, keepdims=True))
    found = multiply(range(300))
    # Measured against the ordinary values alone, which is what the massive one would hide.
    errors = np.linalg.norm(found * sizes - rows @ weights.T, axis=1)
    assert errors.max() < 0.02 * np.linalg.norm(rows[1] @ weights.T)
    for count in (1, 3, 7):
        parts = [multiply(range(300)[row : row + count]) for row in range(0, 300, count)]
        np.testing.assert_array_equal(np.concatenate(parts), found)


@pytest.mark.parametrize(("bits", "group", "limit"), [(16, 64, 2e-5), (8, 32, 5e-3), (4, 16, 0.3)])
def test_a_model_in_short_permuted_groups(tmp_path, monkeypatch, bits, group, limit):
    def choose(weights, inputs, **_):
        order = as_order(np.random.default_rng(inputs).permutation(inputs))
        return Format(bits=bits, group=group, has_offsets=bits == 4, order=order)

    monkeypatch.setattr(Format, "choose", choose)
    model, ids = make_tiny_llama(tmp_path, vocab_size=1003, intermediate_size=331), list(range(3, 83))
    together, singly = (Engine(model, threads=2, step_tokens=step).logits(ids) for step in (80, 1))
    assert oracle.divergence(oracle.logits(model, ids), together).mean() < limit
    np.testing.assert_array_equal(together, singly)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"bits": 12, "group": 32}, "multiple of 64"),
        ({"bits": 12, "group": 64, "has_offsets": True}, "no offset"),
        ({"group": 48}, "16 or 32"),
        ({"group": 32, "rotated": True}, "multiple of 64"),
        ({"group": 32, "order": as_order(np.zeros(96))}, "each of the 96 inputs once"),
    ],
)
def test_a_form_that_the_kernels_cannot_run_is_refused(fields, message):
    with pytest.raises(ValueError, match=message):
        Format(**{"bits": 4} | fields).matrix(OUTPUTS, 96)
