// A choice for each output row of a step's spans. Both functions throw if the spans cannot be sampled.
#pragma once

#include <functional>

#include "../batch.h"

namespace treadle {

struct WholeRows {
    Rows logits;  // may be overwritten
    int width;
};

// The best `width` logits of each row, in order, with ties to the lower token.
struct BestOfRows {
    const int32_t* tokens;
    const float* logits;
    const float* log_totals;
    int width;
};

std::vector<Choice> sample_rows(const Kernels&, Pool&, const std::vector<Span>&, WholeRows);

// `fetch` is called at most once, with the rows that their best logits cannot decide.
std::vector<Choice> sample_best(const Kernels&, const std::vector<Span>&, BestOfRows,
                                const std::function<WholeRows(const std::vector<int>&)>& fetch);

}  // namespace treadle
