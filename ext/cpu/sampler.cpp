#include "sampler.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>

namespace treadle {
namespace {

constexpr float kLowest = std::numeric_limits<float>::lowest();
// Colder than this, dividing by the temperature would overflow, and the best token wins anyway.
constexpr float kGreedyBelow = 1e-6f;

uint64_t mix(uint64_t x) {
    x += 0x9e3779b97f4a7c15;
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
    x = (x ^ x >> 27) * 0x94d049bb133111eb;
    return x ^ x >> 31;
}

double uniform(uint64_t seed, uint64_t position) {
    return double(mix(mix(seed) ^ mix(~position)) >> 11) * 0x1p-53;
}

struct Candidate {
    float logit;
    int32_t token;

    bool operator<(const Candidate& other) const {
        return logit != other.logit ? logit > other.logit : token < other.token;
    }
};

// A row of logits with the peak of each chunk, through which the best tokens are found without sorting.
class Row {
public:
    Row(const Kernels& kernels, std::span<float> logits)
        : kernels_(kernels), logits_(logits), peaks_((logits.size() + kChunkLogits - 1) / kChunkLogits) {}

    // Call after changing the logits. False if one is not finite.
    bool survey() {
        const bool finite = kernels_.chunk_peaks(logits_.data(), int(logits_.size()), peaks_.data());
        best_chunk_ = std::max_element(peaks_.begin(), peaks_.end()) - peaks_.begin();
        return finite;
    }

    float peak() const { return peaks_[best_chunk_]; }

    int32_t best() const {
        return int32_t(std::find(logits_.begin() + best_chunk_ * kChunkLogits, logits_.end(), peak()) -
                       logits_.begin());
    }

    std::vector<float> masses(float sharpness) const {
        std::vector<float> masses(peaks_.size());
        kernels_.chunk_masses(logits_.data(), int(logits_.size()), peak(), sharpness, masses.data());
        return masses;
    }

    double mass(float sharpness) const {
        const std::vector<float> parts = masses(sharpness);
        return std::accumulate(parts.begin(), parts.end(), 0.0);
    }

    // A logit that at least `count` tokens reach.
    float floor_for(size_t count) const {
        if (count > peaks_.size()) return kLowest;
        std::vector<float> peaks = peaks_;
        std::nth_element(peaks.begin(), peaks.begin() + count - 1, peaks.end(), std::greater());
        return std::max(peaks[count - 1], kLowest);
    }

    void collect_chunk(size_t chunk, float floor, float ceiling, std::vector<Candidate>& into) const {
        const size_t end = std::min(logits_.size(), (chunk + 1) * kChunkLogits);
        for (size_t token = chunk * kChunkLogits; token < end; ++token)
            if (logits_[token] >= floor && logits_[token] < ceiling)
                into.push_back({logits_[token], int32_t(token)});
    }

    // Appends the tokens from `floor` up to, but not including, `ceiling`.
    void collect(float floor, float ceiling, std::vector<Candidate>& into) const {
        for (size_t chunk = 0; chunk < peaks_.size(); ++chunk)
            if (peaks_[chunk] >= floor) collect_chunk(chunk, floor, ceiling, into);
    }

private:
    const Kernels& kernels_;
    std::span<float> logits_;
    std::vector<float> peaks_;
    size_t best_chunk_ = 0;
};

// The index at which the running sum first exceeds `share` of the total. `share` becomes the part of that
// entry which was needed, so that the same draw can go on inside it.
size_t pick(const std::vector<float>& masses, double& share) {
    double left = share * std::accumulate(masses.begin(), masses.end(), 0.0);
    size_t index = 0;
    for (; index + 1 < masses.size() && left >= masses[index]; ++index) left -= masses[index];
    share = std::min(left / masses[index], 1 - 0x1p-40);
    return index;
}

class Draw {
public:
    Draw(const Sampler& sampler, const Row& row)
        : sampler_(sampler), row_(row), sharpness_(1 / sampler.temperature) {}

