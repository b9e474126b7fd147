// Every instruction that the kernels name. The tests' emulation has a header of its own in place of this one.
#pragma once

#include <cuda_fp16.h>

#include <cstdint>

namespace treadle::gpu {

__device__ __forceinline__ uint8_t* shared_memory() {
    extern __shared__ __align__(1024) uint4 memory[];
    return reinterpret_cast<uint8_t*>(memory);
}

// From sm_90 the next kernel may start once every block of this one has called this, or ended.
__device__ __forceinline__ void release_next() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Until a block has called this, it may read only the weights, the step, and whatever the kernel before
// awaited ahead of releasing this one. It may write nothing. Some block must call it, or the next kernel
// could overtake the one before.
__device__ __forceinline__ void await_previous(bool releases_next = true) {
    if (releases_next) release_next();
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
    return uint32_t(__cvta_generic_to_shared(pointer));
}

// Four matrices of 8 x 8 halves of words. Each eight lanes name the lines of one, and member m of quad q gets
// halves 2m and 2m + 1 of line q, or if transposed half q of lines 2m and 2m + 1.
template <bool Transposed = false>
__device__ __forceinline__ uint4 load_matrices(const void* line) {
    uint4 x;
    if (Transposed)
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w)
                     : "r"(shared_address(line))
                     : "memory");
    else
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w)
                     : "r"(shared_address(line))
                     : "memory");
    return x;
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

// a * b + c, where b and c are the two halves of `factors`, for both of a's.
__device__ __forceinline__ uint32_t scale_and_shift(uint32_t a, uint32_t factors) {
    uint32_t result;
    asm("{.reg .b16 low, high; .reg .b32 b, c; mov.b32 {low, high}, %2; mov.b32 b, {low, low}; mov.b32 c, "
        "{high, high};"
        "fma.rn.bf16x2 %0, %1, b, c;}"
        : "=r"(result)
        : "r"(a), "r"(factors));
    return result;
}

__device__ __forceinline__ float from_half(uint16_t bits) { return __half2float(__ushort_as_half(bits)); }

__device__ __forceinline__ float quick_exp2(float x) {
    float result;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
    return result;
}

// The blocks of a cluster run at the same time, from sm_90. With `Publishes` they see what each has written
// to its shared memory; without, they only wait for each other.
template <bool Publishes>
__device__ __forceinline__ void meet_cluster() {
#if __CUDA_ARCH__ >= 900 && __CUDACC_VER_MAJOR__ >= 13
    if (Publishes) asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
    asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
#elif __CUDA_ARCH__ >= 900
    asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
#endif
}

// The same place in the shared memory of another block of the cluster.
__device__ __forceinline__ const float* in_block(const float* own, int block) {
#if __CUDA_ARCH__ >= 900
    asm("mapa.u64 %0, %0, %1;" : "+l"(own) : "r"(block));
#endif
    return own;
}

// Returns the count before. It orders the block's earlier writes before it, and later reads after it.
__device__ __forceinline__ int count_arrival(int* count) {
    int before;
    asm volatile("atom.acq_rel.gpu.add.s32 %0, [%1], 1;" : "=r"(before) : "l"(count) : "memory");
    return before;
}

// Into the L2 cache. Only a kernel that starts early gains by it.
__device__ __forceinline__ void prefetch(const void* source, int bytes) {
#if __CUDA_ARCH__ >= 900
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(__cvta_generic_to_global(source)),
                 "r"(bytes));
#endif
}

// If it is wanted, starts to copy 16 bytes from global to shared memory, or zeros if the source is not real.
__device__ __forceinline__ void copy_async(void* target, const void* source, bool real, bool wanted = true) {
    asm volatile(
        "{.reg .pred wanted; setp.ne.b32 wanted, %3, 0; @wanted cp.async.cg.shared.global [%0], [%1], 16, "
        "%2;}" ::"r"(shared_address(target)),
        "l"(__cvta_generic_to_global(source)), "r"(real ? 16 : 0), "r"(int(wanted))
        : "memory");
}

__device__ __forceinline__ void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most this many of the thread's latest groups of copies are unfinished.
template <int Unfinished>
__device__ __forceinline__ void await_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(Unfinished) : "memory");
}

}  // namespace treadle::gpu

#include "ptx_groups.h"
