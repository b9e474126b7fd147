"""How near a batch's experts come to the rate at which this computer can read them.

python -m benchmarks.experts [--weights q8]
python -m benchmarks.experts MODEL FILE.gguf ...  # a mixture's files against `--weights q4`, early and later
"""

import argparse
from collections.abc import Iterator
from typing import Any, get_args

import numpy as np

from benchmarks import limits
from benchmarks.families import PUBLISHED, REPEATS, llama_beside, mixture_of, ready, seconds
from benchmarks.random_models import HISTORY, JOBS, decoding, open_model, print_table, random_model, span
from treadle.backends.weights import PackedWeights
from treadle.checkpoint import Checkpoint
from treadle.models import build_program
from treadle.options import WeightFormat

MIXTURES = "mixtral", "qwen3_moe", "granitemoe"
POSITIONS = {
    "The first 64": (
        [span(0, 40, stop=41)],
        [span(job, 40, stop=41) for job in range(JOBS)],
        [span(job, 0, stop=64) for job in range(4)],
    ),
    "256 to 512": (decoding(1), decoding(JOBS), [span(0, HISTORY - 256)]),
}
EXPERTS_OP = -1  # among the runner's kinds of op


def cells(family: str, weights: WeightFormat) -> list[str]:
    backend: Any
    with random_model(family, PUBLISHED[family][1]) as folder:
        backend, program = open_model(folder, weights=weights)
        checkpoint = Checkpoint.open(str(folder))
        build_program(checkpoint, tensors := checkpoint.tensors())
        placed = PackedWeights(program, tensors, weights).placed
    llama, _ = ready("llama", llama_beside(program), weights=weights)
    mixture, spans = mixture_of(program), decoding(JOBS)
    assert mixture
    # Random routers choose evenly.
    busy = 1 - (1 - mixture.chosen / len(mixture.experts)) ** JOBS
    read = busy * program.attention.layers * sum(placed[op].matrix.nbytes for op in mixture.linears)

    def in_experts() -> float:
        before = backend.runner.seconds[EXPERTS_OP]
        backend.logits(spans)
        return backend.runner.seconds[EXPERTS_OP] - before

    own, llamas = map(min, zip(*[(in_experts(), seconds(llama, spans)) for _ in range(REPEATS)], strict=True))
    times = own, read / limits.measure().memory_bytes_per_s, llamas
    return [f"{read / 1e6:,.0f} MB", *(f"{time * 1000:.0f} ms" for time in times)]


def rows(weights: WeightFormat) -> Iterator[list[str]]:
    yield ["Model type", "Chosen experts", "Their products", "A plain read of them", "Llama's whole step"]
    for family in MIXTURES:
        yield [f"`{family}`", *cells(family, weights)]


def files(model: str, *paths: str) -> Iterator[list[str]]:
    yield ["File", "Positions", "1 job", f"{JOBS} jobs", "Prefill"]
    q4, _ = open_model(model, weights="q4", kv="q8")
    for path in paths:
        backend, _ = open_model(path, kv="q8")
        for name, steps in POSITIONS.items():
            times = [
                [(seconds(backend, spans), seconds(q4, spans)) for _ in range(REPEATS)] for spans in steps
            ]
            yield [path, name, *(f"{own / other:.2f}" for own, other in np.min(times, axis=1))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("paths", nargs="*", metavar="MODEL FILE")
    parser.add_argument("--weights", choices=get_args(WeightFormat), default="stored")
    arguments = parser.parse_args()
    if len(arguments.paths) == 1:
        parser.error("a model needs files to compare it with")
    print_table(files(*arguments.paths) if arguments.paths else rows(arguments.weights))


if __name__ == "__main__":
    main()
