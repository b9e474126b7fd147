// Products with 12-bit codes, which lie in three planes. kernels.h has the layout.
#pragma once

#include "product.h"

namespace treadle {
namespace {

// Bytes of a plane that a tile's pair of vectors spans in a step.
constexpr int kPairBytes = 2 * sizeof(Ints);
constexpr int kPlaneLeadBytes = 2048;

struct Planes {
    size_t half_bytes, pitch;  // from one half panel to the next, and from plane to plane
    uintptr_t ahead;           // what to ask for next in the first plane
    size_t stride;             // how far that moves in a step
};

// Adds a word from each quarter of a block, for two vectors of outputs. `lines` are the block's activations.
template <int R>
INLINE void dot_quarters(Ints (&sums)[R][2], const uint8_t* weights, size_t apart, size_t pitch,
                         const uint8_t* const (&lines)[2]) {
    Ints last[2] = {};
    UNROLL for (int quarter = 0; quarter <= kPlanes; ++quarter) {
        Ints pair[2];
        UNROLL for (int v = 0; v < 2; ++v)
            pair[v] = quarter < kPlanes ? load<Ints>(weights + v * apart + quarter * pitch) : last[v];
        UNROLL for (int r = 0; r < R; ++r) {
            const Ints x =
                splat(load<int32_t>(lines[quarter / 2] + r * kLineBytes + quarter % 2 * kLineBytes / 2));
            dot_shorts(sums[r][0], pair[0], x), dot_shorts(sums[r][1], pair[1], x);
        }
        UNROLL for (int v = 0; v < 2; ++v)
            last[v] = Ints(UnsignedShorts(last[v] ^ pair[v]) << 4);
    }
}

// R rows times one of the bundle's panels, two neighbouring vectors of outputs at a time.
template <int R>
__attribute__((noinline)) void multiply_plane_tile(const Product& product, int index, int row, Planes& planes) {
    constexpr bool kInOneHalf = kPairBytes <= kLineBytes;
    const Matrix& matrix = product.matrix;
    const size_t groups = matrix.inputs / matrix.group, rows = product.activations.rows;
    auto [half_bytes, pitch, ahead, stride] = planes;
    Floats totals[kTilesAcross][R][2];
    // One by one, since `= {}` becomes a string instruction that is slow to start.
    UNROLL for (int r = 0; r < R; ++r) {
        UNROLL for (int s = 0; s < kTilesAcross; ++s)
            totals[s][r][0] = totals[s][r][1] = Floats{};
    }
    ROLLED for (unsigned column = 0; column < kPanelColumns; column += 2 * kLanes) {
        const size_t half = 2 * product.bundle[index] + column / kHalfPanel, place = column % kHalfPanel * 4;
        const uint8_t* weights = matrix.panels + half * half_bytes + place;
        const uint8_t* scales = matrix.panels + kPlanes * pitch + half * groups * kLineBytes + place;
        const uint8_t* codes = product.activations.codes + row * kLineBytes;
        const GroupScale* row_scales = product.activations.scales + row;
        for (size_t g = 0; g < groups; ++g, row_scales += rows, scales += kLineBytes) {
            __builtin_prefetch(reinterpret_cast<const void*>(uintptr_t(scales) + 4 * kLineBytes));
            Ints sums[R][2] = {};
            for (int block = 0; block < matrix.group; block += kBlockInputs, codes += 2 * rows * kLineBytes) {
                ROLLED for (int word = 0; word < kLineBytes / 2; word += 4, weights += kLineBytes, ahead += stride) {
                    UNROLL for (int plane = 0; plane < kPlanes; ++plane)
                        fetch(reinterpret_cast<const void*>(ahead + plane * pitch), kPairBytes);
                    dot_quarters(sums, weights, kInOneHalf ? sizeof(Ints) : half_bytes, pitch,
                                 {codes + word, codes + rows * kLineBytes + word});
                }
            }
            UNROLL for (int v = 0; v < 2; ++v) {
                const unsigned first = column + v * kLanes;
                const Floats scale = load(scales + v * (kInOneHalf ? sizeof(Ints) : groups * kLineBytes));
                UNROLL for (int r = 0; r < R; ++r) {
                    Floats& total = totals[first % kHalfPanel / kLanes][r][first / kHalfPanel];
                    total = fma(to_floats(sums[r][v]), scale * row_scales[r].scale, total);
                }
            }
        }
    }
    planes.ahead = ahead;
    ROLLED for (int s = 0; s < kTilesAcross; ++s)
        write_strip(product, index, row, s * kLanes, totals[s]);
}

INLINE void multiply_planes(const Product& product, int first_row, int end_row) {
    const Matrix& matrix = product.matrix;
    const size_t half_bytes = size_t(matrix.inputs) / 8 * kLineBytes;
    const int tiles = (end_row - first_row + kTileRows - 1) / kTileRows;
    // A lone tile that takes a line a step reads each plane in order. Otherwise the tiles share the asking for
    // the next panel.
    const bool in_order = tiles == 1 && kPairBytes == kLineBytes;
    for (int index = 0; index < product.bundle.count; ++index) {
        const uint8_t* asked = matrix.panels + 2 * half_bytes * (product.bundle[index] + !in_order);
        Planes planes{half_bytes, 2 * half_bytes * matrix.panel_count, uintptr_t(asked) + kPlaneLeadBytes,
                      size_t(kPairBytes + tiles - 1) / tiles};
        for (int row = first_row, left = tiles; left; --left) {
            const int height = (end_row - row + left - 1) / left;
            with_tile_rows(height, [&]<int R>() { multiply_plane_tile<R>(product, index, row, planes); });
            row += height;
        }
    }
}

}  // namespace
}  // namespace treadle
