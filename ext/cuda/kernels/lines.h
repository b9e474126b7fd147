// The form that weights, keys and values share: 16 lines of 64 codes, in the order that a warp wants them.
//
// An octet is eight consecutive elements of a line. Member m of quad q holds four: octets m and m + 4 of line
// q, then the same of line q + 8. They take one, two or four pieces of 16 bytes, stored [piece][lane]. The
// matrix instruction does not care in which order it meets the inputs, as long as both operands agree.
//
// In each word the even elements fill the low half, and the odd ones the high half. Codes of 16 bits are
// bfloat16, those of 8 are signed, and those of 4 are their level plus 8.
#pragma once

#include "warp.h"

namespace treadle::gpu {

using Octet = uint4;  // four pairs of bfloat16

template <int Bits>
constexpr int kTileBytes = kPanel * kChunk * Bits / 8;

template <int Bits>
struct Tile {
    uint4 pieces[Bits / 4];

    DEVICE static Tile load(const uint8_t* bytes) {
        Tile tile;
        UNROLL for (int i = 0; i < Bits / 4; ++i)
            tile.pieces[i] = as<uint4>(bytes + (i * kLanes + lane()) * 16);
        return tile;
    }

    // `lower` chooses between the lane's lines, and `half` between its octets of that line.
    DEVICE Octet levels(int lower, int half) const {
        const int octet = 2 * lower + half;
        return {pair(octet, 0), pair(octet, 1), pair(octet, 2), pair(octet, 3)};
    }

private:
    DEVICE uint32_t pair(int octet, int index) const {
        constexpr int kFields = 16 / Bits;
        constexpr uint32_t kOne = 0x3f803f80, k128 = 0x43004300, kMinus128 = 0xc300c300,
                           kMinus136 = 0xc308c308;
        const int at = octet * (Bits / 4) + index / kFields;
        const uint4 piece = pieces[at / 4];
        const uint32_t word = at % 4 == 0 ? piece.x : at % 4 == 1 ? piece.y : at % 4 == 2 ? piece.z : piece.w;
        const uint32_t codes = word >> (index % kFields * Bits);
        if (Bits == 16) return codes;
        // Seven bits set into 128 add to it, and the eighth doubles it.
        if (Bits == 4) return fma_pairs(mask_and_set(codes, 0x000f000f, k128), kOne, kMinus136);
        return fma_pairs(mask_and_set(codes, 0x007f007f, k128), kOne,
                         mask_and_set(codes, 0x00800080, kMinus128));
    }
};

// Where one code of a tile is.
struct Field {
    int byte, shift;  // of its word, and within it

    DEVICE Field(int bits, int line, int element) {
        const int fields = 16 / bits, index = element % 8 / 2;
        const int at = (line / 8 * 2 + element / 32) * (bits / 4) + index / fields;
        byte = (at / 4 * kLanes + line % 8 * 4 + element % 32 / 8) * 16 + at % 4 * 4;
        shift = element % 2 * 16 + index % fields * bits;
    }
};

// Adds the products over 32 inputs. A lane gives its octets of rows q and q + 8, and of column q. It gets
// columns 2m and 2m + 1 of row q in x and y, and of row q + 8 in z and w.
DEVICE void multiply(float4& sums, Octet upper, Octet lower, Octet column) {
    mma(sums, {upper.x, lower.x, upper.y, lower.y}, {column.x, column.y});
    mma(sums, {upper.z, lower.z, upper.w, lower.w}, {column.z, column.w});
}

// The matrix instruction wants two octets' registers interleaved, and left to itself the compiler would copy
// them for every use. This makes it copy once, since it cannot know that the grid is flat.
DEVICE Octet unbundled(Octet x) {
    return {x.x ^ blockIdx.z, x.y ^ blockIdx.z, x.z ^ blockIdx.z, x.w ^ blockIdx.z};
}

DEVICE Octet to_octet(const float (&x)[8]) {
    return {to_pair(x[0], x[1]), to_pair(x[2], x[3]), to_pair(x[4], x[5]), to_pair(x[6], x[7])};
}

}  // namespace treadle::gpu
