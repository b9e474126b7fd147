// AVX-512 with VNNI. portable.h says what each name means.
#pragma once

// GCC 12 warns about the placeholders inside its own intrinsics.
#if !defined(__clang__)
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#include <immintrin.h>
#pragma GCC diagnostic pop
#endif
#include <immintrin.h>

#define TREADLE_LANES 16
#define TREADLE_SCALES_BY_POWERS_OF_TWO
#include "lanes.h"

namespace treadle {
namespace {

constexpr int kTileRows = 6;
constexpr int kByteBias = 0;
constexpr bool kBytePairsSaturate = false;
constexpr bool kNibbleSumsAreShort = false;

INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Floats max(Floats a, Floats b) { return _mm512_max_ps(a, b); }
INLINE Ints round_to_ints(Floats x) { return Ints(_mm512_cvtps_epi32(x)); }
INLINE uint32_t lane_bits(Ints truths) { return _mm512_movepi32_mask(__m512i(truths)); }
INLINE Floats load_halves(const void* from) { return _mm512_cvtph_ps(load<__m256i>(from)); }
INLINE void store_shorts(void* to, Ints x) { store(to, _mm512_cvtepi32_epi16(__m512i(x))); }
INLINE void store_bytes(void* to, Ints x) { store(to, _mm512_cvtepi32_epi8(__m512i(x))); }

template <class Power>
INLINE Floats exp2_from_fraction(Floats x, Power power) {
    return _mm512_scalef_ps(power(_mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF)), x);
}

// Assembly, because GCC copies the accumulator around each of these intrinsics.
INLINE void dot_shorts(Ints& sum, Ints weights, Ints x) {
    asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(x));
}
INLINE void dot_bytes(Ints& sum, Ints weights, Ints x) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(x));
}
INLINE void dot_nibbles(Ints& sum, Ints weights, Ints x) { dot_bytes(sum, weights, x); }
// The whole byte is multiplied, and its low nibble's part is taken off once a group.
INLINE Ints high_nibbles(Ints bytes) { return bytes; }
INLINE void finish_nibbles(Ints& low, Ints& high) { high = (high - low) >> 4; }

}  // namespace
}  // namespace treadle
