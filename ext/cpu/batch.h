// One step's rows, and how attention over them is divided.
#pragma once

#include <vector>

#include "adapter.h"
#include "pool.h"
#include "sampling/sampler.h"

namespace treadle {

// The controls that change from step to step. engine/treadle/backends/batch.py describes them.
struct Steering {
    const uint32_t* masks = nullptr;
    size_t mask_words = 0;  // for each output row
    std::vector<int32_t> excluded = {};
    int64_t discarded = 0;
    std::optional<double> state = {};
    bool guided = false;
};

// The rows known[start:], then the draft.
struct Span {
    Tokens known;
    int start;
    std::vector<int32_t> draft;
    Tokens pages;
    int outputs;
    const Sampler* sampler;
    std::optional<int32_t> next = {};  // the token after `known`, if that is settled
    Steering steering = {};
    const Adapter* adapter = nullptr;

    int rows() const { return int(known.size() + draft.size()) - start; }
};

// Consecutive entries of a list of rows, for one KV head.
struct RowTask {
    int first, count, kv_head;
    bool stores = false;  // an attention task that holds whole spans writes their keys and values itself
};

struct Batch {
    static constexpr int kRowsPerAttentionTask = 16;

    // Throws if a span points outside the vocabulary or the cache.
    Batch(const std::vector<Span>& spans, int vocabulary, int pages, int kv_heads, int threads);

    std::vector<int32_t> tokens;
    std::vector<Position> positions;
    std::vector<int> outputs;  // rows

    // Of the long spans. A page's rows stay together, because narrow codes of different tokens share words.
    std::vector<RowTask> store_tasks;

    std::vector<int> attention_rows;
    std::vector<RowTask> attention_tasks;
    std::vector<int> first_attention_tasks;  // of each thread, and then the end

private:
    // Rows that meet their pages together, for all heads.
    struct Group {
        int first, count;
        int64_t pages;  // summed over the rows
        bool whole_spans;
    };

    void add_row(Group&, int row);
    std::vector<Group> group_short_spans(const std::vector<Span>&, const std::vector<int>& first_rows,
                                         int64_t largest);
    void split_long_span(const Span&, int first_row, int kv_heads, std::vector<Group>&);
    void share_attention(const std::vector<Group>&, int kv_heads, int threads, int64_t pages);
};

}  // namespace treadle
