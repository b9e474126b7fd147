// One step's rows, written out for the kernels, and how attention over them is divided.
#pragma once

#include <span>
#include <vector>

#include "kernels.h"

namespace treadle::gpu {

struct Span {
    std::vector<int32_t> tokens;  // of its rows
    int start;
    std::span<const int32_t> pages;
    int outputs;
    const LowRank* adapter;
};

// What the memory that a runner was given has room for.
struct Limits {
    int rows, pages, vocabulary, records;
};

class Batch {
public:
    Batch() = default;
    // Histories are divided into about `wanted_tasks`.
    // Spans of `long_rows` or more get no attention tasks. Throws if a span is outside the limits.
    Batch(const std::vector<Span>& spans, int vocabulary, const Limits&, int sharers, int long_rows,
          int wanted_tasks);

    Step step{};
    std::vector<char> bytes;       // the step, then its arrays
    std::vector<int> page_tables;  // where each span's is
    bool adapted = false;

private:
    template <class T>
    int append(std::span<const T> items);
    void add_tasks(const Span&, int first_row, int sharers, int records, int most_splits);

    std::vector<Task> tasks_[2];  // of each breadth
    int records_ = 0;
};

}  // namespace treadle::gpu
