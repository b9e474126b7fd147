"""Tokenizers with no tokenizer.json, and templates from outside the checkpoint."""

import io
import json
import subprocess
import sys
from pathlib import Path

import pytest
import sentencepiece
from sentencepiece.sentencepiece_model_pb2 import ModelProto
from transformers import AutoTokenizer

from tiny_models import TOKENIZER_FILES, edit_json
from treadle import CheckpointError, Engine, OptionError, Request
from treadle.checkpoint import Checkpoint
from treadle.checkpoint.template import ChatTemplate, named_template, template_names
from treadle.options import Options
from treadle.preparation import Preparer

from .ggufs import write_gguf

PROSE = (Path(__file__).parents[2] / "prompts" / "chat.jsonl").read_text().splitlines()
TEXTS = [*PROSE[:20], "It's 12,345°C in 東京 🙂", "a   b\n\n\tc  ", " leading", "ﬁne ①", ""]
LIKE_LLAMA = {
    "model_type": "bpe",
    "byte_fallback": True,
    "normalization_rule_name": "identity",
    "remove_extra_whitespaces": False,
    "split_digits": True,
}
CHAT = [
    {"role": role, "content": content}
    for role, content in [("system", "S"), ("user", "A"), ("assistant", "B"), ("user", "C")]
]
RENDERED = {
    "alpaca": "<s>S\n\n### Instruction:\nA\n\n### Response:\nB</s>\n\n### Instruction:\nC\n\n### Response:\n",
    "chatml": "<|im_start|>system\nS<|im_end|>\n<|im_start|>user\nA<|im_end|>\n"
    "<|im_start|>assistant\nB<|im_end|>\n<|im_start|>user\nC<|im_end|>\n<|im_start|>assistant\n",
    "gemma": "<s><start_of_turn>user\nS\n\nA<end_of_turn>\n<start_of_turn>model\nB<end_of_turn>\n"
    "<start_of_turn>user\nC<end_of_turn>\n<start_of_turn>model\n",
    "llama2": "<s>[INST] <<SYS>>\nS\n<</SYS>>\n\nA [/INST] B </s><s>[INST] C [/INST]",
    "llama3": "<s><|start_header_id|>system<|end_header_id|>\n\nS<|eot_id|>"
    "<|start_header_id|>user<|end_header_id|>\n\nA<|eot_id|>"
    "<|start_header_id|>assistant<|end_header_id|>\n\nB<|eot_id|>"
    "<|start_header_id|>user<|end_header_id|>\n\nC<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\n",
    "mistral": "<s>[INST] S\n\nA [/INST] B</s>[INST] C [/INST]",
    "phi3": "<|system|>\nS<|end|>\n<|user|>\nA<|end|>\n"
    "<|assistant|>\nB<|end|>\n<|user|>\nC<|end|>\n<|assistant|>\n",
    "vicuna": "<s>S USER: A ASSISTANT: B</s>USER: C ASSISTANT:",
    "zephyr": "<|system|>\nS</s>\n<|user|>\nA</s>\n<|assistant|>\nB</s>\n<|user|>\nC</s>\n<|assistant|>\n",
}


