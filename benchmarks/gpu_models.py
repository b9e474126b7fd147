"""On a GPU, each family against Llama and each format against `--weights q4`, in layers of published shapes.

PYTHONPATH=tests python -m benchmarks.gpu_models families [MODEL_TYPE ...]
PYTHONPATH=tests python -m benchmarks.gpu_models formats
"""

import math
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.families import PUBLISHED, llama_beside, ready
from benchmarks.formats import PACKERS
from benchmarks.random_models import (
    HISTORY,
    JOBS,
    VOCABULARY,
    decoding,
    open_model,
    print_table,
    random_model,
    span,
)
from formats.ggufs import write_gguf
from formats.packers import write_quantised

REPEATS, PROMPTS = 30, 4
OPTIONS = {"device": "cuda", "kv": "f16", "step_tokens": PROMPTS * HISTORY}
STEPS = {
    "One job": decoding(1),
    f"{JOBS} jobs": decoding(JOBS),
    f"{PROMPTS * HISTORY:,} prompt tokens": [span(job, 0, HISTORY) for job in range(PROMPTS)],
}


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
    yield ["Model type", *STEPS]
    for family in chosen or PUBLISHED:
        backend, program = ready(family, PUBLISHED[family][1], **OPTIONS)
        yield [f"`{family}`", *cells(backend, ready("llama", llama_beside(program), **OPTIONS)[0])]


def once_for_each_shape(pack: Callable[..., Any]) -> Callable[..., Any]:
    """The packers are slow, and only the time is of interest here."""
    packed = {}

    def pack_once(weight: Any) -> Any:
        parts, meant = packed[weight.shape] = packed.get(weight.shape) or pack(weight)
        return {name: part.copy() for name, part in parts.items()}, meant

    return pack_once


def formats() -> Iterator[list[str]]:
    with random_model("llama", PUBLISHED["llama"][1]) as source, tempfile.TemporaryDirectory() as folder:

        def write(name: str) -> Path:
            path = Path(folder) / name
            if name in PACKERS:
                pack, settings = PACKERS[name]
                return write_quantised(source, path, (once_for_each_shape(pack), settings))[0]
            return write_gguf(source, path.with_suffix(".gguf"), name.split()[1], vocabulary)

        names, words = [*PACKERS, "GGUF Q4_0", "GGUF Q8_0"], list(map(str, range(VOCABULARY)))
        vocabulary = {"tokenizer.ggml.tokens": words, "tokenizer.ggml.token_type": [1] * len(words)}
        with ThreadPoolExecutor() as pool:
            paths = list(pool.map(write, names))
        own = {
            f"`--weights {weights}`": open_model(source, weights=weights, **OPTIONS)[0]
            for weights in ("q4", "q8")
        }
        backends = own | {
            name: open_model(path, **OPTIONS)[0] for name, path in zip(names, paths, strict=True)
        }
    yield ["Format", "Bits a weight", *STEPS]
    for name, backend in backends.items():
        holdings = backend.pipeline.stages[0].holdings
        count = sum(math.prod(holdings.tensors.shapes[each]) for op in holdings.shapes for each in op.weights)
        bits = 8 * sum(shape.nbytes for shape in holdings.shapes.values()) / count
        yield [name, f"{bits:.1f}", *cells(backend, backends["`--weights q4`"])]


if __name__ == "__main__":
    print_table({"families": families, "formats": formats}[sys.argv[1]](*sys.argv[2:]))
