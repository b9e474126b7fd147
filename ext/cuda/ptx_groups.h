// Hopper's matrix instruction, which a group of four warps runs together and in the background. It gives the
// bits of `mma` for each warp's 16 lines and each band of 8 columns. Only sm_90a has it.
#pragma once

#include <cstdint>
#include <type_traits>

namespace treadle::gpu {

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
constexpr bool kHasGroups = true;
#else
constexpr bool kHasGroups = false;
#endif

// An operand in shared memory: lines of 128 bytes, placed as `place` in kernels/lines.h says.
struct InShared {
    uint32_t low;

    __device__ explicit InShared(const void* start) : low(shared_address(start) / 16 | 1 << 16) {}
    // Groups of eight lines are 1,024 bytes apart, with the 128-byte swizzle.
    __device__ uint64_t descriptor() const { return low | 64ull << 32 | 1ull << 62; }
    __device__ InShared operator+(int bytes) const {
        InShared moved = *this;
        moved.low += bytes / 16;
        return moved;
    }
};

// After a thread's copies have arrived and before the barrier, so that the instruction sees them.
__device__ __forceinline__ void publish_copies() {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// After ordinary instructions have written the registers that the next products use.
__device__ __forceinline__ void begin_group_products() {
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void commit_group_products() {
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int Unfinished>
__device__ __forceinline__ void await_group_products() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Unfinished) : "memory");
}

// Keeps the compiler from moving other uses of these registers past the calls above.
__device__ __forceinline__ void pin(float4& x) {
    asm volatile("" : "+f"(x.x), "+f"(x.y), "+f"(x.z), "+f"(x.w)::"memory");
}
__device__ __forceinline__ void pin(uint4& x) {
    asm volatile("" : "+r"(x.x), "+r"(x.y), "+r"(x.z), "+r"(x.w)::"memory");
}

#define TREADLE_SUMS_1(i) "+f"(sums[i].x), "+f"(sums[i].y), "+f"(sums[i].z), "+f"(sums[i].w)
#define TREADLE_SUMS_2(i) TREADLE_SUMS_1(i), TREADLE_SUMS_1(i + 1)
#define TREADLE_SUMS_4(i) TREADLE_SUMS_2(i), TREADLE_SUMS_2(i + 2)
#define TREADLE_SUMS_8(i) TREADLE_SUMS_4(i), TREADLE_SUMS_4(i + 4)
#define TREADLE_SUMS_16(i) TREADLE_SUMS_8(i), TREADLE_SUMS_8(i + 8)
#define TREADLE_NAMES_1 "%0, %1, %2, %3"
#define TREADLE_NAMES_2 TREADLE_NAMES_1 ", %4, %5, %6, %7"
#define TREADLE_NAMES_4 TREADLE_NAMES_2 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define TREADLE_NAMES_8 \
    TREADLE_NAMES_4 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define TREADLE_NAMES_16                                                                                    \
    TREADLE_NAMES_8                                                                                         \
        ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, %50, " \
        "%51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
// The last arguments are the numbers of the operands that follow the sums.
#define TREADLE_GROUP_MMA(bands, columns, n0, n1, n2, n3, n4, n5)                                           \
    if constexpr (Bands == bands && std::is_same_v<A, InShared>)                                            \
        asm volatile("wgmma.mma_async.sync.aligned.m64n" #columns                                           \
                     "k16.f32.bf16.bf16 {" TREADLE_NAMES_##bands "}, %" #n0 ", %" #n1 ", 1, 1, 1, 0, %" #n2 \
                                                                 ";"                                        \
                     : TREADLE_SUMS_##bands(0)                                                              \
                     : "l"(a.descriptor()), "l"(b.descriptor()), "n"(int(Transposed)));                     \
    else if constexpr (Bands == bands)                                                                      \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32.bf16.bf16 {" TREADLE_NAMES_##bands   \
                 "}, {%" #n0 ", %" #n1 ", %" #n2 ", %" #n3 "}, %" #n4 ", 1, 1, 1, %" #n5 ";"                \
                 : TREADLE_SUMS_##bands(0)                                                                  \
                 : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b.descriptor()), "n"(int(Transposed)))

// sums (64 x 8 Bands) += a (64 x 16) * b. `a` is in shared memory, or in registers as for `mma`. A line of
// `b` is one column, or if transposed one of the 16 inputs.
template <int Bands, bool Transposed = false, class A>
__device__ __forceinline__ void group_mma(float4* sums, A a, InShared b) {
    static_assert(Bands == 4 || Bands == 8 || Bands == 16);
    TREADLE_GROUP_MMA(4, 32, 16, 17, 18, 19, 20, 21);
    TREADLE_GROUP_MMA(8, 64, 32, 33, 34, 35, 36, 37);
    TREADLE_GROUP_MMA(16, 128, 64, 65, 66, 67, 68, 69);
}

}  // namespace treadle::gpu
