"""How near a batch's experts come to the rate at which this computer can read them.

python -m benchmarks.experts [q8|q4]
"""

import sys
from collections.abc import Iterator
from typing import Any

from benchmarks import limits
from benchmarks.families import PUBLISHED, REPEATS, llama_beside, mixture_of, ready, seconds
from benchmarks.random_models import JOBS, decoding, open_model, print_table, random_model
from treadle.backends.weights import PackedWeights
from treadle.checkpoint import Checkpoint
from treadle.models import build_program
from treadle.options import WeightFormat

MIXTURES = "mixtral", "qwen3_moe", "granitemoe"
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


if __name__ == "__main__":
    print_table(rows(*sys.argv[1:] or ["stored"]))
