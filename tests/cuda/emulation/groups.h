// In place of ext/cuda/ptx_groups.h. A product is done as late as may be, so that a wait that is missing
// shows.
#pragma once

#include <deque>
#include <optional>
#include <vector>

namespace treadle::gpu {

constexpr bool kHasGroups = true;

struct InShared {
    size_t offset;

    explicit InShared(const void* start) : offset(static_cast<const uint8_t*>(start) - shared_memory()) {}
    InShared operator+(int bytes) const { return InShared(shared_memory() + offset + bytes); }

    // The PTX manual's 128-byte swizzle: bits 7 to 9 of an address flip bits 4 to 6.
    uint32_t at(int line, int element) const {
        if (offset % 1024 >= 128) emulation::fail("an operand does not start at a group of eight lines");
        const size_t address = offset + line * 128 + element * 2;
        return *reinterpret_cast<const uint16_t*>(shared_memory() + (address ^ (address >> 3 & 0x70)));
    }
    uint32_t pair(int line, int element, bool transposed = false) const {
        return transposed ? at(element, line) | at(element + 1, line) << 16
                          : at(line, element) | at(line, element + 1) << 16;
    }
};

struct GroupProduct {
    float4* sums;
    int bands;
    uint4 a;
    std::optional<InShared> shared_a;
    InShared b;
    bool transposed;

    void run() {
        const int quad = threadIdx.x % 32 / 4, k = threadIdx.x % 4 * 2,
                  line = threadIdx.x / 32 % 4 * 16 + quad;
        if (shared_a)
            a = {shared_a->pair(line, k), shared_a->pair(line + 8, k), shared_a->pair(line, k + 8),
                 shared_a->pair(line + 8, k + 8)};
        for (int band = 0; band < bands; ++band)
            mma(sums[band], a,
                {b.pair(8 * band + quad, k, transposed), b.pair(8 * band + quad, k + 8, transposed)});
    }
};

inline std::vector<GroupProduct> uncommitted[emulation::kMostThreads];
inline std::deque<std::vector<GroupProduct>> committed[emulation::kMostThreads];

inline void publish_copies() {}
inline void pin(float4&) {}
inline void pin(uint4&) {}

inline void begin_group_products() {
    if (emulation::architecture() != 90 || blockDim.x % 128) emulation::fail("there is no group of warps");
}

inline void commit_group_products() {
    committed[emulation::thread_in_cluster()].push_back(
        std::exchange(uncommitted[emulation::thread_in_cluster()], {}));
}

template <int Unfinished>
void await_group_products() {
    for (auto& own = committed[emulation::thread_in_cluster()]; own.size() > Unfinished; own.pop_front())
        for (GroupProduct& product : own.front()) product.run();
}

template <int Bands, bool Transposed = false>
void group_mma(float4* sums, uint4 a, InShared b) {
    uncommitted[emulation::thread_in_cluster()].push_back({sums, Bands, a, std::nullopt, b, Transposed});
}

template <int Bands, bool Transposed = false>
void group_mma(float4* sums, InShared a, InShared b) {
    uncommitted[emulation::thread_in_cluster()].push_back({sums, Bands, {}, a, b, Transposed});
}

}  // namespace treadle::gpu
