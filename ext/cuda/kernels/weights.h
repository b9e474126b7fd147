// A tile of a matrix, from memory to bfloat16. Its lines q and q + 8 are outputs 2q and 2q + 1 of the panel,
// so that a lane ends up with neighbouring outputs, or with a gate and its value.
#pragma once

#include "tile.h"

namespace treadle::gpu {

template <int Bits>
constexpr int kWeightBytes = kTileBytes<Bits> + (Bits < 16) * kPanel * 4;

template <int Bits>
DEVICE const uint8_t* packed_tile(const Matrix& matrix, int panel, int chunk) {
    return matrix.data + (size_t(panel) * matrix.chunks + chunk) * kWeightBytes<Bits>;
}

// Of plain rows of bfloat16.
DEVICE const uint4* octet_in_rows(const void* rows, int chunks, int row, int chunk, int octet) {
    return static_cast<const uint4*>(rows) + (size_t(row) * chunks + chunk) * 8 + octet;
}

template <int Bits>
struct Weights {
    Tile<Bits> codes;
    uint2 factors;  // the scale and shift of each of the lane's lines

    DEVICE static Weights fetch(const Matrix& matrix, int panel, int chunk) {
        Weights weights{};
        if constexpr (Bits == 16) {
            UNROLL for (int i = 0; i < 4; ++i) {
                const int output = panel * kPanel + 2 * quad() + i / 2, octet = i % 2 * 4 + member();
                weights.codes.pieces[i] =
                    load_once(octet_in_rows(matrix.data, matrix.chunks, output, chunk, octet));
            }
        } else {
            const uint8_t* tile = packed_tile<Bits>(matrix, panel, chunk);
            UNROLL for (int i = 0; i < Bits / 4; ++i)
                weights.codes.pieces[i] = load_once(&as<uint4>(tile) + i * kLanes + lane());
            weights.factors = factors_of(tile);
        }
        return weights;
    }

    DEVICE static uint2 factors_of(const uint8_t* tile) {
        return as<uint2>(tile + kTileBytes<Bits> + quad() * 8);
    }

    DEVICE Octet octet(int lower, int half) const {
        const Octet levels = codes.levels(lower, half);
        if (Bits == 16) return unbundled(levels);
        const uint32_t both = lower ? factors.y : factors.x;
        const uint32_t scale = __byte_perm(both, 0, 0x1010), shift = __byte_perm(both, 0, 0x3232);
        return {fma_pairs(levels.x, scale, shift), fma_pairs(levels.y, scale, shift),
                fma_pairs(levels.z, scale, shift), fma_pairs(levels.w, scale, shift)};
    }
};

template <class Body>
void with_bits(int bits, Body body) {
    if (bits == 16) body(std::integral_constant<int, 16>());
    else if (bits == 8) body(std::integral_constant<int, 8>());
    else body(std::integral_constant<int, 4>());
}

}  // namespace treadle::gpu
