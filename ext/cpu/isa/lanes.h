// Vector types of TREADLE_LANES 32-bit lanes.
#pragma once

#include <cstdint>

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")
#define ROLLED _Pragma("GCC unroll 1")

namespace treadle {
namespace {

template <class T, int Count>
struct VectorOf {
    typedef T Type __attribute__((vector_size(sizeof(T) * Count)));
};
template <class T, int Count>
using Vector = typename VectorOf<T, Count>::Type;

constexpr int kLanes = TREADLE_LANES;
using Floats = Vector<float, kLanes>;
using Ints = Vector<int32_t, kLanes>;
using Words = Vector<uint32_t, kLanes>;
using Shorts = Vector<int16_t, 2 * kLanes>;
using UnsignedShorts = Vector<uint16_t, 2 * kLanes>;

// Adding this leaves a small float's nearest integer in the low bits.
constexpr float kRounder = 0x1.8p23f;

template <class T = Floats>
INLINE T load(const void* from) {
    T value;
    __builtin_memcpy(&value, from, sizeof value);
    return value;
}

template <class T>
INLINE void store(void* to, T value) {
    __builtin_memcpy(to, &value, sizeof value);
}

// Has x computed here and once, where GCC would put that off or load it again, and run out of registers.
INLINE Ints in_register(Ints x) {
#if defined(__x86_64__) && (TREADLE_LANES < 16 || defined(__AVX512F__))
    asm volatile("" : "+v"(x));
#endif
    return x;
}

INLINE Floats splat(float x) { return x - Floats{}; }
INLINE Ints splat(int32_t x) { return x - Ints{}; }

#ifndef TREADLE_SCALES_BY_POWERS_OF_TWO
// 2 ** x, given a function for 2 ** fraction between 0 and 1.
template <class Power>
INLINE Floats exp2_from_fraction(Floats x, Power power) {
    const Floats whole = (x - 0.5f) + kRounder;
    return Floats(Words(power(x - (whole - kRounder))) + (Words(whole) << 23));
}
#endif

}  // namespace
}  // namespace treadle
