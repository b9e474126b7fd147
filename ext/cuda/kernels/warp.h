// What the lanes of a warp do together.
#pragma once

#include <algorithm>
#include <cmath>
#include <type_traits>

#include "../runtime.h"
#include TREADLE_PTX_HEADER

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")

namespace treadle::gpu {

constexpr unsigned kWholeWarp = 0xffffffff;

DEVICE int lane() { return threadIdx.x % kLanes; }
DEVICE int warp() { return threadIdx.x / kLanes; }
// The matrix instruction sees a warp as eight quads of four members.
DEVICE int quad() { return lane() / 4; }
DEVICE int member() { return lane() % 4; }

// Over the lanes whose numbers differ only in the bits from `First` up to `End`. All get the same result.
template <int First, int End>
DEVICE float sum_lanes(float x) {
    UNROLL for (int bit = First; bit < End; bit *= 2)
        x += __shfl_xor_sync(kWholeWarp, x, bit);
    return x;
}

template <int First, int End>
DEVICE float max_lanes(float x) {
    UNROLL for (int bit = First; bit < End; bit *= 2)
        x = fmaxf(x, __shfl_xor_sync(kWholeWarp, x, bit));
    return x;
}

DEVICE float times_sigmoid(float factor, float x) {
    return __fdividef(factor, 1 + quick_exp2(x * -float(M_LOG2E)));
}
DEVICE float soft_cap(float x, float limit) {
    return times_sigmoid(2 * limit, __fdividef(2 * x, limit)) - limit;
}

DEVICE float first_of(uint32_t pair) { return __uint_as_float(pair << 16); }
DEVICE float second_of(uint32_t pair) { return __uint_as_float(pair & 0xffff0000); }
DEVICE Bf16 to_bf16(float x) { return Bf16(to_pair(x, 0)); }

template <class T>
DEVICE T& as(void* address) {
    return *static_cast<T*>(address);
}

template <class T>
DEVICE const T& as(const void* address) {
    return *static_cast<const T*>(address);
}

// Past the L1 cache, which is only cleared by `await_previous`.
template <class T>
DEVICE T read_afresh(const T* address) {
    T value;
    UNROLL for (size_t i = 0; i < sizeof(T) / sizeof(int); ++i)
        reinterpret_cast<int*>(&value)[i] = __ldcg(reinterpret_cast<const int*>(address) + i);
    return value;
}

// The grid's first thread fetches weights that will be wanted once the kernel before has ended.
DEVICE void prefetch_floats(const float* weights, int count) {
    if (weights && count >= 4 && threadIdx.x + blockIdx.x + blockIdx.y == 0)
        prefetch(weights, count / 4 * 16);
}

// Whether this is the last of so many blocks to get here, and so sees what they all wrote. The count is left
// at zero. `spare` is a word of shared memory.
DEVICE bool arrives_last(int* count, int blocks, void* spare) {
    __syncthreads();
    if (threadIdx.x == 0) {
        as<bool>(spare) = count_arrival(count) == blocks - 1;
        if (as<bool>(spare)) *count = 0;
    }
    __syncthreads();
    return as<bool>(spare);
}

}  // namespace treadle::gpu
