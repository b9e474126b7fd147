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

extern dim3 threadIdx, blockIdx, gridDim;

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

void run_grid(dim3 grid, int threads, size_t shared_bytes, const std::function<void()>& kernel);

uint8_t* shared_memory();
void meet_block();
// The last of the 32 lanes to come calls `combine` on what they all gave, in lane order.
void meet_warp(void* own, void (*combine)(void* const* all));
void shuffle(void* value, size_t bytes, int source_lane);

struct Fragments {
    float sums[4];
    uint32_t a[4], b[2];
};
void multiply(Fragments&);

void await_previous();
void copy_async(void* target, const void* source);
void commit_copies();
void await_copies(size_t unfinished);

}  // namespace emulation
