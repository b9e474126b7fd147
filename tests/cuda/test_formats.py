"""Quantised checkpoints on the GPU, against the weights that their codes stand for."""

from itertools import count

import numpy as np
import pytest

import oracle
from formats.checks import SIZES
from formats.ggufs import write_dequantised, write_gguf
from formats.packers import awq, exl2, gptq, shuffled, write_quantised
from tiny_families import make_family, make_qwen2_with_huge_key_biases
from treadle import Engine
from treadle.selfcheck import mean_divergence

from .conftest import ON_GPU
from .random_models import logits_in_steps, open_backend, random_tokens
from .test_kernels import BFLOAT16_KL, random_adapter, slow_unless

pytestmark = pytest.mark.usefixtures("gpu")

TOKENS = random_tokens(250 if ON_GPU else 90)
CUTS = (130, 190, 220, 243, 244) if ON_GPU else (70, 82, 83)  # every height of block
SMALL = SIZES | {"num_hidden_layers": 1, "hidden_size": 128, "intermediate_size": 288}
# With the bits and the group that a gated product then has.
PACKERS = {
    "gptq": (gptq(group=128), 4, 64),
    "awq, groups of 32": (awq(32), 4, 32),
    "gptq, act-order": (gptq(group=64, act_order=True), 4, 64),
    "gptq, 2 bits": (gptq(bits=2, group=16), 4, 16),
    "gptq, 8 bits, act-order": (gptq(bits=8, group=16, act_order=True), 8, 16),
    "exl2, mixed": (exl2([(8, 32), (5, 32), (4, 32), (3, 32), (2, 64)], [(6, 32), (4, 128)]), 4, 32),
    "exl2, wide": (exl2([(8, 32), (6, 128)], [(5, 64)]), 8, 32),
}
QUICK = {"gptq, 2 bits", "exl2, mixed"}


def forms_of(backend):
    """The bits and the group of each gated product."""
    shapes = backend.pipeline.stages[0].holdings.shapes
    return {(shape.bits, shape.group) for op, shape in shapes.items() if op.gated}


def assert_runs(model, truth, *forms):
    backend = open_backend(model)
    assert forms_of(backend) == set(forms)
    whole = logits_in_steps(backend, TOKENS)
    assert mean_divergence(truth, whole) < BFLOAT16_KL
    np.testing.assert_array_equal(logits_in_steps(backend, TOKENS, *CUTS), whole)


@pytest.mark.parametrize("name", [slow_unless(name in QUICK, name) for name in PACKERS])
def test_a_format_runs_in_its_own_codes(tmp_path, name):
    packer, *form = PACKERS[name]
    model, plain = write_quantised(make_family(tmp_path / "source", "llama", **SMALL), tmp_path, packer)
    assert_runs(model, oracle.logits(plain, TOKENS), tuple(form))


@pytest.mark.parametrize(
    ("family", "kind", "bits"),
    [slow_unless(False, "llama", "Q4_0", 4), ("gemma", "Q5_1", 8), slow_unless(False, "mixtral", "Q8_0", 8)],
)
def test_a_gguf_runs_in_its_own_codes(tmp_path, family, kind, bits):
    path = write_gguf(make_family(tmp_path, family, **SMALL), tmp_path / "model.gguf", kind)
    plain = write_dequantised(path, tmp_path / "plain.gguf")
    assert_runs(path, logits_in_steps(open_backend(plain, backend="reference"), TOKENS), (bits, 32))


@pytest.mark.slow
def test_each_expert_has_its_own_order(tmp_path):
    made = count()

    def order(inputs):
        """The experts come first, each as gate, down and up. Matrices with one source share their order."""
        return np.random.default_rng(min(next(made) // 3, 4)).permutation(inputs)

    source = make_family(tmp_path / "source", "mixtral", **SMALL)
    model, plain = write_quantised(source, tmp_path, gptq(act_order=True, order=order))
    shapes = open_backend(model).pipeline.stages[0].holdings.shapes
    assert len({shape.order for op, shape in shapes.items() if op.gated}) == 4
    assert_runs(model, truth := oracle.logits(plain, TOKENS), (4, 32))
    with Engine(model, device="cuda", cache_tokens=256) as engine:  # which first tries two experts alone
        assert mean_divergence(truth[:20], engine.logits(TOKENS[:20])) < BFLOAT16_KL


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_short_groups_and_one_reordered_product_give_the_same_bits_on_any_gpu(tmp_path, emulate, family):
    source = make_family(tmp_path / "source", family, **SMALL | {"intermediate_size": 576})
    packer = gptq(
        group=16, act_order=True, order=lambda inputs: np.arange(128) if inputs == 128 else shuffled(inputs)
    )
    (model, plain), results = write_quantised(source, tmp_path, packer), []
    for architecture in (90, 80):
        state = emulate(8 * 10**9)
        state.architecture, state.multiprocessors = architecture, 132
        results.append(logits_in_steps(open_backend(model), TOKENS, *CUTS))
    assert mean_divergence(oracle.logits(plain, TOKENS), results[0]) < BFLOAT16_KL
    np.testing.assert_array_equal(*results)


@pytest.mark.slow
def test_experts_of_unlike_bits_are_expanded(tmp_path):
    source = make_family(tmp_path / "source", "mixtral", **SMALL)
    model, plain = write_quantised(source, tmp_path, exl2(*[[(4, 32)]] * 3, *[[(6, 32)]] * 3))
    assert_runs(model, oracle.logits(plain, TOKENS), (16, 64))


@pytest.mark.slow
def test_adapters_and_fast_prefill_work_beside_reordered_inputs(tmp_path):
    source = make_family(tmp_path / "source", "llama", **SMALL)
    model, plain = write_quantised(source, tmp_path, PACKERS["exl2, mixed"][0])
    adapter, tokens = random_adapter(plain, 5, "_proj"), random_tokens(140)
    truth, ours = (
        logits_in_steps(backend, tokens, adapter=backend.bind(adapter))
        for backend in (open_backend(plain, backend="reference"), open_backend(model, prefill="fast"))
    )
    assert mean_divergence(oracle.logits(plain, tokens), truth) > 0.1
    assert mean_divergence(truth, ours) < 3 * BFLOAT16_KL


def test_a_huge_key_bias_that_turns_slowly_costs_the_cache_little(tmp_path):
    make_qwen2_with_huge_key_biases(tmp_path)
    ours = logits_in_steps(open_backend(tmp_path, kv="q8"), TOKENS)
    assert mean_divergence(oracle.logits(tmp_path, TOKENS), ours) < 2 * BFLOAT16_KL
