// The tokens that are still in the running at one row, with their scores.
#pragma once

#include <cmath>
#include <limits>
#include <span>
#include <vector>

#include "../kernels.h"

namespace treadle {

using Tokens = std::span<const int32_t>;

constexpr float kFarthest = std::numeric_limits<float>::max();
// A GPU offers this many of a row's best logits. So few are always kept as a list, best first, which makes
// the arithmetic the same whether they came from there or from a whole row.
constexpr int kCandidates = 64;

inline bool in_mask(const uint32_t* mask, int32_t token) { return mask[token / 32] >> token % 32 & 1; }

struct Candidate {
    float score;
    int32_t token;

    // Better.
    bool operator<(const Candidate& other) const {
        return score != other.score ? score > other.score : token < other.token;
    }
};

// Either a whole row, in which a token that is out scores minus infinity, or a short list. The peak of each
// chunk lets a pass skip most of a row, and only the few tokens at the edge of a cut are ever sorted.
// A token's mass is exp((score - peak) * sharpness).
class Scores {
public:
    // A row that must be preserved is copied at the first change.
    Scores(const Kernels&, std::span<float> row, bool preserved);
    Scores(const Kernels&, const std::vector<Candidate>&);
    Scores(const Scores&) = delete;

    // These three come before any cut, and a survey follows them.
    float* find(int32_t token);  // null if it is not here
    std::span<float> edit();
    void mask(const uint32_t* allowed);
    // False if a score is not finite.
    bool survey();

    float peak() const { return peak_; }
    Candidate best() const;
    std::vector<Candidate> best(int count) const;  // in order; fewer if fewer are left
    std::vector<Candidate> within(float depth) const { return gather({peak_, -1, depth}); }
    Tally tally(float sharpness) const { return tally({peak_, -1, kFarthest}, peak_, sharpness); }
    double mass(float sharpness) const;
    // The token at which the running mass first exceeds this share of the total.
    Candidate draw(float sharpness, double share) const;

    void keep(const std::vector<Candidate>&);
    void keep_best(int count);
    void keep_within(float depth) { keep({peak_, -1, depth}); }
    // Keeps the fewest tokens, nearest to `centre` first, that have this share of the total mass.
    void keep_nearest(float centre, float sharpness, Tally total, double share);
    void change(const std::vector<Candidate>&);

    // The function must keep the order of scores, and minus infinity.
    template <class Function>
    void reshape(Function function) {
        for (float& score : edit()) score = function(score);
        for (float& peak : peaks_) peak = function(peak);
        peak_ = function(peak_);
    }

private:
    // The tokens at a cut, all as far from its centre: the last to stay, then those that go.
    using Edge = std::vector<Candidate>;

    Chunks chunks() const { return {scores_.data(), const_cast<float*>(peaks_.data()), int(scores_.size())}; }
    Candidate at(size_t index) const { return {scores_[index], listed_ ? tokens_[index] : int32_t(index)}; }
    Tally tally(Ring ring, float peak, float sharpness) const {
        return kernels_.tally(chunks(), ring, peak, sharpness);
    }
    std::vector<Candidate> gather(Ring) const;
    std::vector<float> masses(float sharpness) const;
    Edge reach(Ring, int count, float peak, float sharpness, double mass) const;
    void keep(Ring);
    void find_peak();
    int worth_listing() const;

    const Kernels& kernels_;
    std::span<float> scores_;
    bool preserved_ = false, listed_ = false;
    std::vector<float> list_, peaks_;
    std::vector<int32_t> tokens_;
    float peak_ = -INFINITY;
};

inline float* Scores::find(int32_t token) {
    if (preserved_) edit();
    if (!listed_) return size_t(token) < scores_.size() ? &scores_[token] : nullptr;
    int index = -1;
    for (int i = 0; i < int(tokens_.size()); ++i) index += tokens_[i] == token ? i + 1 : 0;  // vectorises
    return index < 0 ? nullptr : &scores_[index];
}

}  // namespace treadle
