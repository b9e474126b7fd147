"""LoRA adapters on the executors, against peft."""

import shutil
from array import array

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import oracle
from tiny_adapters import make_adapter, peft_logits
from tiny_models import edit_json, make_tiny_llama
from treadle import CheckpointError, _cpu
from treadle.backends.batch import Span
from treadle.backends.cpu import CpuBackend
from treadle.backends.reference import ReferenceBackend
from treadle.checkpoint import Checkpoint
from treadle.checkpoint.adapter import CONFIG, WEIGHTS, Adapter
from treadle.models import build_program

pytestmark = pytest.mark.filterwarnings("ignore:.*(alpha_pattern|embedding)")

EXECUTORS = ["reference", *_cpu.instruction_sets()]
TOKENS = 60
IDS = np.random.default_rng(0).integers(3, 900, size=TOKENS).tolist()
# No width is a multiple of a vector's, so panels straddle the stacked matrices.
ODD = {"hidden_size": 70, "intermediate_size": 331, "num_attention_heads": 7, "num_key_value_heads": 1}
ADAPTERS = {
    "all": {},
    "rsLoRA": {"r": 16, "use_rslora": True, "lora_alpha": 4, "target_modules": ["q_proj", "v_proj"]},
    "patterns": {
        "r": 3,
        "rank_pattern": {"up_proj": 9, r"layers\.1\..*k_proj": 1},
        "alpha_pattern": {"o_proj": 2, "proj": 99},  # the second is no whole name, so it matches nothing
    },
    "one layer": {"target_modules": ["k_proj", "up_proj", "down_proj"], "layers_to_transform": [1]},
    "tied head": {"target_modules": ["lm_head", "gate_proj"]},
}
Q_DOWN = "base_model.model.model.layers.0.self_attn.q_proj.lora_A.weight"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_tiny_llama(tmp_path_factory.mktemp("odd"), vocab_size=1003, mlp_bias=True, **ODD)


@pytest.fixture(scope="module")
def folders(model, tmp_path_factory):
    return {
        name: make_adapter(tmp_path_factory.mktemp("lora"), model, seed=seed, **options)
        for seed, (name, options) in enumerate(ADAPTERS.items())
    }


@pytest.fixture(scope="module")
def checkpoint(model):
    return Checkpoint.open(str(model))


@pytest.fixture(scope="module")
def truths(model, folders):
    return {name: peft_logits(model, folder, IDS, 0.7) for name, folder in folders.items()}


def open_backend(checkpoint, executor, weights="stored", threads=1):
    tensors = checkpoint.tensors()
    program = build_program(checkpoint, tensors)
    common = {"pages": 8, "threads": threads, "on_loading": lambda _: None}
    if executor == "reference":
        return ReferenceBackend(program, tensors, **common)
    return CpuBackend(program, tensors, **common, weights=weights, kv="f16", instruction_set=executor)


def bind_all(backend, checkpoint, folders):
    return [backend.bind(Adapter.open(folder, checkpoint.tensors(), 0.7)) for folder in folders.values()]


def span(adapter, page, start=0, stop=TOKENS, outputs=None):
    outputs = stop - start if outputs is None else outputs
    return Span(array("i", IDS), start, stop, (), array("i", [page]), outputs, None, None, adapter)


@pytest.mark.parametrize("executor", EXECUTORS)
def test_different_adapters_in_one_batch_match_peft(model, checkpoint, folders, truths, executor):
    backend, plain = open_backend(checkpoint, executor), oracle.logits(model, IDS)
    adapters = [None, *bind_all(backend, checkpoint, folders)]
    logits = backend.logits([span(adapter, page, outputs=50) for page, adapter in enumerate(adapters)])
    for found, truth in zip(np.split(logits, len(adapters)), [plain, *truths.values()], strict=True):
        np.testing.assert_allclose(found, truth[-50:], atol=0.02)
        assert oracle.divergence(truth[-50:], found).max() < 2e-5
    assert all(oracle.divergence(truth, plain).mean() > 0.01 for truth in truths.values())


@pytest.mark.parametrize("executor", _cpu.instruction_sets())
@pytest.mark.parametrize(("weights", "limit"), [("q8", 5e-3), ("q4", 0.3)])
def test_adapters_apply_over_quantised_weights(checkpoint, folders, truths, executor, weights, limit):
    backend = open_backend(checkpoint, executor, weights)
    adapter = bind_all(backend, checkpoint, folders)[0]
    adapted, plain = (oracle.divergence(truths["all"], backend.logits([span(a, 0)])) for a in (adapter, None))
    assert adapted.mean() < min(limit, plain.mean() / 3)


