"""A LoRA adapter, as PEFT saves it."""

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray


class LowRank(Struct, frozen=True):
    """weight + up @ down, with every scale folded into `up`."""

    down: NDArray[np.float32]  # [rank, inputs]
    up: NDArray[np.float32]  # [outputs, rank]


class Adapter(Struct, frozen=True):
    key: str  # a hash of the content and the scale
    updates: dict[str, LowRank]  # by the name of the checkpoint's tensor, as in `Linear.weights`
