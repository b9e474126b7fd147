// An adapter's term, up @ down @ row, in float32 whatever the weights beside it.
#pragma once

#include "quantise.h"

namespace treadle {
namespace {

constexpr int kReducedRows = 3;  // times kRanksAtOnce sums, which fit in sixteen registers

template <int R>
INLINE void reduce_tile(const float* down, int width, const float* const* sources, const float* units,
                        float* const* targets, int rank) {
    const size_t pitch = padded_to_lines(width);
    Floats sums[R][kRanksAtOnce] = {};
    const auto add = [&](int i, auto read) {
        Floats x[R];
        UNROLL for (int r = 0; r < R; ++r)
            x[r] = read(sources[r] + i);
        UNROLL for (int k = 0; k < kRanksAtOnce; ++k) {
            const float* from = down + (rank + k) * pitch + i;
            const Floats weights = load(from);
            __builtin_prefetch(
                reinterpret_cast<const void*>(uintptr_t(from) + kRanksAtOnce * pitch * sizeof(float)));
            UNROLL for (int r = 0; r < R; ++r)
                sums[r][k] = fma(weights, x[r], sums[r][k]);
        }
    };
    int i = 0;
    for (; i + kLanes <= width; i += kLanes) add(i, [](const float* from) { return load(from); });
    if (i < width) add(i, [&](const float* from) { return load_some(from, width - i, 0); });
    UNROLL for (int r = 0; r < R; ++r) {
        UNROLL for (int k = 0; k < kRanksAtOnce; ++k)
            targets[r][rank + k] = sum_lanes(sums[r][k])[0] * units[r];
    }
}

void reduce_rows(const float* down, int first_rank, int end_rank, const Prologue& prologue, const int* rows,
                 int count, Rows source, Rows reduced) {
    for (int first = 0; first < count; first += kReducedRows) {
        const int height = lesser(count - first, kReducedRows);
        float *sources[kReducedRows], *targets[kReducedRows], units[kReducedRows];
        for (int r = 0; r < height; ++r) {
            sources[r] = source.data + rows[first + r] * source.stride;
            targets[r] = reduced.data + rows[first + r] * reduced.stride;
            units[r] = norm_factor(sources[r], prologue);
        }
        with_tile_rows<kReducedRows>(height, [&]<int R>() {
            for (int rank = first_rank; rank < end_rank; rank += kRanksAtOnce)
                reduce_tile<R>(down, prologue.width, sources, units, targets, rank);
        });
    }
}

template <int R>
INLINE void expand_tile(const float* up, int ranks, const int* rows, Rows reduced, float* sums) {
    Floats totals[R];
    const float* factors[R];
    UNROLL for (int r = 0; r < R; ++r)
        totals[r] = load(sums + rows[r] * kPanelColumns),
        factors[r] = reduced.data + rows[r] * reduced.stride;
    for (int rank = 0; rank < ranks; ++rank) {
        const Floats weights = load(up + rank * kHalfPanel);
        UNROLL for (int r = 0; r < R; ++r)
            totals[r] = fma(weights, splat(factors[r][rank]), totals[r]);
    }
    UNROLL for (int r = 0; r < R; ++r)
        store(sums + rows[r] * kPanelColumns, totals[r]);
}

void expand_rows(const float* up, int ranks, const int* rows, int count, Rows reduced, float* sums) {
    for (int first = 0; first < count; first += kTileRows) {
        with_tile_rows(count - first, [&]<int R>() {
            for (int column = 0; column < kHalfPanel; column += kLanes)
                expand_tile<R>(up + column, ranks, rows + first, reduced, sums + column);
        });
    }
}

}  // namespace
}  // namespace treadle
