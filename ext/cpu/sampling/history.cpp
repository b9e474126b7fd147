#include "history.h"

#include <algorithm>
#include <utility>

namespace treadle {
namespace {

// Finite, so that DRY discourages a token and never leaves a row with none.
constexpr double kHeaviestPenalty = 1e30;

// A float for each token. Whoever sets one puts it back to 0.
float* slots(int vocabulary) {
    thread_local std::vector<float> slots;
    if (slots.size() < size_t(vocabulary)) slots.resize(vocabulary);
    return slots.data();
}

Tokens latest(Tokens history, size_t count) { return history.last(std::min(count, history.size())); }

}  // namespace

std::span<const Occurrences> occurrences(const Sampler& sampler, Tokens history) {
    const size_t range = sampler.repetition_range ? sampler.repetition_range : history.size();
    const size_t decay = sampler.repetition_decay;
    history = latest(history, range + decay);
    thread_local std::vector<Occurrences> room;
    if (room.size() < history.size()) room.resize(history.size());
    Occurrences *const first = room.data(), *end = first;
    float* totals = slots(sampler.vocabulary);
    for (size_t age = 0; age < history.size(); ++age) {
        const int32_t token = history[history.size() - 1 - age];
        if (size_t(token) >= size_t(sampler.vocabulary)) continue;
        const float weight = age <= range ? 1 : float(range + decay - age) / decay;
        *end = {token, weight, 0};
        end += totals[token] == 0;  // a branch here would often be mispredicted
        totals[token] += weight;
    }
    for (Occurrences* each = first; each < end; ++each) each->total = std::exchange(totals[each->token], 0);
    return {first, end};
}

std::vector<Candidate> repeat_penalties(const Sampler& sampler, Tokens history) {
    if (sampler.dry_range) history = latest(history, sampler.dry_range);
    const int size = int(history.size());
    const auto aged = [&](int age) { return history[size - 1 - age]; };
    const auto breaks = [&](int32_t token) {
        return sampler.dry_sequence_breakers && sampler.dry_sequence_breakers->has(token);
    };
    int unbroken = 0;
    while (unbroken < size && !breaks(aged(unbroken))) ++unbroken;
    if (unbroken < sampler.dry_allowed_length) return {};

    // The Z algorithm, backwards in time: lengths[age] tokens from that age on equal the latest ones.
    std::vector<int> lengths(size);
    std::vector<Candidate> penalties;
    float* longest = slots(sampler.vocabulary);
    for (int age = 1, from = 0, to = 0; age < size; ++age) {
        if (aged(age) != aged(0)) continue;
        int length = age < to ? std::min(to - age, lengths[age - from]) : 0;
        while (length < unbroken && age + length < size && aged(age + length) == aged(length)) ++length;
        lengths[age] = length;
        if (age + length > to) from = age, to = age + length;

        const int32_t next = aged(age - 1);
        if (length < sampler.dry_allowed_length || size_t(next) >= size_t(sampler.vocabulary) || breaks(next))
            continue;
        if (longest[next] == 0) penalties.push_back({0, next});
        longest[next] = std::max(longest[next], float(length));
    }
    for (auto& [penalty, token] : penalties) {
        const double excess = std::exchange(longest[token], 0) - sampler.dry_allowed_length;
        penalty = std::min(sampler.dry_multiplier * std::pow(sampler.dry_base, excess), kHeaviestPenalty);
    }
    return penalties;
}

}  // namespace treadle
