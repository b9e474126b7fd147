"""Checks the kernels on this GPU against the reference executor, on the model's first layer and its head."""

import math
from array import array

import numpy as np
from msgspec.structs import replace

from treadle.backends.batch import PAGE_TOKENS, Span
from treadle.backends.cuda.holdings import Holdings
from treadle.backends.cuda.pipeline import Pipeline
from treadle.backends.program import LOGITS, Experts, KeepOutputs, Linear, Normalise, Op, Program
from treadle.backends.reference import ReferenceBackend
from treadle.checkpoint import Tensors
from treadle.errors import TreadleError
from treadle.options import CacheFormat, Options, WeightFormat

# How far rounding may move the logits, as a share of their spread. Unrelated ones are 1.4 apart.
WEIGHT_ERRORS: dict[WeightFormat, float] = {"stored": 0.1, "q8": 0.15, "q4": 0.55}
CACHE_ERRORS: dict[CacheFormat, float] = {"f16": 0, "q8": 0.15, "q6": 0.3, "q4": 0.55}
# A prompt, some drafts and a decode, which between them reach each kind of kernel and a second split.
STEPS = (130, 12, 1)
PAGES = -(-sum(STEPS) // PAGE_TOKENS)
OUTPUTS = 4


def compare_with_reference(
    program: Program, tensors: Tensors, options: Options, first: Holdings, last: Holdings, *, threads: int
) -> None:
    error = np.max(_errors(program, tensors, options, first, last, threads), initial=0)
    limit = math.hypot(WEIGHT_ERRORS[options.weights], CACHE_ERRORS[options.cache_format])
    if not error <= limit:
        raise TreadleError(
            f"the kernels on {first.card.name} disagree with the reference executor: logits are off by "
            f"{error:.0%}, where rounding explains {limit:.0%}. `treadle doctor` checks each format, "
            "and --device cpu avoids the GPU"
        )


def _steady(op: Op) -> Op:
    """Every row gets the same two experts, since rounding may tip a choice between more."""
    if isinstance(op, Experts):
        return replace(op, experts=op.experts[:2], chosen=len(op.experts[:2]))
    return op


def _errors(
    program: Program, tensors: Tensors, options: Options, first: Holdings, last: Holdings, threads: int
) -> list[float]:
    head = program.ops[program.layer_ends[-1] :]
    assert isinstance(head[0], Linear | Normalise)
    layer = [_steady(op) for op in program.ops[: program.layer_ends[0]] if not isinstance(op, KeepOutputs)]
    short = replace(
        program,
        ops=(*layer, KeepOutputs((head[0].source,)), *head),
        layer_ends=(len(layer),),
        attention=replace(program.attention, layers=1),
    )
    cuts = [(first, range(len(layer))), (last, range(len(layer), len(short.ops)))]
    parts = [(first, range(len(short.ops)))] if first is last else cuts
    native = Pipeline(short, parts, options, pages=PAGES, rows=STEPS[0])
    reference = ReferenceBackend(short, tensors, pages=PAGES, threads=threads, on_loading=lambda _: None)

    tokens = array("i", np.random.default_rng(0).integers(program.buffers[LOGITS], size=sum(STEPS)).tolist())
    errors, start = [], 0
    for rows in STEPS:
        span = Span(tokens, start, start + rows, (), array("i", range(PAGES)), min(rows, OUTPUTS), None)
        native.run([span])
        truth, start = reference.logits([span]), span.stop
        # A model that gives NaN is not the kernels' fault, and its jobs will say so.
        if np.isfinite(truth).all() and truth.std() > 0:
            errors.append((native.whole_rows(slice(span.outputs)) - truth).std() / truth.std())
    return errors
