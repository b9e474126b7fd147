"""The kernels against the reference executor, and against themselves in other batches."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import oracle
from tiny_families import make_family
from treadle import _cpu
from treadle.checkpoint.adapter import Adapter, LowRank
from treadle.selfcheck import mean_divergence

from .random_models import logits_in_steps, open_backend, random_tokens, span_of, write_model

pytestmark = pytest.mark.usefixtures("gpu")

TOKENS = random_tokens(150)
SHAPES = {
    "plain": {},
    "odd widths": {
        "hidden_size": 70,
        "intermediate_size": 331,
        "num_attention_heads": 7,
        "dtype": torch.float16,
    },
    "biases, heads of 96": {
        "head_dim": 96,
        "num_key_value_heads": 2,
        "attention_bias": True,
        "mlp_bias": True,
        "tie_word_embeddings": False,
        "dtype": torch.float32,
    },
    "heads of 256, uneven splits": {"head_dim": 256, "num_attention_heads": 1, "intermediate_size": 1200},
}
FORMATS = [("stored", "f16"), ("q8", "q8"), ("stored", "q6"), ("q4", "q4")]
BFLOAT16_KL = 5e-4


def slow_unless(quick, *values):
    return pytest.param(*values, marks=() if quick else pytest.mark.slow)


@pytest.mark.parametrize(
    ("shape", "weights", "kv"),
    [
        slow_unless(row == column, shape, *formats)
        for row, shape in enumerate(SHAPES)
        for column, formats in zip((0, 1, 2, -1), FORMATS, strict=True)
    ],
)
def test_logits_match_the_reference_and_do_not_depend_on_the_chunks(tmp_path, shape, weights, kv):
    model = write_model(tmp_path, **SHAPES[shape])
    truth = logits_in_steps(open_backend(model, backend="reference"), TOKENS)
    backend = open_backend(model, weights=weights, kv=kv)
    backend.pipeline.caches[0].fill_(0xFF)  # NaN in every slot
    whole = logits_in_steps(backend, TOKENS)
    on_cpu = logits_in_steps(open_backend(model, device="cpu", weights=weights, kv=kv), TOKENS)
    assert 0 < mean_divergence(truth, whole) < 1.4 * mean_divergence(truth, on_cpu) + BFLOAT16_KL
    backend.pipeline.caches[0].fill_(0xFF)
    # Each size of tile, with single rows on both sides of a page's end and of a split's.
    np.testing.assert_array_equal(logits_in_steps(backend, TOKENS, 1, 63, 64, 65, 127, 128, 129, 134), whole)


@pytest.mark.parametrize("weights", ["stored", slow_unless(False, "q8"), "q4"])
def test_blocks_of_every_kind_give_the_same_bits(tmp_path, emulate, weights):
    """The last product has splits, which one block takes, or a cluster, or blocks that count themselves."""
    model, results = write_model(tmp_path, intermediate_size=1100, num_hidden_layers=1), []
    for architecture, multiprocessors in [(90, 1), (90, 132), (80, 132)]:
        state = emulate(8 * 10**9)
        state.architecture, state.multiprocessors = architecture, multiprocessors
        backend = open_backend(model, weights=weights)
        results += [logits_in_steps(backend, TOKENS[:120], 66, 100, 117)]
    assert (
        0
        < mean_divergence(logits_in_steps(open_backend(model, backend="reference"), TOKENS[:120]), results[0])
        < 0.2
    )
    for other in results[1:]:
        np.testing.assert_array_equal(other, results[0])


@pytest.mark.parametrize("kv", ["f16", "q4"])
def test_a_row_does_not_depend_on_its_neighbours(small_model, kv):
    backend = open_backend(small_model, pages=12, kv=kv)
    sequences = [random_tokens(count, seed=count) for count in (260, 70, 131, 5)]
    places = list(zip(sequences, (258, 3, 130, 0), (0, 5, 7, 10), (2, 0, 1, 3), strict=True))
    alone = [
        backend.logits([span_of(tokens, first_page=page, outputs=outputs)])
        for tokens, _, page, outputs in places
    ]
    spans = [
        span_of(tokens, start, first_page=page, outputs=outputs) for tokens, start, page, outputs in places
    ]
    np.testing.assert_array_equal(backend.logits(spans), np.concatenate(alone))


@pytest.mark.slow
def test_attention_with_no_room_to_split_gives_the_same_bits(small_model, monkeypatch):
    tokens = random_tokens(300)  # a shorter history is not divided
    split = logits_in_steps(open_backend(small_model), tokens, 290)
    monkeypatch.setattr("treadle.backends.cuda.stage.RECORDS", 8)
    np.testing.assert_array_equal(logits_in_steps(open_backend(small_model), tokens, 290), split)


@pytest.mark.slow
@pytest.mark.parametrize("kv", ["f16", "q4"])
def test_a_long_history_gives_the_same_bits_however_it_is_divided(tmp_path, emulate, monkeypatch, kv):
    """With 16 queries, the last block merges the records in more than one trip."""
    model, tokens = (
        write_model(tmp_path, num_hidden_layers=1, max_position_embeddings=2048),
        random_tokens(1100),
    )

    def logits(multiprocessors):
        emulate(8 * 10**9).multiprocessors = multiprocessors
        return logits_in_steps(open_backend(model, pages=18, kv=kv), tokens, 1090, 1099, outputs=1)

    divided = logits(132)
    whole = open_backend(model, pages=18, kv=kv).logits([span_of(tokens, outputs=1)])
    np.testing.assert_array_equal(divided[-1:], whole)
    np.testing.assert_array_equal(logits(1), divided)
    monkeypatch.setattr("treadle.backends.cuda.stage.RECORDS", 8)
    np.testing.assert_array_equal(logits(132), divided)


@pytest.mark.slow
def test_many_experts_are_chosen_alike_in_steps_of_any_size(tmp_path):
    model = make_family(tmp_path, "qwen3_moe", num_experts=70, num_experts_per_tok=11, num_hidden_layers=1)
    backend, tokens = open_backend(model), TOKENS[:60]
    whole = logits_in_steps(backend, tokens)
    assert mean_divergence(oracle.logits(model, tokens), whole) < 2 * BFLOAT16_KL
    np.testing.assert_array_equal(logits_in_steps(backend, tokens, 30, 41, 49, 50, 52, 55), whole)


def test_a_few_large_activations_do_not_spoil_four_bits(tmp_path, monkeypatch):
    from treadle.backends.cuda import balancing

    path = write_model(tmp_path, num_hidden_layers=1) / "model.safetensors"
    tensors = load_file(path)
    tensors["model.layers.0.mlp.up_proj.weight"][::16] *= 16
    tensors["model.layers.0.mlp.down_proj.weight"][:, ::16] /= 16
    save_file(tensors, path)
    truth = logits_in_steps(open_backend(tmp_path, backend="reference"), TOKENS[:32])

    def divergence():
        return mean_divergence(truth, logits_in_steps(open_backend(tmp_path, weights="q4"), TOKENS[:32]))

    balanced = divergence()
    monkeypatch.setattr(balancing, "gated_feeders", lambda _: {})
    monkeypatch.setenv("TREADLE_CACHE", str(tmp_path))
    assert balanced < divergence() / 2


def test_packed_weights_are_the_quantisers_own(tmp_path):
    """Fast prefill unpacks them with the code that the products use."""
    from treadle.backends.packing import Format, quantise

    model = write_model(tmp_path, hidden_size=100, head_dim=100)
    stored = load_file(model / "model.safetensors")["model.layers.0.self_attn.o_proj.weight"].float().numpy()
    for bits in (8, 4):
        backend = open_backend(model, weights=f"q{bits}")
        backend.logits([span_of([5])])
        [stage] = backend.pipeline.stages
        index = next(i for i, each in enumerate(stage.launches) if "o_proj" in str(getattr(each, "op", "")))
        unpacked = stage.card.empty((128, 256), torch.bfloat16)
        stage.runner.unpack(index, unpacked)
        processor = _cpu.Processor(_cpu.instruction_sets()[0], 1)
        made = quantise(processor, stored, Format(bits=bits, group=64, has_offsets=bits == 4))
        offsets = made.offsets.repeat(64, 1) if bits == 4 else 0
        expected = made.scales.repeat(64, 1) * (made.codes - 2.0 ** (bits - 1) - offsets)
        np.testing.assert_allclose(unpacked.float().cpu()[:100], expected[:100], rtol=2**-7, atol=1e-3)
        assert not unpacked[100:].any()  # the padding


def interleaved(logits):
    """All the best go to the threads of a few teams, so the first floor lets too many through."""
    return logits + 100 * (np.arange(len(logits)) % 1024 < 300)


@pytest.mark.parametrize(
    ("count", "change"),
    [
        (5003, np.copy),
        (5003, np.round),
        (3000, np.zeros_like),
        (9000, interleaved),
        (40, np.copy),
        (300, np.sort),
    ],
)
def test_candidates_are_the_best_in_order_with_ties_to_the_lower_token(count, change):
    logits = change(np.random.default_rng(0).normal(0, 3, count)).astype(np.float32)
    tokens, best, log_total = select(logits)
    expected = np.argsort(-logits, kind="stable")[:64]
    assert tokens.tolist() == [*expected, *[-1] * (64 - len(expected))]
    np.testing.assert_array_equal(best[: len(expected)], logits[expected])
    assert log_total == pytest.approx(np.logaddexp.reduce(logits.astype(np.float64)), abs=1e-4)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_logit_that_is_not_finite_shows_in_the_log_total(bad):
    logits = np.zeros(2000, np.float32)
    logits[1234] = bad
    assert not np.isfinite(select(logits)[2])


def select(logits):
    from treadle import _cuda
    from treadle.backends.cuda import card

    gpu, count = card.cards()[0], len(logits)
    shape = _cuda.CacheShape(1, 1, 64, 16, 16)
    runner = _cuda.Runner(
        0, shape, rows=1, pages=1, vocabulary=count + 4, records=0, sums=None, arrivals=None, overlaps=True
    )
    runner.add_select(gpu.upload(torch.tensor([[*logits, 1e9, 1e9, 1e9, 1e9]])))  # padding is no candidate
    runner.begin([span_of([0])], count, [], gpu.stream(), None)
    runner.replay()
    runner.end()
    return [part[0] for part in runner.wait()]


def random_adapter(model, rank, *modules):
    random, updates = np.random.default_rng(rank), {}
    for name, tensor in load_file(model / "model.safetensors").items():
        if any(module in name for module in modules):
            outputs, inputs = tensor.shape
            down, up = (
                random.normal(0, inputs**-0.5, (rank, inputs)),
                random.normal(0, rank**-0.5, (outputs, rank)),
            )
            updates[name] = LowRank(down.astype(np.float32), up.astype(np.float32) / 2)
    return Adapter(str(rank), updates)


@pytest.mark.parametrize(("weights", "limit"), [("stored", BFLOAT16_KL), slow_unless(False, "q8", 4e-3)])
def test_each_span_has_its_own_adapter(tmp_path, weights, limit):
    model = write_model(tmp_path, tie_word_embeddings=False)
    adapters = [
        random_adapter(model, 3, "q_proj", "v_proj", "up_proj"),
        None,
        random_adapter(model, 22, "_proj", "lm_head"),
    ]

    def spans(backend):
        bound = [adapter and backend.bind(adapter) for adapter in adapters]
        return [span_of(TOKENS[:24], first_page=i, outputs=9, adapter=each) for i, each in enumerate(bound)]

    reference, backend = (
        open_backend(model, backend="reference"),
        open_backend(model, weights=weights, kv="f16"),
    )
    plain = backend.logits([span_of(TOKENS[:24], outputs=9)])
    truth, together = reference.logits(spans(reference)), backend.logits(spans(backend))
    assert min(mean_divergence(truth[9:18], truth[rows]) for rows in (slice(9), slice(18, 27))) > 0.1
    assert mean_divergence(truth, together) < limit
    np.testing.assert_array_equal(
        np.concatenate([backend.logits([span]) for span in spans(backend)]), together
    )
    np.testing.assert_array_equal(together[9:18], plain)


@pytest.mark.parametrize("kv", ["f16", "q8"])
def test_a_nan_stays_in_its_own_sequence(tmp_path, kv):
    model = write_model(tmp_path, tie_word_embeddings=False)
    tensors = load_file(model / "model.safetensors")
    tensors["model.embed_tokens.weight"][201, 3] = float("nan")
    save_file(tensors, model / "model.safetensors")
    spans = [span_of([5, 201, 6], outputs=1), span_of([5, 7, 6], first_page=1, outputs=1)]
    bad, good = open_backend(model, kv=kv).logits(spans)
    assert np.isnan(bad).all() and np.isfinite(good).all()


@pytest.mark.parametrize(
    ("span", "message"),
    [
        (span_of([203]), "outside the vocabulary"),
        (span_of([5], first_page=8), "outside the cache"),
        (span_of([5], outputs=2), "too many outputs"),
        (span_of([5], 0, 2), "outside its tokens"),
    ],
)
def test_a_bad_span_is_refused_before_any_kernel_sees_it(small_model, span, message):
    backend = open_backend(small_model)
    with pytest.raises(ValueError, match=message):
        backend.logits([span])
    assert np.isfinite(backend.logits([span_of([5])])).all()
