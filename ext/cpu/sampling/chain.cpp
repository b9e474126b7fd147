#include "chain.h"

#include <algorithm>
#include <functional>

namespace treadle {
namespace {

uint64_t mix(uint64_t x) {
    x += 0x9e3779b97f4a7c15;
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
    x = (x ^ x >> 27) * 0x94d049bb133111eb;
    return x ^ x >> 31;
}

double uniform(const Sampler& sampler, uint64_t position, uint32_t branch) {
    const uint64_t stream = (uint64_t(sampler.choice) << 32 | branch) * 0xd1342543de82ef95;
    return double(mix(mix(sampler.seed) ^ mix(~position) ^ stream) >> 11) * 0x1p-53;
}

float finite(double logprob) { return std::max<double>(logprob, -kFarthest); }

Scores scores_of(const Kernels& kernels, const Sampler& sampler, const Prediction& prediction) {
    const std::span<float> logits = prediction.logits;
    if (prediction.tokens.empty())
        return {kernels, logits.first(std::min<size_t>(logits.size(), sampler.vocabulary)),
                sampler.wants_logprobs()};
    std::vector<Candidate> real;
    real.reserve(logits.size());
    for (size_t i = 0; i < logits.size(); ++i)
        if (size_t(prediction.tokens[i]) < size_t(sampler.vocabulary))
            real.push_back({logits[i], prediction.tokens[i]});
    return {kernels, real};
}

}  // namespace

Chain::Chain(const Kernels& kernels, const Sampler& sampler, const Prediction& prediction,
             const Context& context)
    : kernels_(kernels),
      sampler_(sampler),
      prediction_(prediction),
      context_(context),
      scores_(scores_of(kernels, sampler, prediction)),
      log_total_(prediction.log_total),
      choice_{.state = context.state} {
    if (!prediction.tokens.empty() && scores_.edit().size() < size_t(sampler.vocabulary))
        horizon_ = {prediction.logits.back(), prediction.tokens.back()};
}

std::optional<Choice> Chain::run() {
    if (!std::isfinite(log_total_.value_or(0)) || !scores_.survey()) return Choice{kNonFiniteLogits};
    if (horizon_ && (scores_.peak() == -INFINITY || sampler_.trace > 0)) return std::nullopt;
    const bool reports = sampler_.wants_logprobs() || context_.next;
    if (reports) log_total();  // while the scores are still the model's own
    if (sampler_.top_logprobs > 0) {
        choice_.top = best(sampler_.top_logprobs);
        for (Candidate& each : choice_.top) each.score = finite(each.score - log_total());
    }
    if (context_.next && size_t(*context_.next) >= size_t(sampler_.vocabulary))
        return Choice{kNoTokenAllowed};
    if (sampler_.trace > 0) trace_.emplace(scores_, sampler_.vocabulary, sampler_.trace);
    if (trace_ && context_.next) trace_->finish(scores_, 1);
    choice_.token = context_.next ? *context_.next : decide();
    if (reports && choice_.token >= 0) choice_.logprob = own_logprob(choice_.token);
    if (trace_ && choice_.token != kNonFiniteLogits) explain();
    return undecided_ ? std::nullopt : std::optional(std::move(choice_));
}

void Chain::run(std::initializer_list<Stage> stages) {
    for (const Stage& stage : stages) {
        (this->*stage.apply)();
        if (trace_) trace_->note(stage.control, scores_);
    }
}

void Chain::explain() {
    choice_.trace = trace_->fates(choice_);
    for (Fate& each : choice_.trace) each.logprob = own_logprob(each.token);
    std::ranges::stable_sort(choice_.trace, std::greater(), &Fate::logprob);
}

int32_t Chain::decide() {
    adjust();
    if (choice_.token < 0) return choice_.token;
    if (!std::isfinite(scores_.peak())) return all().peak() < 0 ? kNoTokenAllowed : kNonFiniteLogits;
    if (sampler_.searches) return branch_to_best(0);
    if (sampler_.temperature >= kGreedyBelow) return draw();
    if (sampler_.branches > 0) return branch_to_best(scores_.peak() + std::log(all().mass(1)));
    return take_best();
}

int32_t Chain::take_best() {
    const Candidate winner = scores_.best();
    undecided_ |= horizon_ && *horizon_ < winner;
    if (trace_) {
        scores_.keep({winner});
        trace_->note("greedy", scores_);
        trace_->finish(scores_, 1);
    }
    return winner.token;
}

int32_t Chain::draw() {
    shape();
    if (trace_) trace_->finish(scores_, sharpness_);
    const int64_t position = context_.position();
    const Candidate first = all().draw(sharpness_, uniform(sampler_, position, 0));
    if (sampler_.mirostat_tau == 0 && sampler_.branches == 0) return first.token;

    const auto final_logprob = [&, peak = scores_.peak(), total = scores_.mass(sharpness_)](Candidate drawn) {
        return (double(drawn.score) - peak) * sharpness_ - std::log(total);
    };
    if (sampler_.mirostat_tau > 0) {
        const double surprise = -final_logprob(first) / std::log(2.0);
        choice_.state = mirostat_state() - sampler_.mirostat_eta * (surprise - sampler_.mirostat_tau);
    }
    for (int branch = 0; branch < sampler_.branches && scores_.peak() > -INFINITY; ++branch) {
        const Candidate drawn =
            branch ? scores_.draw(sharpness_, uniform(sampler_, position, branch)) : first;
        choice_.branches.push_back({drawn.token, finite(final_logprob(drawn)), own_logprob(drawn.token)});
        scores_.change({{-INFINITY, drawn.token}});
    }
    return first.token;
}

int32_t Chain::branch_to_best(double log_total) {
    if (trace_) trace_->finish(scores_, 1);
    for (Candidate each : best(std::max(sampler_.branches, 1)))
        choice_.branches.push_back({each.token, finite(each.score - log_total), own_logprob(each.token)});
    return choice_.branches[0].token;
}

float Chain::own_logprob(int32_t token) {
    const Tokens tokens = prediction_.tokens;
    const size_t index = tokens.empty() ? token : std::ranges::find(tokens, token) - tokens.begin();
    if (index < prediction_.logits.size()) return finite(prediction_.logits[index] - log_total());
    all();
    return -kFarthest;
}

double Chain::log_total() {
    if (!log_total_) log_total_ = scores_.peak() + std::log(scores_.mass(1));
    return *log_total_;
}

std::vector<Candidate> Chain::best(int count) {
    std::vector<Candidate> found = scores_.best(count);
    undecided_ |= horizon_ && (found.size() < size_t(count) || *horizon_ < found.back());
    return found;
}

std::optional<Choice> choose(const Kernels& kernels, const Sampler& sampler, const Prediction& prediction,
                             const Context& context) {
    return Chain(kernels, sampler, prediction, context).run();
}

}  // namespace treadle
