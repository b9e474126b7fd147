// Prints the rates that no engine can beat here: memory reads, and the dot products of 16, 8 and 4 bits.
#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>
#include <vector>

#include TREADLE_ISA_HEADER

using namespace treadle;

constexpr size_t kBytesPerThread = size_t(512) << 20;  // far more than any cache
constexpr int kSums = 12, kDotRounds = 20'000'000, kAttempts = 7;
volatile int32_t sink;

template <class Work>
double best_seconds(int threads, Work work) {
    double best = 1e9;
    for (int attempt = 0; attempt < kAttempts; ++attempt) {
        const auto start = std::chrono::steady_clock::now();
        std::vector<std::thread> running;
        for (int thread = 0; thread < threads; ++thread) running.emplace_back(work, thread);
        for (std::thread& thread : running) thread.join();
        best =
            std::min(best, std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
    }
    return best;
}

// Some processors are quickest when told what is coming, and others when left to see it.
template <int Streams, bool Prefetches>
double read_rate(int threads, const char* memory) {
    constexpr size_t kLength = kBytesPerThread / Streams - 4160;  // so that streams differ in their cache sets
    const auto read = [&](int thread) {
        Ints sum{};
        for (const char *at = memory + thread * kBytesPerThread, *end = at + kLength; at < end; at += 64) {
            UNROLL for (int stream = 0; stream < Streams; ++stream) {
                if (Prefetches) __builtin_prefetch(at + stream * kLength + 1024);
                sum += load<Ints>(at + stream * kLength);
            }
        }
        sink = sum[0];
    };
    return threads * Streams * kLength / best_seconds(threads, read);
}

template <int... Streams>
double best_read_rate(int threads, const char* memory) {
    return std::max({read_rate<Streams, false>(threads, memory)..., read_rate<Streams, true>(threads, memory)...});
}

template <void Dot(Ints&, Ints, Ints)>
double dot_rate(int threads, int products_per_lane) {
    return 2.0 * threads * kDotRounds * kSums * kLanes * products_per_lane / best_seconds(threads, [](int) {
               Ints sums[kSums] = {}, weights = splat(int32_t(sink)), x = weights;
               for (int round = 0; round < kDotRounds; ++round) {
            UNROLL for (int i = 0; i < kSums; ++i) {
#if defined(__x86_64__)
                       asm volatile("" : "+v"(x));  // so that no product is computed just once
#else
                asm volatile("" : "+w"(x));
#endif
                       Dot(sums[i], weights, x);
                   }
               }
        UNROLL for (int i = 0; i < kSums; ++i)
                   sink = sums[i][0];
           });
}

int main(int, char** arguments) {
    const int threads = std::atoi(arguments[1]);
    const size_t size = threads * kBytesPerThread;
    char* memory = static_cast<char*>(std::aligned_alloc(2 << 20, size));
#ifdef MADV_HUGEPAGE
    madvise(memory, size, MADV_HUGEPAGE);
#endif
    std::memset(memory, 1, size);
    const double reads = best_read_rate<1, 2, 4, 8>(threads, memory);
    std::printf("%g %g %g %g\n", reads, dot_rate<dot_shorts>(threads, 2), dot_rate<dot_bytes>(threads, 4),
                dot_rate<dot_nibbles>(threads, 4));
}
