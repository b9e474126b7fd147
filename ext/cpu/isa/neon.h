// NEON with the dot product extension. portable.h says what each name means.
#pragma once

#include <arm_neon.h>

#define TREADLE_LANES 4
#include "lanes.h"

namespace treadle {
namespace {

constexpr int kTileRows = 6;
constexpr int kByteBias = 128;  // sdot multiplies signed bytes
constexpr bool kBytePairsSaturate = false;
constexpr bool kNibbleSumsAreShort = false;

INLINE Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
INLINE Floats max(Floats a, Floats b) { return vmaxq_f32(a, b); }
INLINE Ints round_to_ints(Floats x) { return vcvtnq_s32_f32(x); }
INLINE uint32_t lane_bits(Ints truths) { return vaddvq_s32(truths & Ints{1, 2, 4, 8}); }
INLINE Floats load_halves(const void* from) { return vcvt_f32_f16(load<float16x4_t>(from)); }
INLINE void store_shorts(void* to, Ints x) { store(to, vmovn_s32(x)); }
INLINE void store_bytes(void* to, Ints x) {
    store(to, int32x2_t(vmovn_s16(vcombine_s16(vmovn_s32(x), vmovn_s32(x))))[0]);
}

INLINE void dot_shorts(Ints& sum, Ints weights, Ints x) {
    // A lane's two weights are split once for all rows of a tile.
    const int16x4_t pair = vget_low_s16(int16x8_t(x));
    sum = vmlal_lane_s16(vmlal_lane_s16(sum, vmovn_s32(weights), pair, 0), vshrn_n_s32(weights, 16), pair, 1);
}
INLINE void dot_nibbles(Ints& sum, Ints weights, Ints x) {
    sum = vdotq_s32(sum, int8x16_t(weights), int8x16_t(x));
}
INLINE void dot_bytes(Ints& sum, Ints weights, Ints x) { dot_nibbles(sum, weights ^ int32_t(0x80808080), x); }
INLINE Ints high_nibbles(Ints bytes) { return Ints(vshrq_n_u8(uint8x16_t(bytes), 4)); }
INLINE void finish_nibbles(Ints&, Ints&) {}

}  // namespace
}  // namespace treadle
