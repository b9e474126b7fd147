"""Tiny random checkpoints, saved by transformers."""

import json
import shutil
from pathlib import Path
from string import ascii_lowercase

from tokenizers import Tokenizer, decoders, normalizers, processors
from tokenizers.models import BPE

from treadle.checkpoint.store import locate
from treadle.options import DEFAULT_MODEL

TOKENIZER_FILES = ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"]

TINY_LLAMA = {
    "vocab_size": 49152,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "tie_word_embeddings": True,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def make_tiny_llama(folder, *, dtype="bfloat16", shards=1, **config_overrides):
    """Saves a random Llama with SmolLM2's tokenizer and template. The same arguments give the same weights.

    `dtype` is a torch dtype or its name. With `shards` above 1 there are at least two weight files.
    """
    # Imported here so that tests which need no tiny model do not wait for them.
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    folder = Path(folder)
    model = LlamaForCausalLM(LlamaConfig(**TINY_LLAMA | config_overrides))
    randomise(model)
    model.to(getattr(torch, dtype) if isinstance(dtype, str) else dtype)

    # Measured on the layers alone, or they would all share a file beside the far larger embedding.
    layer_bytes = sum(parameter.nbytes for parameter in model.model.layers.parameters())
    model.save_pretrained(folder, max_shard_size=layer_bytes // (shards - 1) if shards > 1 else "50GB")
    smol = locate(DEFAULT_MODEL, lambda _: None).fetch(TOKENIZER_FILES)
    for name in TOKENIZER_FILES:
        shutil.copyfile(smol / name, folder / name)
    return folder


def randomise(model):
    """transformers' own values give flat attention, norms of 1 and biases of 0, which all hide mistakes."""
    import torch
    from transformers.pytorch_utils import Conv1D

    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        module = model.get_submodule(name.rpartition(".")[0])
        if parameter.ndim > 1:
            parameter.data = noise * 1.5 * parameter.shape[0 if isinstance(module, Conv1D) else -1] ** -0.5
        else:
            kind = type(module).__name__  # Gemma's norms add the 1 themselves
            parameter.data = noise * 0.2 + (
                "Norm" in kind and "Gemma" not in kind and name.endswith("weight")
            )


def edit_json(path, **changes):
    """Sets top-level keys of a JSON file, which need not exist yet. None removes a key."""
    content = (json.loads(path.read_text()) if path.exists() else {}) | changes
    path.write_text(json.dumps({key: value for key, value in content.items() if value is not None}))


def write_sentencepiece_tokenizer(folder, **settings):
    """Gives a checkpoint a small tokenizer like Llama 2's: byte fallback, and a BOS before raw text."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *ascii_lowercase]
    merges = [("▁", "t"), ("h", "e"), ("▁t", "he"), ("▁", "c"), ("a", "t"), ("▁c", "at"), ("▁", "▁")]
    vocabulary = {piece: index for index, piece in enumerate(pieces + ["".join(pair) for pair in merges])}
    tokenizer = Tokenizer(BPE(vocabulary, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    tokenizer.add_special_tokens(pieces[:3])
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    )
    for name in TOKENIZER_FILES:
        (folder / name).unlink(missing_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    defaults = {
        "tokenizer_class": "LlamaTokenizer",
        "bos_token": "<s>",
        "eos_token": "</s>",
        "chat_template": "{% for m in messages %}{{ bos_token }}[{{ m.role }}] {{ m.content }}{% endfor %}",
    }
    edit_json(folder / "tokenizer_config.json", **defaults | settings)
