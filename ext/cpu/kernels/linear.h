// Packed weights times quantised rows. Sums within a group are exact integers.
#pragma once

#include "vector.h"

namespace treadle {
namespace {

struct PanelProduct {
    const Matrix& matrix;
    const Activations& activations;
    const Epilogue& epilogue;
    Rows target;
    int panel;
    Prefetcher prefetcher;
};

// Narrow vectors go over a panel several times, so they need not ask for memory at every step.
constexpr int kStepsPerPrefetch = kTilesAcross;

// Adds some steps of each row's codes to the sums.
template <int Bits, int Steps, int R>
INLINE void dot_steps(Ints (&sums)[R][2], const uint8_t* weights, const uint8_t* codes,
                      Prefetcher& prefetcher) {
    UNROLL for (int step = 0; step < Steps; ++step, weights += Bits == 4 ? 64 : 128, codes += 4) {
        if (step % kStepsPerPrefetch == 0) prefetcher.step();
        Ints halves[2] = {load<Ints>(weights)};
        if constexpr (Bits == 4) {
            halves[1] = high_nibbles(halves[0]);
            halves[0] &= 0x0f0f0f0f;
        } else {
            halves[1] = load<Ints>(weights + 64);
        }
        UNROLL for (int r = 0; r < R; ++r) {
            const Ints x = splat(load<int32_t>(codes + r * kLineBytes));
            UNROLL for (int h = 0; h < 2; ++h) {
                if constexpr (Bits == 16) dot_shorts(sums[r][h], halves[h], x);
                if constexpr (Bits == 8) dot_bytes(sums[r][h], halves[h], x);
                if constexpr (Bits == 4) dot_nibbles(sums[r][h], halves[h], x);
            }
        }
    }
}

template <int R, class Gate, class Ungated>
INLINE void write_tile(const Epilogue epilogue, const Rows& rows, const int& panel, int row, int column,
                       Floats (&totals)[R][2], Gate gate, Ungated ungated) {
    const int first = panel * kPanelColumns + column;
    const auto write = [&](float* to, Floats x) { store(to, epilogue.accumulate ? load(to) + x : x); };
    UNROLL for (int r = 0; r < R; ++r) {
        float* target = rows.data + (row + r) * rows.stride;
        Floats low = totals[r][0], high = totals[r][1];
        if (epilogue.bias)
            low += load(epilogue.bias + first), high += load(epilogue.bias + first + kHalfPanel);
        if (epilogue.gated) {
            write(target + panel * kHalfPanel + column, gate(low) * high);
        } else {
            write(target + first, ungated(low));
            write(target + first + kHalfPanel, ungated(high));
        }
    }
}

// Groups of whole blocks go a line of codes at a time. Others go piecewise, and to keep the build short they
// have one tile for matrices with and without offsets.
enum class Form { plain, offsets, piecewise };

template <int Bits, Form F, int R>
__attribute__((noinline)) void multiply_tile(PanelProduct& product, int row, int column) {
    constexpr int kCodeBytes = Bits == 16 ? 2 : 1, kScaleBytes = Bits == 16 ? 4 : 2;
    constexpr int kRunBytes = F == Form::piecewise ? kPieceInputs * kCodeBytes : kLineBytes;
    const Matrix& matrix = product.matrix;
    const bool offsets = F == Form::offsets || (F == Form::piecewise && Bits != 16 && matrix.has_offsets);
    const int group = matrix.group, groups = matrix.inputs / group;
    const size_t rows = product.activations.rows;
    const uint8_t* codes = product.activations.codes + row * kLineBytes;
    const GroupScale* row_scales = product.activations.scales + row;
    const uint8_t* weights = matrix.panels + product.panel * matrix.panel_bytes;
    const auto load_scales = [&](const uint8_t* from, int half) {
        from += (half * kHalfPanel + column) * kScaleBytes;
        return Bits == 16 ? load(from) : load_halves(from);
    };
    Prefetcher prefetcher = product.prefetcher;

    Floats totals[R][2] = {};
    int in_line = 0;
    for (int g = 0; g < groups; ++g, row_scales += rows) {
        Ints sums[R][2];
        UNROLL for (int r = 0; r < R; ++r)
            sums[r][0] = sums[r][1] = Bits == 8 ? splat(row_scales[r].start) : Ints{};
        int runs = group * kCodeBytes / kRunBytes;
        do {
            if constexpr (Bits == 4 && kNibbleSumsAreShort) {
                Ints shorts[R][2] = {};
                dot_steps<Bits, kRunBytes / 4>(shorts, weights + column * 4, codes + in_line, prefetcher);
                UNROLL for (int r = 0; r < R; ++r) {
                    finish_nibbles(shorts[r][0], shorts[r][1]);
                    sums[r][0] += shorts[r][0], sums[r][1] += shorts[r][1];
                }
            } else {
                dot_steps<Bits, kRunBytes / 4>(sums, weights + column * 4, codes + in_line, prefetcher);
            }
            weights += kRunBytes / kCodeBytes * kPanelColumns * Bits / 8;
            if constexpr (F == Form::piecewise) in_line = (in_line + kRunBytes) % kLineBytes;
            if (in_line == 0) codes += rows * kLineBytes;
        } while (--runs);

        if constexpr (Bits == 4 && !kNibbleSumsAreShort) {
            UNROLL for (int r = 0; r < R; ++r)
                finish_nibbles(sums[r][0], sums[r][1]);
        }
        UNROLL for (int h = 0; h < 2; ++h) {
            const Floats scales = load_scales(weights, h);
            Floats zeros = splat(Bits == 4 ? -8.0f : 0.0f);
            if (offsets) zeros -= load_scales(weights + kPanelColumns * kScaleBytes, h);
            UNROLL for (int r = 0; r < R; ++r) {
                const GroupScale& row_scale = row_scales[r];
                Floats dot = to_floats(sums[r][h]);
                if (offsets || Bits == 4) dot = fma(zeros, splat(row_scale.sum), dot);
                totals[r][h] = fma(dot, scales * row_scale.scale, totals[r][h]);
            }
        }
        weights += kPanelColumns * kScaleBytes * (1 + offsets);
    }
    product.prefetcher = prefetcher;
    write_tile(
        product.epilogue, product.target, product.panel, row, column, totals,
        [](Floats x) { return silu(x); }, [](Floats x) { return x; });
}

template <int Bits, Form F>
void multiply_tiles(PanelProduct& product, int row, int end_row, int tiles) {
    for (; row < end_row; --tiles) {
        const int height = (end_row - row + tiles - 1) / tiles;  // even tiles: a low one wastes its loads
        for (int column = 0; column < kHalfPanel; column += kLanes)
            with_tile_rows(height, [&]<int R>() { multiply_tile<Bits, F, R>(product, row, column); });
        row += height;
    }
}

template <int Bits>
INLINE auto tiles_for(const Matrix& matrix) {
    if (matrix.group % kBlockInputs) return multiply_tiles<Bits, Form::piecewise>;
    if constexpr (Bits != 16) {
        if (matrix.has_offsets) return multiply_tiles<Bits, Form::offsets>;
    }
    return multiply_tiles<Bits, Form::plain>;
}

void multiply_panel(const Matrix& matrix, int panel, const Activations& activations, int first_row,
                    int end_row, const Epilogue& epilogue, Rows target, Upcoming upcoming) {
    const int tiles = (end_row - first_row + kTileRows - 1) / kTileRows;
    const int steps = tiles * (matrix.inputs / (matrix.bits == 16 ? 2 : 4));
    PanelProduct product{matrix, activations, epilogue, target, panel, {upcoming, steps}};
    const auto multiply = matrix.bits == 16  ? tiles_for<16>(matrix)
                          : matrix.bits == 8 ? tiles_for<8>(matrix)
                                             : tiles_for<4>(matrix);
    multiply(product, first_row, end_row, tiles);
}

}  // namespace
}  // namespace treadle
