"""Whole models through the Engine: generation, graphs, fast prefill, and the checks at the start."""

import gc
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from msgspec.structs import replace

import oracle
from treadle import CheckpointError, Engine, Request, Sampling, TreadleError
from treadle.events import Stepped
from treadle.selfcheck import check_kernels, mean_divergence

from .random_models import logits_in_steps, open_backend, random_tokens, span_of, write_model

pytestmark = pytest.mark.usefixtures("gpu")

TOKENS = random_tokens(150)


def request(tokens, new_tokens=6, seed=0, **sampling):
    return Request(
        token_ids=tokens,
        max_new_tokens=new_tokens,
        ignore_eos=True,
        logprobs=True,
        seed=seed,
        sampling=Sampling(**sampling),
    )


def answers(results):
    assert [result.error for result in results] == [None] * len(results)
    return [(result.token_ids, result.logprobs) for result in results]


@pytest.fixture(scope="module")
def padded_model(tmp_path_factory):
    """Its last rows of logits belong to no token."""
    return write_model(tmp_path_factory.mktemp("padded"), vocab_size=260, words=203)


def test_jobs_follow_the_reference_and_replay_exactly(padded_model):
    # The second copies part of the first's page, and the last needs whole rows of logits.
    requests = [
        request(TOKENS[:100], temperature=0),
        request(TOKENS[:90] + TOKENS[:9], temperature=0.8, top_k=20),
        request(TOKENS[140:] * 3, temperature=0),
        request(TOKENS[120:125], temperature=5, top_k=0, top_p=1),
    ]
    with Engine(padded_model, max_batch=4, step_tokens=70) as engine:
        assert engine.ready.engine.backend == "cuda" and engine.ready.engine.replayable
        together = engine.generate(requests)
        assert together[1].cached_tokens == 90
    reference = open_backend(padded_model, backend="reference")
    for asked, result in zip(requests, together, strict=True):
        truth = logits_in_steps(reference, [*asked.token_ids, *result.token_ids])[-7:-1, :203]
        logprobs = torch.from_numpy(truth).log_softmax(1)[range(6), result.token_ids]
        np.testing.assert_allclose(result.logprobs, logprobs, atol=0.1)
        if asked.sampling.temperature == 0:
            assert (truth.max(1) - truth[range(6), result.token_ids]).max() < 0.1
    with Engine(padded_model, max_batch=1, draft="off", cache_tokens=128) as engine:
        assert answers(engine.generate(requests[::-1])) == answers(together)[::-1]


@pytest.mark.slow
def test_beams_guidance_and_a_draft_model_replay_exactly(small_model, tmp_path):
    controls = [
        {"num_beams": 3},
        {"negative_prompt": "w7", "guidance_scale": 1.5},
        {"top_logprobs": 100, "prompt_logprobs": True},
    ]
    requests = [replace(request(TOKENS[:20], temperature=0), **each) for each in controls]
    with Engine(small_model, max_batch=4, draft=str(write_model(tmp_path, num_hidden_layers=1))) as engine:
        together = answers(engine.generate(requests))
    with Engine(small_model, max_batch=4, draft="off") as engine:
        assert [answers(engine.generate([each]))[0] for each in requests] == together


def test_closing_gives_the_memory_back(small_model):
    from treadle.backends.cuda import card

    gc.collect()
    before = sum(each.held_bytes() for each in card.cards())
    with Engine(small_model, max_batch=1):
        assert sum(each.held_bytes() for each in card.cards()) > before
    assert sum(each.held_bytes() for each in card.cards()) == before


def test_a_step_replays_its_buckets_graph_with_six_launches_a_layer(small_model, emulate):
    state, backend = emulate(8 * 10**9), open_backend(small_model)
    logits_in_steps(backend, TOKENS[:20], 1, 4, 12, 13)
    assert (state.captures, state.replays) == (1, 5)
    assert state.kernels == 5 * (2 * 6 + 6)  # the angles, the embedding, two kept buffers, the head, the best


def test_steps_outgrow_the_first_buffers(small_model):
    tokens = TOKENS[:40]
    whole = logits_in_steps(open_backend(small_model), tokens)
    np.testing.assert_array_equal(logits_in_steps(open_backend(small_model, step_tokens=1), tokens, 2), whole)


@pytest.mark.parametrize("options", [{}, {"backend": "reference"}])
def test_a_saved_page_comes_back(small_model, options):
    backend = open_backend(small_model, **options)
    expected = logits_in_steps(backend, TOKENS[:8], 7)[7:]
    restore = backend.save_page(0)
    backend.logits([span_of(TOKENS[8:16])])
    restore()
    np.testing.assert_array_equal(backend.logits([span_of(TOKENS[:8], 7)]), expected)


def test_the_header_gets_memory_and_load(small_model):
    with Engine(small_model, max_batch=1) as engine:
        engine.submit(request([5, 6], new_tokens=1))
        [[gpu]] = [event.gpus for event in engine.step() if type(event) is Stepped]
    assert gpu.name and 0 < gpu.used_bytes < gpu.total_bytes and 0 < gpu.load <= 1


