#include "batch.h"

#include <algorithm>
#include <cstring>

#include "runtime.h"

namespace treadle::gpu {
namespace {

// A span with more rows and more queries than these has enough tasks without dividing its history.
constexpr int kMostRowsToSplit = 16, kMostQueriesToSplit = queries_of(kWide);
// Up to this many, merging records would take longer than dividing the history saves.
constexpr int kMostSplitsAlone = 2;
constexpr int kSplitTokens = kSplitPages * kPageTokens;

}  // namespace

Batch::Batch(const std::vector<Span>& spans, int vocabulary, const Limits& limits, int sharers, int long_rows,
             int wanted_tasks)
    : bytes(sizeof(Step)) {
    std::vector<int> sources[2], positions, slots;
    std::vector<const LowRank*> adapters[2];
    int splits = 0;
    for (const Span& span : spans) splits += span.start / kSplitTokens + 1;
    for (const Span& span : spans) {
        const int rows = int(span.tokens.size()), first_row = int(positions.size());
        const size_t page_count = divide_up(span.start + rows, kPageTokens);
        require(first_row + rows <= limits.rows, "a step has too many rows");
        require(0 <= span.outputs && span.outputs <= rows, "a span has too many outputs");
        require(page_count <= span.pages.size(), "a span has too few pages");
        const auto pages = span.pages.first(page_count);
        require(std::ranges::all_of(pages, [&](int page) { return 0 <= page && page < limits.pages; }),
                "a page is outside the cache");
        for (int i = 0; i < rows; ++i) {
            const int token = span.tokens[i], position = span.start + i;
            require(0 <= token && token < limits.vocabulary, "a token is outside the vocabulary");
            sources[kAll].push_back(token), adapters[kAll].push_back(span.adapter);
            positions.push_back(position);
            slots.push_back(pages[position / kPageTokens] * kPageTokens + position % kPageTokens);
            if (i < rows - span.outputs) continue;
            sources[kKept].push_back(first_row + i), adapters[kKept].push_back(span.adapter);
        }
        adapted |= span.adapter != nullptr;
        page_tables.push_back(append(pages));
        if (rows < long_rows)
            add_tasks(span, first_row, sharers, limits.records, divide_up(splits, wanted_tasks));
    }
    // The longest go first, so that the short ones fill the gaps at the end.
    std::ranges::stable_sort(tasks_[kWide], std::greater(), &Task::end_split);
    // Tasks that read the same pages run together, and meet them in the L2 cache.
    std::ranges::stable_sort(tasks_[kNarrow], {}, [&](const Task& task) {
        const int* pages = reinterpret_cast<const int*>(bytes.data() + task.pages);
        const int first = task.first_split * kSplitPages;
        const int tokens = std::min(task.first_position + 1, task.end_split * kSplitPages * kPageTokens) -
                           first * kPageTokens;
        return std::pair(-tokens, pages[first]);
    });
    for (Phase phase : {kAll, kKept}) {
        step.rows[phase] = int(sources[phase].size());
        step.sources[phase] = append<int>(sources[phase]);
        if (adapted) step.adapters[phase] = append<const LowRank*>(adapters[phase]);
    }
    step.positions = append<int>(positions);
    step.slots = append<int>(slots);
    step.vocabulary = std::clamp(vocabulary, 1, limits.vocabulary);
    for (Breadth breadth : {kNarrow, kWide}) {
        step.tasks[breadth] = append<Task>(tasks_[breadth]);
        step.task_counts[breadth] = int(tasks_[breadth].size());
    }
    std::memcpy(bytes.data(), &step, sizeof step);
}

template <class T>
int Batch::append(std::span<const T> items) {
    const size_t offset = (bytes.size() + 15) / 16 * 16;
    bytes.resize(offset + items.size_bytes());
    std::ranges::copy(items, reinterpret_cast<T*>(bytes.data() + offset));
    return int(offset);
}

void Batch::add_tasks(const Span& span, int first_row, int sharers, int records, int most_splits) {
    const int rows = int(span.tokens.size());
    const Breadth breadth = rows > kMostRowsToSplit && rows * sharers > kMostQueriesToSplit ? kWide : kNarrow;
    for (int row = 0, count; row < rows; row += count) {
        const int position = span.start + row, splits = position / kSplitTokens + 1;
        count = std::min(rows - row, kPageTokens - position % kPageTokens);
        for (int query = 0; query < count * sharers; query += queries_of(breadth)) {
            const int queries = std::min(queries_of(breadth), count * sharers - query);
            const bool alone = breadth == kWide || splits <= std::max(most_splits, kMostSplitsAlone) ||
                               records_ + splits * queries > records;
            const int each = alone ? splits : most_splits;
            for (int split = 0; split < splits; split += each)
                tasks_[breadth].push_back({first_row + row, position, query, queries, page_tables.back(),
                                           split, std::min(split + each, splits), divide_up(splits, each),
                                           alone ? -1 : records_});
            if (!alone) records_ += splits * queries;
        }
    }
}

}  // namespace treadle::gpu
