// The sampler chain: repetition penalty, blocked tokens, temperature, top-k, top-p, min-p, draw.
#pragma once

#include <span>
#include <vector>

#include "kernels.h"

namespace treadle {

using Tokens = std::span<const int32_t>;

constexpr int32_t kNonFiniteLogits = -1;
constexpr int32_t kNoTokenAllowed = -2;

struct Choice {
    int32_t token;  // or one of the failures above
    float logprob;  // under the model's own distribution; 0 unless asked for
};

struct Sampler {
    int vocabulary;  // logits from here on are padding
    float temperature;
    int top_k;
    float top_p;
    float min_p;
    float repetition_penalty;
    uint64_t seed;
    bool logprobs;
    std::vector<int32_t> blocked;
    int64_t blocked_before;  // the first position at which they may be chosen

    // The token that follows `known` and then `drafted`: a function of those, the logits and the seed alone.
    // Overwrites the logits.
    Choice choose(const Kernels&, std::span<float> logits, Tokens known, Tokens drafted) const;
};

}  // namespace treadle
