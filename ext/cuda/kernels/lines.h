// Lines of codes as weights, keys and values have them, and their way to the matrix instruction.
//
// In each word the even elements fill the low half, and the odd ones the high half. Codes of 16 bits are
// bfloat16, and narrower ones are unsigned.
#pragma once

#include "warp.h"

namespace treadle::gpu {

constexpr int kPiece = 16;  // bytes
constexpr int kLineBytes = kChunk * sizeof(Bf16);
constexpr int kBand = 8;  // the columns of the matrix instruction

using Octet = uint4;  // eight bfloat16

template <class T, int N>
struct alignas(N < 4 ? N * sizeof(T) : kPiece) Run {
    T at[N];
};

// Where a piece is among some lines of so many pieces. Lines longer than eight are cut, and within a line the
// order changes, so that the same piece of eight lines lies in eight banks of shared memory.
DEVICE int place(int lines, int pieces, int line, int piece) {
    const unsigned wide = min(pieces, 8), row = line, at = piece;
    return ((at / wide * lines + row) * wide + (at % wide ^ row * wide / 8 % wide)) * kPiece;
}

// One of a word's pairs of narrow codes, as two subnormal bfloat16: each is its code times 2^-133, or 16
// times that if it is the high half of a byte. One `scale_and_shift` then gives their values.
template <int Bits>
DEVICE uint32_t codes_of(uint32_t word, unsigned pair) {
    if (Bits == 8) return __byte_perm(word, 0, pair ? 0x4341 : 0x4240);
    return word >> pair / 2 * 8 & (pair % 2 ? 0x00f000f0 : 0x000f000f);
}

// A key's or a value's level is its code less the middle one, over this, which its scale makes up for.
constexpr float kLevelUnit = 64;

template <int Bits>
DEVICE uint32_t levels_of(uint32_t word, unsigned pair) {
    constexpr uint32_t kTwoTo127 = 0x7f00, kTwoTo123 = 0x7d00, kMinusTwo = 0xc000, kMinusEighth = 0xbe00;
    if (Bits == 16) return word;
    const uint32_t factors =
        Bits == 8 ? kMinusTwo << 16 | kTwoTo127 : kMinusEighth << 16 | (pair % 2 ? kTwoTo123 : kTwoTo127);
    return scale_and_shift(codes_of<Bits>(word, pair), factors);
}

DEVICE uint32_t word_of(uint4 x, int index) {
    return index == 0 ? x.x : index == 1 ? x.y : index == 2 ? x.z : x.w;
}

DEVICE Octet to_octet(const float (&x)[8]) {
    return {to_pair(x[0], x[1]), to_pair(x[2], x[3]), to_pair(x[4], x[5]), to_pair(x[6], x[7])};
}

template <class T, int N>
DEVICE void pin(T (&registers)[N]) {
    UNROLL for (int i = 0; i < N; ++i)
        pin(registers[i]);
}

}  // namespace treadle::gpu
