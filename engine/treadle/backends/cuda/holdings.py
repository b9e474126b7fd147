"""What one GPU holds of a model: weights, the buffers that rows pass through, and the cache."""

from collections.abc import Callable, Hashable

import numpy as np
import torch
from msgspec import Struct
from torch import Tensor

from treadle import _cpu, _cuda
from treadle.backends.centres import key_centres
from treadle.backends.cpu import CACHE_BITS
from treadle.backends.cuda.balancing import Balancing
from treadle.backends.cuda.card import Card
from treadle.backends.cuda.matrices import Shape, Stack, as_tensor, load_matrix, padded, stacked
from treadle.backends.program import Attention, Linear, Op, Program
from treadle.backends.weight_cache import WeightCache
from treadle.checkpoint import Tensors
from treadle.checkpoint.codes import as_permutation
from treadle.options import CacheFormat


def cache_shape(attention: Attention, kv: CacheFormat) -> _cuda.CacheShape:
    return _cuda.CacheShape(attention.heads, attention.kv_heads, attention.head_width, *CACHE_BITS[kv])


def table_bytes(name: str, tensors: Tensors) -> int:
    return tensors.nbytes_when_read(name) // (2 if tensors.layout(name) else 1)


class Weights(Struct, frozen=True):
    """A stack's matrices, as the runner takes them."""

    shape: Shape
    data: Tensor
    order: Tensor | None
    arranged: Tensor | None  # room for the operand's rows in that order


class Holdings:
    """Each thing is made when it is first asked for, and kept, so that binding ops again is quick."""

    def __init__(
        self,
        card: Card,
        tensors: Tensors,
        shapes: dict[Linear, Shape],
        processor: _cpu.Processor,
        balancing: Balancing,
        cache: WeightCache,
    ):
        self.card = card
        self.shapes = shapes
        self.balancing = balancing
        self.tensors = tensors
        self._processor = processor
        self._cache = cache
        self._held: dict[Hashable, Tensor] = {}
        self._centres: dict[Op, Tensor | None] = {}
        self._buffers: dict[Hashable, Tensor] = {}

    def matrices(self, stack: Stack) -> Tensor:
        """[product, outputs, bytes]. A stack that was loaded also serves for its first few products."""

        def load() -> Tensor:
            shape = self.shapes[stack[0]]
            matrices = self.card.empty((len(stack), shape.outputs, shape.output_bytes), torch.uint8)
            recipe, packed = [(op, self.shapes[op]) for op in stack], shape.bits < 16
            if packed and (saved := self._cache.read(recipe, matrices.nbytes)) is not None:
                return matrices.copy_(torch.from_numpy(saved.copy()).view(matrices.shape))
            for op, matrix in zip(stack, matrices, strict=True):
                load_matrix(op, self.shapes[op], self.tensors, matrix, self._processor, self.balancing)
            if packed:
                self._cache.write(recipe, matrices.cpu().numpy())
            return matrices

        return self._once(stack[0], load)

    def weights(self, stack: Stack, rows: int, *, copies_rows: bool = False) -> Weights:
        shape, orders = self.shapes[stack[0]], [self.shapes[op].order for op in stack]

        def load() -> Tensor:
            table = np.full((len(stack), shape.inputs), -1, np.int32)
            for row, order in zip(table, map(as_permutation, orders), strict=True):
                inputs = np.arange(shape.inputs) if order is None else order
                row[: len(inputs)] = inputs
            return self.card.upload(torch.from_numpy(table))

        order = self._once((stack, "order"), load) if any(orders) else None
        arranged, width = None, shape.arranged_width
        if copies_rows or any(orders):
            arranged = self.buffer(("arranged", len(stack) > 1, width), rows, width, dtype=torch.bfloat16)
        return Weights(shape, self.matrices(stack), order, arranged)

    def table(self, name: str) -> Tensor:
        def load() -> Tensor:
            table = as_tensor(self.tensors.read(name))
            return self.card.upload(table.half() if self.tensors.layout(name) else table)

        return self._once(name, load)

    def vector(self, names: tuple[str, ...], width: int, *, gated: bool = False) -> Tensor:
        def load() -> Tensor:
            joined = stacked([self.tensors.read(name).astype(np.float32) for name in names], gated=gated)
            return self.card.upload(padded(as_tensor(joined), width))

        return self._once(names, load)

    def centres(self, program: Program, index: int) -> Tensor | None:
        """For the store at `index`."""
        store = program.ops[index]
        if store not in self._centres:
            centres = key_centres(program, index, self.tensors)
            self._centres[store] = None if centres is None else self.card.upload(torch.from_numpy(centres))
        return self._centres[store]

    def buffer(
        self, name: Hashable, *shape: int, dtype: torch.dtype = torch.float32, zeroed: bool = False
    ) -> Tensor:
        if name not in self._buffers or self._buffers[name].shape != shape:
            made = self.card.empty(shape, dtype)
            self._buffers[name] = made.zero_() if zeroed else made
        return self._buffers[name]

    def _once(self, key: Hashable, make: Callable[[], Tensor]) -> Tensor:
        if key not in self._held:
            self._held[key] = make()
        return self._held[key]
