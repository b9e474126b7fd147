#include "scores.h"

#include <algorithm>
#include <functional>
#include <numeric>

namespace treadle {
namespace {

// More than this are narrowed down sooner than they are sorted.
constexpr int kWorthSorting = kCandidates;

// The index at which the running sum first exceeds `share` of the total. `share` becomes the part of that
// entry which was needed, so that the same draw can go on inside it. An entry of 0 is never picked.
size_t pick(const std::vector<float>& masses, double& share) {
    double left = share * std::accumulate(masses.begin(), masses.end(), 0.0);
    size_t index = 0, last = masses.size() - 1;
    while (masses[last] == 0) --last;
    for (; index < last && left >= masses[index]; ++index) left -= masses[index];
    share = left / masses[index];
    return index;
}

}  // namespace

Scores::Scores(const Kernels& kernels, std::span<float> row, bool preserved)
    : kernels_(kernels), scores_(row), preserved_(preserved) {}

Scores::Scores(const Kernels& kernels, const std::vector<Candidate>& candidates) : kernels_(kernels) {
    keep(candidates);
}

std::span<float> Scores::edit() {
    if (preserved_) {
        thread_local std::vector<float> copy;
        copy.assign(scores_.begin(), scores_.end());
        scores_ = copy, preserved_ = false;
    }
    return scores_;
}

void Scores::mask(const uint32_t* allowed) {
    if (!listed_) return kernels_.mask_logits(edit().data(), int(scores_.size()), allowed);
    for (size_t i = 0; i < tokens_.size(); ++i)
        if (!in_mask(allowed, tokens_[i])) scores_[i] = -INFINITY;
}

bool Scores::survey() {
    peaks_.resize((scores_.size() + kChunkLogits - 1) / kChunkLogits);
    const bool finite = kernels_.chunk_peaks(chunks());
    find_peak();
    return finite;
}

int Scores::worth_listing() const { return std::max<int>(kWorthSorting, scores_.size() / 32); }

// The peaks are few enough to have peaks of their own.
void Scores::find_peak() {
    peak_ = -INFINITY;
    for (size_t first = 0; first < peaks_.size(); first += kChunkLogits) {
        float peak;
        kernels_.chunk_peaks(
            {&peaks_[first], &peak, int(std::min<size_t>(peaks_.size() - first, kChunkLogits))});
        peak_ = std::max(peak_, peak);
    }
}

Candidate Scores::best() const {
    if (listed_) return std::ranges::min(within(0), std::less());
    const size_t chunk = std::ranges::find(peaks_, peak_) - peaks_.begin();
    return at(std::find(scores_.begin() + chunk * kChunkLogits, scores_.end(), peak_) - scores_.begin());
}

std::vector<Candidate> Scores::best(int count) const {
    float depth = kFarthest;
    if (size_t(count) * 2 <= peaks_.size()) {
        std::vector<float> peaks = peaks_;
        std::nth_element(peaks.begin(), peaks.begin() + count - 1, peaks.end(), std::greater());
        depth = std::min(peak_ - peaks[count - 1], depth);
    } else if (scores_.size() > kWorthSorting) {
        depth = peak_ - reach({peak_, -1, depth}, tally(0).count, peak_, 0, count)[0].score;
    }
    std::vector<Candidate> found = within(depth);
    if (found.size() > size_t(count)) {
        if (!std::is_sorted(found.begin(), found.end()))
            std::nth_element(found.begin(), found.begin() + count, found.end());
        found.resize(count);
    }
    std::sort(found.begin(), found.end());
    return found;
}

std::vector<Candidate> Scores::gather(Ring ring) const {
    thread_local std::vector<int32_t> room;
    if (room.size() < scores_.size()) room.resize(scores_.size());
    int32_t* indices = room.data();
    std::vector<Candidate> found(kernels_.collect(chunks(), ring, indices));
    for (size_t i = 0; i < found.size(); ++i) found[i] = at(indices[i]);
    return found;
}

std::vector<float> Scores::masses(float sharpness) const {
    std::vector<float> masses(peaks_.size());
    kernels_.chunk_masses(chunks(), peak_, sharpness, masses.data());
    return masses;
}

double Scores::mass(float sharpness) const {
    const std::vector<float> parts = masses(sharpness);
    return std::accumulate(parts.begin(), parts.end(), 0.0);
}

Candidate Scores::draw(float sharpness, double share) const {
    const size_t chunk = peaks_.size() > 1 ? pick(masses(sharpness), share) : 0, first = chunk * kChunkLogits;
    std::vector<float> inside(std::min<size_t>(scores_.size() - first, kChunkLogits));
    for (size_t i = 0; i < inside.size(); ++i) {
        const float score = scores_[first + i];
        inside[i] = score > -INFINITY ? std::exp((score - peaks_[chunk]) * sharpness) : 0;
    }
    return at(first + pick(inside, share));
}

// Moves outwards until the mass is passed, then halves the ring in which that happened. `count` tokens are in
// the ring, and once they are few they move to a list, where a pass costs less.
Scores::Edge Scores::reach(Ring ring, int count, float peak, float sharpness, double mass) const {
    const auto is_wide = [&] { return ring.outer - std::max(ring.inner, 0.0f) > 1e-5f * (1 + ring.outer); };
    const float stride = 2 / std::max(sharpness, 1.0f);
    while (count > worth_listing() && is_wide()) {
        const float inner = std::max(ring.inner, 0.0f), halfway = inner + (ring.outer - inner) / 2;
        const float middle =
            ring.outer == kFarthest ? std::min(inner + std::max(stride, inner / 3), halfway) : halfway;
        const Tally near = tally({ring.centre, ring.inner, middle}, peak, sharpness);
        if (near.count == count || (near.count > 0 && near.mass >= mass))
            ring.outer = middle, count = near.count;
        else ring.inner = middle, count -= near.count, mass -= near.mass;
    }
    std::vector<Candidate> found = gather(ring);
    if (count > kWorthSorting && is_wide())
        return Scores(kernels_, found).reach(ring, count, peak, sharpness, mass);

    const auto distance = [&](Candidate candidate) { return std::abs(candidate.score - ring.centre); };
    std::ranges::sort(found, [&](Candidate a, Candidate b) {
        return distance(a) != distance(b) ? distance(a) < distance(b) : a < b;
    });
    auto last = found.begin();
    while (last + 1 < found.end() && (mass -= std::exp((last->score - peak) * sharpness)) > 0) ++last;
    return {last,
            std::find_if(last, found.end(), [&](Candidate c) { return distance(c) > distance(*last); })};
}

void Scores::keep(const std::vector<Candidate>& candidates) {
    list_.resize(candidates.size()), tokens_.resize(candidates.size());
    for (size_t i = 0; i < candidates.size(); ++i)
        list_[i] = candidates[i].score, tokens_[i] = candidates[i].token;
    scores_ = list_, listed_ = true, preserved_ = false;
    survey();
}

void Scores::keep(Ring ring) {
    edit();
    const int count = kernels_.keep_ring(chunks(), ring);
    find_peak();
    if (count > worth_listing()) return;
    std::vector<Candidate> left = within(kFarthest);
    if (count <= kCandidates) std::sort(left.begin(), left.end());
    keep(left);
}

void Scores::keep_best(int count) {
    if (count <= kCandidates) return keep(best(count));
    const Tally total = tally(0);
    if (count < total.count) keep_nearest(peak_, 0, total, (count - 0.5) / total.count);
}

void Scores::keep_nearest(float centre, float sharpness, Tally total, double share) {
    const Edge edge = reach({centre, -1, kFarthest}, total.count, peak_, sharpness, share * total.mass);
    for (size_t i = 1; i < edge.size(); ++i) *find(edge[i].token) = -INFINITY;
    keep({centre, -1, std::abs(edge[0].score - centre)});
}

void Scores::change(const std::vector<Candidate>& candidates) {
    for (Candidate candidate : candidates) {
        float* score = find(candidate.token);
        *score = candidate.score;
        const size_t chunk = (score - scores_.data()) / kChunkLogits, first = chunk * kChunkLogits;
        const int count = int(std::min<size_t>(scores_.size() - first, kChunkLogits));
        kernels_.chunk_peaks({&scores_[first], &peaks_[chunk], count});
    }
    find_peak();
}

}  // namespace treadle
