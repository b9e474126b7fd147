// Reads weights back out of a packed matrix, so that a quantised embedding can stay packed.
#pragma once

#include "kernels.h"

namespace treadle {

// Calls `take(input, weight)` for the first `count` inputs of one output. The codes have 4 or 8 bits, and are
// neither rotated nor permuted. `widen(halves, index)` reads a float16.
template <class Widen, class Take>
void unpack_output(const Matrix& matrix, int output, int count, Widen widen, Take take) {
    const int column = output % kPanelColumns, words = kPanelColumns * matrix.bits / 8;
    const int shift = column / words * 4, mask = (1 << matrix.bits) - 1;
    const uint8_t* codes = matrix.panels + output / kPanelColumns * matrix.panel_bytes;
    for (int first = 0; first < count; first += matrix.group) {
        const uint8_t* factors = codes + matrix.group * words;
        const float scale = widen(factors, column);
        const float zero = (mask + 1) / 2 + (matrix.has_offsets ? widen(factors, kPanelColumns + column) : 0);
        for (int i = 0; i < matrix.group && first + i < count; ++i)
            take(first + i,
                 scale * ((codes[(i / 4 * words + column % words) * 4 + i % 4] >> shift & mask) - zero));
        codes = factors + kPanelColumns * sizeof(uint16_t) * (1 + matrix.has_offsets);
    }
}

}  // namespace treadle
