// Lines of codes as weights, keys and values have them, and their way to the matrix instruction.
//
// In each word the even elements fill the low half, and the odd ones the high half. Codes of 16 bits are
// bfloat16, those of 8 are signed, and those of 4 are their level plus 8.
#pragma once

#include "warp.h"

namespace treadle::gpu {

constexpr int kPiece = 16;  // bytes
constexpr int kLineBytes = kChunk * sizeof(Bf16);
constexpr int kBand = 8;  // the columns of the matrix instruction

using Octet = uint4;  // eight bfloat16

// Where a piece is among some lines of so many pieces. Lines longer than eight are cut, and within a line the
// order changes, so that the same piece of eight lines lies in eight banks of shared memory.
DEVICE int place(int lines, int pieces, int line, int piece) {
    const unsigned wide = min(pieces, 8), row = line, at = piece;
    return ((at / wide * lines + row) * wide + (at % wide ^ row * wide / 8 % wide)) * kPiece;
}

// One of a word's pairs of codes, as two bfloat16.
template <int Bits>
DEVICE uint32_t levels_of(uint32_t word, int pair) {
    constexpr uint32_t kOne = 0x3f803f80, k128 = 0x43004300, kMinus128 = 0xc300c300, kMinus136 = 0xc308c308;
    const uint32_t codes = word >> (pair * Bits);
    if (Bits == 16) return codes;
    // Seven bits set into 128 add to it, and the eighth doubles it.
    if (Bits == 4) return fma_pairs(mask_and_set(codes, 0x000f000f, k128), kOne, kMinus136);
    return fma_pairs(mask_and_set(codes, 0x007f007f, k128), kOne, mask_and_set(codes, 0x00800080, kMinus128));
}

DEVICE uint32_t word_of(uint4 x, int index) { return index == 0 ? x.x : index == 1 ? x.y : index == 2 ? x.z : x.w; }

DEVICE Octet to_octet(const float (&x)[8]) {
    return {to_pair(x[0], x[1]), to_pair(x[2], x[3]), to_pair(x[4], x[5]), to_pair(x[6], x[7])};
}

template <class T, int N>
DEVICE void pin(T (&registers)[N]) {
    UNROLL for (int i = 0; i < N; ++i)
        pin(registers[i]);
}

}  // namespace treadle::gpu