    int32_t token(double share) {
        if (sampler_.top_k > 0) keep_top_k();
        else if (sampler_.top_p < 1) keep_top_p();
        else if (sampler_.min_p > 0) row_.collect(min_p_floor(), INFINITY, candidates_);
        else row_.collect_chunk(pick(row_.masses(sharpness_), share), kLowest, INFINITY, candidates_);
        if (candidates_.empty()) return row_.best();  // a draw of exactly 0 on a chunk that is all blocked
        std::erase_if(candidates_, [floor = min_p_floor()](Candidate c) { return c.logit < floor; });

        std::vector<float> masses(candidates_.size());
        std::transform(candidates_.begin(), candidates_.end(), masses.begin(),
                       [&](Candidate c) { return mass(c); });
        return candidates_[pick(masses, share)].token;
    }

private:
    float mass(Candidate candidate) const { return std::exp((candidate.logit - row_.peak()) * sharpness_); }

    float min_p_floor() const {
        return std::max(row_.peak() + sampler_.temperature * std::log(sampler_.min_p), kLowest);
    }

    void keep_top_k() {
        row_.collect(row_.floor_for(sampler_.top_k), INFINITY, candidates_);
        const size_t count = std::min<size_t>(sampler_.top_k, candidates_.size());
        std::partial_sort(candidates_.begin(), candidates_.begin() + count, candidates_.end());
        candidates_.resize(count);
        if (sampler_.top_p >= 1) return;
        double total = 0;
        for (Candidate candidate : candidates_) total += mass(candidate);
        cut_at(0, sampler_.top_p * total);
    }

    // Takes ever lower bands of logits. Only the band in which the mass is reached needs sorting.
    void keep_top_p() {
        double needed = sampler_.top_p * row_.mass(sharpness_);
        float ceiling = INFINITY;
        for (float depth = 3; depth < 48 && ceiling > min_p_floor(); depth += depth < 12 ? 1.5f : 6) {
            const size_t first = candidates_.size();
            const float floor = row_.peak() - depth * sampler_.temperature;
            row_.collect(floor, ceiling, candidates_);
            double band = 0;
            for (size_t i = first; i < candidates_.size(); ++i) band += mass(candidates_[i]);
            if (band >= needed) {
                std::sort(candidates_.begin() + first, candidates_.end());
                return cut_at(first, needed);
            }
            needed -= band;
            ceiling = floor;
        }
    }

    // Keeps the shortest run from `first` that has the mass.
    void cut_at(size_t first, double needed) {
        size_t count = first;
        do needed -= mass(candidates_[count++]);
        while (needed > 0 && count < candidates_.size());
        candidates_.resize(count);
    }

    const Sampler& sampler_;
    const Row& row_;
    float sharpness_;
    std::vector<Candidate> candidates_;
};

}  // namespace

Choice Sampler::choose(const Kernels& kernels, std::span<float> logits, Tokens known, Tokens drafted) const {
    logits = logits.first(std::min<size_t>(logits.size(), vocabulary));
    Row row(kernels, logits);
    if (!row.survey()) return {kNonFiniteLogits, 0};
    const double log_total = logprobs ? row.peak() + std::log(row.mass(1)) : 0;

    const int64_t position = known.size() + drafted.size();
    std::vector<Candidate> originals;
    const auto remember = [&](Tokens tokens) {
        for (int32_t token : tokens)
            if (size_t(token) < logits.size()) originals.push_back({logits[token], token});
    };
    if (repetition_penalty != 1) {
        remember(known);
        remember(drafted);
        // Each from its original, so a token that is repeated is penalised once.
        for (auto [logit, token] : originals)
            logits[token] = logit > 0 ? logit / repetition_penalty : logit * repetition_penalty;
    }
    if (position < blocked_before) {
        const size_t first = originals.size();
        remember(blocked);
        for (size_t i = first; i < originals.size(); ++i) logits[originals[i].token] = -INFINITY;
    }
    if (!originals.empty()) row.survey();
    if (!std::isfinite(row.peak())) return {row.peak() < 0 ? kNoTokenAllowed : kNonFiniteLogits, 0};

    const int32_t token =
        temperature < kGreedyBelow ? row.best() : Draw(*this, row).token(uniform(seed, position));
    if (!logprobs) return {token, 0};
    const auto original =
        std::find_if(originals.begin(), originals.end(), [&](Candidate c) { return c.token == token; });
    return {token, float((original == originals.end() ? logits[token] : original->logit) - log_total)};
}

}  // namespace treadle