def flash_attn_varlen_func(q, k, v, cu_seqlens_q, cu_seqlens_k, max_q, max_k, *, softmax_scale, causal):
    """The function's documented meaning, for one sequence."""
    assert (cu_seqlens_q.tolist(), cu_seqlens_k.tolist()) == ([0, len(q)], [0, len(k)])
    assert (max_q, max_k, cu_seqlens_q.dtype, causal) == (len(q), len(k), torch.int32, True)
    k, v = (part.float().repeat_interleave(q.shape[1] // k.shape[1], 1) for part in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q.float(), k) * softmax_scale
    seen = torch.ones(len(q), len(k), dtype=torch.bool, device=q.device).tril(len(k) - len(q))
    return torch.einsum("hqk,khd->qhd", scores.where(seen, -torch.inf).softmax(-1), v).to(q.dtype)


@pytest.mark.parametrize(
    ("weights", "kv", "library"),
    [("stored", "f16", "torch"), ("q4", "q6", "flash_attn"), ("q8", "q8", "torch")],
)
def test_fast_prefill_is_close_to_exact_beside_short_spans(tmp_path, monkeypatch, weights, kv, library):
    from treadle.backends.cuda import fast_prefill

    stand_in = SimpleNamespace(flash_attn_varlen_func=flash_attn_varlen_func) if library != "torch" else None
    monkeypatch.setitem(sys.modules, "flash_attn", stand_in)
    monkeypatch.setattr(fast_prefill, "_flash_attn", fast_prefill._flash_attn.__wrapped__)
    model, results = write_model(tmp_path, hidden_size=80, attention_bias=True), []
    for prefill in ("exact", "fast"):
        backend = open_backend(model, weights=weights, kv=kv, prefill=prefill)
        backend.logits([span_of(TOKENS, 0, 10, outputs=0)])
        results.append(backend.logits([span_of(TOKENS[:7], first_page=3), span_of(TOKENS, 10, outputs=50)]))
    # A last bit can tip a code of four bits.
    assert 0 < mean_divergence(*results) < (2e-3 if kv != "q6" else 2e-2)


@pytest.mark.slow
def test_fast_prefill_is_marked_as_not_replayable(small_model):
    with Engine(small_model, prefill="fast", max_batch=1) as engine:
        [result] = engine.generate([request(TOKENS, new_tokens=2)])
    assert result.new_tokens == 2 and not result.engine.replayable


def test_a_second_start_reads_packed_weights_back(small_model, tmp_path, monkeypatch):
    from treadle.backends import weight_cache
    from treadle.backends.cuda import holdings

    monkeypatch.setenv("TREADLE_CACHE", str(tmp_path))
    monkeypatch.setattr(weight_cache, "FOLDER_LIMIT_BYTES", 1)  # a larger model is still kept whole
    backend, load, loaded = open_backend(small_model, weights="q4"), holdings.load_matrix, []
    first = logits_in_steps(backend, TOKENS[:9])
    [damaged, *_] = weight_cache.cache_folder().iterdir()
    open_backend(small_model, weights="q8")  # as a draft model would be
    damaged.write_bytes(damaged.read_bytes()[::-1])
    monkeypatch.setattr(holdings, "load_matrix", lambda op, *others: loaded.append(op) or load(op, *others))
    np.testing.assert_array_equal(logits_in_steps(open_backend(small_model, weights="q4"), TOKENS[:9]), first)
    assert len(loaded) == 1


def test_warm_up_stops_kernels_that_disagree(small_model, monkeypatch):
    from treadle.backends.cuda import holdings

    load = holdings.load_matrix

    def load_askew(op, shape, tensors, matrix, *others):
        load(op, shape, tensors, matrix, *others)
        matrix.copy_(matrix.roll(2, 1))

    monkeypatch.setattr(holdings, "load_matrix", load_askew)
    with pytest.raises(TreadleError, match="disagree with the reference executor"):
        Engine(small_model)


@pytest.mark.parametrize("weights", ["stored", "q4"])
def test_weights_that_are_not_finite_are_refused_by_name(tmp_path, weights):
    from safetensors.torch import load_file, save_file

    path = write_model(tmp_path) / "model.safetensors"
    tensors = load_file(path)
    tensors["model.layers.1.mlp.down_proj.weight"][5, 7] = float("inf")
    save_file(tensors, path)
    with pytest.raises(CheckpointError, match=r"1\.mlp\.down_proj\.weight has values that are not finite"):
        Engine(tmp_path, weights=weights)


@pytest.mark.slow
def test_stored_weights_are_closer_to_float32_than_transformers_in_bfloat16(tmp_path):
    model = write_model(tmp_path, hidden_size=128, intermediate_size=256, num_hidden_layers=4)
    truth = oracle.logits(model, TOKENS)
    with torch.no_grad():
        narrow = oracle.AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16)
        theirs = narrow(torch.tensor([TOKENS])).logits[0].float().numpy()
    with Engine(model, max_batch=1) as engine:
        assert mean_divergence(truth, engine.logits(TOKENS)) < mean_divergence(truth, theirs)


@pytest.mark.slow
def test_doctor_checks_the_gpu_in_every_format():
    from treadle.backends.cuda import card

    checks = [check for check in check_kernels() if check.instruction_set == card.cards()[0].instruction_set]
    assert [check.passed for check in checks] == [True] * 4
