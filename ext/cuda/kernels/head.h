// One head's vector, spread over eight lanes, so that a warp holds four.
#pragma once

#include "lines.h"

namespace treadle::gpu {

constexpr int kHeadsPerWarp = 4;

DEVICE int head_of_lane() { return lane() / 8; }
// The first element of the lane's octet in a chunk.
DEVICE int first_element(int chunk) { return chunk * kChunk + lane() % 8 * 8; }

// The Hadamard transform of a chunk, which is its own inverse. Narrow codes go through it, because a few
// channels of a head are far larger than the rest.
DEVICE void rotate(float (&x)[8]) {
    UNROLL for (int bit = 1; bit < 8; bit *= 2) {
        UNROLL for (int i = 0; i < 8; ++i) {
            const float other = __shfl_xor_sync(kWholeWarp, x[i], bit);
            x[i] = lane() & bit ? other - x[i] : other + x[i];
        }
        UNROLL for (int i = 0; i < 8; ++i) {
            if (i & bit) continue;
            const float a = x[i], b = x[i | bit];
            x[i] = a + b, x[i | bit] = a - b;
        }
    }
    UNROLL for (int i = 0; i < 8; ++i)
        x[i] *= 0.125f;
}

template <class Body>
void with_width(const Cache& cache, Body body) {
    if (cache.padded_width() == 64) body(std::integral_constant<int, 64>());
    else if (cache.padded_width() == 128) body(std::integral_constant<int, 128>());
    else body(std::integral_constant<int, 256>());
}

}  // namespace treadle::gpu
