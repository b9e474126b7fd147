"""A layer's experts as the kernels take them, with the buffers that their slots pass through."""

from typing import Self

import torch
from msgspec import Struct
from torch import Tensor

from treadle._cuda import LEAST_SLOT_ROWS
from treadle.backends.cuda.holdings import Holdings, Weights
from treadle.backends.cuda.matrices import Shape, stacks_of
from treadle.backends.program import Experts, Linear

RECORD_WORDS = 3  # of a Choice and of a Band in ext/cuda/kernels.h


class Mixture(Struct, frozen=True, kw_only=True):
    count: int
    chosen: int
    renormalises: bool
    up: Weights
    down: Weights
    expanded: Tensor
    results: Tensor
    choices: Tensor
    bands: Tensor

    @classmethod
    def of(cls, op: Experts, holdings: Holdings, rows: int) -> Self:
        (ups, downs), count = stacks_of(op), count_slots(op, rows)
        up, down = holdings.weights(ups, count, copies_rows=True), holdings.weights(downs, count)

        def slots(name: str, width: int, dtype: torch.dtype) -> Tensor:
            return holdings.buffer(("slots", name), count, width, dtype=dtype)

        return cls(
            count=len(op.experts),
            chosen=op.chosen,
            renormalises=op.renormalises,
            up=up,
            down=down,
            expanded=slots("expanded", up.shape.outputs // 2, torch.bfloat16),
            results=slots("results", down.shape.outputs, torch.float32),
            choices=slots("choices", RECORD_WORDS, torch.int32),
            bands=slots("bands", RECORD_WORDS, torch.int32),
        )


def count_slots(op: Experts, rows: int) -> int:
    return max(rows, LEAST_SLOT_ROWS) * op.chosen


def slot_bytes(op: Experts, shapes: dict[Linear, Shape]) -> int:
    up, down = (shapes[each] for each in op.experts[0])
    return 2 * (up.arranged_width + down.arranged_width) + up.outputs + 4 * (down.outputs + 2 * RECORD_WORDS)
