"""What one GPU holds of a model: weights, the buffers that rows pass through, and the cache."""

from collections.abc import Callable, Hashable

import numpy as np
import torch
from torch import Tensor

from treadle import _cpu, _cuda
from treadle.backends.cpu import CACHE_BITS
from treadle.backends.cuda.balancing import Balancing
from treadle.backends.cuda.card import Card
from treadle.backends.cuda.matrices import Shape, as_tensor, load_matrix, padded, stacked
from treadle.backends.program import Attention, Linear
from treadle.checkpoint import Tensors
from treadle.options import CacheFormat


def cache_shape(attention: Attention, kv: CacheFormat) -> _cuda.CacheShape:
    return _cuda.CacheShape(attention.heads, attention.kv_heads, attention.head_width, *CACHE_BITS[kv])


class Holdings:
    """Each thing is made when it is first asked for, and kept, so that binding ops again is quick."""

    def __init__(
        self,
        card: Card,
        tensors: Tensors,
        shapes: dict[Linear, Shape],
        processor: _cpu.Processor,
        balancing: Balancing,
    ):
        self.card = card
        self.shapes = shapes
        self.balancing = balancing
        self._tensors = tensors
        self._processor = processor
        self._held: dict[Hashable, Tensor] = {}
        self._buffers: dict[Hashable, Tensor] = {}

    def matrix(self, op: Linear) -> Tensor:
        return self._once(
            op,
            lambda: load_matrix(
                op, self.shapes[op], self._tensors, self.card, self._processor, self.balancing
            ),
        )

    def table(self, name: str) -> Tensor:
        return self._once(name, lambda: self.card.upload(as_tensor(self._tensors.read(name))))

    def vector(self, names: tuple[str, ...], width: int, *, gated: bool = False) -> Tensor:
        def load() -> Tensor:
            joined = stacked([self._tensors.read(name).astype(np.float32) for name in names], gated=gated)
            return self.card.upload(padded(as_tensor(joined), width))

        return self._once(names, load)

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