def train(folder, **settings):
    """Leaves the checkpoint with a SentencePiece model alone."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(PROSE),
        model_writer=model,
        vocab_size=700,
        minloglevel=2,
        num_threads=1,
        **settings,
    )
    for name in TOKENIZER_FILES:
        (folder / name).unlink()
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


def prepare(model, request, **options):
    return Preparer(Checkpoint.open(str(model), options=Options(**options)), seed=0).prepare(request)


@pytest.mark.parametrize("settings", [LIKE_LLAMA, LIKE_LLAMA | {"add_dummy_prefix": False}, {}])
def test_a_sentencepiece_model_gives_that_library_s_ids(model_copy, settings):
    theirs = train(model_copy, **settings)
    edit_json(model_copy / "tokenizer_config.json", tokenizer_class="BaichuanTokenizer", unk_token="<unk>")
    ours = Checkpoint.open(str(model_copy)).tokenizer
    assert [ours.encode(text, True) for text in TEXTS] == theirs.encode(TEXTS)
    for ids in theirs.encode(TEXTS):
        assert theirs.unk_id() in ids or ours.decode(ids) == theirs.decode(ids)


@pytest.mark.parametrize("legacy", [True, False])
def test_llama_s_sentencepiece_model_gives_the_ids_of_transformers(model_copy, legacy):
    train(model_copy, **LIKE_LLAMA)
    settings = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "legacy": legacy}
    edit_json(model_copy / "tokenizer_config.json", **settings, chat_template=named_template("llama2"))
    ours, theirs = Checkpoint.open(str(model_copy)).tokenizer, AutoTokenizer.from_pretrained(model_copy)
    for text in *TEXTS, "a</s>b <s> c":
        assert ours.encode(text, True) == theirs.encode(text)
    ids = prepare(model_copy, Request(messages=CHAT[:2])).token_ids
    assert ids == theirs.apply_chat_template(CHAT[:2], add_generation_prompt=True).input_ids
    assert ids.count(ours.bos_id) == 1


def test_a_gguf_s_sentencepiece_vocabulary_gives_that_library_s_ids(source, model_copy):
    theirs = train(model_copy, **LIKE_LLAMA)
    pieces = ModelProto.FromString((model_copy / "tokenizer.model").read_bytes()).pieces
    fields = {"tokens": "piece", "scores": "score", "token_type": "type"}
    metadata = {f"tokenizer.ggml.{key}": [getattr(each, fields[key]) for each in pieces] for key in fields}
    path = write_gguf(
        source, model_copy / "model.gguf", metadata=metadata | {"tokenizer.ggml.model": "llama"}
    )
    ours = Checkpoint.open(str(path)).tokenizer
    assert [ours.encode(text, True) for text in TEXTS] == theirs.encode(TEXTS, add_bos=True)


def test_a_truncated_sentencepiece_model_is_named(model_copy):
    train(model_copy, **LIKE_LLAMA)
    path = model_copy / "tokenizer.model"
    whole = path.read_bytes()
    for length in 0, *range(1000, 1020), -5:
        path.write_bytes(whole[:length])
        with pytest.raises(CheckpointError, match=r"cannot read .*tokenizer\.model"):
            Checkpoint.open(str(model_copy))


@pytest.mark.parametrize(("kind", "ending"), [("GPT2Tokenizer", "\r\n"), ("Qwen2Tokenizer", "\n")])
def test_a_vocabulary_and_merges_give_the_ids_of_transformers(model_copy, kind, ending):
    model = json.loads((model_copy / "tokenizer.json").read_text())["model"]
    (model_copy / "tokenizer.json").unlink()
    (model_copy / "vocab.json").write_text(json.dumps(model["vocab"]))
    (model_copy / "merges.txt").write_text("\n".join(["#version: 0.2", *model["merges"], ""]), newline=ending)
    edit_json(
        model_copy / "tokenizer_config.json", tokenizer_class=kind, add_bos_token=kind == "GPT2Tokenizer"
    )
    ours, theirs = Checkpoint.open(str(model_copy)).tokenizer, AutoTokenizer.from_pretrained(model_copy)
    for text in *TEXTS, "a<|im_end|>b":
        assert ours.encode(text, True) == theirs.encode(text)
    (model_copy / "merges.txt").write_text("")
    with pytest.raises(CheckpointError, match=r"merges\.txt, beside it, has no merges"):
        Checkpoint.open(str(model_copy))
    (model_copy / "merges.txt").unlink()
    with pytest.raises(CheckpointError, match=r"merges\.txt is missing"):
        Checkpoint.open(str(model_copy))


@pytest.mark.parametrize("name", template_names())
def test_a_named_format(name):
    template = ChatTemplate(named_template(name), {"bos_token": "<s>", "eos_token": "</s>"})
    assert template.render(CHAT) == RENDERED[name]


@pytest.mark.slow
def test_a_base_model_says_that_it_completes_raw_text(model_copy):
    edit_json(model_copy / "tokenizer_config.json", chat_template=None)

    def run(*flags):
        job = ["--model", model_copy, "--prompt", "Hi", "--max-new-tokens", "1", "--ui", "print", *flags]
        command = [sys.executable, "-m", "treadle_tui", "run", *job]
        return subprocess.run(command, check=True, capture_output=True, text=True, cwd=model_copy).stderr

    assert run().count("completed as raw text") == 1
    assert "raw text" not in run("--chat-template", "chatml", "--chat-template-kwargs", '{"a": 1}')


def test_a_template_file_replaces_the_model_s_and_takes_variables(tiny_model, tmp_path):
    source = "{% for m in messages %}\n{{ m.content }}<repo_name>\n{% endfor %}\n{{ 'Hm' if thinking }}\n"
    path = tmp_path / "mine.jinja"
    path.write_text(source, encoding="utf-8-sig", newline="\r\n")
    request = Request(messages=CHAT, chat_template_kwargs={"thinking": True}, max_new_tokens=1)
    theirs = AutoTokenizer.from_pretrained(tiny_model)
    expected = theirs.apply_chat_template(CHAT, chat_template=source, thinking=True, tokenize=False)
    assert prepare(tiny_model, request, chat_template=str(path)).text == expected
    assert expected.endswith("Hm")

    checkpoint = Checkpoint.open(tiny_model, options=Options(chat_template=str(path)))
    assert checkpoint.eos_ids == {2, theirs.convert_tokens_to_ids("<repo_name>")}
    results = [
        Engine(tiny_model, chat_template=each).generate([request])[0] for each in (str(path), "chatml", None)
    ]
    assert len({result.engine.chat_template for result in results}) == 3


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (None, "neither a file nor one of alpaca, "),
        ("", "no chat template"),
        ("messages\n{% if %}", r"jinja:2: "),
    ],
)
def test_a_bad_template_is_refused_before_the_model_is_looked_for(tmp_path, source, message):
    if source is not None:
        (tmp_path / "mine.jinja").write_text(source)
    with pytest.raises(OptionError, match=message):
        Engine(tmp_path, chat_template=str(tmp_path / "mine.jinja"))
