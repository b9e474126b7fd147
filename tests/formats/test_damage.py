"""A damaged checkpoint or adapter runs, or is refused with one of Treadle's own errors."""

import json
import random
import shutil
from collections import Counter

import msgspec
import pytest
import tokenizers

from tiny_adapters import make_adapter
from tiny_families import make_family
from tiny_models import edit_json, write_sentencepiece_tokenizer
from treadle import CheckpointError, Engine, Request

from .ggufs import write_gguf
from .mutations import mutate
from .packers import awq, exl2, gptq, write_quantised

PACKERS = {"gptq": gptq(act_order=True), "awq": awq(), "exl2": exl2([(5, 32), (3, 32)])}
MUTATIONS = 25  # of each file


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    sizes = {"vocab_size": 320, "hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    folder = make_family(tmp_path_factory.mktemp("small"), "llama", **sizes, num_hidden_layers=1)
    write_sentencepiece_tokenizer(folder)
    return folder


def errors_of(model, *prompts, **fields):
    with Engine(model, threads=1, cache_tokens=128) as engine:
        results = engine.generate([Request(prompt=each, max_new_tokens=2, **fields) for each in prompts])
    return [result["error"] for result in json.loads(msgspec.json.encode(results))]


def check_mutations(path, model, **fields):
    assert errors_of(model, "the cat", **fields) == [None]
    whole, outcomes = path.read_bytes(), Counter()
    for seed in range(MUTATIONS):
        mutate(path, random.Random(f"{path.name} {seed}"))
        try:
            outcomes[errors_of(model, "the cat", **fields) == [None]] += 1
        except CheckpointError:
            outcomes[False] += 1
        path.write_bytes(whole)
    assert outcomes[False]


@pytest.mark.parametrize(
    "name",
    ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"],
)
def test_a_folder(small, tmp_path, name):
    model = shutil.copytree(small, tmp_path / "model")
    check_mutations(model / name, model)


@pytest.mark.parametrize("packer", PACKERS)
def test_quantised_layers(small, tmp_path, packer):
    model, _ = write_quantised(small, tmp_path, PACKERS[packer])
    check_mutations(model / "model.safetensors", model)


def test_a_gguf_file(small, tmp_path):
    path = write_gguf(small, tmp_path / "model.gguf", "Q4_1", {"tokenizer.ggml.model": "llama"})
    check_mutations(path, path)


@pytest.mark.parametrize("name", ["adapter_config.json", "adapter_model.safetensors"])
def test_an_adapter(small, tmp_path, name):
    check_mutations(make_adapter(tmp_path, small) / name, small, lora=str(tmp_path))


def with_vocabulary(small, folder, changes, **settings):
    path = shutil.copytree(small, folder / "model") / "tokenizer.json"
    model = json.loads(path.read_text())["model"]
    vocabulary = {text: token for text, token in (model["vocab"] | changes).items() if token is not None}
    edit_json(path, model=model | {"vocab": vocabulary} | settings)
    return path.parent


def test_a_huge_token_id_is_refused(small, tmp_path):
    with pytest.raises(CheckpointError, match=r"tokenizer\.json: it has the token id 4,294,967,295"):
        Engine(with_vocabulary(small, tmp_path, {"z": 2**32 - 1}))


def test_a_tokenizer_with_no_tokens_is_refused(small, tmp_path):
    model = shutil.copytree(small, tmp_path / "model")
    (model / "tokenizer_config.json").unlink()
    tokenizers.Tokenizer(tokenizers.models.BPE()).save(str(model / "tokenizer.json"))
    with pytest.raises(CheckpointError, match=r"tokenizer\.json: it has no tokens"):
        Engine(model)


@pytest.mark.parametrize("changes", [{"<0x41>": None, "<0xZZ>": 68}, {"<0x80>": 4000}])
def test_a_tokenizer_that_grammars_cannot_use_fails_only_their_jobs(small, tmp_path, changes):
    model = with_vocabulary(small, tmp_path, changes)
    assert "cannot use this tokenizer" in errors_of(model, "the", regex="a+")[0]
    assert errors_of(model, "the") == [None]


def test_a_text_that_the_tokenizer_fails_on_fails_alone(small, tmp_path):
    model = with_vocabulary(small, tmp_path, {}, byte_fallback=False, unk_token="<missing>")
    bad, good = errors_of(model, "東", "the", raw=True)
    assert "the tokenizer cannot encode" in bad and good is None
