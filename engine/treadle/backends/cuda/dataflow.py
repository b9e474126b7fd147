"""What the ops of a Program need from one another, which decides what each kernel writes."""

from itertools import pairwise

from msgspec import Struct

from treadle.backends.program import (
    LOGITS,
    ROUTES,
    Attend,
    Embed,
    Experts,
    KeepOutputs,
    Linear,
    Normalise,
    Op,
    Program,
    RmsNorm,
    RotateAndStore,
)
from treadle.errors import CheckpointError


class Needs(Struct, frozen=True):
    values: bool  # in float32
    operand: bool  # in bfloat16, for a product
    norm: RmsNorm | None  # of that product


def needs_of(buffer: str, later: tuple[Op, ...]) -> Needs:
    """What the later ops read of a buffer before they replace it."""
    values, norms = buffer == LOGITS and not later, set()
    for op in later:
        match op:
            case KeepOutputs():
                values |= buffer in op.buffers
                break
            case RotateAndStore():
                values |= op.source == buffer
            case Linear() if op.source == buffer:
                norms.add(op.norm)
            case Experts() if op.source == buffer:
                norms.add(None)
            case Experts():
                values |= buffer in {ROUTES, op.target}
                if op.target == buffer:
                    break
            case Normalise():
                values |= op.source == buffer or (op.target == buffer and op.accumulate)
                if op.target == buffer:
                    break
            case Linear() | Embed() | Attend() if op.target == buffer:
                values |= not isinstance(op, Attend) and op.accumulate
                break
    if len(norms) > 1:
        raise CheckpointError(f"the GPU's kernels cannot put {buffer} through two different norms")
    return Needs(values, bool(norms), norms.pop() if norms else None)


def layer_ranges(program: Program) -> list[range]:
    """The first takes in the embedding, and the last the head."""
    return [range(*ends) for ends in pairwise([0, *program.layer_ends[:-1], len(program.ops)])]
