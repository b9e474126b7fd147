#include <algorithm>

#include "chain.h"
#include "history.h"

namespace treadle {

void Chain::adjust() {
    run({{"guidance_scale", &Chain::guide},
         {"num_beams", &Chain::normalise},
         {"repetition_penalty", &Chain::penalise},
         {"excluded", &Chain::exclude},
         {"logit_bias", &Chain::bias},
         {"banned_tokens", &Chain::ban},
         {"allowed_tokens", &Chain::allow},
         {"dry_multiplier", &Chain::discourage_repeats},
         {"mask", &Chain::mask},
         {"min_new_tokens", &Chain::block_stops}});
    if (adjusted_) scores_.survey();
}

// Null for a token that is not at hand, which matters only if its score would rise.
float* Chain::score_of(int32_t token, bool rises) {
    adjusted_ = true;
    float* score = scores_.find(token);
    if (!score && rises) all();
    return score;
}

void Chain::remove(Tokens tokens) {
    for (int32_t token : tokens)
        if (float* score = score_of(token, false)) *score = -INFINITY;
}

Tokens Chain::history() {
    if (context_.drafted.empty()) return context_.known;
    thread_local std::vector<int32_t> joined;
    joined.assign(context_.known.begin(), context_.known.end());
    joined.insert(joined.end(), context_.drafted.begin(), context_.drafted.end());
    return joined;
}

void Chain::guide() {
    if (!context_.negative) return;
    if (!prediction_.tokens.empty()) return void(undecided_ = true);
    const float own_total = log_total(), scale = sampler_.guidance_scale;
    const std::span<float> own = scores_.edit(), other = context_.negative->logits.first(own.size());
    Scores negative(kernels_, other, false);
    const std::optional<double> given = context_.negative->log_total;
    if (!std::isfinite(given.value_or(0)) || !negative.survey())
        return void(choice_.token = kNonFiniteLogits);
    const float other_total = given ? *given : negative.peak() + std::log(negative.mass(1));
    for (size_t i = 0; i < own.size(); ++i)
        own[i] = scale * (own[i] - own_total) + (1 - scale) * (other[i] - other_total);
    if (!scores_.survey()) choice_.token = kNonFiniteLogits;
}

// Beam search adds scores along a sequence, so they start as logprobs.
void Chain::normalise() {
    if (!sampler_.searches) return;
    const float total = context_.negative ? scores_.peak() + std::log(scores_.mass(1)) : log_total();
    scores_.reshape([total](float score) { return score - total; });
    if (horizon_) horizon_ = {horizon_->score - total, -1};  // rounding may tie a missing token with it
}

void Chain::penalise() {
    const float repetition = sampler_.repetition_penalty, presence = sampler_.presence_penalty,
                frequency = sampler_.frequency_penalty;
    if (repetition == 1 && presence == 0 && frequency == 0) return;
    const bool rises = repetition < 1 || presence < 0 || frequency < 0;
    for (const auto [token, latest, total] : occurrences(sampler_, history())) {
        float* score = score_of(token, rises);
        if (!score) continue;
        const float factor = latest == 1 ? repetition : 1 + (repetition - 1) * latest;
        const float scaled[] = {*score * factor, *score / factor};  // a branch would be mispredicted
        *score = scaled[*score > 0] - presence * latest - frequency * total;
    }
}

void Chain::exclude() { remove(context_.excluded); }

void Chain::bias() {
    for (const auto& [token, amount] : sampler_.logit_bias)
        if (float* score = score_of(token, amount > 0)) *score += amount;
}

void Chain::ban() { remove(sampler_.banned_tokens); }

void Chain::allow() {
    if (sampler_.allowed_tokens) scores_.mask(sampler_.allowed_tokens->words.data()), adjusted_ = true;
}

void Chain::discourage_repeats() {
    if (sampler_.dry_multiplier == 0) return;
    for (const auto [penalty, token] : repeat_penalties(sampler_, history()))
        if (float* score = score_of(token, false)) *score -= penalty;
}

void Chain::mask() {
    if (context_.mask) scores_.mask(context_.mask), adjusted_ = true;
}

// Last, because a mask that leaves nothing but stop tokens is a finished grammar, which beats the minimum
// length.
void Chain::block_stops() {
    if (context_.position() >= sampler_.blocked_before) return;
    std::vector<Candidate> stops;
    for (int32_t token : sampler_.blocked)
        if (const float* score = score_of(token, false)) stops.push_back({*score, token});
    remove(sampler_.blocked);
    if (!context_.mask) return;
    scores_.survey(), adjusted_ = false;
    if (scores_.peak() == -INFINITY) all().change(stops);
}

}  // namespace treadle
