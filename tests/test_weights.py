"""The packed form, and its cache on disk."""

import os
from array import array
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import oracle
from formats.checks import packed_weights
from tiny_models import make_tiny_llama
from treadle import Engine, _cpu
from treadle.backends import weight_cache
from treadle.backends import weights as weights_module
from treadle.backends.batch import Span
from treadle.backends.packing import Format, Quantised, pack
from treadle.errors import CheckpointError

ROWS, OUTPUTS, INPUTS = 13, 96, 256


@pytest.mark.parametrize("instruction_set", _cpu.instruction_sets())
@pytest.mark.parametrize("permuted", [False, True])
@pytest.mark.parametrize(
    ("bits", "group", "has_offsets"), [(4, 256, True), (4, 64, False), (8, 128, True), (8, 64, False)]
)
def test_codes_from_elsewhere_run_as_they_are(instruction_set, permuted, bits, group, has_offsets):
    rng = np.random.default_rng(0)
    form = Format(bits=bits, group=group, has_offsets=has_offsets)
    codes = rng.integers(2**bits, size=(OUTPUTS, INPUTS), dtype=np.uint8)
    codes[0] = 2**bits - 1  # with the first row, the largest sum that there can be
    scales = rng.uniform(-0.1, 0.1, (OUTPUTS, INPUTS // group)).astype(np.float16).astype(np.float32)
    offsets = rng.integers(-3, 4, scales.shape).astype(np.float32) * has_offsets
    order = (rng.permutation(INPUTS) if permuted else np.arange(INPUTS)).astype(np.int32)
    rows = rng.normal(size=(ROWS, INPUTS)).astype(np.float32)
    rows[0] = 1

    matrix = form.matrix(OUTPUTS, INPUTS)
    panels = np.empty(matrix.nbytes, np.uint8)
    pack(Quantised(form, codes, scales, offsets if has_offsets else None), panels)
    shape = _cpu.CacheShape(1, 1, 1, 2, 16, 16)
    cache = np.zeros(shape.page_bytes, np.uint8)
    runner = _cpu.Runner(_cpu.Processor(instruction_set, 2), [INPUTS, OUTPUTS], shape, cache)
    runner.add_embed(0, rows)
    runner.add_linear(runner.linear(0, 1, matrix, panels, permutation=order if permuted else None))
    product = runner.logits([Span(array("i", range(ROWS)), 0, ROWS, (), array("i", [0]), ROWS, None)])

    weights = scales.repeat(group, 1) * (codes - 2.0 ** (bits - 1) - offsets.repeat(group, 1))
    expected = rows[:, order] @ weights.T
    np.testing.assert_allclose(product[0], expected[0], rtol=0.01, atol=0.01)  # 63.5 rounds to 64 on AVX2
    assert np.linalg.norm(product - expected) < 0.012 * np.linalg.norm(expected)


@pytest.fixture
def quantisations(monkeypatch, tmp_path):
    """Counts the matrices that are quantised, with an empty cache."""
    monkeypatch.setenv("TREADLE_CACHE", str(tmp_path / "cache"))
    calls, quantise = [], weights_module.quantise
    monkeypatch.setattr(weights_module, "quantise", lambda *args: calls.append(1) or quantise(*args))
    return calls


def test_the_second_start_reads_the_cache_unless_the_content_changed(model_copy, quantisations):
    first = Engine(model_copy, weights="q4").logits([5, 6])
    moved = model_copy.rename(model_copy.with_name("moved"))
    quantisations.clear()
    np.testing.assert_array_equal(Engine(moved, weights="q4").logits([5, 6]), first)
    assert not quantisations

    tensors = load_file(moved / "model.safetensors")
    tensors["model.layers.0.mlp.up_proj.weight"] *= 2
    save_file(tensors, moved / "model.safetensors")
    assert not np.array_equal(Engine(moved, weights="q4").logits([5, 6]), first)


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-100], lambda data: data[:999] + b"oops" + data[1003:]]
)
def test_a_damaged_cache_is_made_again(tiny_model, quantisations, damage):
    first = Engine(tiny_model, weights="q8").logits([5, 6])
    [path] = weight_cache.cache_folder().iterdir()
    path.write_bytes(damage(path.read_bytes()))
    quantisations.clear()
    np.testing.assert_array_equal(Engine(tiny_model, weights="q8").logits([5, 6]), first)
    assert quantisations


