"""A checkpoint's weights under transformers' names, read one tensor at a time."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from treadle.checkpoint.codes import Codes, Layout
from treadle.checkpoint.files import reading
from treadle.checkpoint.stored import Stored
from treadle.checkpoint.views import View
from treadle.errors import CheckpointError

FLOAT_DTYPES = ("BF16", "F16", "F32")
HASH_CHUNK_BYTES = 1 << 20


class Tensors:
    def __init__(self, files: Sequence[Path], stored: Mapping[str, Stored]):
        """`files` are those that the content hash covers."""
        for name, tensor in stored.items():
            if tensor.dtype not in FLOAT_DTYPES:
                raise CheckpointError(
                    f"{files[-1].parent}: tensor {name} is {tensor.dtype}; "
                    f"supported: {', '.join(FLOAT_DTYPES)}"
                )
        self.shapes = {name: tensor.shape for name, tensor in stored.items()}
        self.views: dict[str, View] = {}  # these names are in `shapes` too
        self.aliases: dict[str, str] = {}  # from names that an adapter may use, to those that the model does
        self._stored = stored
        self._hashed_files = tuple(filter(Path.exists, files))

    def define(self, name: str, view: View) -> None:
        """Lets a view of a stored tensor be read like one."""
        self.views[name] = view
        self.shapes[name] = view.shape(self.shapes[view.source])

    def read(self, name: str) -> NDArray[Any]:
        """A new array: in the stored dtype, or float32 if it is quantised."""
        # It gives numpy the bfloat16 that the readers ask for, and is too slow to import for a dry run.
        import ml_dtypes  # noqa: F401

        if view := self.views.get(name):
            return view.of(self.read(view.source))
        return self._stored[name].read()

    def layout(self, name: str) -> Layout | None:
        """None unless `codes` can give this matrix."""
        view = self.views.get(name) or View(name)
        coded = self._stored[view.source].coded if view.source in self._stored else None
        return coded.layout if coded and view.keeps_values and view.transposed == coded.transposed else None

    def codes(self, name: str) -> Codes:
        view = self.views.get(name) or View(name)
        coded = self._stored[view.source].coded
        assert coded
        return coded.read().rows(view.select)

    def nbytes(self, name: str) -> int:
        """As stored."""
        view = self.views.get(name)
        if view is None:
            return self._stored[name].nbytes
        outputs = self.shapes[view.source][-1 if view.transposed else 0]
        return self.nbytes(view.source) * self.shapes[name][0] // outputs

    def nbytes_when_read(self, name: str) -> int:
        return 4 * math.prod(self.shapes[name]) if self.layout(name) else self.nbytes(name)

    @cached_property
    def is_quantised(self) -> bool:
        return any(tensor.coded for tensor in self._stored.values())

    def is_dispensable(self, name: str) -> bool:
        """GPTQ's packers write a bias of zeros for a layer that has none."""
        weight = self._stored.get(name.removesuffix("bias") + "weight")
        return name.endswith(".bias") and bool(weight and weight.coded) and not self.read(name).any()

    def equal(self, first: str, second: str) -> bool:
        """A quantised tensor equals no other, which saves expanding it."""
        if self.layout(first) or self.layout(second):
            return False
        return np.array_equal(self.read(first), self.read(second))

    @cached_property
    def content_hash(self) -> str:
        digest = xxhash.xxh3_128()
        for path in self._hashed_files:
            with reading(path), path.open("rb") as file:
                while chunk := file.read(HASH_CHUNK_BYTES):
                    digest.update(chunk)
        return digest.hexdigest()
