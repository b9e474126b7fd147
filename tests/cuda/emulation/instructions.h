// In place of ext/cuda/ptx.h, and of the compiler's own device functions.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <utility>

#include "threads.h"

using std::max, std::min;

inline void __syncthreads() { emulation::meet_block(); }

template <class T>
T __shfl_sync(unsigned mask, T value, int source) {
    if (mask != 0xffffffff) emulation::fail("only whole warps shuffle");
    emulation::shuffle(&value, sizeof value, source % 32);
    return value;
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int bits) {
    return __shfl_sync(mask, value, threadIdx.x ^ bits);
}

inline unsigned __reduce_max_sync(unsigned mask, unsigned value) {
    for (int bit = 1; bit < 32; bit *= 2) value = std::max(value, __shfl_xor_sync(mask, value, bit));
    return value;
}

inline unsigned __reduce_min_sync(unsigned mask, unsigned value) { return ~__reduce_max_sync(mask, ~value); }
inline void __syncwarp() { __shfl_sync(0xffffffff, 0, 0); }
inline int __ldcg(const int* word) { return *word; }

inline int atomicAdd(int* word, int x) { return std::exchange(*word, *word + x); }

inline float __uint_as_float(uint32_t x) { return std::bit_cast<float>(x); }
inline uint32_t __float_as_uint(float x) { return std::bit_cast<uint32_t>(x); }
inline int __float2int_rn(float x) {
    return std::isnan(x) ? 0 : int(std::nearbyint(std::clamp(x, -2e9f, 2e9f)));
}
inline float __fdividef(float a, float b) { return a * (1 / b); }
inline float rsqrtf(float x) { return 1 / std::sqrt(x); }

inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t choice) {
    uint32_t result = 0;
    for (int i = 0; i < 4; ++i)
        result |= ((uint64_t(high) << 32 | low) >> 8 * (choice >> 4 * i & 7) & 0xff) << 8 * i;
    return result;
}

namespace treadle::gpu {

using emulation::commit_copies, emulation::shared_memory;

inline void release_next() {}
inline void await_previous(bool = true) { emulation::await_previous(); }

template <bool Publishes>
void meet_cluster() {
    emulation::meet_cluster();
}

inline const float* in_block(const float* own, int block) {
    const auto start = [](const uint8_t* memory) { return reinterpret_cast<const float*>(memory); };
    return start(emulation::shared_memory_of(block)) + (own - start(shared_memory()));
}

inline int count_arrival(int* count) { return atomicAdd(count, 1); }

inline void copy_async(void* target, const void* source, bool real, bool wanted = true) {
    if (wanted) emulation::copy_async(target, real ? source : nullptr);
}

template <bool Transposed = false>
[[gnu::noinline]] uint4 load_matrices(const void* line) {
    emulation::Matrices own{line};
    emulation::load_matrices(own, Transposed);
    return {own.words[0], own.words[1], own.words[2], own.words[3]};
}

template <int Unfinished>
void await_copies() {
    emulation::await_copies(Unfinished);
}

[[gnu::noinline]] inline void mma(float4& sums, uint4 a, uint2 b) {
    emulation::Fragments own{{sums.x, sums.y, sums.z, sums.w}, {a.x, a.y, a.z, a.w}, {b.x, b.y}};
    emulation::multiply(own);
    sums = {own.sums[0], own.sums[1], own.sums[2], own.sums[3]};
}

// To the nearest bfloat16, ties to even, in one rounding.
inline uint32_t nearest_bf16(double x) {
    if (std::isnan(x)) return 0x7fff;
    const uint64_t bits = std::bit_cast<uint64_t>(x), rounded = bits + (1ull << 44) - 1 + (bits >> 45 & 1);
    return __float_as_uint(float(std::bit_cast<double>(rounded >> 45 << 45))) >> 16;
}

[[gnu::noinline]] inline uint32_t to_pair(float first, float second) {
    return nearest_bf16(first) | nearest_bf16(second) << 16;
}

[[gnu::noinline]] inline uint32_t scale_and_shift(uint32_t a, uint32_t factors) {
    const auto part = [](uint32_t pair, int shift) { return double(__uint_as_float(pair >> shift << 16)); };
    const auto fused = [&](int shift) {
        return nearest_bf16(part(a, shift) * part(factors, 0) + part(factors, 16)) << shift;
    };
    return fused(0) | fused(16);
}

inline float from_half(uint16_t bits) {
    const int exponent = bits >> 10 & 31, fraction = bits & 1023;
    const float size = exponent == 31
                           ? (fraction ? NAN : INFINITY)
                           : std::ldexp(float(exponent ? fraction + 1024 : fraction), max(exponent, 1) - 25);
    return bits >> 15 ? -size : size;
}

inline float quick_exp2(float x) { return x < -126 ? 0 : std::exp2(x); }

inline void prefetch(const void* source, int bytes) {
    if (uintptr_t(source) % 16 || bytes % 16) emulation::fail("a prefetch is not aligned");
    for (int at : {0, bytes - 1}) static_cast<const volatile char*>(source)[at];
}

}  // namespace treadle::gpu

#include "groups.h"
