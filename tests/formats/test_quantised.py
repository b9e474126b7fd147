"""GPTQ, AWQ and EXL2, against the weights that the tests' own packers meant."""

import json

import numpy as np
import pytest
import torch

import oracle
from tiny_adapters import make_adapter
from tiny_families import make_family
from tiny_models import edit_json
from treadle import CheckpointError, Engine, Request
from treadle.backends.packing import Format, carry
from treadle.checkpoint import Checkpoint
from treadle.checkpoint.codes import Codes, Layout, unpacked

from .checks import IDS, MOST_KL, SIZES, assert_runs_packed, assert_same_weights, logits, packed_weights
from .packers import awq, awq_words, bit_stream, edit_tensors, exl2, gptq, write_quantised

LAYER = "model.layers.0.mlp.up_proj"
# For 32 values, where value i is i modulo 2 ** bits.
WORDS = {
    3: "88FAC688 C688FAC6 FAC688FA",
    4: "76543210 FEDCBA98 76543210 FEDCBA98",
    5: "8A418820 C5A92839 CA307B9A 38BDAB49 FFBBCDEB",
    6: "440C2040 A2481C61 3CE34C2C 544D2450 A6585D65 7DE75C6D",
}
MIXED = [(8, 32), (5, 32), (4, 64), (3, 32), (2, 64)], [(6, 32), (4, 128)], [(3, 64)]
PACKERS = {
    "gptq": gptq(group=128),
    "gptq v2, symmetric": gptq(version=2, symmetric=True, group=64),
    "gptq, act-order": gptq(act_order=True),
    "gptq, 2 bits": gptq(bits=2, group=16),
    "gptq, 3 bits, a short last group": gptq(bits=3, group=96, act_order=True),
    "gptq, 8 bits, one group": gptq(bits=8, group=-1),
    "awq": awq(64),
    "exl2, mixed": exl2(*MIXED),
    "exl2, wide": exl2([(8, 32), (6, 128)], [(5, 64)]),
}


@pytest.mark.parametrize("bits", WORDS)
def test_bit_streams_match_known_words(bits):
    words, values = np.uint32([[int(word, 16) for word in WORDS[bits].split()]]), np.arange(32) % 2**bits
    np.testing.assert_array_equal(unpacked(words, bits), [values])
    np.testing.assert_array_equal(bit_stream(values[:, None], bits).T.view(np.uint32), words)
    assert awq_words(np.arange(8)[None]).item() == 0x75316420


@pytest.mark.parametrize("name", PACKERS)
def test_a_format_gives_its_weights_and_runs_packed(source, tmp_path, name):
    model, plain = write_quantised(source, tmp_path, PACKERS[name], head=name.startswith("exl2"))
    assert_same_weights(model, plain)
    assert_runs_packed(model, oracle.logits(plain, IDS))


@pytest.mark.parametrize("bits", [5, 6, 8])
def test_wide_codes_split_into_nibbles_exactly(bits):
    layout = Layout(bits=bits, group=32, narrow_from=256)
    levels = np.r_[np.arange(256) % 2**bits, np.arange(256) % 16 - 8 + layout.middle]
    codes = Codes(layout, np.uint8([levels]), np.arange(1, 17, dtype=np.float32)[None])
    form = Format.carrying(layout, 512)
    held = carry(codes, form)
    assert (form.bits, held.codes.max()) == (4, 15)
    parts = Codes(Layout(bits=4, group=32), held.codes, held.scales, held.offsets).dequantised()[0]
    np.testing.assert_array_equal(np.bincount(form.permutation, parts), codes.dequantised()[0])


@pytest.mark.parametrize(
    ("packer", "most"), [(gptq(group=128), 4.5), (awq(128), 4.5), (exl2([(5, 32), (4, 32)]), 5.1)]
)
def test_four_bits_stay_about_four_bits(source, tmp_path, packer, most):
    placed = packed_weights(write_quantised(source, tmp_path, packer)[0]).placed
    [gated, *_] = (each for op, each in placed.items() if op.gated)
    assert 8 * gated.matrix.nbytes / (2 * 512 * 256) <= most


@pytest.mark.parametrize("family", ["gpt2", "glm4", "gpt_neox", "mixtral", "qwen2"])
def test_codes_follow_a_family_s_views(tmp_path, family):
    source = make_family(tmp_path / "source", family, **SIZES)
    model, plain = write_quantised(source, tmp_path, gptq(act_order=True), transposed=family == "gpt2")
    assert_runs_packed(model, oracle.logits(plain, IDS))


def test_exl2_s_separate_projections_are_fused_for_phi3(tmp_path):
    source = make_family(tmp_path / "source", "phi3", **SIZES)

    def split(tensors):
        for name in [name for name in tensors if "qkv_proj" in name]:
            for piece, part in zip("qkv", tensors.pop(name).split([256, 128, 128]), strict=True):
                tensors[name.replace("qkv", piece)] = part

    edit_tensors(source, split)
    model, plain = write_quantised(source, tmp_path, exl2(*MIXED))
    assert_runs_packed(model, logits(plain, backend="reference"))


def test_stacked_matrices_in_different_orders_run_in_16_bits(source, tmp_path):
    packer = gptq(act_order=True, order=np.random.default_rng(0).permutation)
    model, plain = write_quantised(source, tmp_path, packer)
    assert {each.format.bits for op, each in packed_weights(model).placed.items() if op.gated} == {16}
    assert oracle.divergence(oracle.logits(plain, IDS), logits(model)).mean() < MOST_KL


