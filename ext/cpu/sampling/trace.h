// Which control removed each token at one row, for the debugger. It is slow, and changes nothing.
#pragma once

#include "sampler.h"

namespace treadle {

class Trace {
public:
    // The scores are still the model's own.
    Trace(const Scores&, int vocabulary, int count);

    // Blames the control for every token that has gone since the last call.
    void note(const char* control, const Scores&);
    // Takes the final distribution.
    void finish(const Scores&, float sharpness);
    // The likeliest tokens before and after the controls, and those chosen, without their logprobs.
    std::vector<Fate> fates(const Choice&) const;

private:
    int count_;
    std::vector<Candidate> shown_;
    std::vector<const char*> removed_by_;  // null while a token is left
    std::vector<float> probabilities_;
};

}  // namespace treadle
