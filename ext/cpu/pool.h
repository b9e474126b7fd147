// Threads that share numbered tasks.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

namespace treadle {

// Each thread starts with a run of consecutive tasks, so it can fetch ahead, and then steals from the far
// end of the others' runs. The caller works too, and waits for the tasks rather than for the threads: one
// that has lost its core to the screen holds nobody up.
class Pool {
public:
    explicit Pool(int threads);
    ~Pool();

    int size() const { return int(shares_.size()); }

    // Where a thread's run begins when `count` tasks are shared evenly. The first runs are the longer ones.
    int first_task(int count, int thread) const {
        return count / size() * thread + std::min(thread, count % size());
    }

    // Calls body(task, thread) for each task below `count`. The body must not throw.
    template <class Body>
    void run(int count, const Body& body) {
        run_from([&](int thread) { return first_task(count, thread); }, body);
    }

    // The same, with each thread's run beginning at first(thread), and the last one ending at first(size()).
    template <class First, class Body>
    void run_from(const First& first, const Body& body) {
        const int count = first(size());
        if (count <= 1 || size() == 1) {
            for (int task = 0; task < count; ++task) body(task, 0);
            return;
        }
        unfinished_.store(count, std::memory_order_relaxed);
        for (int thread = size() - 1; thread >= 0; --thread) {
            Share& share = shares_[thread];
            share.context = &body;
            share.call = [](const void* context, int task, int by) {
                (*static_cast<const Body*>(context))(task, by);
            };
            share.range = first(thread) + first(thread + 1) * kOneFromEnd;
        }
        finish();
    }

private:
    using Call = void (*)(const void*, int, int);
    static constexpr uint64_t kOneFromEnd = uint64_t(1) << 32;

    struct alignas(128) Share {
        std::atomic<uint64_t> range{0};  // the next task in the low half, the end in the high half
        const void* context = nullptr;   // read only after a task is claimed
        Call call = nullptr;
    };

    void stop();
    void finish();
    void work(int thread);
    void serve(int thread);
    template <class Condition>
    void await(Condition holds);
    void wake_sleepers();

    std::vector<Share> shares_;
    alignas(128) std::atomic<int> unfinished_{0};
    alignas(128) std::atomic<int> sleepers_{0};
    std::atomic<bool> stopping_{false};
    std::mutex mutex_;
    std::condition_variable changed_;
    std::vector<std::thread> threads_;
};

}  // namespace treadle
