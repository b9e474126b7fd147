// A GPU's threads as fibers.
//
// A lane runs alone until it needs its warp, and a warp until it needs its block, so whatever lacks a barrier
// goes as wrong as it can. Blocks, warps and lanes go forwards in one launch and backwards in the next.
#pragma once

#include <cstdint>
#include <functional>

struct dim3 {
    unsigned x, y, z;
    constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};

extern dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulation {

[[noreturn]] void fail(const char* message);

// Bytes of 0xff, which are NaN in every float format, that end where an unmapped page begins.
struct Guarded {
    explicit Guarded(size_t bytes);
    Guarded(const Guarded&) = delete;
    ~Guarded();
    void set_reachable(bool reachable) const;

    uint8_t* data;
    size_t bytes;

private:
    uint8_t* pages_;
    size_t page_bytes_;
};

constexpr int kMostInCluster = 8, kMostThreads = 4096;  // in a cluster

// A cluster is so many blocks along z.
void run_grid(dim3 grid, int cluster, int threads, size_t shared_bytes, const std::function<void()>& kernel);

uint8_t* shared_memory();
const uint8_t* shared_memory_of(int block);
int thread_in_cluster();
void meet_block();
void meet_cluster();
// The last of the 32 lanes to come calls `combine` on what they all gave, in lane order.
void meet_warp(void* own, void (*combine)(void* const* all));
void shuffle(void* value, size_t bytes, int source_lane);

struct Fragments {
    float sums[4];
    uint32_t a[4], b[2];
};
void multiply(Fragments&);

// Four words for each lane, from the lines that the lanes name.
struct Matrices {
    const void* line;
    uint32_t words[4];
};
void load_matrices(Matrices&, bool transposed);

void await_previous();
void copy_async(void* target, const void* source);  // zeros if the source is null
void commit_copies();
void await_copies(size_t unfinished);

}  // namespace emulation
