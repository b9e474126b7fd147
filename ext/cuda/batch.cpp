#include "batch.h"

#include <algorithm>
#include <cstring>

#include "runtime.h"

namespace treadle::gpu {
namespace {

// A span with more queries than this has enough tasks without dividing its history.
constexpr int kMostQueriesToSplit = 4 * kTaskQueries;

}  // namespace

Batch::Batch(const std::vector<Span>& spans, int vocabulary, const Limits& limits, int sharers, int long_rows)
    : bytes(sizeof(Step)) {
    std::vector<int> sources[2], positions, slots;
    std::vector<const LowRank*> adapters[2];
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
        if (rows < long_rows) add_tasks(span, first_row, sharers, limits.records);
    }
    // The longest go first, so that the short ones fill the gaps at the end.
    std::ranges::stable_sort(tasks_, std::greater(),
                             [](const Task& task) { return task.end_split - task.first_split; });
    for (Phase phase : {kAll, kKept}) {
        step.rows[phase] = int(sources[phase].size());
        step.sources[phase] = append<int>(sources[phase]);
        if (adapted) step.adapters[phase] = append<const LowRank*>(adapters[phase]);
    }
    step.positions = append<int>(positions);
    step.slots = append<int>(slots);
    step.vocabulary = std::clamp(vocabulary, 1, limits.vocabulary);
    step.tasks = append<Task>(tasks_);
    step.task_count = int(tasks_.size());
    std::memcpy(bytes.data(), &step, sizeof step);
}

template <class T>
int Batch::append(std::span<const T> items) {
    const size_t offset = (bytes.size() + 15) / 16 * 16;
    bytes.resize(offset + items.size_bytes());
    std::ranges::copy(items, reinterpret_cast<T*>(bytes.data() + offset));
    return int(offset);
}

void Batch::add_tasks(const Span& span, int first_row, int sharers, int records) {
    const int rows = int(span.tokens.size());
    for (int row = 0, count; row < rows; row += count) {
        const int position = span.start + row, splits = position / (kSplitPages * kPageTokens) + 1;
        count = std::min(rows - row, kPageTokens - position % kPageTokens);
        for (int query = 0; query < count * sharers; query += kTaskQueries) {
            const int queries = std::min(kTaskQueries, count * sharers - query);
            Task task{first_row + row, position, query, queries, page_tables.back(), 0, splits, -1};
            if (splits == 1 || rows * sharers > kMostQueriesToSplit ||
                records_ + splits * queries > records) {
                tasks_.push_back(task);
                continue;
            }
            task.first_record = records_, records_ += splits * queries;
            for (int split = 0; split < splits; ++split) {
                task.first_split = split, task.end_split = split + 1;
                tasks_.push_back(task);
            }
        }
    }
}

}  // namespace treadle::gpu
