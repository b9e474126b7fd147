// Reads weights back out of a packed matrix, so that a quantised embedding can stay packed.
#pragma once

#include "kernels.h"

namespace treadle {

// Writes one output's stored weights, whose codes have 4 or 8 bits. `widen(halves, index)` reads a float16.
template <class Widen>
void unpack_output(const Matrix& matrix, int output, Widen widen, float* weights) {
    const int column = output % kPanelColumns, words = kPanelColumns * matrix.bits / 8;
    const int shift = column / words * 4, mask = (1 << matrix.bits) - 1;
    const uint8_t* codes = matrix.panels + output / kPanelColumns * matrix.panel_bytes;
    for (int first = 0; first < matrix.inputs; first += matrix.group) {
        const uint8_t* factors = codes + matrix.group * words;
        const float scale = widen(factors, column);
        const float zero = (mask + 1) / 2 + (matrix.has_offsets ? widen(factors, kPanelColumns + column) : 0);
        for (int i = 0; i < matrix.group; ++i)
            *weights++ =
                scale * ((codes[(i / 4 * words + column % words) * 4 + i % 4] >> shift & mask) - zero);
        codes = factors + kPanelColumns * sizeof(uint16_t) * (1 + matrix.has_offsets);
    }
}

}  // namespace treadle
