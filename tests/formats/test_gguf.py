"""GGUF files, against the checkpoints that they were made from and the `gguf` package's arithmetic."""

import shutil
import struct
import subprocess
from contextlib import suppress
from pathlib import Path

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from tokenizers import Tokenizer
from transformers import AutoConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

import oracle
from tiny_families import make_family
from treadle import CheckpointError, Engine, Request
from treadle.checkpoint import Checkpoint
from treadle.checkpoint.formats.gguf.blocks import BLOCK_TYPES
from treadle.checkpoint.formats.gguf.file import Header
from treadle.models import build_program

from .checks import IDS, SIZES, assert_runs_packed, assert_same_weights, logits, packed_weights
from .ggufs import write_dequantised, write_gguf

# With what GGUF takes for granted about each.
GEMMA = {"query_pre_attn_scalar": 24}
FAMILIES = {
    **{name: {} for name in ("llama", "mistral", "mixtral", "qwen3", "qwen3_moe", "gemma", "phi", "phi3")},
    **{name: {} for name in ("stablelm", "glm4", "gpt2", "gpt_neox", "gpt_neox, serial", "falcon")},
    **{
        name: {}
        for name in ("falcon, grouped", "bloom", "gpt_bigcode", "starcoder2", "granite", "granitemoe")
    },
    "qwen2": {"use_sliding_window": False},
    "gemma2": GEMMA,
    "gemma3_text": GEMMA | {"layer_types": None, "num_hidden_layers": 6},
    "mpt": {"attn_config": {}},
}


def program_of(path):
    checkpoint = Checkpoint.open(str(path))
    return build_program(checkpoint, checkpoint.tensors())


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_gives_the_logits_of_the_checkpoint_that_it_came_from(tmp_path, family):
    folder = make_family(tmp_path, family, **FAMILIES[family])
    found = logits(write_gguf(folder, tmp_path / "model.gguf"), backend="reference")
    np.testing.assert_allclose(found, oracle.logits(folder, IDS), atol=1e-3)


@pytest.mark.parametrize("family", ["granitemoe", "qwen3_moe"])
def test_a_mixtures_first_tokens_keep_their_experts_and_replay(tmp_path, family):
    sizes = {"num_experts_per_tok": 2, "moe_intermediate_size": 64, "head_dim": 64}
    folder = make_family(tmp_path, family, **SIZES | sizes)
    path = write_gguf(folder, tmp_path / "model.gguf", "Q4_0")
    found = logits(path)
    errors = oracle.divergence(logits(path, backend="reference"), found)
    # What is left of the first 64 is the head's rounding.
    assert errors[:64].max() < 1e-3 and errors[:64].mean() < errors[64:].mean() / 2
    for step_tokens in (1, 3, 50):
        np.testing.assert_array_equal(logits(path, step_tokens=step_tokens, threads=2), found)


@pytest.mark.parametrize("unset", [None, 0.0])
def test_a_granites_scales_may_be_unset(tmp_path, unset):
    plain = {"attention_multiplier": 16**-0.5, "embedding_multiplier": 1, "residual_multiplier": 1}
    folder = make_family(tmp_path, "granite", **plain)
    metadata = {f"granite.{key}": unset for key in ("attention.scale", "embedding_scale", "residual_scale")}
    found = logits(write_gguf(folder, tmp_path / "model.gguf", metadata=metadata), backend="reference")
    np.testing.assert_allclose(found, oracle.logits(folder, IDS), atol=1e-3)


def test_a_granite_without_rope_is_refused(tmp_path):
    metadata = {"granite.rope.scaling.finetuned": False}
    with pytest.raises(CheckpointError, match="finetuned False is not supported"):
        program_of(write_gguf(make_family(tmp_path, "granite"), tmp_path / "model.gguf", metadata=metadata))


def test_an_early_gemma_2_file_has_its_window_and_caps(tmp_path):
    folder = make_family(tmp_path, "gemma2", **GEMMA)
    unsaid = "attention.sliding_window", "attn_logit_softcapping", "final_logit_softcapping"
    path = write_gguf(folder, tmp_path / "model.gguf", metadata={f"gemma2.{key}": None for key in unsaid})
    config = Checkpoint.open(str(path)).config
    assert [config[key.removeprefix("attention.")] for key in unsaid] == [4096, 50, 30]


