// One job's controls, and what the chain takes and gives at one row. docs/sampling.md has the definitions.
#pragma once

#include <map>
#include <memory>
#include <optional>

#include "scores.h"

namespace treadle {

constexpr int32_t kNonFiniteLogits = -1;
constexpr int32_t kNoTokenAllowed = -2;

// A bit for each token of a vocabulary, laid out like a mask.
struct TokenSet {
    TokenSet(Tokens tokens, int vocabulary) : words((vocabulary + 31) / 32) {
        for (int32_t token : tokens)
            if (token >= 0 && token < vocabulary) words[token / 32] |= 1u << token % 32;
    }

    bool has(int32_t token) const {
        return size_t(token) / 32 < words.size() && in_mask(words.data(), token);
    }

    std::vector<uint32_t> words;
};

// Every control starts out neutral.
struct Sampler {
    int vocabulary = 0;  // logits from here on are padding
    uint64_t seed = 0;
    int choice = 0;
    bool logprobs = false;
    int top_logprobs = 0;
    int trace = 0;  // how many of the likeliest tokens, before and after the controls, to explain
    int branches = 0;
    bool searches = false;  // branches are the best tokens by log-softmax, and nothing is drawn
    float guidance_scale = 1;

    float repetition_penalty = 1, frequency_penalty = 0, presence_penalty = 0;
    int repetition_range = 0, repetition_decay = 0;
    std::vector<int32_t> blocked;
    int64_t blocked_before = 0;  // the first position at which they may be chosen
    std::map<int32_t, float> logit_bias;
    std::vector<int32_t> banned_tokens;
    std::shared_ptr<TokenSet> allowed_tokens;
    float dry_multiplier = 0, dry_base = 1;
    int dry_allowed_length = 1, dry_range = 0;
    std::shared_ptr<TokenSet> dry_sequence_breakers;

    float temperature = 1, smoothing_factor = 0, smoothing_curve = 1;
    int top_k = 0;
    float top_p = 1, top_a = 0, min_p = 0, tfs = 1, typical_p = 1;
    float mirostat_tau = 0, mirostat_eta = 0;
    bool temperature_last = false;
    float dynatemp_low = 0, dynatemp_high = 0, dynatemp_exponent = 1;
    float xtc_probability = 0, xtc_threshold = 1;
    std::shared_ptr<TokenSet> xtc_protected;

    bool wants_logprobs() const { return logprobs || branches > 0 || trace > 0; }
};

// What the model gave at one row: every logit, or only the best ones, in order, with their tokens.
struct Prediction {
    std::span<float> logits;  // a whole row may be overwritten
    Tokens tokens = {};
    std::optional<double> log_total = {};  // of the whole row, if that is known
};

// All else that a row's choice depends on.
struct Context {
    Tokens known, drafted;
    int64_t discarded = 0;
    std::optional<int32_t> next = {};  // a token to score instead of drawing one
    const uint32_t* mask = nullptr;
    Tokens excluded = {};
    std::optional<double> state = {};
    std::optional<Prediction> negative = {};

    int64_t position() const { return known.size() + drafted.size() + discarded; }
};

struct Branch {
    int32_t token;
    float score, logprob;
};

struct Fate {
    int32_t token;
    float logprob;           // under the model's own distribution
    float probability;       // after the controls
    const char* removed_by;  // empty if nothing did
};

struct Choice {
    int32_t token = 0;                 // or one of the failures above
    float logprob = 0;                 // under the model's own distribution; 0 unless asked for
    std::optional<double> state = {};  // Mirostat's
    std::vector<Candidate> top = {};   // with their logprobs
    std::vector<Branch> branches = {};
    std::vector<Fate> trace = {};  // best first
};

// Nothing if the prediction holds only the best logits and the others could matter. Otherwise the choice is
// the same either way, bit for bit.
std::optional<Choice> choose(const Kernels&, const Sampler&, const Prediction&, const Context&);

}  // namespace treadle
