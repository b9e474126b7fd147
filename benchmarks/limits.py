"""The hardware's measured rates, and the least time in which they allow a workload to run."""

import os
import subprocess
import tempfile
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from treadle.backends import host
from treadle.backends.batch import PAGE_TOKENS
from treadle.backends.cpu import cache_shape
from treadle.backends.program import LOGITS, Linear
from treadle.backends.weights import PackedWeights
from treadle.checkpoint import Checkpoint
from treadle.models import build_program
from treadle.options import Options

HERE = Path(__file__).parent


@dataclass(frozen=True)
class Limits:
    memory_bytes_per_s: float
    int16_ops_per_s: float
    int8_ops_per_s: float
    int4_ops_per_s: float


def measure() -> Limits:
    header = HERE.parent / "ext" / "cpu" / "isa" / f"{host.instruction_set()}.h"
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder) / "limits"
        flags = ["-std=c++20", "-O2", "-march=native", "-pthread", f'-DTREADLE_ISA_HEADER="{header}"']
        subprocess.run([os.environ.get("CXX", "c++"), *flags, HERE / "limits.cpp", "-o", program], check=True)
        output = subprocess.check_output([program, str(host.usable_threads())], text=True)
    return Limits(*map(float, output.split()))


def floor_seconds(
    limits: Limits,
    model: str,
    options: Options,
    prompts: list[list[int]],
    new_tokens: int,
    at_once: int,
) -> float:
    """Products and attention each take the longer of their arithmetic and their reading.

    A shared prefix is computed once, and read once a step. At best, its rows choose the same experts.
    """
    checkpoint = Checkpoint.open(model)
    tensors = checkpoint.tensors()
    program = build_program(checkpoint, tensors)
    attention = program.attention
    ordered = sorted(prompts)
    shared = [0] + [len(os.path.commonprefix(pair)) for pair in pairwise(ordered)]  # noqa: RUF071
    distinct = sum(map(len, ordered)) - sum(shared)
    decodes = len(prompts) * (new_tokens - 1)

    unchosen = {linear: 1 - op.chosen / len(op.experts) for op in program.mixtures for linear in op.linears}

    def operations(op: Linear) -> float:
        rows = (decodes + (len(prompts) if op.target == LOGITS else distinct)) * (1 - unchosen.get(op, 0))
        return 2 * rows * program.buffers[op.source] * program.buffers[op.target] * (1 + op.gated)

    packed = PackedWeights(program, tensors, options.weights)
    rates = dict.fromkeys((16, 12), limits.int16_ops_per_s)
    rates |= {8: limits.int8_ops_per_s, 4: limits.int4_ops_per_s}
    arithmetic = sum(operations(op) / rates[placed.format.bits] for op, placed in packed.placed.items())
    steps = new_tokens * len(prompts) / min(at_once, len(prompts))
    step_bytes = packed.nbytes - sum(
        share * packed.placed[op].matrix.nbytes for op, share in unchosen.items()
    )
    products = max(arithmetic, steps * step_bytes / limits.memory_bytes_per_s)

    pair_s = 4 * attention.layers * attention.heads * attention.head_width / limits.int16_ops_per_s
    token_s = (
        cache_shape(attention, options.cache_format).page_bytes / PAGE_TOKENS / limits.memory_bytes_per_s
    )
    prefill_pairs = (
        sum(len(prompt) ** 2 - known**2 for prompt, known in zip(ordered, shared, strict=True)) / 2
    )
    own_pairs = decodes * new_tokens / 2
    decode_pairs = own_pairs + (new_tokens - 1) * sum(map(len, prompts))
    tokens_read = own_pairs + (new_tokens - 1) * distinct
    return products + prefill_pairs * pair_s + max(decode_pairs * pair_s, tokens_read * token_s)
