// Products with 12-bit codes, which lie in three planes. kernels.h has the layout.
#pragma once

#include "product.h"

namespace treadle {
namespace {

// A tile takes two neighbouring vectors of outputs at a time. With 8 lanes, that is a line of each plane.
constexpr int kPairBytes = 2 * sizeof(Ints);
// A little slower a row than kTileRows where that is less, but worth it when it saves one of few tiles.
constexpr int kMostTileRows = 6;

// Within one plane.
INLINE size_t half_bytes(const Matrix& matrix) { return size_t(matrix.inputs) / 8 * kLineBytes; }
INLINE size_t plane_bytes(const Matrix& matrix) { return 2 * matrix.panel_count * half_bytes(matrix); }

// Asks for the planes ahead of a panel's tiles, at an even rate, and at their end for the next matrix's.
class PlanePrefetcher {
public:
    INLINE PlanePrefetcher(const Matrix& matrix, int panel, int rows, int tiles, Upcoming upcoming)
        : stride_((kPairBytes + tiles - 1) / tiles),
          end_(uintptr_t(matrix.panels) + plane_bytes(matrix)),
          sequel_(uintptr_t(upcoming.start)) {
        // The first tile goes through a panel faster than all of them together.
        const size_t bytes = 2 * half_bytes(matrix),
                     overtaken = kPairBytes == kLineBytes ? bytes - bytes / tiles : bytes;
        next_ = uintptr_t(matrix.panels) + panel * bytes + overtaken +
                kLeadBytesPerRow * lesser(rows, kMostTileRows);
        if (panel == matrix.panel_count - 1)
            fetch(reinterpret_cast<const void*>(sequel_ + kPlanes * plane_bytes(matrix)), 4 * kLineBytes);
    }

    // The next matrix is nearly always shaped like this one.
    INLINE void turn() {
        if (next_ >= end_) next_ += sequel_ - end_, end_ = UINTPTR_MAX;
    }

    INLINE void step(size_t pitch) {
        UNROLL for (int plane = 0; plane < kPlanes; ++plane)
            fetch(reinterpret_cast<const void*>(next_ + plane * pitch), kPairBytes);
        next_ += stride_;
    }

private:
    // More rows leave memory idle, so an early request costs them less than a late one.
    static constexpr int kLeadBytesPerRow = 512;
    uintptr_t next_, stride_, end_, sequel_;
};

// Taking in each plane in turn gives the last quarter's codes.
INLINE Ints take_in(Ints last, Ints stored) { return Ints(UnsignedShorts(last ^ stored) << 4); }

// Adds a word from each quarter of a block. `lines` are the block's activations. The two vectors are `apart`,
// and the planes a `pitch` from each other.
template <int R>
INLINE void dot_quarters(Ints (&sums)[R][2], const uint8_t* weights, size_t apart, size_t pitch,
                         const uint8_t* const (&lines)[2]) {
    const auto read = [&](int plane, int v) { return load<Ints>(weights + plane * pitch + v * apart); };
    const auto add = [&](int quarter, Ints left, Ints right) __attribute__((always_inline)) {
        const uint8_t* codes = lines[quarter / 2] + quarter % 2 * kLineBytes / 2;
        UNROLL for (int r = 0; r < R; ++r) {
            const Ints x = splat(load<int32_t>(codes + r * kLineBytes));
            dot_shorts(sums[r][0], left, x), dot_shorts(sums[r][1], right, x);
        }
    };
    Ints last[2] = {};
    UNROLL for (int plane = 0; plane < kPlanes; ++plane) {
        const Ints left = in_register(read(plane, 0)), right = in_register(read(plane, 1));
        add(plane, left, right);
        if constexpr (R <= kTileRows)
            last[0] = in_register(take_in(last[0], left)), last[1] = in_register(take_in(last[1], right));
    }
    if constexpr (R > kTileRows) {  // the sums leave no registers for `last`, so the planes are read again
        asm volatile("" : : : "memory");
        UNROLL for (int plane = 0; plane < kPlanes; ++plane)
            last[0] = take_in(last[0], read(plane, 0)), last[1] = take_in(last[1], read(plane, 1));
    }
    add(kPlanes, last[0], last[1]);
}

// R rows times one of the bundle's panels.
template <int R>
__attribute__((noinline)) void multiply_plane_tile(const Product& product, int index, int row,
                                                   PlanePrefetcher& shared_prefetcher) {
    constexpr bool kInOneHalf = kPairBytes <= kLineBytes;
    const Matrix& matrix = product.matrix;
    const size_t groups = matrix.inputs / matrix.group, rows = product.activations.rows;
    const size_t pitch = plane_bytes(matrix), apart = kInOneHalf ? sizeof(Ints) : half_bytes(matrix);
    PlanePrefetcher prefetcher = shared_prefetcher;
    const Rows target = product.outputs[index];
    Floats totals[kTilesAcross][R][2];
    UNROLL for (int r = 0; r < R; ++r) {
        // The weights have pushed the target out of the caches since it was last used.
        fetch(target.data + (row + r) * target.stride, kPanelColumns * sizeof(float));
        // `= {}` would be a string instruction, which is slow to start.
        UNROLL for (int s = 0; s < kTilesAcross; ++s)
            totals[s][r][0] = totals[s][r][1] = Floats{};
    }
    UNROLL for (unsigned column = 0; column < kPanelColumns; column += 2 * kLanes) {
        const size_t half = 2 * product.bundle[index] + column / kHalfPanel, place = column % kHalfPanel * 4;
        const uint8_t* weights = matrix.panels + half * half_bytes(matrix) + place;
        const uint8_t* scales = matrix.panels + kPlanes * pitch + half * groups * kLineBytes + place;
        const uint8_t* codes = product.activations.codes + row * kLineBytes;
        const GroupScale* row_scales = product.activations.scales + row;
        for (size_t g = 0; g < groups; ++g, row_scales += rows, scales += kLineBytes) {
            __builtin_prefetch(scales + 4 * kLineBytes);
            prefetcher.turn();
            Ints sums[R][2] = {};
            for (int block = 0; block < matrix.group; block += kBlockInputs, codes += 2 * rows * kLineBytes) {
                ROLLED for (int word = 0; word < kLineBytes / 2; word += 4, weights += kLineBytes) {
                    prefetcher.step(pitch);
                    dot_quarters(sums, weights, apart, pitch,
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
    shared_prefetcher = prefetcher;
    UNROLL for (int s = 0; s < kTilesAcross; ++s)
        write_strip(product, index, row, s * kLanes, totals[s]);
}

INLINE void multiply_planes(const Product& product, int first_row, int end_row, Upcoming upcoming) {
    const int rows = end_row - first_row, most = rows > 2 * kMostTileRows ? kTileRows : kMostTileRows;
    const int tiles = (rows + most - 1) / most;
    for (int index = 0; index < product.bundle.count; ++index) {
        PlanePrefetcher prefetcher(product.matrix, product.bundle[index], rows, tiles, upcoming);
        for (int row = first_row, left = tiles; left; --left) {
            const int height = (end_row - row + left - 1) / left;
            with_tile_rows<kMostTileRows>(
                height, [&]<int R>() { multiply_plane_tile<R>(product, index, row, prefetcher); });
            row += height;
        }
    }
}

}  // namespace
}  // namespace treadle
