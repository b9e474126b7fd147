"""Configs, tensors and the Program built from them."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from tiny_models import edit_json, make_tiny_llama
from treadle import CheckpointError, Sampling
from treadle.backends.program import Attend, KeepOutputs, Scoring
from treadle.checkpoint import Checkpoint
from treadle.models import build_program, check_supported
from treadle.models.rope import rotation_of

TABLE, HEAD = "model.embed_tokens.weight", "lm_head.weight"
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


def program_of(folder):
    checkpoint = Checkpoint.open(str(folder))
    return build_program(checkpoint, checkpoint.tensors())


def edit_tensors(folder, changes):
    """Sets tensors of an unsharded checkpoint. None removes one."""
    path = folder / "model.safetensors"
    tensors = load_file(path) | changes
    save_file({name: tensor.clone() for name, tensor in tensors.items() if tensor is not None}, path)


@pytest.mark.parametrize(("dtype", "shards"), [("bfloat16", 3), ("float16", 1), ("float32", 2)])
def test_tensors_are_read_as_stored(tmp_path, dtype, shards):
    files = list(make_tiny_llama(tmp_path, dtype=dtype, shards=shards, vocab_size=300).glob("*.safetensors"))
    stored = {name: tensor for path in files for name, tensor in load_file(path).items()}
    tensors = Checkpoint.open(str(tmp_path)).tensors()
    assert (len(files) > 1) == (shards > 1)
    assert tensors.shapes == {name: tuple(tensor.shape) for name, tensor in stored.items()}
    for name, tensor in stored.items():
        read = tensors.read(name)
        assert (read.dtype.name, tensors.nbytes(name)) == (dtype, tensor.nbytes)
        assert np.array_equal(read.astype(np.float32), tensor.float().numpy())


def test_a_real_model_is_read_with_little_memory_and_no_heavy_imports(smol):
    Checkpoint.open(smol).tensors()
    script = f"""
