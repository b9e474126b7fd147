"""Names, PyTorch's files and the memory that loading takes."""

import json
import shutil
import subprocess
import sys
from fractions import Fraction

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from tiny_families import make_family
from tiny_models import edit_json
from treadle import CheckpointError
from treadle.checkpoint import Checkpoint

from .checks import logits
from .ggufs import write_gguf
from .packers import awq, exl2, gptq, write_quantised


def as_bin(source, folder, shards=1, **options):
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    state = load_file(source / "model.safetensors")
    files = [f"pytorch_model-{shard + 1:05}-of-{shards:05}.bin" for shard in range(shards)]
    homes = {
        name: files[index % shards] if shards > 1 else "pytorch_model.bin" for index, name in enumerate(state)
    }
    for file in set(homes.values()):
        torch.save({name: state[name] for name in state if homes[name] == file}, folder / file, **options)
    if shards > 1:
        edit_json(folder / "pytorch_model.bin.index.json", weight_map=homes)
    return folder


@pytest.mark.parametrize(("shards", "zipped"), [(1, True), (3, True), (2, False)])
def test_bin_files_give_the_same_logits(source, tmp_path, shards, zipped):
    folder = as_bin(source, tmp_path / "model", shards, _use_new_zipfile_serialization=zipped)
    np.testing.assert_array_equal(logits(folder), logits(source))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"a": Fraction(1, 2)}, "holds more than tensors"),
        ([torch.ones(1)], "no dictionary of tensors"),
        ({"step": 3}, "step is not a plain tensor"),
        ({"a": torch.ones(1).expand(2**20, 2**20)}, "more values than the file holds"),
    ],
)
def test_a_bin_file_may_hold_only_tensors(source, tmp_path, content, message):
    folder = as_bin(source, tmp_path / "model")
    torch.save(content, folder / "pytorch_model.bin")
    with pytest.raises(CheckpointError, match=message):
        logits(folder)


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("length", [0, 100, -100])
def test_a_truncated_bin_file_is_named(source, tmp_path, zipped, length):
    path = as_bin(source, tmp_path / "model", _use_new_zipfile_serialization=zipped) / "pytorch_model.bin"
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(CheckpointError, match=r"pytorch_model\.bin is .*damaged"):
        logits(path.parent)


def test_an_index_may_not_point_outside_its_folder(source, tmp_path):
    folder = as_bin(source, tmp_path / "model", 2)
    edit_json(folder / "pytorch_model.bin.index.json", weight_map={"a": "../other.bin"})
    with pytest.raises(CheckpointError, match="outside its folder"):
        logits(folder)


def test_a_folder_stands_for_its_only_gguf_file(source, tmp_path):
    path = write_gguf(source, tmp_path / "tiny-Q4_0.gguf", "Q4_0")
    edit_json(tmp_path / "config.json", model_type="llama")
    np.testing.assert_array_equal(logits(tmp_path), logits(path))
    shutil.copy(path, tmp_path / "other.gguf")
    with pytest.raises(CheckpointError, match=r"name one of .*: other\.gguf, tiny-Q4_0\.gguf"):
        Checkpoint.open(str(tmp_path))
    with pytest.raises(CheckpointError, match=r"third\.gguf is missing"):
        Checkpoint.open(str(tmp_path / "third.gguf"))


def test_any_numbered_part_of_a_gguf_stands_for_all(source, tmp_path):
    write_gguf(source, tmp_path / "tiny.gguf", "BF16", split_max_tensors=8)
    _, second, third = sorted(tmp_path.glob("*.gguf"))
    np.testing.assert_array_equal(logits(second), logits(source))
    third.unlink()
    with pytest.raises(CheckpointError, match=f"{third.name} is missing"):
        logits(tmp_path)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "chat_template.jinja"])
def test_an_enormous_small_file_is_not_read(model_copy, name):
    with (model_copy / name).open("ab") as file:
        file.truncate(10**9)
    with pytest.raises(CheckpointError, match=f"{name}: it is larger than 200 MB"):
        Checkpoint.open(str(model_copy))


PEAK = """
import json, re, sys, pathlib, ml_dtypes
from treadle.backends import host, loading
from treadle.checkpoint import Checkpoint
from treadle.models import build_program
from treadle.options import Options
def status(name):
    return 1024 * int(re.search(name + r":\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])
checkpoint, options = Checkpoint.open(sys.argv[1]), Options(device="cpu")
tensors = checkpoint.tensors()
pathlib.Path("/proc/self/clear_refs").write_text("5")
before, progress = status("VmRSS"), []
program = build_program(checkpoint, tensors)
backend = loading.load_backend(program, tensors, options, pages=1, threads=1, on_loading=progress.append)
sizes = loading.weight_bytes(program, tensors, options), max(map(tensors.nbytes, tensors.shapes))
print(json.dumps([status("VmHWM") - before, *sizes, [each.done / each.total for each in progress]]))
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_loading_streams(tmp_path):
    sizes = {"vocab_size": 16384, "hidden_size": 768, "intermediate_size": 2048, "num_hidden_layers": 8}
    source = make_family(tmp_path / "source", "llama", **sizes, tie_word_embeddings=True)
    models = [source, as_bin(source, tmp_path / "bin"), write_gguf(source, tmp_path / "model.gguf", "Q4_0")]
    for name, packer in {
        "gptq": gptq(act_order=True),
        "awq": awq(),
        "exl2": exl2([(5, 32), (4, 128)]),
    }.items():
        models.append(write_quantised(source, tmp_path / name, packer)[0])
    for model in models:
        peak, loaded, largest, shares = json.loads(
            subprocess.check_output([sys.executable, "-c", PEAK, model])
        )
        assert loaded * 0.9 < peak <= 1.25 * loaded + largest, model
        assert shares == sorted(shares)
        assert (len(shares) > 32, shares[-1]) == (True, 1)
