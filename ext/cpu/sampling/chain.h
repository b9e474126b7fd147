// The sampler chain at one row. Each control is one stage, and `scores_` holds all that passes between them.
#pragma once

#include "trace.h"

namespace treadle {

class Chain {
public:
    Chain(const Kernels&, const Sampler&, const Prediction&, const Context&);
    std::optional<Choice> run();

private:
    struct Stage {
        const char* control;  // as a trace names it
        void (Chain::*apply)();
    };
    void run(std::initializer_list<Stage>);

    // adjustments.cpp: the stages that change single scores or rule tokens out, in greedy decoding too.
    void adjust();
    void guide(), normalise(), penalise(), exclude(), bias(), ban(), allow(), discourage_repeats(), mask(),
        block_stops();
    float* score_of(int32_t token, bool rises);
    void remove(Tokens);
    Tokens history();

    // cuts.cpp: the stages that shape the distribution of a draw.
    void shape();
    void top_k(), smooth(), top_p(), top_a(), min_p(), tail_free(), typical(), mirostat(), heat(),
        exclude_top();
    void keep_likelier_than(double share_of_best);
    double mirostat_state() const { return context_.state.value_or(2.0 * sampler_.mirostat_tau); }

    // chain.cpp
    int32_t decide();
    int32_t take_best();
    int32_t draw();
    int32_t branch_to_best(double log_total);
    void explain();
    float own_logprob(int32_t token);
    double log_total();
    std::vector<Candidate> best(int count);

    // Says that the result depends on every token. With only the best ones at hand, the chain then runs on
    // with what it has, and the result is thrown away.
    Scores& all() {
        undecided_ |= horizon_.has_value();
        return scores_;
    }

    const Kernels& kernels_;
    const Sampler& sampler_;
    const Prediction& prediction_;
    const Context& context_;
    Scores scores_;
    std::optional<Candidate> horizon_;  // tokens are missing from `scores_`, and all are worse than this
    std::optional<double> log_total_;
    float sharpness_ = 1;  // the inverse of the temperature so far
    bool adjusted_ = false, undecided_ = false;
    std::optional<Trace> trace_;
    Choice choice_;
};

// Colder than this, dividing by the temperature would overflow, and the best token wins anyway.
constexpr float kGreedyBelow = 1e-6f;

}  // namespace treadle
