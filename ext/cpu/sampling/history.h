// What the tokens so far hold against each token that might come next.
#pragma once

#include "sampler.h"

namespace treadle {

struct Occurrences {
    int32_t token;
    float latest;  // the weight of the most recent one
    float total;   // of all their weights
};

// Each distinct token within the range and decay of the penalties. Valid until this thread's next call.
std::span<const Occurrences> occurrences(const Sampler&, Tokens history);

// DRY's penalty for each token that would extend a repeat.
std::vector<Candidate> repeat_penalties(const Sampler&, Tokens history);

}  // namespace treadle
