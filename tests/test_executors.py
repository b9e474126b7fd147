"""Both executors, on every instruction set here, against transformers."""

from array import array

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

import oracle
from tiny_models import make_tiny_llama
from treadle import CheckpointError, Engine, Request, Sampling, _cpu
from treadle.backends.batch import Span

EXECUTORS = ["reference", *_cpu.instruction_sets()]
IDS = np.random.default_rng(0).integers(3, 900, size=150).tolist()
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
VARIANTS = {
    "bf16": {},
    "f16, sharded, untied": {"dtype": "float16", "shards": 3, "tie_word_embeddings": False},
    "f32 with biases": {"dtype": "float32", "attention_bias": True, "mlp_bias": True},
    "odd widths": {
        "hidden_size": 70,
        "intermediate_size": 331,
        "num_attention_heads": 7,
        "num_key_value_heads": 1,
    },
    "wide heads": {"head_dim": 96, "num_key_value_heads": 4, "rope_parameters": LLAMA3_ROPE},
}


@pytest.fixture
def open_engine(monkeypatch):
    def open_engine(model, executor, **options):
        if executor == "reference":
            return Engine(model, backend="reference", **options)
        monkeypatch.setenv("TREADLE_ISA", executor)
        engine = Engine(model, **options)
        assert engine.ready.engine.instruction_set == executor
        return engine

    return open_engine


@pytest.fixture(scope="module", params=VARIANTS)
def variant(request, tmp_path_factory):
    model = make_tiny_llama(tmp_path_factory.mktemp("variant"), vocab_size=1003, **VARIANTS[request.param])
    return model, oracle.logits(model, IDS)


@pytest.fixture(scope="module")
def long_text(smol):
    text = "\n\n".join(
        line.get("prompt") or line["messages"][-1]["content"] for line in oracle.prompt_set("chat")
    )
    ids = Engine(smol).encode(text)[:1500]
    assert len(ids) == 1500
    return ids, oracle.logits(smol, ids)


@pytest.mark.parametrize("executor", EXECUTORS)
def test_logits_match_at_every_position(variant, executor, open_engine):
    model, truth = variant
    logits = open_engine(model, executor, step_tokens=37).logits(IDS)
    assert logits.dtype == np.float32
    assert oracle.divergence(truth, logits).max() < 2e-5
    np.testing.assert_allclose(logits, truth, atol=0.02)


@pytest.mark.parametrize("executor", _cpu.instruction_sets())
@pytest.mark.parametrize(
    ("weights", "kv", "limit"),
    [
        ("q8", "f16", 5e-3),
        ("q4", "f16", 0.3),
        ("stored", "q8", 1e-3),
        ("stored", "q6", 0.1),
        ("stored", "q4", 0.3),
    ],
)
def test_narrow_formats_stay_close(variant, executor, weights, kv, limit, open_engine):
    model, truth = variant
    logits = open_engine(model, executor, weights=weights, kv=kv).logits(IDS)
    assert 1e-5 < oracle.divergence(truth, logits).mean() < limit


@pytest.mark.slow
@pytest.mark.parametrize("executor", ["reference", _cpu.instruction_sets()[0]])
def test_a_real_model_is_within_its_budget_over_1500_tokens(smol, long_text, executor, open_engine):
    ids, truth = long_text
    assert oracle.divergence(truth, open_engine(smol, executor).logits(ids)).max() <= 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("executor", _cpu.instruction_sets())
@pytest.mark.parametrize(("weights", "limit"), [("stored", 1e-4), ("q8", 0.0037), ("q4", 0.23)])
def test_a_real_model_in_each_format(smol, long_text, executor, weights, limit, open_engine):
    ids, truth = long_text
    assert oracle.divergence(truth, open_engine(smol, executor, weights=weights).logits(ids)).mean() <= limit


@pytest.mark.parametrize("executor", EXECUTORS[:2])
def test_greedy_tokens_and_logprobs_match(tiny_model, executor, open_engine):
    # The second prompt starts from a whole page of the first and a copied part of the next.
    prompts = [IDS[:100], IDS[:90] + IDS[:20]]
    requests = [
        Request(token_ids=ids, max_new_tokens=12, logprobs=True, sampling=Sampling(temperature=0))
        for ids in prompts
    ]
    results = open_engine(tiny_model, executor).generate(requests)
    assert [result.cached_tokens for result in results] == [0, 90]
    for ids, result in zip(prompts, results, strict=True):
        truth = oracle.logits(tiny_model, ids + result.token_ids)[len(ids) - 1 : -1]
        assert result.token_ids == truth.argmax(1).tolist()
        np.testing.assert_allclose(result.logprobs, truth.max(1) - np.log(np.exp(truth).sum(1)), atol=0.01)


@pytest.mark.parametrize("executor", _cpu.instruction_sets())
@pytest.mark.parametrize("kv", ["f16", "q4"])
def test_unwritten_slots_never_count(tiny_model, executor, kv, open_engine):
    engine = open_engine(tiny_model, executor, kv=kv, cache_tokens=256)
    for count in (1, 31, 33, 63, 65):
        clean = engine.logits(IDS[:count])
        engine._generator.backend._pages[:] = 0xFF  # every scale is now NaN
        np.testing.assert_array_equal(engine.logits(IDS[:count]), clean)


def test_a_saved_page_can_be_put_back(tiny_model):
    backend = Engine(tiny_model, cache_tokens=128)._generator.backend

    def logits(ids, start):
        return backend.logits([Span(array("i", ids), start, len(ids), (), array("i", [1]), 1, None)])

    expected, put_back = logits(IDS[:40], 0), backend.save_page(1)
    logits(IDS[40:80], 0)
    assert not np.array_equal(logits(IDS[:40], 39), expected)
    put_back()
    np.testing.assert_array_equal(logits(IDS[:40], 39), expected)


def poison(model, name, index):
    tensors = load_file(model / "model.safetensors")
    tensors[name][index] = float("nan")
    save_file(tensors, model / "model.safetensors")


@pytest.mark.parametrize("weights", ["stored", "q8", "q4"])
def test_weights_that_are_not_finite_are_refused_by_name(model_copy, weights):
    poison(model_copy, "model.layers.1.mlp.down_proj.weight", (5, 7))
    with pytest.raises(
        CheckpointError, match=r"layers\.1\.mlp\.down_proj\.weight has values that are not finite"
    ):
        Engine(model_copy, weights=weights)


@pytest.mark.parametrize("executor", EXECUTORS)
def test_a_nan_fails_its_own_job_only(tmp_path, executor, open_engine):
    model = make_tiny_llama(tmp_path, vocab_size=1003, tie_word_embeddings=False)
    poison(model, "model.embed_tokens.weight", (950, 3))
    requests = [Request(token_ids=ids, max_new_tokens=3) for ids in ([5, 950, 6], [5, 7, 6])]
    bad, good = open_engine(model, executor).generate(requests)
    assert (bad.finish_reason, bad.error) == ("error", "the model's logits are not finite")
    assert good.finish_reason == "length"