def test_a_cache_that_cannot_be_written_does_not_stop_the_run(tiny_model, quantisations, tmp_path):
    (tmp_path / "cache").write_text("a file, not a folder")
    assert np.isfinite(Engine(tiny_model, weights="q8").logits([5])).all()


def test_the_cache_leaves_a_nearly_full_disk_alone(tiny_model, quantisations, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=1000))
    assert np.isfinite(Engine(tiny_model, weights="q8").logits([5])).all()
    assert not list(weight_cache.cache_folder().iterdir())


def test_the_cache_keeps_the_files_that_were_used_last(tiny_model, quantisations, monkeypatch):
    Engine(tiny_model, weights="q8")
    folder = weight_cache.cache_folder()
    [used] = folder.iterdir()
    stale, abandoned = folder / f"{'0' * 32}-q4-{'0' * 16}", folder / f"{weight_cache.DRAFT_PREFIX}x"
    foreign = folder / "notes.txt"
    stale.write_bytes(used.read_bytes())
    foreign.write_bytes(used.read_bytes())
    abandoned.mkdir()
    for age, path in enumerate([stale, used, abandoned, foreign]):
        os.utime(path, (1000 - age, 1000 - age))
    monkeypatch.setattr(weight_cache, "FOLDER_LIMIT_BYTES", 2.5 * used.stat().st_size)
    Engine(tiny_model, weights="q8")
    Engine(tiny_model, weights="q4")
    assert len(set(folder.iterdir()) - {used, foreign}) == 1
    assert [path.exists() for path in (used, foreign, stale, abandoned)] == [True, True, False, False]


@pytest.mark.parametrize("weights", ["q8", "q4"])
def test_a_few_loud_neurons_do_not_drown_the_others(model_copy, weights):
    def error():
        with Engine(model_copy, weights=weights, kv="f16") as engine:
            return oracle.divergence(oracle.logits(model_copy, ids), engine.logits(ids)).mean()

    ids = list(range(3, 83))
    even = error()
    # The same function, with one neuron in 32 a hundred times as large, and one that is dead.
    tensors = load_file(model_copy / "model.safetensors")
    for name, tensor in tensors.items():
        if "up_proj" in name:
            tensor[::32] *= 100
            tensor[1] = 0
        if "down_proj" in name:
            tensor[:, ::32] /= 100
            tensor[:, 1] = 0
    save_file(tensors, model_copy / "model.safetensors")
    assert error() < 1.5 * even


def test_a_tied_embedding_is_read_from_the_head_at_4_bits(tmp_path):
    model, ids = make_tiny_llama(tmp_path, tie_word_embeddings=True, hidden_size=96), list(range(3, 83))
    packed = packed_weights(model, "q4")
    assert list(packed.tables.values()) == list(packed.placed.values())[-1:]
    assert oracle.divergence(oracle.logits(model, ids), Engine(model, weights="q4").logits(ids)).mean() < 0.3


def test_tensors_of_one_product_may_differ_in_type(model_copy):
    tensors = load_file(model_copy / "model.safetensors")
    kinds = {"q_proj": torch.float16, "k_proj": torch.bfloat16, "gate": torch.float16, "up": torch.bfloat16}
    for name in tensors:
        tensors[name] = tensors[name].to(next((kinds[part] for part in kinds if part in name), torch.float32))
    save_file(tensors, model_copy / "model.safetensors", {"format": "pt"})
    found = Engine(model_copy).logits([5, 6, 7])
    assert oracle.divergence(oracle.logits(model_copy, [5, 6, 7]), found).mean() < 1e-4


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("weights", ["stored", "q8", "q4"])
@pytest.mark.parametrize(("name", "value"), [("up", "nan"), ("down", "inf"), ("up", 3e38), ("down", 3e38)])
def test_weights_out_of_range_give_one_error_and_no_warning(model_copy, weights, name, value):
    tensors = load_file(model_copy / "model.safetensors")
    tensors[f"model.layers.0.mlp.{name}_proj.weight"][3, 4] = float(value)
    save_file(tensors, model_copy / "model.safetensors")
    with pytest.raises(CheckpointError, match=f"{name}_proj.weight has values that are not finite"):
        Engine(model_copy, weights=weights)
