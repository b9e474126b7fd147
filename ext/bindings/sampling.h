// The sampler, and sampling from logits that were computed elsewhere.
#pragma once

#include <string_view>
#include <unordered_map>

#include "../cpu/sampling/step.h"
#include "spans.h"

namespace treadle {

template <auto Field>
void set_field(Sampler& sampler, py::handle value) {
    sampler.*Field = value.cast<std::remove_reference_t<decltype(sampler.*Field)>>();
}

// None leaves a control neutral.
inline Sampler make_sampler(const py::kwargs& settings) {
#define FIELD(name)                      \
    {                                    \
        #name, set_field<&Sampler::name> \
    }
    static const std::unordered_map<std::string_view, void (*)(Sampler&, py::handle)> kFields = {
        FIELD(vocabulary),
        FIELD(seed),
        FIELD(choice),
        FIELD(logprobs),
        FIELD(top_logprobs),
        FIELD(trace),
        FIELD(branches),
        FIELD(searches),
        FIELD(guidance_scale),
        FIELD(repetition_penalty),
        FIELD(frequency_penalty),
        FIELD(presence_penalty),
        FIELD(repetition_range),
        FIELD(repetition_decay),
        FIELD(blocked),
        FIELD(blocked_before),
        FIELD(logit_bias),
        FIELD(banned_tokens),
        FIELD(allowed_tokens),
        FIELD(dry_multiplier),
        FIELD(dry_base),
        FIELD(dry_allowed_length),
        FIELD(dry_range),
        FIELD(dry_sequence_breakers),
        FIELD(temperature),
        FIELD(smoothing_factor),
        FIELD(smoothing_curve),
        FIELD(top_k),
        FIELD(top_p),
        FIELD(top_a),
        FIELD(min_p),
        FIELD(tfs),
        FIELD(typical_p),
        FIELD(mirostat_tau),
        FIELD(mirostat_eta),
        FIELD(temperature_last),
        FIELD(dynatemp_low),
        FIELD(dynatemp_high),
        FIELD(dynatemp_exponent),
        FIELD(xtc_probability),
        FIELD(xtc_threshold),
        FIELD(xtc_protected),
    };
#undef FIELD
    Sampler sampler;
    for (const auto [key, value] : settings) {
        const auto name = key.cast<std::string_view>();
        const auto field = kFields.find(name);
        if (field == kFields.end()) throw py::type_error("a sampler has no setting " + std::string(name));
        if (!value.is_none()) field->second(sampler, value);
    }
    require(sampler.vocabulary > 0, "a sampler needs a vocabulary");
    require(sampler.top_k >= 0 && sampler.repetition_range >= 0 && sampler.repetition_decay >= 0 &&
                sampler.dry_allowed_length > 0,
            "a count is out of range");
    require(
        !sampler.allowed_tokens || sampler.allowed_tokens->words.size() * 32 >= size_t(sampler.vocabulary),
        "the allowed tokens are of a smaller vocabulary");
    return sampler;
}

inline WholeRows whole_rows(Array<float>& logits, py::ssize_t count) {
    require(logits.ndim() == 2 && logits.shape(0) == count && logits.shape(1) > 0,
            "there must be a row of logits for each output");
    return {{logits.mutable_data(), size_t(logits.shape(1))}, int(logits.shape(1))};
}

inline py::tuple sample(Array<float> logits, const py::list& objects, const std::optional<std::string>& isa) {
    const Spans batch(objects);
    Pool pool(1);
    const Kernels& kernels = isa ? kernels_named(*isa) : **available_kernels();
    return batch.report(sample_rows(kernels, pool, batch.spans, whole_rows(logits, batch.outputs)));
}

inline py::tuple sample_candidates(Array<int32_t> tokens, Array<float> logits, Array<float> log_totals,
                                   const py::list& objects, const py::function& fetch) {
    const Spans batch(objects);
    require(tokens.ndim() == 2 && logits.ndim() == 2 && tokens.shape(0) == batch.outputs &&
                logits.shape(0) == batch.outputs && log_totals.size() == batch.outputs,
            "there must be candidates and a total for each output");
    const int width = int(tokens.shape(1));
    require(logits.shape(1) == width && 0 < width && width <= kCandidates, "a row has 1 to 64 candidates");
    MaybeArray<float> fetched;
    const BestOfRows best{tokens.data(), logits.data(), log_totals.data(), width};
    return batch.report(sample_best(
        **available_kernels(), batch.spans, best,
        [&](const std::vector<int>& rows) { return whole_rows(fetched.emplace(fetch(rows)), rows.size()); }));
}

inline void bind_sampling(py::module_& module) {
    module.attr("CANDIDATES") = kCandidates;
    module.attr("NON_FINITE_LOGITS") = kNonFiniteLogits;
    module.attr("NO_TOKEN_ALLOWED") = kNoTokenAllowed;
    module.def("sample", sample, "logits"_a, "spans"_a, "instruction_set"_a = py::none());
    module.def("sample_candidates", sample_candidates, "tokens"_a, "logits"_a, "log_totals"_a, "spans"_a,
               "fetch"_a);
    py::class_<TokenSet, std::shared_ptr<TokenSet>>(module, "TokenSet")
        .def(py::init(
            [](const std::vector<int32_t>& tokens, int vocabulary) { return TokenSet(tokens, vocabulary); }));
    py::class_<Sampler>(module, "Sampler")
        .def(py::init(&make_sampler))
        .def_readwrite("logprobs", &Sampler::logprobs)
        .def_readwrite("trace", &Sampler::trace)
        .def_readonly("vocabulary", &Sampler::vocabulary);
}

}  // namespace treadle
