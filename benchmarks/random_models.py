"""Checkpoints of any family and size with random weights, and steps to run on them."""

import os
import tempfile
from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers

from treadle.backends import host
from treadle.backends.batch import PAGE_TOKENS, Backend, Span
from treadle.backends.loading import load_backend
from treadle.backends.program import Program
from treadle.checkpoint import Checkpoint
from treadle.models import build_program
from treadle.options import Options

HISTORY, JOBS = 512, 16
PAGES = HISTORY // PAGE_TOKENS
# The head is the same in every family, so it is kept too small to hide the layers.
VOCABULARY = 1024
COMMON = {"vocab_size": VOCABULARY, "tie_word_embeddings": False}
COMMON |= {"pad_token_id": None, "bos_token_id": 1, "eos_token_id": 2}
# No two are alike, so jobs choose their experts independently.
TOKENS = array("i", torch.randperm(VOCABULARY, generator=torch.manual_seed(0))[:HISTORY].tolist())
NOISE = torch.randn(1 << 24, generator=torch.manual_seed(0)).bfloat16()


@contextmanager
def random_model(model_type: str, settings: dict[str, Any]) -> Iterator[Path]:
    config = transformers.AutoConfig.for_model(model_type, **COMMON | settings)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.to_empty(device="cpu")
    for index, (name, parameter) in enumerate(model.named_parameters()):
        if parameter.ndim > 1:
            inputs = parameter.shape[0 if model_type == "gpt2" and ".h." in name else -1]
            # Gemma scales its embeddings up to where the others' begin.
            unit = parameter is model.get_input_embeddings().weight and not model_type.startswith("gemma")
            noise = NOISE[1009 * index :] * (1 if unit else inputs**-0.5)
            for part in parameter.data.view(-1).split(len(noise)):
                part.copy_(noise[: len(part)])
        else:  # Gemma's norms add the 1 themselves
            parameter.data.fill_(name.endswith("weight") and not model_type.startswith("gemma"))
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        del model, parameter
        words = {str(token): token for token in range(VOCABULARY)}
        tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "0")).save(f"{folder}/tokenizer.json")
        yield Path(folder)


def open_model(path: Path | str, **options: Any) -> tuple[Backend, Program]:
    """With a history in the cache for every job."""
    checkpoint = Checkpoint.open(str(path))
    program = build_program(checkpoint, tensors := checkpoint.tensors())
    backend = load_backend(
        program,
        tensors,
        Options(**{"device": "cpu"} | options),
        pages=JOBS * PAGES,
        threads=host.usable_threads(),
        on_loading=lambda _: None,
    )
    backend.logits([span(0, 0)])
    for page in range(PAGES, JOBS * PAGES):
        backend.copy_page(page % PAGES, page)
    return backend, program


def span(job: int, start: int, outputs: int = 1, stop: int = HISTORY) -> Span:
    tokens = TOKENS[job:] + TOKENS[:job]
    return Span(tokens, start, stop, (), array("i", range(job * PAGES, (job + 1) * PAGES)), outputs, None)


def decoding(jobs: int) -> list[Span]:
    return [span(job, HISTORY - 1) for job in range(jobs)]


def print_table(rows: Iterator[list[str]]) -> None:
    """The rows are worked out meanwhile, and the weights that they pack are not kept."""
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as os.environ["TREADLE_CACHE"]:
        for number, row in enumerate(rows):
            print(f"| {' | '.join(row)} |", flush=True)
            if number == 0:
                print("|---" * len(row) + "|")
