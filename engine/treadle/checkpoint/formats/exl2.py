"""EXL2, where each group of a matrix has a width of its own."""

import math

import numpy as np

from treadle.checkpoint.codes import Codes, Layout, as_order, unpacked
from treadle.checkpoint.formats.layers import Layer
from treadle.checkpoint.stored import Stored, quantised

WIDTHS = (2, 3, 4, 5, 6, 8)
PADDED_TO = 32  # outputs


def read_layer(layer: Layer, *, true_outputs: int | None) -> Stored:
    """The file does not say how many of its outputs are padding."""
    words = layer.take("q_weight", ("I32",), None, None)
    peaks = layer.take("q_scale_max", ("F16",), None)
    (rows, padded), [groups] = words.shape, peaks.shape
    if padded % 8:
        raise layer.misshapen("q_weight", words)
    outputs = true_outputs if true_outputs and 0 <= padded - true_outputs < PADDED_TO else padded
    scale_codes = layer.take("q_scale", ("I32",), groups, padded // 8)
    table = layer.take("q_groups", ("I16",), 2 * groups).read().view(np.uint16).astype(np.int64)
    widths, first_rows = table[::2], np.append(table[1::2], rows)
    heights = np.diff(first_rows)
    if first_rows[0] or (heights <= 0).any() or not np.isin(widths, WIDTHS).all() or (heights % widths).any():
        raise layer.fault("q_groups", "is no table of widths and rows for its q_weight")
    starts = np.append(0, np.cumsum(heights * 32 // widths))
    inputs = int(starts[-1])
    places = layer.take("q_invperm", ("I32", "I16"), inputs).read()
    places = places.view(np.uint16) if places.dtype == np.int16 else places
    if not np.array_equal(np.sort(places), np.arange(inputs)):
        raise layer.fault("q_invperm", "is no permutation")
    if layer.has("q_perm"):  # only the inverse of the other
        layer.take("q_perm", ("I32", "I16"), inputs)

    wide_ends = starts[1:][widths > 4]
    layout = Layout(
        bits=int(widths.max()),
        group=math.gcd(*starts[:-1].tolist()) or inputs,
        order=as_order(np.argsort(places)),
        narrow_from=int(wide_ends.max()) if len(wide_ends) else None,
    )

    def read() -> Codes:
        packed, codes = words.read()[:, :outputs], np.empty((outputs, inputs), np.uint8)
        for index, bits in enumerate(widths.tolist()):
            values = unpacked(packed[first_rows[index] : first_rows[index + 1]].T, bits)
            codes[:, starts[index] : starts[index + 1]] = values + (layout.middle - (1 << (bits - 1)))
        # The quantiser chose its codes against scales that were rounded to float16 twice, like these.
        levels = (unpacked(scale_codes.read(), 4)[:, :outputs].astype(np.float16) + 1) ** 2
        with np.errstate(all="ignore"):  # scales that are not finite are reported when they are packed
            scales = levels * (peaks.read() / np.float16(256))[:, None]
        owners = np.searchsorted(starts, np.arange(0, inputs, layout.group), side="right") - 1
        return Codes(layout, codes, scales[owners].T.astype(np.float32))

    return quantised((outputs, inputs), layer.nbytes, layout, read)
