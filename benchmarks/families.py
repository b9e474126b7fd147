"""Each family against a Llama that does the same arithmetic, on random weights as wide as GPT-2's.

python -m benchmarks.families             # speed
python -m benchmarks.families --kl        # what the narrow formats cost
"""

import argparse
import os
import tempfile
from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from time import thread_time
from typing import Any, get_args

import tokenizers
import torch
import transformers

from benchmarks.accuracy import mean_kl, reference_logits
from treadle.backends.batch import PAGE_TOKENS, Backend, Span
from treadle.backends.loading import load_backend
from treadle.checkpoint import Checkpoint
from treadle.models import build_program
from treadle.options import Options, WeightFormat

VOCABULARY, HISTORY, PROMPT, JOBS, REPEATS = 8192, 512, 256, 16, 7
PAGES = HISTORY // PAGE_TOKENS
COMMON = {"vocab_size": VOCABULARY, "hidden_size": 768, "num_attention_heads": 12, "pad_token_id": None}
COMMON |= {"bos_token_id": 1, "eos_token_id": 2, "tie_word_embeddings": False}
# Three matrices of 2,048 are as much work as two of 3,072, which is the others' default.
GATED = {"intermediate_size": 2048, "num_key_value_heads": 4, "head_dim": 64}
PLAIN = {"intermediate_size": 3072}
# As long as the history, so that a window saves no work.
WINDOW = {"sliding_window": HISTORY}
# Baichuan is left out, since its Program is Llama's.
FAMILIES: dict[str, dict[str, Any]] = {
    "llama": GATED,
    "mistral": GATED | WINDOW,
    "mixtral": GATED | {"intermediate_size": 1024},
    "qwen2": GATED,
    "qwen3": GATED,
    "qwen3_moe": GATED | {"moe_intermediate_size": 256, "num_experts": 32, "norm_topk_prob": True},
    "gemma": GATED,
    "gemma2": GATED | WINDOW | {"query_pre_attn_scalar": 64},
    "gemma3_text": GATED | WINDOW | {"query_pre_attn_scalar": 64},
    "phi": PLAIN,
    "phi3": GATED,
    "stablelm": GATED,
    "glm": GATED,
    "glm4": GATED,
    "gpt2": {},
    "gptj": {"rotary_dim": 16},
    "gpt_neox": PLAIN,
    "falcon": {},
    "opt": {},
    "bloom": {},
    "mpt": {},
    "gpt_bigcode": {},
    "starcoder2": PLAIN | WINDOW | {"num_key_value_heads": 4},
}
FORMATS: dict[str, dict[str, Any]] = {
    "Stored": {},
    "`q8` weights": {"weights": "q8", "kv": "f16"},
    "`q4` weights": {"weights": "q4", "kv": "f16"},
    "`q8` cache": {"kv": "q8"},
    "`q6` cache": {"kv": "q6"},
    "`q4` cache": {"kv": "q4"},
}
TOKENS = array("i", torch.randint(VOCABULARY, (HISTORY,), generator=torch.manual_seed(0)).tolist())
NOISE = torch.randn(1 << 24, generator=torch.manual_seed(0)).bfloat16()


