// AVX2 with FMA and F16C. portable.h says what each name means.
#pragma once

#include <immintrin.h>

#define TREADLE_LANES 8
#include "lanes.h"

namespace treadle {
namespace {

constexpr int kTileRows = 5;
constexpr int kByteBias = 0;
constexpr bool kBytePairsSaturate = true;
constexpr bool kNibbleSumsAreShort = true;

INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Floats max(Floats a, Floats b) { return _mm256_max_ps(a, b); }
INLINE Ints round_to_ints(Floats x) { return Ints(_mm256_cvtps_epi32(x)); }
INLINE uint32_t lane_bits(Ints truths) { return _mm256_movemask_ps(__m256(truths)); }
INLINE Floats load_halves(const void* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }

INLINE __m128i narrow(Ints x) {
    return _mm_packs_epi32(_mm256_castsi256_si128(__m256i(x)), _mm256_extracti128_si256(__m256i(x), 1));
}
INLINE void store_shorts(void* to, Ints x) { store(to, narrow(x)); }
INLINE void store_bytes(void* to, Ints x) { _mm_storeu_si64(to, _mm_packs_epi16(narrow(x), narrow(x))); }

// The additions are assembly so that GCC cannot regroup them and spill the products.
INLINE void dot_shorts(Ints& sum, Ints weights, Ints x) {
    asm("vpaddd %1, %0, %0" : "+x"(sum) : "x"(_mm256_madd_epi16(__m256i(weights), __m256i(x))));
}
INLINE void dot_bytes(Ints& sum, Ints weights, Ints x) {
    dot_shorts(sum, Ints(_mm256_maddubs_epi16(__m256i(weights), __m256i(x))), Ints(_mm256_set1_epi16(1)));
}
// A block's 16 steps of at most 15 * 128 fit in 16 bits, so they are widened only once.
INLINE void dot_nibbles(Ints& sum, Ints weights, Ints x) {
    asm("vpaddw %1, %0, %0" : "+x"(sum) : "x"(_mm256_maddubs_epi16(__m256i(weights), __m256i(x))));
}
INLINE Ints high_nibbles(Ints bytes) { return bytes >> 4 & 0x0f0f0f0f; }
// The ones stay in memory. Given a register, they push a tile's last sum onto the stack.
INLINE Ints widen(Ints shorts) {
    static constexpr Ints kOnes = Ints{} + 0x00010001;
    asm("vpmaddwd %1, %0, %0" : "+x"(shorts) : "m"(kOnes));
    return shorts;
}
INLINE void finish_nibbles(Ints& low, Ints& high) { low = widen(low), high = widen(high); }

}  // namespace
}  // namespace treadle