def test_a_weights_option_only_ever_narrows_codes(source, tmp_path):
    def gated(bits, weights):
        model, _ = write_quantised(source, tmp_path / f"{bits}{weights}", gptq(bits=bits))
        [form] = {each.format for op, each in packed_weights(model, weights).placed.items() if op.gated}
        return form.bits, form.carried

    assert [gated(4, "q8"), gated(4, "q4"), gated(8, "q4")] == [(4, True), (4, True), (4, False)]


@pytest.mark.slow
def test_an_adapter_runs_over_permuted_codes(source, tmp_path):
    model, plain = write_quantised(source, tmp_path, PACKERS["exl2, mixed"])
    adapter = str(make_adapter(tmp_path / "adapter", plain))

    def scores(model, lora):
        request = Request(token_ids=IDS, prompt_logprobs=True, max_new_tokens=1, lora=lora)
        return np.array(Engine(model, threads=1).generate([request])[0].prompt_logprobs[1:])

    truth = scores(plain, adapter)
    assert abs(scores(model, adapter) - truth).mean() < 0.1 * abs(scores(model, None) - truth).mean()


def test_an_older_gptq_folder(source, tmp_path):
    """Its settings are in a file of their own, it has no g_idx, and it has biases of zero."""
    model, plain = write_quantised(source, tmp_path, gptq(group=96))

    def age(tensors):
        for name in [name for name in tensors if name.endswith("g_idx")]:
            del tensors[name]
            tensors[name.replace("g_idx", "bias")] = torch.zeros(
                tensors[name.replace("g_idx", "scales")].shape[1]
            )

    edit_tensors(model, age)
    edit_json(model / "config.json", quantization_config=None)
    (model / "quantize_config.json").write_text(json.dumps({"bits": 4, "group_size": 96}))
    (model / "model.safetensors").rename(model / "gptq_model-4bit-96g.safetensors")
    assert_runs_packed(model, oracle.logits(plain, IDS))


def test_exl2_files_are_found_past_a_stale_index(source, tmp_path):
    model, plain = write_quantised(source, tmp_path, exl2(*MIXED), file="output.safetensors")
    edit_json(model / "model.safetensors.index.json", weight_map={"x": "model-00001-of-00001.safetensors"})
    assert_same_weights(model, plain)
    (model / "output.safetensors").rename(model / "output-00002-of-00002.safetensors")
    with pytest.raises(CheckpointError, match=r"output-00001-of-00002\.safetensors is missing"):
        logits(model)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "quantised with bitsandbytes"),
        ({"quant_method": "exl3"}, "quantised with exl3"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "checkpoint_format 'marlin'"),
        ({"quant_method": "gptq", "is_marlin_format": True}, "is_marlin_format"),
        ({"quant_method": "awq", "version": "GEMV"}, "version 'GEMV'"),
        ({"quant_method": "auto-round", "data_type": "mx_fp"}, "data_type 'mx_fp'"),
        ({"quant_method": "auto-round", "packing_format": "auto_round:fp8"}, "packing_format"),
        ({"quant_method": "gptq", "group_size": "big"}, "group_size"),
        ("gptq", "quantization_config"),
    ],
)
def test_other_methods_and_layouts_are_refused_by_name(model_copy, settings, message):
    edit_json(model_copy / "config.json", quantization_config=settings)
    with pytest.raises(CheckpointError, match=message):
        Checkpoint.open(str(model_copy))


@pytest.mark.parametrize(
    ("name", "suffix", "change", "message"),
    [
        ("gptq", "scales", None, "scales is missing"),
        ("gptq", "qweight", lambda each: each[:, :-3], r"qweight is \[32, 509\]"),
        ("gptq", "qweight", torch.Tensor.float, "qweight is F32"),
        ("gptq", "qzeros", lambda each: each[:, :1], "qzeros is"),
        ("gptq", "g_idx", lambda each: each + 7, "g_idx names a group"),
        ("gptq", "scales", lambda each: each / 0, "weight has values that are not finite"),
        ("gptq", "bias", lambda _: torch.ones(512), "bias"),
        ("awq", "scales", lambda each: each[:0], "scales is"),
        ("exl2, mixed", "q_groups", lambda each: each.flip(0), "q_groups is no table"),
        ("exl2, mixed", "q_invperm", lambda each: each // 2, "q_invperm is no permutation"),
    ],
)
def test_a_damaged_layer_is_named(source, tmp_path, name, suffix, change, message):
    def damage(tensors):
        tensor = tensors.pop(f"{LAYER}.{suffix}", None)
        tensors.update({f"{LAYER}.{suffix}": change(tensor)} if change else {})

    model, _ = write_quantised(source, tmp_path, PACKERS[name])
    edit_tensors(model, damage)
    with pytest.raises(CheckpointError, match=f"{LAYER}.{message}"):
        logits(model)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "bits"), [("awq", 4), ("gptq, 8 bits, one group", 8), ("exl2, mixed", 4)])
def test_cuda_keeps_a_checkpoint_s_codes(source, tmp_path, monkeypatch, name, bits):
    from cuda import emulated

    emulated.install(monkeypatch, 8 * 10**9)
    from treadle.backends.cuda.matrices import Shape
    from treadle.models import build_program

    model, plain = write_quantised(source, tmp_path, PACKERS[name])
    checkpoint = Checkpoint.open(str(model))
    tensors = checkpoint.tensors()
    shapes = Shape.of_each(build_program(checkpoint, tensors), tensors, "stored")
    assert {shape.bits for op, shape in shapes.items() if op.target != "logits"} == {bits}
    assert oracle.divergence(oracle.logits(plain, IDS), logits(model, device="cuda")).mean() < MOST_KL
