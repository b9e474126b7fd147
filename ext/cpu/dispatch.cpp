#include <vector>

#include "kernels.h"

#if defined(__aarch64__) && defined(__linux__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif

namespace treadle {

extern const Kernels avx512_kernels, avx2_kernels, neon_kernels, portable_kernels;

static std::vector<const Kernels*> detect() {
    std::vector<const Kernels*> found;
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))
        found.push_back(&avx512_kernels);
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) found.push_back(&avx2_kernels);
#elif defined(__aarch64__) && defined(__APPLE__)
    found.push_back(&neon_kernels);
#elif defined(__aarch64__) && defined(__linux__)
    if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) found.push_back(&neon_kernels);
#endif
    found.push_back(&portable_kernels);
    found.push_back(nullptr);
    return found;
}

const Kernels* const* available_kernels() {
    static const std::vector<const Kernels*> found = detect();
    return found.data();
}

}  // namespace treadle
