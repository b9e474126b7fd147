"""Every family, on every executor, against transformers."""

import os
from functools import cache

import numpy as np
import pytest

import oracle
from cuda.random_models import logits_in_steps, open_backend, random_tokens, span_of
from tiny_adapters import make_adapter, peft_logits
from tiny_families import FAMILIES, make_family
from treadle import Engine, Request, Sampling, _cpu
from treadle.checkpoint import Checkpoint
from treadle.checkpoint.adapter import Adapter
from treadle.models import FAMILIES as SUPPORTED
from treadle.models import build_program

IDS = random_tokens(150)
CUTS = (75, 137, 138, 141)  # long spans, a single row and a short span, across pages
MIXTURES = ["granitemoe", "mixtral", "qwen3_moe", "qwen3_moe, part dense"]  # that have a choice to make
# The emulation is slow, so the quick tests keep to families that have every option of the ops between them.
EVERY_OPTION = ["gemma2", "mixtral", "mpt", "opt, norms after", "stablelm, parallel"]


def on_cuda(families, quick=()):
    return [pytest.param(each, "cuda", marks=() if each in quick else pytest.mark.slow) for each in families]


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A family's folder, and transformers' logits for IDS."""

    @cache
    def made(family):
        folder = make_family(tmp_path_factory.mktemp("family"), family)
        return folder, oracle.logits(folder, IDS)

    return made


@pytest.fixture
def open_executor(monkeypatch):
    def open_executor(folder, executor, **options):
        if executor == "reference":
            return open_backend(folder, backend="reference", **options)
        if executor != "cuda":
            monkeypatch.setenv("TREADLE_ISA", executor)
            return open_backend(folder, device="cpu", **options)
        if os.environ.get("TREADLE_TEST_GPU") != "1":
            from cuda import emulated

            emulated.install(monkeypatch, 8 * 10**9)
        return open_backend(folder, **options)

    return open_executor


def assert_close(logits, truth, executor, *, routed=False):
    """Each position's error, as a share of the logits' spread. The GPU's operands are bfloat16."""
    errors = (logits - truth).std(axis=1) / truth.std()
    limit = {"reference": 1e-4, "cuda": 0.05}.get(executor, 0.004)
    if routed and executor == "cuda":  # where two experts score within rounding, either may be chosen
        errors = np.sort(errors)[: len(errors) * 9 // 10]
    assert errors.max() < limit


def test_every_family_is_tested():
    assert {family.split(",")[0] for family in FAMILIES} | {"baichuan"} == set(SUPPORTED)


@pytest.mark.parametrize(
    ("family", "executor"),
    [(family, executor) for family in FAMILIES for executor in ("reference", *_cpu.instruction_sets())]
    + on_cuda(FAMILIES, EVERY_OPTION),
)
def test_logits_match_at_every_position(family, executor, made, open_executor):
    folder, truth = made(family)
    logits = logits_in_steps(open_executor(folder, executor), IDS, *CUTS)
    assert_close(logits, truth, executor, routed=family in MIXTURES)


@pytest.mark.parametrize(("weights", "kv"), [("stored", "f16"), ("q8", "q8"), ("q4", "q6"), ("q4", "q4")])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_row_depends_on_nothing_beside_it(family, weights, kv, made):
    with Engine(made(family)[0], device="cpu", weights=weights, kv=kv, threads=2, cache_tokens=512) as engine:
        backend = engine._generator.backend
        whole = logits_in_steps(backend, IDS)
        backend._pages[:] = 0xFF  # every scale is now NaN
        np.testing.assert_array_equal(logits_in_steps(backend, IDS, 3, 70, *range(128, 135), 149), whole)
        together = backend.logits([span_of(IDS[::-1], first_page=3, outputs=2), span_of(IDS, 140, outputs=7)])
        np.testing.assert_array_equal(together[2:], whole[-7:])


@pytest.mark.parametrize(
    ("family", "executor"), on_cuda(["gemma2", "bloom", "mistral", "qwen3_moe", "mixtral"])
)
def test_a_row_depends_on_nothing_beside_it_on_the_gpu(family, executor, made, open_executor):
    backend, ids = open_executor(made(family)[0], executor, weights="q4", kv="q8"), random_tokens(200)
    np.testing.assert_array_equal(
        logits_in_steps(backend, ids, 130, 131, 135, 137, 145, 160, 192, 193), logits_in_steps(backend, ids)
    )


@pytest.mark.parametrize(
    ("family", "executor"), [("mistral", _cpu.instruction_sets()[0]), *on_cuda(["mistral"])]
)
def test_pages_outside_the_window_are_not_read(family, executor, made, open_executor):
    backend, span = open_executor(made(family)[0], executor), span_of(IDS, 149)
    expected = logits_in_steps(backend, IDS)[-1:]
    cache = backend.pipeline.caches[0] if executor == "cuda" else backend._pages
    cache[list(span.pages[:2])] = 0xFF
    np.testing.assert_array_equal(backend.logits([span]), expected)


@pytest.mark.parametrize(
    ("weights", "kv", "limit"),
    [
        ("q8", "f16", 0.01),
        ("q4", "f16", 0.3),
        ("stored", "q8", 0.003),
        ("stored", "q6", 0.1),
        ("stored", "q4", 0.3),
    ],
)
def test_narrow_formats_stay_close_in_every_family(weights, kv, limit, made):
    for family in FAMILIES:
        folder, truth = made(family)
        logits = logits_in_steps(open_backend(folder, device="cpu", weights=weights, kv=kv), IDS)
        # Rounding sends a few rows to another expert, and a random expert's result is unrelated.
        average = np.median if family in MIXTURES else np.mean
        assert 1e-7 < average(oracle.divergence(truth, logits)) < limit, family


@pytest.mark.parametrize(
    ("family", "executor"),
    [
        (each, _cpu.instruction_sets()[0])
        for each in ("gpt2", "gptj", "glm4", "gemma2", "falcon, grouped", "mpt")
    ]
    + [("gpt2", "reference"), ("glm4", "reference"), *on_cuda(["gpt2", "glm4"])],
)
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_adapters_match_peft_through_views(family, executor, made, open_executor, tmp_path):
    folder, plain = made(family)
    truth = peft_logits(folder, make_adapter(tmp_path, folder), IDS)
    assert (truth - plain).std() > 0.3 * plain.std()
    checkpoint = Checkpoint.open(str(folder))
    build_program(checkpoint, tensors := checkpoint.tensors())
    backend = open_executor(folder, executor)
    adapter = backend.bind(Adapter.open(tmp_path, tensors))
    assert_close(logits_in_steps(backend, IDS, *CUTS, adapter=adapter), truth, executor)


@pytest.mark.parametrize(
    ("family", "executor"), on_cuda(["gemma2", "gpt_neox", "opt, norms after", "mixtral, every expert"])
)
def test_the_gpu_warms_up_and_prefills_fast(family, executor, made, open_executor):
    folder, truth = made(family)
    open_executor(folder, executor)
    with Engine(folder, device="cuda", prefill="fast", cache_tokens=256) as engine:
        assert_close(engine.logits(IDS), truth, executor)


@pytest.mark.parametrize("family", ["mistral", "gemma3_text"])
def test_a_shared_prefix_is_reused_past_the_window(family, made):
    folder, _ = made(family)
    prompts, greedy = [IDS[:100], IDS[:70] + IDS[:30]], Sampling(temperature=0)
    requests = [Request(token_ids=ids, max_new_tokens=8, ignore_eos=True, sampling=greedy) for ids in prompts]
    _, warm = Engine(folder).generate(requests)
    truth = oracle.logits(folder, prompts[1] + warm.token_ids)[99:-1]
    assert (warm.cached_tokens, warm.token_ids) == (70, truth.argmax(1).tolist())


@pytest.mark.slow
def test_real_gpt2_matches_over_its_whole_context():
    model = "openai-community/gpt2"
    text = "\n\n".join(
        line.get("prompt") or line["messages"][-1]["content"] for line in oracle.prompt_set("chat")
    )
    ids = Engine(model).encode(text)[:1023]
    truth = oracle.logits(model, ids)
    assert len(ids) == 1023
    for options in ({"backend": "reference"}, {"device": "cpu"}):
        assert oracle.divergence(truth, Engine(model, **options).logits(ids)).max() < 1e-4
    for weights, limit in (("q8", 0.002), ("q4", 0.1)):
        logits = Engine(model, weights=weights).logits(ids[:255])
        assert oracle.divergence(truth[:255], logits).mean() < limit


@pytest.mark.slow
def test_real_pythia_matches_despite_its_key_biases():
    model, text = (
        "EleutherAI/pythia-70m",
        " ".join(each.get("prompt", "") for each in oracle.prompt_set("chat")),
    )
    engine = Engine(model, device="cpu")
    ids = engine.encode(text)[:200]
    truth = oracle.logits(model, ids)
    assert len(ids) == 200 and oracle.divergence(truth, engine.logits(ids)).mean() < 1e-4
    assert oracle.divergence(truth, Engine(model, weights="q8").logits(ids)).mean() < 0.05
