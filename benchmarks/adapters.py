"""What LoRA adapters cost the native CPU executor, in milliseconds a step."""

import time
from array import array
from statistics import median

import numpy as np

from treadle.backends import host
from treadle.backends.batch import Span
from treadle.backends.cpu import CpuBackend
from treadle.backends.program import LOGITS, Linear
from treadle.checkpoint import Checkpoint
from treadle.checkpoint.adapter import Adapter, LowRank
from treadle.models import build_program
from treadle.options import DEFAULT_MODEL

RANK, JOBS, REPEATS = 16, 20, 25
STEPS = {"1 job decodes": (1, 1), "20 jobs decode": (JOBS, 1), "4 prompts of 64 tokens": (4, 64)}


def main() -> None:
    checkpoint, random = Checkpoint.open(DEFAULT_MODEL), np.random.default_rng(0)
    tensors = checkpoint.tensors()
    program = build_program(checkpoint, tensors)
    backend = CpuBackend(
        program,
        tensors,
        pages=JOBS,
        threads=host.usable_threads(),
        on_loading=lambda _: None,
        weights="q8",
        kv="f16",
        instruction_set=host.instruction_set(),
    )

    def update(outputs: int, inputs: int) -> LowRank:
        down, up = (random.standard_normal(shape, np.float32) for shape in [(RANK, inputs), (outputs, RANK)])
        return LowRank(down / 100, up / 100)

    names = [
        name for op in program.ops if isinstance(op, Linear) and op.target != LOGITS for name in op.weights
    ]
    adapter = Adapter("", {name: update(*tensors.shapes[name]) for name in names})
    bound, tokens = [backend.bind(adapter) for _ in range(4)], array("i", range(100, 164))

    print("| Step | No adapter | One adapter | Four adapters |\n|---|---|---|---|")
    for step, (jobs, rows) in STEPS.items():
        seconds: dict[int, list[float]] = {0: [], 1: [], 4: []}
        for _ in range(REPEATS):
            for count, taken in seconds.items():
                spans = [
                    Span(
                        tokens,
                        64 - rows,
                        64,
                        (),
                        array("i", [job]),
                        1,
                        None,
                        None,
                        bound[job % count] if count else None,
                    )
                    for job in range(jobs)
                ]
                start = time.perf_counter()
                backend.logits(spans)
                taken.append(time.perf_counter() - start)
        print(f"| {step} |", *(f"{median(taken) * 1000:.1f} |" for taken in seconds.values()))


if __name__ == "__main__":
    main()
