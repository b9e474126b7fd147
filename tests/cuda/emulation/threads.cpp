#include "threads.h"

#include <setjmp.h>
#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

#include <bit>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <memory>
#include <span>
#include <vector>

dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulation {
namespace {

constexpr int kLanes = 32;
constexpr size_t kStackBytes = 64 << 10, kGuardBytes = 1 << 20;

enum class State { ready, at_warp, at_block, at_cluster, done };

struct Copy {
    void* target;
    const void* source;
    size_t group;
};

struct Fiber {
    jmp_buf context;
    std::unique_ptr<char[]> stack;
    State state;
    void* given;
    void (*combine)(void* const*);
    std::vector<Copy> copies;
    size_t groups;
    bool awaited;
};

Fiber fibers[kMostThreads];
Fiber* current;
jmp_buf scheduler;
const std::function<void()>* body;
std::deque<Guarded> memories;  // of each block of the cluster
const Guarded* shared;
bool backwards;

void pause(State state) {
    current->state = state;
    if (!_setjmp(current->context)) _longjmp(scheduler, 1);
}

void live() {
    for (;;) pause(State::done), (*body)();
}

// Only a fiber's start goes through ucontext, which makes a system call at each switch.
[[gnu::noinline]] void resume(Fiber& fiber) {
    current = &fiber;
    threadIdx.x = (&fiber - fibers) % blockDim.x;
    if (_setjmp(scheduler)) return;
    if (current->stack) _longjmp(current->context, 1);
    static ucontext_t start;
    getcontext(&start);
    current->stack.reset(new char[kStackBytes]);
    start.uc_stack = {.ss_sp = current->stack.get(), .ss_size = kStackBytes};
    makecontext(&start, live, 0);
    setcontext(&start);
}

int in_order(int index, int count) { return backwards ? count - 1 - index : index; }

// Until every lane has ended or reached the block's barrier.
void run_warp(Fiber* lanes) {
    for (;;) {
        int meeting = 0;
        void* given[kLanes];
        for (int i = 0; i < kLanes; ++i) {
            Fiber& lane = lanes[in_order(i, kLanes)];
            if (lane.state == State::ready) resume(lane);
            meeting += lane.state == State::at_warp;
        }
        if (meeting == 0) return;
        for (int i = 0; i < kLanes; ++i) {
            if (lanes[i].state != State::at_warp || lanes[i].combine != lanes[0].combine)
                fail("some lanes of a warp missed an instruction that needs them all");
            given[i] = lanes[i].given, lanes[i].state = State::ready;
        }
        lanes[0].combine(given);
    }
}

// Until every thread has ended or reached the cluster's barrier. Returns how many have reached it.
int run_block(Fiber* first) {
    const std::span threads(first, blockDim.x);
    const int warps = blockDim.x / kLanes;
    const auto pass = [&](State barrier) {
        int waiting = 0;
        for (Fiber& thread : threads)
            if (thread.state == barrier) thread.state = State::ready, ++waiting;
        if (waiting && waiting < std::ssize(threads)) fail("some threads of a block missed a barrier");
        return waiting;
    };
    do {
        for (int warp = 0; warp < warps; ++warp) run_warp(first + in_order(warp, warps) * kLanes);
    } while (pass(State::at_block));
    if (const int waiting = pass(State::at_cluster)) return waiting;
    for (const Fiber& thread : threads) {
        if (thread.awaited != first->awaited) fail("only some threads waited for the kernel before");
        if (!thread.copies.empty()) fail("a thread ended with copies on their way");
    }
    std::memset(shared->data, 0xff, shared->bytes);
    return 0;
}

// Returns whether it waited for the kernel before.
bool run_cluster(dim3 first) {
    const int blocks = memories.size(), threads = blocks * blockDim.x;
    for (Fiber& fiber : std::span(fibers, threads)) {
        if (!fiber.stack) resume(fiber);
        fiber.state = State::ready, fiber.groups = 0, fiber.awaited = false;
    }
    for (int waiting = threads; waiting;) {
        waiting = 0;
        for (int i = 0; i < blocks; ++i) {
            const int block = in_order(i, blocks);
            blockIdx = {first.x, first.y, first.z + block}, shared = &memories[block];
            waiting += run_block(fibers + block * blockDim.x);
        }
        if (waiting && waiting < threads) fail("some blocks of a cluster missed a barrier");
    }
    return fibers->awaited;
}

float element(uint32_t pair, int index) {
    return std::bit_cast<float>(index ? pair & 0xffff0000 : pair << 16);
}

// The layouts are those of the PTX manual's "Matrix Fragments for mma.m16n8k16 with floating point type".
void multiply_fragments(void* const* all) {
    float a[16][16], b[16][8];
    for (int lane = 0; lane < kLanes; ++lane) {
        const auto& own = *static_cast<Fragments*>(all[lane]);
        const int group = lane >> 2, in_group = lane % 4;
        for (int i = 0; i < 8; ++i)
            a[group + (i & 2 ? 8 : 0)][in_group * 2 + (i & 1) + (i >= 4 ? 8 : 0)] =
                element(own.a[i / 2], i & 1);
        for (int i = 0; i < 4; ++i)
            b[in_group * 2 + (i & 1) + (i >= 2 ? 8 : 0)][group] = element(own.b[i / 2], i & 1);
    }
    double products[16][8] = {};
    for (int row = 0; row < 16; ++row)
        for (int k = 0; k < 16; ++k)
            for (int column = 0; column < 8; ++column)
                products[row][column] += double(a[row][k]) * b[k][column];
    for (int lane = 0; lane < kLanes; ++lane) {
        for (int i = 0; i < 4; ++i) {
            float& sum = static_cast<Fragments*>(all[lane])->sums[i];
            // Tensor cores cut a sum short, and do not round it to the nearest.
            const double exact = sum + products[(lane >> 2) + (i >= 2 ? 8 : 0)][lane % 4 * 2 + (i & 1)];
            sum = float(std::bit_cast<double>(std::bit_cast<uint64_t>(exact) >> 29 << 29));
        }
    }
}

template <bool Transposed>
void share_matrices(void* const* all) {
    const auto half = [&](int line, int index) -> uint32_t {
        return static_cast<const uint16_t*>(static_cast<Matrices*>(all[line])->line)[index];
    };
    for (int lane = 0; lane < kLanes; ++lane) {
        const int quad = lane / 4, pair = lane % 4 * 2;
        for (int i = 0; i < 4; ++i)
            static_cast<Matrices*>(all[lane])->words[i] =
                Transposed ? half(8 * i + pair, quad) | half(8 * i + pair + 1, quad) << 16
                           : half(8 * i + quad, pair) | half(8 * i + quad, pair + 1) << 16;
    }
}

struct Shuffled {
    uint64_t given, taken;
    int source;
};

void exchange(void* const* all) {
    for (int lane = 0; lane < kLanes; ++lane) {
        auto& own = *static_cast<Shuffled*>(all[lane]);
        own.taken = static_cast<Shuffled*>(all[own.source])->given;
    }
}

}  // namespace

void fail(const char* message) {
    std::fprintf(stderr, "emulated GPU, block (%u, %u): %s\n", blockIdx.x, blockIdx.y, message);
    std::abort();
}

Guarded::Guarded(size_t size) : bytes((size + 15) / 16 * 16) {
    const size_t page = getpagesize();
    page_bytes_ = (bytes + page - 1) / page * page;
    void* mapping =
        mmap(nullptr, page_bytes_ + 2 * kGuardBytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapping == MAP_FAILED) fail("the host has no memory left");
    pages_ = static_cast<uint8_t*>(mapping) + kGuardBytes;
    data = pages_ + page_bytes_ - bytes;
    set_reachable(true);
    std::memset(pages_, 0xff, page_bytes_);
}

Guarded::~Guarded() { munmap(pages_ - kGuardBytes, page_bytes_ + 2 * kGuardBytes); }

void Guarded::set_reachable(bool reachable) const {
    mprotect(pages_, page_bytes_, reachable ? PROT_READ | PROT_WRITE : PROT_NONE);
}

void run_grid(dim3 grid, int cluster, int threads, size_t shared_bytes, const std::function<void()>& kernel) {
    memories.clear();
    for (int block = 0; block < cluster; ++block) memories.emplace_back(shared_bytes);
    static unsigned launches;
    // No period, so that a kernel does not get the same direction in every step.
    backwards = std::popcount(launches++) % 2;
    body = &kernel, gridDim = grid, blockDim = threads;
    const int clusters = grid.x * grid.y * grid.z / cluster;
    bool awaited = false;
    for (int i = 0; i < clusters; ++i) {
        const unsigned index = in_order(i, clusters);
        awaited |= run_cluster({index % grid.x, index / grid.x % grid.y, index / grid.x / grid.y * cluster});
    }
    if (!awaited) fail("no block waited for the kernel before");
}

uint8_t* shared_memory() { return shared->data; }

const uint8_t* shared_memory_of(int block) { return memories[block % memories.size()].data; }

int thread_in_cluster() { return current - fibers; }

void meet_block() { pause(State::at_block); }

void meet_cluster() { pause(State::at_cluster); }

void meet_warp(void* own, void (*combine)(void* const*)) {
    if (!current->awaited) fail("a thread went to work without waiting for the kernel before");
    current->given = own, current->combine = combine;
    pause(State::at_warp);
}

void shuffle(void* value, size_t bytes, int source_lane) {
    Shuffled own{0, 0, source_lane};
    std::memcpy(&own.given, value, bytes);
    meet_warp(&own, exchange);
    std::memcpy(value, &own.taken, bytes);
}

void multiply(Fragments& own) { meet_warp(&own, multiply_fragments); }

void load_matrices(Matrices& own, bool transposed) {
    if (uintptr_t(own.line) % 16) fail("a line of a matrix is not aligned");
    meet_warp(&own, transposed ? share_matrices<true> : share_matrices<false>);
}

void await_previous() { current->awaited = true; }

// The target is spoilt at once and filled as late as may be, since the copy could land at any time between.
void copy_async(void* target, const void* source) {
    if (uintptr_t(target) % 16 || uintptr_t(source) % 16) fail("a copy is not aligned");
    if (target < shared->data || target >= shared->data + shared->bytes) fail("a copy misses shared memory");
    std::memset(target, 0xff, 16);
    current->copies.push_back({target, source, current->groups});
}

void commit_copies() { ++current->groups; }

void await_copies(size_t unfinished) {
    std::erase_if(current->copies, [&](const Copy& copy) {
        const bool due = copy.group + unfinished < current->groups;
        if (due) copy.source ? std::memcpy(copy.target, copy.source, 16) : std::memset(copy.target, 0, 16);
        return due;
    });
}

}  // namespace emulation
