"""GPTQ and AWQ, which share their tensors' names. AutoRound writes one or the other."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.checkpoint.codes import Bytes, Codes, Layout, as_order, unpacked
from treadle.checkpoint.formats.layers import Layer
from treadle.checkpoint.stored import Stored, quantised
from treadle.checkpoint.tensors import FLOAT_DTYPES

NIBBLE_OF_COLUMN = (0, 4, 1, 5, 2, 6, 3, 7)  # in a word of AWQ


def read_layer(layer: Layer, *, group_size: int, zeros_are_one_less: bool) -> Stored:
    scales = layer.take("scales", FLOAT_DTYPES, None, None)
    groups, outputs = scales.shape
    zeros, words = layer.take("qzeros", ("I32",), groups, None), layer.take("qweight", ("I32",), None, None)
    # Widths may differ from layer to layer, whatever the config says.
    bits, spare = divmod(32 * zeros.shape[1], outputs)
    if spare or not 2 <= bits <= 8:
        raise layer.misshapen("qzeros", zeros)
    is_awq = bits == 4 and words.shape[1] == zeros.shape[1]
    inputs, spare = (words.shape[0], 0) if is_awq else divmod(32 * words.shape[0], bits)
    if spare or not (is_awq or words.shape[1] == outputs):
        raise layer.misshapen("qweight", words)

    owners = _groups_of_inputs(layer, inputs, groups, group_size)
    order = np.argsort(owners, kind="stable")  # act-order scatters each group
    starts = np.flatnonzero(np.diff(owners[order])) + 1
    group = math.gcd(*starts.tolist()) or inputs
    owners = owners[order][::group]

    def read_offsets() -> Any:
        points: NDArray[Any] = _awq_columns(zeros.read()) if is_awq else unpacked(zeros.read(), bits)
        if zeros_are_one_less and not is_awq:
            points = (points + 1) & ((1 << bits) - 1)
        return np.subtract(points[owners].T, 1 << (bits - 1), dtype=np.float32)

    layout = Layout(bits=bits, group=group, has_offsets=bool(read_offsets().any()), order=as_order(order))

    def read() -> Codes:
        codes = _awq_columns(words.read()).T if is_awq else unpacked(words.read().T, bits)
        return Codes(
            layout,
            codes if layout.permutation is None else codes.take(layout.permutation, axis=1),
            scales.read()[owners].T.astype(np.float32),
            read_offsets() if layout.has_offsets else None,
        )

    return quantised((outputs, inputs), layer.nbytes, layout, read)


def _groups_of_inputs(layer: Layer, inputs: int, groups: int, group_size: int) -> NDArray[Any]:
    if layer.has("g_idx"):
        owners = layer.take("g_idx", ("I32", "I64"), inputs).read()
        if not 0 <= owners.min() <= owners.max() < groups:
            raise layer.fault("g_idx", f"names a group that is not among the layer's {groups}")
        if owners.any():  # some packers leave it all zeros
            return owners
    if group_size <= 0 or -(-inputs // group_size) != groups:  # this layer has a size of its own
        if inputs % groups:
            raise layer.fault("scales", f"has {groups} groups, which do not divide {inputs} inputs")
        group_size = inputs // groups
    return np.arange(inputs) // group_size


def _awq_columns(words: NDArray[Any]) -> Bytes:
    return unpacked(words, 4).reshape(len(words), -1, 8).take(NIBBLE_OF_COLUMN, 2).reshape(len(words), -1)
