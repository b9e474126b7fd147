"""A LoRA adapter as the kernels take it: on each GPU, a table with an entry for every op."""

import torch
from torch import Tensor

from treadle._cuda import CHUNK, MAX_RANK
from treadle.backends.cuda.balancing import Balancing
from treadle.backends.cuda.holdings import Holdings
from treadle.backends.cuda.matrices import padded, stacked
from treadle.backends.packing import round_up
from treadle.backends.program import Linear, Program
from treadle.checkpoint import Tensors
from treadle.checkpoint.adapter import Adapter
from treadle.errors import CheckpointError


class BoundAdapter:
    def __init__(
        self, adapter: Adapter, program: Program, tensors: Tensors, parts: list[tuple[Holdings, range]]
    ):
        self.ops: set[Linear] = set()
        self.tables: list[int] = []  # addresses
        self._held: list[Tensor] = []
        for holdings, ops in parts:
            entries = [(0, 0, 0)] * len(program.ops)  # each a LowRank of ext/cuda/kernels.h
            for index in ops:
                op = program.ops[index]
                if isinstance(op, Linear) and adapter.updates.keys() & op.weights:
                    (down, up), shape = _joined(adapter, op, tensors, holdings.balancing), holdings.shapes[op]
                    entries[index] = (
                        self._upload(holdings, padded(down, len(down), round_up(down.shape[1], CHUNK))),
                        self._upload(holdings, padded(up, len(up), shape.outputs)),
                        len(down),
                    )
                    self.ops.add(op)
            self.tables.append(self._upload(holdings, torch.tensor(entries, dtype=torch.int64)))
            holdings.card.synchronise()  # the next step may use another stream

    def _upload(self, holdings: Holdings, tensor: Tensor) -> int:
        self._held.append(holdings.card.upload(tensor))
        return self._held[-1].data_ptr()


def _joined(adapter: Adapter, op: Linear, tensors: Tensors, balancing: Balancing) -> tuple[Tensor, Tensor]:
    """One update for all of a product's weights: [rank, inputs], and [rank, outputs]."""
    down, ups = adapter.joined(op.weights, tensors.shapes)
    if len(down) > MAX_RANK:
        raise CheckpointError(f"the ranks for {' and '.join(op.weights)} add up to more than {MAX_RANK}")
    down, up = balancing.to_inputs(op, down), balancing.to_outputs(op, stacked(ups, gated=op.gated))
    return torch.from_numpy(down), torch.from_numpy(up).T
