"""A layer's experts as the kernels take them, with the buffers that their slots pass through."""

from typing import Self

import torch
from msgspec import Struct
from torch import Tensor

from treadle.backends.cuda.holdings import Holdings
from treadle.backends.cuda.matrices import Shape
from treadle.backends.program import Experts, Linear
from treadle.errors import CheckpointError

RECORD_WORDS = 3  # of a Choice and of a Band in ext/cuda/kernels.h


class Mixture(Struct, frozen=True, kw_only=True):
    count: int
    chosen: int
    renormalises: bool
    inner: int
    up_bits: int
    down_bits: int
    matrices: Tensor  # the addresses of those that the holdings keep
    inputs: Tensor
    expanded: Tensor
    results: Tensor
    choices: Tensor
    bands: Tensor

    @classmethod
    def of(cls, op: Experts, holdings: Holdings, rows: int) -> Self:
        up, down = (holdings.shapes[each] for each in op.experts[0])
        for expert in op.experts:
            if [holdings.shapes[each] for each in expert] != [up, down]:
                raise CheckpointError(
                    f"{expert[0].weights[0]} has other bits than its layer's first expert, "
                    "which needs --device cpu"
                )
        addresses = [[holdings.matrix(expert[part]).data_ptr() for expert in op.experts] for part in (0, 1)]

        def slots(name: str, width: int, dtype: torch.dtype) -> Tensor:
            return holdings.buffer(("slots", name), rows * op.chosen, width, dtype=dtype)

        return cls(
            count=len(op.experts),
            chosen=op.chosen,
            renormalises=op.renormalises,
            inner=down.inputs,
            up_bits=up.bits,
            down_bits=down.bits,
            matrices=holdings.card.upload(torch.tensor(addresses, dtype=torch.int64)),
            inputs=slots("inputs", up.inputs, torch.bfloat16),
            expanded=slots("expanded", down.inputs, torch.bfloat16),
            results=slots("results", down.outputs, torch.float32),
            choices=slots("choices", RECORD_WORDS, torch.int32),
            bands=slots("bands", RECORD_WORDS, torch.int32),
        )


def slot_bytes(op: Experts, shapes: dict[Linear, Shape]) -> int:
    up, down = (shapes[each] for each in op.experts[0])
    return 2 * (up.inputs + down.inputs) + 4 * (down.outputs + 2 * RECORD_WORDS)