import json, sys, psutil
from treadle.checkpoint import Checkpoint
tensors = Checkpoint.open({smol!r}).tensors()
before = psutil.Process().memory_info().rss
total = sum(tensors.read(name).nbytes for name in tensors.shapes)
tensors.content_hash
print(json.dumps([(psutil.Process().memory_info().rss - before) / total, list(sys.modules)]))
"""
    resident_share, modules = json.loads(subprocess.check_output([sys.executable, "-c", script]))
    assert resident_share < 0.1
    assert not {"torch", "transformers", "huggingface_hub.file_download"} & set(modules)


def test_the_content_hash_follows_the_config_and_weights_but_not_the_folder(tiny_model, model_copy):
    def content_hash(folder):
        return Checkpoint.open(str(folder)).tensors().content_hash

    original = content_hash(tiny_model)
    assert content_hash(model_copy) == original
    edit_json(model_copy / "config.json", rms_norm_eps=0.1)
    reconfigured = content_hash(model_copy)
    edit_tensors(model_copy, {"model.norm.weight": torch.ones(64, dtype=torch.bfloat16)})
    assert len({original, reconfigured, content_hash(model_copy)}) == 3


def test_eos_ids_are_those_of_tokenizer_config_and_generation_config(model_copy):
    edit_json(model_copy / "config.json", eos_token_id=7)
    edit_json(model_copy / "generation_config.json", eos_token_id=[0, 9])
    assert Checkpoint.open(str(model_copy)).eos_ids == {0, 2, 7, 9}


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, Sampling()),
        ({"do_sample": True, "temperature": 0.6, "top_p": 0.9}, Sampling(temperature=0.6, top_p=0.9)),
        ({"do_sample": False, "temperature": 0.6}, Sampling(temperature=0)),
        ({"top_k": -1, "repetition_penalty": 1.1}, Sampling(top_k=0, repetition_penalty=1.1)),
        ({"suppress_tokens": [5, 6]}, Sampling(banned_tokens=[5, 6])),
    ],
)
def test_sampling_is_what_the_generation_config_sets(model_copy, settings, expected):
    edit_json(model_copy / "generation_config.json", **settings)
    assert Checkpoint.open(str(model_copy)).sampling == expected


@pytest.mark.parametrize("head_width", [64, 128])
@pytest.mark.parametrize(
    "rope",
    [
        {},
        {"rope_theta": 100000},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}},
        {"rope_theta": 1e4, "rope_scaling": {"type": "linear", "factor": 3.0}},
        {"rope_theta": 5e5, "rope_scaling": LLAMA3 | {"original_max_position_embeddings": 8192}},
        {"rope_parameters": LLAMA3 | {"rope_theta": 5e5, "factor": 32.0}},
        {
            "original_max_position_embeddings": 512,
            "rope_scaling": LLAMA3 | {"original_max_position_embeddings": 8192},
        },
    ],
)
def test_rotary_frequencies_equal_transformers_in_both_layouts(model_copy, rope, head_width):
    settings = {"rope_parameters": None, "head_dim": head_width, "max_position_embeddings": 16384}
    edit_json(model_copy / "config.json", **settings | rope)
    expected = LlamaRotaryEmbedding(AutoConfig.from_pretrained(model_copy)).inv_freq
    # PyTorch's own power function is off by a last bit here and there, depending on the processor.
    np.testing.assert_array_max_ulp(
        np.float32(rotation_of(Checkpoint.open(str(model_copy)), head_width).frequencies), expected.numpy(), 2
    )


def test_the_program_has_biases_and_its_own_head_width(tmp_path):
    program = program_of(
        make_tiny_llama(
            tmp_path,
            vocab_size=300,
            head_dim=24,
            attention_bias=True,
            mlp_bias=True,
            tie_word_embeddings=False,
        )
    )
    *_, last_attend, keep, out, gate_and_up, down, head = program.ops
    assert (last_attend, keep) == (
        Attend("qkv", "attended", 1, Scoring(scale=24**-0.5)),
        KeepOutputs(("residual", "attended")),
    )
    assert sum(isinstance(op, KeepOutputs) for op in program.ops) == 1
    assert [len(op.biases) for op in (program.ops[1], out, gate_and_up, down, head)] == [3, 1, 2, 1, 0]
    assert head.weights == (HEAD,)
    assert program.buffers == {"residual": 64, "qkv": 192, "attended": 96, "expanded": 96, "logits": 300}


def test_a_tied_head_is_shared_unless_it_is_stored_with_other_values(model_copy):
    def table_and_head():
        ops = program_of(model_copy).ops
        return ops[0].table, *ops[-1].weights

    table = load_file(model_copy / "model.safetensors")[TABLE].clone()
    assert table_and_head() == (TABLE, TABLE)
    edit_tensors(model_copy, {HEAD: table})
    assert table_and_head() == (TABLE, TABLE)
    edit_tensors(model_copy, {HEAD: table * 2})
    assert table_and_head() == (TABLE, HEAD)
    edit_tensors(model_copy, {TABLE: None})
    assert table_and_head() == (HEAD, HEAD)


def test_stored_rotary_frequencies_are_ignored(tiny_model, model_copy):
    edit_tensors(model_copy, {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)})
    assert program_of(model_copy) == program_of(tiny_model)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.norm.weight": None}, "model.norm.weight is missing"),
        ({TABLE: None}, f"{TABLE} is missing"),
        ({"model.norm.weight": torch.ones(65)}, r"model.norm.weight is \[65\], but .* \[64\]"),
        ({"model.layers.0.self_attn.q_proj.bias": torch.ones(64)}, "no use for tensor .*q_proj.bias"),
        ({"model.norm.weight": torch.ones(64, dtype=torch.int8)}, "model.norm.weight is I8"),
    ],
)
def test_a_wrong_tensor_is_refused_by_name(model_copy, changes, message):
    edit_tensors(model_copy, changes)
    with pytest.raises(CheckpointError, match=message):
        program_of(model_copy)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mamba"}, "model_type 'mamba' is not supported"),
        ({"model_type": None}, "model_type"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quantised with hqq"),
        ({"hidden_act": "mish"}, "hidden_act 'mish'"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"num_key_value_heads": 3}, "num_key_value_heads 3"),
        ({"rms_norm_eps": float("inf")}, "rms_norm_eps"),
        ({"rope_scaling": {"type": "linear", "factor": 1e-45}}, "factor"),
        ({"hidden_act": "\ud800"}, "surrogates"),
        ({"head_dim": 15}, "head_dim 15"),
        ({"sliding_window": 32}, "sliding_window 32"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor 0.5"),
        ({"rope_scaling": {"type": "mrope"}}, "rope_type 'mrope'"),
        ({"rope_scaling": {"type": "linear"}}, "factor"),
        ({"rope_scaling": {"type": "linear", "factor": 2.0, "mscale": 3}}, "mscale"),
    ],
)
def test_an_unsupported_setting_is_refused_by_name_without_the_weights(model_copy, changes, message):
    (model_copy / "model.safetensors").unlink()
    edit_json(model_copy / "config.json", **changes)
    with pytest.raises(CheckpointError, match=message):
        check_supported(Checkpoint.open(str(model_copy)))


@pytest.mark.parametrize(
    "name",
    ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"],
)
def test_a_truncated_file_is_named(model_copy, name):
    path = model_copy / name
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(CheckpointError, match=f"/{name}"):
        program_of(model_copy)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
def test_a_missing_file_is_named(model_copy, name):
    (model_copy / name).unlink()
    with pytest.raises(CheckpointError, match=name):
        program_of(model_copy)


def test_a_missing_shard_is_named(tmp_path):
    shard = next(make_tiny_llama(tmp_path, shards=2, vocab_size=300).glob("model-00002-*"))
    shard.unlink()
    with pytest.raises(CheckpointError, match=f"{shard.name} is missing"):
        program_of(tmp_path)


@pytest.mark.parametrize(
    "model", ["", "./no/such/folder", "~nobody-at-all/model", "a b", "x" * 300, __file__]
)
def test_what_is_no_folder_or_hub_name_is_refused(model):
    with pytest.raises(CheckpointError, match=r"neither a model's folder|cannot read"):
        Checkpoint.open(model)
