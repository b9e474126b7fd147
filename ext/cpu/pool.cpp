#include "pool.h"

#include <chrono>

namespace treadle {
namespace {

// Long enough to bridge the gaps within a step, short enough to hand the core to whoever needs it.
constexpr std::chrono::microseconds kSpinTime{100};

bool has_tasks(uint64_t range) { return uint32_t(range) < range >> 32; }

void relax() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
}

}  // namespace

Pool::Pool(int threads) : shares_(threads) {
    try {
        for (int thread = 1; thread < threads; ++thread)
            threads_.emplace_back([this, thread] { serve(thread); });
    } catch (...) {
        stop();
        throw;
    }
}

Pool::~Pool() { stop(); }

void Pool::stop() {
    stopping_ = true;
    wake_sleepers();
    for (std::thread& thread : threads_) thread.join();
}

template <class Condition>
void Pool::await(Condition holds) {
    const auto spin = [&] {
        for (int i = 0; i < 64; ++i, relax())
            if (holds()) return true;
        return false;
    };
    if (spin()) return;
    for (const auto until = std::chrono::steady_clock::now() + kSpinTime;
         std::chrono::steady_clock::now() < until;)
        if (spin()) return;
    std::unique_lock lock(mutex_);
    ++sleepers_;
    changed_.wait(lock, holds);
    --sleepers_;
}

void Pool::wake_sleepers() {
    if (sleepers_ == 0) return;
    {
        std::lock_guard lock(mutex_);
    }  // a sleeper that missed the change is now inside wait()
    changed_.notify_all();
}

void Pool::finish() {
    wake_sleepers();
    work(0);
    await([&] { return unfinished_ == 0; });
}

void Pool::work(int thread) {
    int done = 0;
    for (int distance = 0; distance < size(); ++distance) {
        Share& share = shares_[(thread + distance) % size()];
        const bool own = distance == 0;
        for (uint64_t range = share.range; has_tasks(range);) {
            if (!share.range.compare_exchange_weak(range, own ? range + 1 : range - kOneFromEnd)) continue;
            share.call(share.context, own ? int(uint32_t(range)) : int(range >> 32) - 1, thread);
            ++done;
            range = share.range;
        }
    }
    if (done > 0 && unfinished_.fetch_sub(done) == done && thread != 0) wake_sleepers();
}

void Pool::serve(int thread) {
    while (!stopping_) {
        await([&] { return has_tasks(shares_[thread].range) || stopping_; });
        work(thread);
    }
}

}  // namespace treadle