def test_llama_3_s_rope_comes_from_its_divisors(tmp_path):
    rope = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    rope |= {"rope_theta": 1e4, "original_max_position_embeddings": 64}
    folder = make_family(tmp_path, "llama", rope_parameters=rope)
    scaled, _ = ROPE_INIT_FUNCTIONS["llama3"](AutoConfig.from_pretrained(folder), "cpu")
    divisors = np.float32(1e4 ** -(np.arange(8) / 8) / scaled.numpy())
    path = write_gguf(folder, tmp_path / "model.gguf", tensors={"rope_freqs.weight": divisors})
    np.testing.assert_allclose(logits(path, backend="reference"), oracle.logits(folder, IDS), atol=1e-3)


@pytest.mark.parametrize("kind", BLOCK_TYPES)
def test_random_blocks_decode_as_the_gguf_package_decodes_them(source, tmp_path, kind):
    weights, size = gguf.GGML_QUANT_SIZES[Type[kind]]
    blocks = np.random.default_rng(0).integers(256, size=(203, 256 // weights * size), dtype=np.uint8)
    blocks[::7] &= 0x31  # for scales of zero beside minimums that are not
    with np.errstate(all="ignore"):
        expected = gguf.dequantize(blocks, Type[kind])
    path = write_gguf(source, tmp_path / "model.gguf", tensors={"output.weight": (blocks, Type[kind])})
    found, finite = Checkpoint.open(str(path)).tensors().read("lm_head.weight"), np.isfinite(expected).all(1)
    assert finite.sum() > 100
    errors = abs(found[finite] - expected[finite]) / abs(expected[finite]).max(1, keepdims=True).clip(1e-30)
    assert errors.max() < (1e-3 if BLOCK_TYPES[kind][0].has_offsets else 1e-7)
    assert np.median(errors) < 1e-7


@pytest.mark.parametrize(
    ("family", "kind"), [("llama", "Q4_0"), ("gemma", "Q4_1"), ("gpt2", "Q5_1"), ("mixtral", "Q8_0")]
)
def test_a_quantised_file_runs_packed_with_its_embedding(tmp_path, family, kind):
    folder = make_family(tmp_path, family, **SIZES)
    path = write_gguf(folder, tmp_path / "model.gguf", kind)
    assert_runs_packed(path, logits(write_dequantised(path, tmp_path / "plain.gguf"), backend="reference"))
    assert len(packed_weights(path).tables) == 1


def test_q4_0_takes_what_it_takes_on_disk(tmp_path):
    folder = make_family(tmp_path, "llama", **SIZES | {"vocab_size": 2048, "tie_word_embeddings": True})
    path = write_gguf(folder, tmp_path / "model.gguf", "Q4_0")
    shapes = Checkpoint.open(str(path)).tensors().shapes.values()
    assert 8 * packed_weights(path).nbytes == 4.5 * sum(np.prod(shape) for shape in shapes if len(shape) == 2)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("llama-quantize"), reason="needs llama.cpp's tools on the PATH")
@pytest.mark.parametrize("recipe", ["Q2_K", "Q3_K_M", "Q4_0", "Q4_K_M", "Q5_0", "Q5_K_M", "Q6_K", "IQ4_XS"])
def test_files_from_llama_quantize(source, tmp_path, recipe):
    whole, path = write_gguf(source, tmp_path / "whole.gguf", "F16"), tmp_path / "model.gguf"
    subprocess.run(["llama-quantize", whole, path, recipe, "1"], check=True, capture_output=True)
    if recipe.startswith("IQ"):
        with pytest.raises(CheckpointError, match="IQ4_XS, a codebook type"):
            program_of(path)
        return
    plain = write_dequantised(path, tmp_path / "plain.gguf")
    assert_same_weights(path, plain, 1e-6)
    assert_runs_packed(path, logits(plain, backend="reference"))


def test_one_file_has_the_tokenizer_and_template_and_chats(tiny_model, tmp_path):
    path = write_gguf(Path(tiny_model), tmp_path / "model.gguf", "BF16")
    ours, theirs = Checkpoint.open(str(path)).tokenizer, Tokenizer.from_file(f"{tiny_model}/tokenizer.json")
    for text in "It's 12,345°C  in 東京 🙂\r\n\n\tx  1", "<|im_start|>user\n a<|im_end|>", " ", "":
        assert ours.encode(text, True) == theirs.encode(text).ids
        assert ours.decode(theirs.encode(text).ids, False) == text
    request = Request(prompt="Name a bird.", max_new_tokens=8, seed=1)
    [one], [other] = (Engine(model, threads=1).generate([request]) for model in (path, tiny_model))
    assert (one.prompt_tokens, one.token_ids) == (other.prompt_tokens, other.token_ids)


@pytest.mark.parametrize(
    ("metadata", "tensors", "message"),
    [
        ({"general.architecture": "mamba"}, {}, "architecture 'mamba' is not supported"),
        ({"llama.residual_scale": 0.2}, {}, "residual_scale"),
        ({"llama.block_count": None}, {}, "block_count"),
        ({"llama.block_count": 2**31 - 1}, {}, "num_hidden_layers"),
        ({"llama.attention.head_count": 2**30}, {}, "attn_q.weight has 256 rows"),
        ({"llama.rope.scaling.type": "spiral"}, {}, "spiral"),
        ({"tokenizer.ggml.pre": "klingon"}, {}, "pre-tokenizer 'klingon'"),
        ({"tokenizer.ggml.model": "bert"}, {}, "tokenizer 'bert'"),
        ({"tokenizer.ggml.token_type": [1]}, {}, "differ in number"),
        ({"tokenizer.ggml.merges": ["w1 nothing"]}, {}, "merge of 'w1' and 'nothing'"),
        ({}, {"token_embd.weight": None}, "token_embd.weight is missing"),
        ({}, {"blk.0.ffn_sub_norm.weight": np.ones(4, np.float32)}, "no use for tensor blk.0.ffn_sub_norm"),
        ({}, {"output.weight": (np.zeros((203, 144), np.uint8), Type.IQ4_NL)}, "IQ4_NL, a codebook type"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(source, tmp_path, metadata, tensors, message):
    with pytest.raises(CheckpointError, match=message):
        program_of(write_gguf(source, tmp_path / "model.gguf", "F16", metadata, tensors))


def test_a_damaged_file_opens_or_is_refused(source, tmp_path):
    path = write_gguf(source, tmp_path / "model.gguf", "Q4_0")
    whole, header = path.read_bytes(), gguf.GGUFReader(path).data_offset
    for length in 0, 3, 20, 300, header - 40, header + 1, len(whole) - 64:
        path.write_bytes(whole[:length])
        with pytest.raises(CheckpointError, match=r"model\.gguf is (truncated|not a GGUF)"):
            program_of(path)
    counted = whole.index(b"tokenizer.ggml.tokens") + len("tokenizer.ggml.tokens") + 8
    for place in 8, 16, 24, counted:
        path.write_bytes(whole[:place] + struct.pack("<Q", 2**60) + whole[place + 8 :])
        with pytest.raises(CheckpointError, match="truncated or damaged"):
            program_of(path)
    random = np.random.default_rng(0)
    for place in random.integers(header, size=150):
        path.write_bytes(whole[:place] + random.bytes(1) + whole[place + 1 :])
        with suppress(CheckpointError):
            program_of(path)


@pytest.mark.parametrize(
    ("after", "skip", "patch", "message"),
    [
        (b"GGUF", 0, struct.pack("<I", 4), "version 4 is not supported"),
        (b"GGUF", 0, struct.pack(">I", 3), "is not supported, only 2 and 3"),
        (b"tokenizer.ggml.tokens", 4, struct.pack("<I", 9), "a setting has the unknown type 9"),
        (b"tokenizer.ggml.tokens", 16, struct.pack("<Q", 2**64 - 1), "its header has no end"),
        (b"output_norm.weight", 0, struct.pack("<I", 2**32 - 1), "truncated or damaged"),
        (b"output_norm.weight", 4, struct.pack("<Q", 0), "output_norm.weight has an impossible shape"),
        (b"output_norm.weight", 12, struct.pack("<I", 99), "output_norm.weight has the unknown type 99"),
        (b"output_norm.weight", 16, struct.pack("<Q", 0), "has an impossible shape or place"),
        (b"output_norm.weight", 16, struct.pack("<Q", 2**64 - 1), "truncated or damaged"),
    ],
)
def test_a_header_that_the_package_would_trust_is_refused(source, tmp_path, after, skip, patch, message):
    path = write_gguf(source, tmp_path / "model.gguf", "F16")
    whole = path.read_bytes()
    place = whole.index(struct.pack("<Q", len(after)) + after) + 8 if after != b"GGUF" else 0
    place += len(after) + skip
    path.write_bytes(whole[:place] + patch + whole[place + len(patch) :])
    with pytest.raises(CheckpointError, match=message):
        program_of(path)


def test_metadata_is_what_the_package_reads_unaided_and_may_hold_stray_bytes(source, tmp_path):
    path = write_gguf(source, tmp_path / "model.gguf", "F16", {"general.name": "caf?", "tags": ["th?"]})
    expected = {key: field.contents() for key, field in gguf.GGUFReader(path).fields.items()}
    path.write_bytes(path.read_bytes().replace(b"caf?", b"caf\xe9", 1).replace(b"th?", b"th\xe9", 1))
    assert Header(path).metadata == expected | {"general.name": "caf\ufffd", "tags": ["th\ufffd"]}
