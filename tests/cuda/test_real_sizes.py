"""What the emulation cannot show: real sizes, races, and the libraries. There, they run on a narrow model."""

import numpy as np
import pytest

from formats.packers import gptq, write_quantised
from tiny_families import make_family
from treadle.selfcheck import mean_divergence

from .conftest import ON_GPU
from .random_models import logits_in_steps, open_backend, random_tokens, span_of, write_model
from .test_kernels import BFLOAT16_KL

pytestmark = [pytest.mark.usefixtures("gpu"), pytest.mark.slow]

TOKENS = random_tokens(1100 if ON_GPU else 300)
SINGLY = range(len(TOKENS) - (150 if ON_GPU else 3), len(TOKENS))
WIDE = {
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "vocab_size": 8000,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "max_position_embeddings": 2048,
}


@pytest.fixture(scope="module", params=[64, 128, 256] if ON_GPU else [32])
def model(tmp_path_factory, request):
    """Each width of head has kernels of its own, and the compiler may get any of them wrong."""
    return write_model(tmp_path_factory.mktemp("wide"), head_dim=request.param, **WIDE if ON_GPU else {})


@pytest.fixture(scope="module")
def truth(model):
    reference = open_backend(model, pages=18, backend="reference", device="cuda" if ON_GPU else "cpu")
    return logits_in_steps(reference, TOKENS)


@pytest.mark.parametrize("weights", ["stored", "q8", "q4"])
def test_logits_match_the_reference_and_replay(model, truth, weights):
    backend = open_backend(model, pages=18, weights=weights, step_tokens=2048)
    whole = logits_in_steps(backend, TOKENS)
    on_cpu = logits_in_steps(open_backend(model, pages=18, device="cpu", weights=weights), TOKENS)
    assert mean_divergence(truth, whole) < 1.4 * mean_divergence(truth, on_cpu) + BFLOAT16_KL
    np.testing.assert_array_equal(logits_in_steps(backend, TOKENS, 100, 130, 180, 270, 290, *SINGLY), whole)


def assert_overlap_changes_nothing(model, monkeypatch):
    overlapping = open_backend(model, pages=18)
    monkeypatch.setenv("TREADLE_CUDA_OVERLAP", "0")
    expected = logits_in_steps(open_backend(model, pages=18), TOKENS, 200, 230, *SINGLY)
    for _ in range(10 if ON_GPU else 1):
        np.testing.assert_array_equal(logits_in_steps(overlapping, TOKENS, 200, 230, *SINGLY), expected)


def test_kernels_that_overlap_give_the_bits_of_those_that_do_not(model, monkeypatch):
    assert_overlap_changes_nothing(model, monkeypatch)


@pytest.mark.parametrize("reordered", [False, True])
def test_experts_that_overlap_give_the_bits_of_those_that_do_not(tmp_path, monkeypatch, reordered):
    sizes = (
        {"hidden_size": 1024, "moe_intermediate_size": 512}
        if ON_GPU
        else {"hidden_size": 64, "moe_intermediate_size": 32}
    )
    sizes |= {"num_attention_heads": 4, "head_dim": 32, "num_experts": 16, "max_position_embeddings": 2048}
    model = make_family(tmp_path / "source", "qwen3_moe", **sizes)
    if reordered:
        model, _ = write_quantised(model, tmp_path, gptq(act_order=True))
    assert_overlap_changes_nothing(model, monkeypatch)


def test_fast_prefill_matches_the_reference(model, truth):
    backend = open_backend(model, pages=18, prefill="fast", step_tokens=2048)
    assert mean_divergence(truth, logits_in_steps(backend, TOKENS, 150)) < 3 * BFLOAT16_KL


@pytest.mark.skipif(not ON_GPU, reason="test_placement.py does this on the emulation")
def test_two_gpus_give_the_bits_of_one(model):
    from treadle.backends.cuda import card

    cards = card.cards()
    if len(cards) < 2 or cards[0].name != cards[1].name:
        pytest.skip("needs two GPUs of one kind")
    room = cards[0].held_bytes() / 1e9 + 0.9  # a layer's cache is 0.52 GB
    split, one = open_backend(model, pages=4000, gpu_split=(room, 9)), open_backend(model)
    assert len(split.gpus()) == 2
    np.testing.assert_array_equal(*(each.logits([span_of(TOKENS[:200])]) for each in (split, one)))
