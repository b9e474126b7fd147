// What the kernels of a product share: its operands, and how its results are written.
#pragma once

#include "vector.h"

namespace treadle {
namespace {

struct Product {
    const Matrix& matrix;
    const Activations& activations;
    const Epilogue& epilogue;
    Bundle bundle;
    Outputs outputs;
};

// `rows` begin at the panel's first output.
template <int R, class Gate, class Ungated>
INLINE void write_strip(const Epilogue epilogue, Rows rows, int panel, int row, int column,
                        Floats (&totals)[R][2], Gate gate, Ungated ungated) {
    const int first = panel * kPanelColumns + column;
    const auto write = [&](float* to, Floats x) { store(to, epilogue.accumulate ? load(to) + x : x); };
    UNROLL for (int r = 0; r < R; ++r) {
        float* target = rows.data + (row + r) * rows.stride + column;
        Floats low = totals[r][0], high = totals[r][1];
        if (epilogue.bias)
            low += load(epilogue.bias + first), high += load(epilogue.bias + first + kHalfPanel);
        if (epilogue.gated) {
            write(target, gate(low) * high);
        } else {
            write(target, ungated(low));
            write(target + kHalfPanel, ungated(high));
        }
    }
}

template <int R>
INLINE void write_strip(const Product& product, int index, int row, int column, Floats (&totals)[R][2]) {
    write_strip(
        product.epilogue, product.outputs[index], product.bundle[index], row, column, totals,
        [](Floats x) { return silu(x); }, [](Floats x) { return x; });
}

}  // namespace
}  // namespace treadle
