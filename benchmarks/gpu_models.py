"""On a GPU, each family against Llama and each format against `--weights q4`, in layers like Llama-3.2-3B's.

PYTHONPATH=tests python -m benchmarks.gpu_models families [MODEL_TYPE ...]
PYTHONPATH=tests python -m benchmarks.gpu_models formats
"""

import math
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import transformers

from benchmarks.families import (
    COMMON,
    FAMILIES,
    GATED,
    HISTORY,
    JOBS,
    fill_cache,
    open_model,
    print_table,
    random_model,
    span,
)
from benchmarks.formats import PACKERS
from formats.ggufs import write_gguf
from formats.packers import write_quantised
from treadle.backends import host

LAYERS, REPEATS, PROMPTS = 4, 30, 4
# What the settings of families.py are multiplied by.
WIDER = dict.fromkeys(("hidden_size", "intermediate_size", "moe_intermediate_size"), 4) | dict.fromkeys(
    ("num_attention_heads", "num_key_value_heads", "head_dim", "query_pre_attn_scalar", "rotary_dim"), 2
)
STEPS = {
    "One job": [span(0, HISTORY - 1)],
    f"{JOBS} jobs": [span(job, HISTORY - 1) for job in range(JOBS)],
    f"{PROMPTS * HISTORY:,} prompt tokens": [span(job, 0) for job in range(PROMPTS)],
}


def widened(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: value * WIDER[key] if key in WIDER else value for key, value in (COMMON | settings).items()}


def ready(path: Path, **options: Any) -> tuple[Any, int]:
    options |= {"device": "cuda", "kv": "f16", "step_tokens": PROMPTS * HISTORY}
    backend, kv_heads = open_model(path, host.usable_threads(), **options)
    fill_cache(backend)
    return backend, kv_heads


def cells(backend: Any, other: Any) -> Iterator[str]:
    """For each step, the GPU's median time, and in brackets that over the other's. They take turns."""

    def seconds(each: Any, spans: list[Any]) -> float:
        runner = each.pipeline.stages[0].runner
        before = runner.busy_seconds
        each.pipeline.run(spans)
        return runner.busy_seconds - before

    for spans in STEPS.values():
        own, others = np.median(
            [[seconds(backend, spans), seconds(other, spans)] for _ in range(REPEATS)], axis=0
        )
        yield f"{own * 1e6:,.0f} µs ({own / others:.2f})"


def families(*chosen: str) -> Iterator[list[str]]:
    def made(model_type: str, settings: dict[str, Any]) -> tuple[Any, int]:
        with random_model(model_type, settings, LAYERS) as folder:
            return ready(folder)

    @cache
    def llama(kv_heads: int) -> Any:
        return made("llama", widened(GATED) | {"num_key_value_heads": kv_heads})[0]

    yield ["Model type", *STEPS]
    for family in chosen or FAMILIES:
        backend, kv_heads = made(family, widened(FAMILIES[family]))
        yield [f"`{family}`", *cells(backend, llama(kv_heads))]


def once_for_each_shape(pack: Callable[..., Any]) -> Callable[..., Any]:
    """The packers are slow, and only the time is of interest here."""
    packed = {}

    def pack_once(weight: Any) -> Any:
        parts, meant = packed[weight.shape] = packed.get(weight.shape) or pack(weight)
        return {name: part.copy() for name, part in parts.items()}, meant

    return pack_once


def formats() -> Iterator[list[str]]:
    with random_model("llama", widened(GATED), LAYERS) as source, tempfile.TemporaryDirectory() as folder:

        def write(name: str) -> Path:
            path = Path(folder) / name
            if name in PACKERS:
                pack, settings = PACKERS[name]
                return write_quantised(source, path, (once_for_each_shape(pack), settings))[0]
            return write_gguf(source, path.with_suffix(".gguf"), name.split()[1], vocabulary)

        names, words = [*PACKERS, "GGUF Q4_0", "GGUF Q8_0"], list(map(str, range(COMMON["vocab_size"])))
        vocabulary = {"tokenizer.ggml.tokens": words, "tokenizer.ggml.token_type": [1] * len(words)}
        with ThreadPoolExecutor() as pool:
            paths = list(pool.map(write, names))
        own = {f"`--weights {weights}`": ready(source, weights=weights)[0] for weights in ("q4", "q8")}
        backends = own | {name: ready(path)[0] for name, path in zip(names, paths, strict=True)}
    yield ["Format", "Bits a weight", *STEPS]
    for name, backend in backends.items():
        holdings = backend.pipeline.stages[0].holdings
        count = sum(math.prod(holdings.tensors.shapes[each]) for op in holdings.shapes for each in op.weights)
        bits = 8 * sum(shape.nbytes for shape in holdings.shapes.values()) / count
        yield [name, f"{bits:.1f}", *cells(backend, backends["`--weights q4`"])]


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as os.environ["TREADLE_CACHE"]:
        print_table({"families": families, "formats": formats}[sys.argv[1]](*sys.argv[2:]))