@contextmanager
def random_model(model_type: str, settings: dict[str, Any], layers: int) -> Iterator[Path]:
    config = transformers.AutoConfig.for_model(model_type, num_hidden_layers=layers, **COMMON | settings)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.to_empty(device="cpu")
    for index, (name, parameter) in enumerate(model.named_parameters()):
        if parameter.ndim > 1:
            noise, count = NOISE[1009 * index :], parameter.numel()
            noise = (noise.repeat(count // len(noise) + 1) if count > len(noise) else noise)[:count].view(
                parameter.shape
            )
            inputs = parameter.shape[0 if model_type == "gpt2" and ".h." in name else -1]
            # Gemma scales its embeddings up to where the others' begin.
            unit = parameter is model.get_input_embeddings().weight and not model_type.startswith("gemma")
            parameter.data = noise * (1 if unit else inputs**-0.5)
        else:  # Gemma's norms add the 1 themselves
            parameter.data.fill_(name.endswith("weight") and not model_type.startswith("gemma"))
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        tokenizers.Tokenizer(tokenizers.models.BPE()).save(f"{folder}/tokenizer.json")
        yield Path(folder)


def open_model(folder: Path, threads: int = 1, **options: Any) -> tuple[Backend, int]:
    """With its number of KV heads."""
    checkpoint = Checkpoint.open(str(folder))
    program = build_program(checkpoint, tensors := checkpoint.tensors())
    backend = load_backend(
        program,
        tensors,
        Options(**{"device": "cpu"} | options),
        pages=JOBS * PAGES,
        threads=threads,
        on_loading=lambda _: None,
    )
    return backend, program.attention.kv_heads


def span(job: int, start: int, outputs: int = 1) -> Span:
    tokens = TOKENS[job:] + TOKENS[:job]
    return Span(tokens, start, HISTORY, (), array("i", range(job * PAGES, (job + 1) * PAGES)), outputs, None)


def fill_cache(backend: Backend) -> None:
    backend.logits([span(0, 0)])
    for page in range(PAGES, JOBS * PAGES):
        backend.copy_page(page % PAGES, page)


def shortest_times(backends: list[Backend], spans: list[Span]) -> list[float]:
    """The back ends take turns, so that they meet the same disturbances."""
    times: list[list[float]] = [[] for _ in backends]
    for _ in range(REPEATS):
        for backend, own in zip(backends, times, strict=True):
            began = thread_time()
            backend.logits(spans)
            own.append(thread_time() - began)
    return [min(own) for own in times]


def speeds(families: list[str], layers: int, weights: WeightFormat) -> Iterator[list[str]]:
    steps = {
        "One job": [span(0, HISTORY - 1)],
        f"{JOBS} jobs": [span(job, HISTORY - 1) for job in range(JOBS)],
        f"{PROMPT} prompt tokens": [span(0, HISTORY - PROMPT)],
    }

    def ready(model_type: str, settings: dict[str, Any]) -> tuple[Backend, int]:
        with random_model(model_type, settings, layers) as folder:
            backend, kv_heads = open_model(folder, weights=weights)
        fill_cache(backend)
        return backend, kv_heads

    @cache
    def llama(kv_heads: int) -> Backend:
        return ready("llama", GATED | {"num_key_value_heads": kv_heads})[0]

    yield ["Model type", *steps]
    for family in families:
        backend, kv_heads = ready(family, FAMILIES[family])
        pairs = [shortest_times([backend, llama(kv_heads)], spans) for spans in steps.values()]
        yield [f"`{family}`", *(f"{own * 1000:.1f} ms ({own / llamas:.2f})" for own, llamas in pairs)]


def divergences(families: list[str], layers: int) -> Iterator[list[str]]:
    yield ["Model type", *FORMATS]
    whole = Span(TOKENS, 0, PROMPT, (), array("i", range(PAGES)), PROMPT, None)
    for family in families:
        with random_model(family, FAMILIES[family], layers) as folder:
            truth = reference_logits(folder, TOKENS[:PROMPT].tolist())
            results = (open_model(folder, **options)[0].logits([whole]) for options in FORMATS.values())
            yield [f"`{family}`", *(f"{mean_kl(truth, logits.tobytes()):.0e}" for logits in results)]


def print_table(rows: Iterator[list[str]]) -> None:
    for number, row in enumerate(rows):
        print(f"| {' | '.join(row)} |", flush=True)
        if number == 0:
            print("|---" * len(row) + "|")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=list(FAMILIES))
    parser.add_argument("--layers", type=int, help="6, or 2 with --kl")
    parser.add_argument("--weights", choices=get_args(WeightFormat), default="stored")
    parser.add_argument("--kl", action="store_true")
    arguments = parser.parse_args()
    transformers.logging.disable_progress_bar()
    rows = (
        divergences(arguments.families, arguments.layers or 2)
        if arguments.kl
        else speeds(arguments.families, arguments.layers or 6, arguments.weights)
    )
    # Packed weights are kept on disk, and these are of no use again.
    with tempfile.TemporaryDirectory() as os.environ["TREADLE_CACHE"]:
        print_table(rows)


if __name__ == "__main__":
    main()
