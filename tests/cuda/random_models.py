"""Random Llama checkpoints that need no download: each token is its own word."""

import json
import os
from array import array

import numpy as np
import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models

from treadle.backends.batch import PAGE_TOKENS, Span
from treadle.backends.loading import load_backend
from treadle.checkpoint import Checkpoint
from treadle.models import build_program
from treadle.options import Options
from treadle.selfcheck import llama_shapes

THREADS = 8 if os.environ.get("TREADLE_TEST_GPU") else 1
SMALL = {
    "model_type": "llama",
    "vocab_size": 203,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 1024,
    "tie_word_embeddings": True,
}


def write_model(folder, *, dtype=torch.bfloat16, words=None, **changes):
    config, generator, tensors = SMALL | changes, torch.Generator().manual_seed(0), {}
    for name, shape in llama_shapes(config).items():
        noise = torch.randn(shape, generator=generator)
        spread = 1.5 * shape[1] ** -0.5 if len(shape) == 2 else 0.2
        tensors[name] = (noise * spread + ("norm" in name)).to(dtype)
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    vocabulary = {f"w{token}": token for token in range(words or config["vocab_size"])}
    Tokenizer(models.WordLevel(vocabulary, "w0")).save(str(folder / "tokenizer.json"))
    return folder


def open_backend(folder, pages=8, **options):
    """The GPU's, without its warm-up, unless the options name a backend or a device."""
    checkpoint = Checkpoint.open(str(folder))
    tensors = checkpoint.tensors()
    arguments = build_program(checkpoint, tensors), tensors, Options(**{"step_tokens": 256} | options)
    keywords = {"pages": pages, "threads": THREADS, "on_loading": lambda _: None}
    if options.keys() & {"backend", "device"}:
        return load_backend(*arguments, **keywords)
    from treadle.backends.cuda.backend import CudaBackend

    return CudaBackend(*arguments, **keywords, warm_up=False)


def random_tokens(count, seed=0):
    return np.random.default_rng(seed).integers(3, 200, size=count).tolist()


def span_of(tokens, start=0, stop=None, *, first_page=0, outputs=None, adapter=None):
    """Its pages go backwards, so that no kernel can take them to be in order."""
    stop = len(tokens) if stop is None else stop
    pages = array("i", reversed(range(first_page, first_page - (-len(tokens) // PAGE_TOKENS))))
    outputs = stop - start if outputs is None else outputs
    return Span(array("i", tokens), start, stop, (), pages, outputs, None, adapter=adapter)


def logits_in_steps(backend, tokens, *cuts, **keywords):
    steps = zip((0, *cuts), (*cuts, len(tokens)), strict=True)
    return np.concatenate([backend.logits([span_of(tokens, *step, **keywords)]) for step in steps])
