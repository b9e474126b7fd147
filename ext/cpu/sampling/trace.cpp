#include "trace.h"

#include <set>

namespace treadle {

Trace::Trace(const Scores& scores, int vocabulary, int count)
    : count_(count), shown_(scores.best(count)), removed_by_(vocabulary), probabilities_(vocabulary) {}

void Trace::note(const char* control, const Scores& scores) {
    std::vector<char> is_left(removed_by_.size());
    for (Candidate each : scores.within(kFarthest)) is_left[each.token] = true;
    for (size_t token = 0; token < is_left.size(); ++token)
        if (!is_left[token] && !removed_by_[token]) removed_by_[token] = control;
}

void Trace::finish(const Scores& scores, float sharpness) {
    const double total = scores.mass(sharpness);
    for (Candidate each : scores.within(kFarthest))
        probabilities_[each.token] = std::exp((each.score - scores.peak()) * sharpness) / total;
    for (Candidate each : scores.best(count_)) shown_.push_back(each);
}

std::vector<Fate> Trace::fates(const Choice& choice) const {
    std::set<int32_t> tokens;
    for (Candidate each : shown_) tokens.insert(each.token);
    if (choice.token >= 0) tokens.insert(choice.token);
    for (Branch each : choice.branches) tokens.insert(each.token);
    std::vector<Fate> fates;
    for (int32_t token : tokens)
        fates.push_back({token, 0, probabilities_[token], removed_by_[token] ? removed_by_[token] : ""});
    return fates;
}

}  // namespace treadle
