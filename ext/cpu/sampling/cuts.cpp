#include <algorithm>

#include "chain.h"

namespace treadle {
namespace {

// With this many tokens sorted, and its cut in their first quarter, tail-free sampling estimates the rest.
constexpr int kEnoughToEstimate = 512;

// The running sums of |p[i] - 2 p[i + 1] + p[i + 2]|.
std::vector<double> running_curvature(const std::vector<double>& masses) {
    std::vector<double> sums(masses.size() - 2);
    double sum = 0;
    for (size_t i = 0; i < sums.size(); ++i)
        sums[i] = sum += std::abs(masses[i] - 2 * masses[i + 1] + masses[i + 2]);
    return sums;
}

}  // namespace

void Chain::shape() {
    sharpness_ = sampler_.temperature_last ? 1 : 1 / sampler_.temperature;
    // Smoothing keeps the order of scores, so it can wait until top-k has left it few.
    run({{"top_k", &Chain::top_k},
         {"smoothing_factor", &Chain::smooth},
         {"top_p", &Chain::top_p},
         {"top_a", &Chain::top_a},
         {"min_p", &Chain::min_p},
         {"tfs", &Chain::tail_free},
         {"typical_p", &Chain::typical},
         {"mirostat_tau", &Chain::mirostat},
         {"dynatemp_low", &Chain::heat},
         {"xtc_probability", &Chain::exclude_top}});
}

void Chain::keep_likelier_than(double share_of_best) {
    const float depth = std::clamp<double>(-std::log(share_of_best) / sharpness_, 0, kFarthest);
    if (horizon_ && scores_.peak() - horizon_->score > depth) horizon_.reset();
    all().keep_within(depth);
}

void Chain::top_k() {
    if (sampler_.top_k == 0) return;
    if (!horizon_) return scores_.keep_best(sampler_.top_k);
    scores_.keep(best(sampler_.top_k));
    horizon_.reset();
}

void Chain::smooth() {
    const float factor = sampler_.smoothing_factor, curve = sampler_.smoothing_curve;
    if (factor == 0) return;
    const float square = factor * (3 - curve) / 2;
    const float cube = std::max(factor * (curve - 1) / 2, 1e-30f);  // 0 would make a NaN of minus infinity
    all().reshape([square, cube, peak = scores_.peak()](float score) {
        const float depth = peak - score;
        return -(depth * depth) * (square + cube * depth);
    });
}

void Chain::top_p() {
    if (sampler_.top_p < 1)
        scores_.keep_nearest(scores_.peak(), sharpness_, all().tally(sharpness_), sampler_.top_p);
}

void Chain::top_a() {
    if (sampler_.top_a > 0) keep_likelier_than(sampler_.top_a / all().mass(sharpness_));
}

void Chain::min_p() {
    if (sampler_.min_p > 0) keep_likelier_than(sampler_.min_p);
}

// The tokens past the sorted ones add at most twice the last one's mass to the curvature, and about once that
// mass if their gaps are random. Where both bounds give the same cut, it is exact.
void Chain::tail_free() {
    if (sampler_.tfs >= 1) return;
    for (int count = 32;; count *= 4) {
        std::vector<Candidate> sorted = all().best(count);
        if (sorted.size() < 3) return;
        std::vector<double> masses;
        for (Candidate each : sorted) masses.push_back(std::exp((each.score - scores_.peak()) * sharpness_));
        const std::vector<double> sums = running_curvature(masses);
        const auto terms_kept = [&](double rest) {
            return size_t(std::ranges::upper_bound(sums, sampler_.tfs * (sums.back() + rest)) - sums.begin());
        };
        const bool whole = sorted.size() < size_t(count) || masses.back() == 0;
        if (whole && sums.back() == 0) return;
        const double rest = whole ? 0 : masses[masses.size() - 2];
        const size_t terms = terms_kept(rest);
        const bool settled = (count >= kEnoughToEstimate && terms * 4 < size_t(count)) ||
                             terms_kept(0) == terms_kept(2 * rest);
        if (!whole && !(settled && terms < sums.size())) continue;
        if (terms >= kCandidates) return scores_.keep_best(int(terms + 1));
        sorted.resize(terms + 1);
        return scores_.keep(sorted);
    }
}

// A token's surprise equals the entropy where its score equals the mean score.
void Chain::typical() {
    if (sampler_.typical_p >= 1) return;
    const Tally total = all().tally(sharpness_);
    scores_.keep_nearest(scores_.peak() + total.moment / total.mass, sharpness_, total, sampler_.typical_p);
}

void Chain::mirostat() {
    if (sampler_.mirostat_tau > 0) keep_likelier_than(std::exp2(-mirostat_state()) * all().mass(sharpness_));
}

void Chain::heat() {
    double temperature = sampler_.temperature_last ? sampler_.temperature : 1;
    if (const float low = sampler_.dynatemp_low, high = sampler_.dynatemp_high; high > low) {
        const Tally total = all().tally(sharpness_);
        if (total.count < 2) return;
        const double entropy = std::log(total.mass) - double(sharpness_) * total.moment / total.mass;
        const double disorder = std::clamp(entropy / std::log(total.count), 0.0, 1.0);
        temperature = low + (high - low) * std::pow(disorder, sampler_.dynatemp_exponent);
    }
    if (temperature < kGreedyBelow) scores_.keep_best(1);
    else sharpness_ /= temperature;
}

// XTC, as the mixture of removing the top choices and leaving them, so that one draw is enough.
void Chain::exclude_top() {
    const double chance = sampler_.xtc_probability;
    if (chance == 0) return;
    const double total = all().mass(sharpness_), least = sampler_.xtc_threshold * total;
    if (least > 1) return;
    std::vector<Candidate> top = scores_.within(std::min<double>(-std::log(least) / sharpness_, kFarthest));
    if (const auto& spared = sampler_.xtc_protected)
        std::erase_if(top, [&](Candidate each) { return spared->has(each.token); });
    if (top.size() < 2) return;

    const auto mass = [&](Candidate each) { return std::exp((each.score - scores_.peak()) * sharpness_); };
    std::iter_swap(std::max_element(top.begin(), top.end()), top.end() - 1);
    const double last = std::max(mass(top.back()), 1e-30f);
    top.pop_back();
    double removed = 0;
    for (Candidate each : top) removed += mass(each);
    const double factor = (1 - chance) / (1 + chance * removed / std::max(total - removed, last));
    for (Candidate& each : top) each.score += std::log(factor) / sharpness_;
    scores_.change(top);
}

}  // namespace treadle
