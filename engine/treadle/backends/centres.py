"""What a cache may leave out of its keys, since a softmax cancels whatever they all share."""

import numpy as np

from treadle.backends.batch import Floats
from treadle.backends.program import Attend, Linear, Program, RotateAndStore
from treadle.checkpoint import Tensors

# Radians a token. A pair this slow is nearer its start than zero for 4,096 tokens.
SLOW_FREQUENCY = 1 / 4096


def key_centres(program: Program, index: int, tensors: Tensors) -> Floats | None:
    """For the store at `index`, the bias of each KV head's slow pairs, to be taken from its keys once turned.

    Qwen2.5's key biases are hundreds long, which would drown the rest of a key in the cache's rounding.
    """
    product, store, attend = program.ops[index - 1 : index + 2]
    assert isinstance(product, Linear) and isinstance(store, RotateAndStore) and isinstance(attend, Attend)
    if not product.biases or product.activation or store.head_norms or attend.scoring.soft_cap:
        return None
    attention, rotation = program.attention, store.rotation
    biases = np.concatenate([tensors.read(name).astype(np.float32) for name in product.biases])
    keys = biases.reshape(-1, attention.head_width)[attention.heads :][: attention.kv_heads]
    factors = np.zeros(attention.head_width, np.float32)
    slow = np.array(rotation.frequencies * 2) <= SLOW_FREQUENCY
    factors[: len(slow)] = slow * rotation.magnitude
    return centres.ravel() if (centres := keys * factors).any() else None
