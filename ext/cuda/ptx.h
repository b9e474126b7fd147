// Every instruction that the kernels name. The tests' emulation has a header of its own in place of this one.
#pragma once

#include <cuda_fp16.h>

#include <cstdint>

namespace treadle::gpu {

__device__ __forceinline__ uint8_t* shared_memory() {
    extern __shared__ uint4 memory[];
    return reinterpret_cast<uint8_t*>(memory);
}

// From sm_90 a kernel starts while the one before it runs, and fetches its weights meanwhile. Until it has
// called this, it may read only the weights and the step, and write nothing.
__device__ __forceinline__ void await_previous() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
    asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// sums (16 x 8) += a (16 x 16) * b (16 x 8), in bfloat16 with float32 sums.
__device__ __forceinline__ void mma(float4& sums, uint4 a, uint2 b) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums.x), "+f"(sums.y), "+f"(sums.z), "+f"(sums.w)
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
}

// A pair is two bfloat16 in a word, the first in its low half.
__device__ __forceinline__ uint32_t to_pair(float first, float second) {
    uint32_t pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
    return pair;
}

__device__ __forceinline__ uint32_t fma_pairs(uint32_t a, uint32_t b, uint32_t c) {
    uint32_t result;
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
    return result;
}

// (word & mask) | bits, which the compiler would make two instructions of.
__device__ __forceinline__ uint32_t mask_and_set(uint32_t word, uint32_t mask, uint32_t bits) {
    uint32_t result;
    asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(result) : "r"(word), "r"(mask), "r"(bits));
    return result;
}

__device__ __forceinline__ float from_half(uint16_t bits) { return __half2float(__ushort_as_half(bits)); }

__device__ __forceinline__ float quick_exp2(float x) {
    float result;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
    return result;
}

// For weights, which never change and are read once. Volatile keeps the load ahead of `await_previous`.
__device__ __forceinline__ uint4 load_once(const uint4* source) {
    uint4 result;
    asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(result.x), "=r"(result.y), "=r"(result.z), "=r"(result.w)
                 : "l"(__cvta_generic_to_global(source)));
    return result;
}

__device__ __forceinline__ void prefetch(const void* source) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(source)));
}

// Starts to copy 16 bytes from global to shared memory.
__device__ __forceinline__ void copy_async(void* target, const void* source) {
    asm volatile(
        "cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(uint32_t(__cvta_generic_to_shared(target))),
        "l"(__cvta_generic_to_global(source))
        : "memory");
}

__device__ __forceinline__ void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most this many of the thread's latest groups of copies are unfinished.
template <int Unfinished>
__device__ __forceinline__ void await_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(Unfinished) : "memory");
}

}  // namespace treadle::gpu