@pytest.mark.parametrize("executor", _cpu.instruction_sets())
@pytest.mark.parametrize("weights", ["stored", "q4"])
def test_rows_are_bit_equal_whatever_shares_the_batch(checkpoint, folders, executor, weights):
    alone, crowded = (open_backend(checkpoint, executor, weights, threads) for threads in (1, 3))
    expected = [
        np.concatenate([alone.logits([span(adapter, 0, row, row + 1)]) for row in range(TOKENS)])
        for adapter in [None, *bind_all(alone, checkpoint, folders)]
    ]
    adapters, order = [None, *bind_all(crowded, checkpoint, folders)], [1, 0, 2, 1, 5, 3, 4]
    for start, stop, outputs in [(0, 47, 0), (0, 47, 31), (47, 52, 2), (52, 53, 1)]:
        spans = [span(adapters[which], page, start, stop, outputs) for page, which in enumerate(order)]
        truth = np.concatenate([expected[which][stop - outputs : stop] for which in order])
        np.testing.assert_array_equal(crowded.logits(spans), truth)


def test_an_adapter_runs_only_where_it_was_bound(checkpoint, folders):
    first, second = (open_backend(checkpoint, "portable") for _ in range(2))
    with pytest.raises(ValueError, match="another model's"):
        second.logits([span(bind_all(first, checkpoint, folders)[0], 0)])


def test_the_key_follows_content_and_scale(checkpoint, folders, tmp_path):
    def key(folder, scale=1.0):
        return Adapter.open(folder, checkpoint.tensors(), scale).key

    copy = shutil.copytree(folders["all"], tmp_path / "copy")
    keys = [key(copy), key(copy, 0.5)]
    assert keys[0] == key(folders["all"])
    edit_json(copy / CONFIG, use_rslora=True)
    keys.append(key(copy))
    tensors = load_file(copy / WEIGHTS)
    tensors[Q_DOWN][0, 0] += 1
    save_file(tensors, copy / WEIGHTS)
    assert len({*keys, key(copy)}) == 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"use_dora": True}, "use_dora True is not supported"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"bias": "all"}, "bias 'all'"),
        ({"peft_type": "IA3"}, "peft_type"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights"),
        ({"alora_invocation_tokens": [5]}, "alora_invocation_tokens"),
        ({"not_yet_invented": 1}, "not_yet_invented"),
        ({"r": 5}, r"lora_A\.weight is \[4, 331\].* imply \[5, 331\]"),
        ({"r": 0}, "`r`"),
        ({"lora_alpha": float("inf")}, "not finite at lora_alpha inf"),
        ({"rank_pattern": {"(": 4}}, CONFIG),
    ],
    ids=str,
)
def test_options_are_refused_by_name(checkpoint, folders, tmp_path, options, message):
    copy = shutil.copytree(folders["all"], tmp_path / "copy")
    edit_json(copy / CONFIG, **options)
    with pytest.raises(CheckpointError, match=message):
        Adapter.open(copy, checkpoint.tensors(), 1.0)


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        (Q_DOWN, None, r"q_proj\.lora_A\.weight is missing"),
        (Q_DOWN, np.ones((4, 64)), r"q_proj\.lora_A\.weight is \[4, 64\]"),
        (Q_DOWN, np.full((4, 70), np.nan), r"q_proj\.lora_A\.weight has values that are not finite"),
        (Q_DOWN.replace("layers.0", "layers.9"), np.ones((4, 70)), r"layers\.9.* no linear layer"),
        ("base_model.model.model.embed_tokens.lora_embedding_A", np.ones((4, 1003)), "lora_embedding_A"),
        ("base_model.model.lm_head.weight", np.ones((1003, 70)), r"lm_head\.weight is not supported"),
    ],
)
def test_tensors_are_refused_by_name(checkpoint, folders, tmp_path, name, values, message):
    copy = shutil.copytree(folders["all"], tmp_path / "copy")
    tensors = load_file(copy / WEIGHTS) | {name: values}
    save_file({k: v.astype(np.float32) for k, v in tensors.items() if v is not None}, copy / WEIGHTS)
    with pytest.raises(CheckpointError, match=message):
        Adapter.open(copy, checkpoint.tensors(), 1.0)


@pytest.mark.parametrize("missing", [CONFIG, WEIGHTS])
def test_a_missing_file_is_named(checkpoint, folders, tmp_path, missing):
    copy = shutil.copytree(folders["all"], tmp_path / "copy")
    (copy / missing).unlink()
    with pytest.raises(CheckpointError, match=f"{missing} is missing"):
        Adapter.open(copy, checkpoint.tensors(), 1.0)
