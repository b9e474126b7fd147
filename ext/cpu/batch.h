// One step's rows, and how attention over them is divided.
#pragma once

#include <vector>

#include "pool.h"
#include "sampler.h"

namespace treadle {

// The rows known[start:], then the draft.
struct Span {
    Tokens known;
    int start;
    std::vector<int32_t> draft;
    Tokens pages;
    int outputs;
    const Sampler* sampler;

    int rows() const { return int(known.size() + draft.size()) - start; }
};

// Consecutive entries of a list of rows, for one KV head.
struct RowTask {
    int first, count, kv_head;
};

struct Batch {
    static constexpr int kRowsPerAttentionTask = 16;

    // Throws if a span points outside the vocabulary or the cache.
    Batch(const std::vector<Span>& spans, int vocabulary, int pages, int kv_heads, const Pool& pool);

    std::vector<int32_t> tokens;
    std::vector<Position> positions;
    std::vector<int> outputs;  // rows

    // A page's rows stay together, because narrow codes of different tokens share words.
    std::vector<RowTask> store_tasks;
    // Rows that read the same pages are neighbours here, and each thread's tasks go from long to short.
    std::vector<int> attention_rows;
    std::vector<RowTask> attention_tasks;
    // Those read by so few rows that fetching them takes longer than using them, each once.
    std::vector<int32_t> decode_pages;

private:
    void plan_attention(const std::vector<Span>& spans, int kv_heads, const Pool& pool);
};

// Chooses a token for each output row of the spans. Overwrites the logits.
std::vector<Choice> sample_rows(const Kernels&, Pool&, const std::vector<Span>&, Rows logits, int width);

}  // namespace treadle
