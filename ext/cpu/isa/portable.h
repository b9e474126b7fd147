// The compiler's own vectors, for any processor. This is also the definition that the other headers follow.
#pragma once

#if defined(__SSE2__)
#include <emmintrin.h>
#endif

// The tests widen it, to run AVX-512's tiles on processors without it.
#ifndef TREADLE_PORTABLE_LANES
#define TREADLE_PORTABLE_LANES 4
#endif
#define TREADLE_LANES TREADLE_PORTABLE_LANES
#include "lanes.h"

namespace treadle {
namespace {

// Rows of a matrix product whose sums fit in registers.
constexpr int kTileRows = kLanes == 16 ? 6 : 4;
// What dot_bytes takes off each weight.
constexpr int kByteBias = 0;
// Whether two neighbouring activations must add up to at most 128 in size.
constexpr bool kBytePairsSaturate = false;
// Whether dot_nibbles has room for only one block of inputs.
constexpr bool kNibbleSumsAreShort = false;

INLINE Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }
INLINE Floats max(Floats a, Floats b) { return a > b ? a : b; }
INLINE Ints round_to_ints(Floats x) { return Ints(x + kRounder) - Ints(splat(kRounder)); }
// A bit for each lane of a comparison.
INLINE uint32_t lane_bits(Ints truths) {
    uint32_t bits = 0;
    UNROLL for (int lane = 0; lane < kLanes; ++lane)
        bits |= truths[lane] & 1 << lane;
    return bits;
}

INLINE Floats load_halves(const void* from) {
    const Words bits = __builtin_convertvector(load<Vector<uint16_t, kLanes>>(from), Words);
    return Floats((bits & 0x8000) << 16 | (bits & 0x7fff) << 13) * 0x1p112f;
}
INLINE void store_shorts(void* to, Ints x) { store(to, __builtin_convertvector(x, Vector<int16_t, kLanes>)); }
INLINE void store_bytes(void* to, Ints x) { store(to, __builtin_convertvector(x, Vector<int8_t, kLanes>)); }

// Each lane gains the dot product of its two signed shorts.
INLINE void dot_shorts(Ints& sum, Ints weights, Ints x) {
#if defined(__SSE2__) && TREADLE_LANES == 4  // every x86-64 processor has this, but not a 32-bit multiply
    sum += Ints(_mm_madd_epi16(__m128i(weights), __m128i(x)));
#else
    const auto low = [](Ints shorts) { return Ints(Words(shorts) << 16) >> 16; };
    sum += low(weights) * low(x) + (weights >> 16) * (x >> 16);
#endif
}
// Each lane gains the dot product of four unsigned weights and four signed activations.
INLINE void dot_bytes(Ints& sum, Ints weights, Ints x) {
    dot_shorts(sum, Ints(UnsignedShorts(weights) & 255), Ints(Shorts(UnsignedShorts(x) << 8) >> 8));
    dot_shorts(sum, Ints(UnsignedShorts(weights) >> 8), Ints(Shorts(x) >> 8));
}
// The same for the low nibbles of bytes, or for their high_nibbles, starting from zero. The two
// sums are ready after finish_nibbles.
INLINE void dot_nibbles(Ints& sum, Ints weights, Ints x) { dot_bytes(sum, weights, x); }
INLINE Ints high_nibbles(Ints bytes) { return bytes >> 4 & 0x0f0f0f0f; }
INLINE void finish_nibbles(Ints&, Ints&) {}

}  // namespace
}  // namespace treadle
