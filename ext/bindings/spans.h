// The spans of engine/treadle/backends/batch.py, read in and answered.
#pragma once

#include <deque>

#include "../cpu/batch.h"
#include "common.h"

namespace treadle {

class Spans {
public:
    // Other executors' adapters are of their own types, and sampling does not need them.
    explicit Spans(const py::list& objects, bool with_adapters = false) {
        static const py::handle kTokens = intern("tokens"), kStart = intern("start"), kStop = intern("stop"),
                                kDraft = intern("draft"), kPages = intern("pages"),
                                kOutputs = intern("outputs"), kSampler = intern("sampler"),
                                kSteering = intern("steering"), kAdapter = intern("adapter");
        spans.reserve(objects.size());
        for (py::handle object : objects) {
            const Tokens tokens = views_.emplace_back(object.attr(kTokens)).values();
            const int start = object.attr(kStart).cast<int>(), stop = object.attr(kStop).cast<int>();
            require(0 <= start && start < stop && size_t(stop) <= tokens.size(),
                    "a span lies outside its tokens");
            spans.push_back({tokens.first(stop), start, object.attr(kDraft).cast<std::vector<int32_t>>(),
                             views_.emplace_back(object.attr(kPages)).values(),
                             object.attr(kOutputs).cast<int>(),
                             object.attr(kSampler).cast<const Sampler*>()});
            Span& span = spans.back();
            require(0 <= span.outputs && span.outputs <= span.rows(), "a span has too many outputs");
            if (size_t(stop) < tokens.size()) span.next = tokens[stop];
            if (const py::object steering = object.attr(kSteering); !steering.is_none())
                steer(span, steering);
            if (with_adapters) span.adapter = object.attr(kAdapter).cast<const Adapter*>();
            outputs += span.outputs;
        }
    }

    // Sets each steering's outcomes, and returns the tokens and the logprobs.
    py::tuple report(const std::vector<Choice>& choices) const {
        for (const Steered& steered : steered_) {
            py::list outcomes(steered.rows);
            for (int row = 0; row < steered.rows; ++row)
                outcomes[row] = outcome(choices[steered.first + row]);
            steered.steering.attr("outcomes") = outcomes;
        }
        py::list tokens(choices.size()), logprobs(choices.size());
        for (size_t i = 0; i < choices.size(); ++i)
            tokens[i] = choices[i].token, logprobs[i] = choices[i].logprob;
        return py::make_tuple(tokens, logprobs);
    }

    std::vector<Span> spans;
    py::ssize_t outputs = 0;

private:
    struct Steered {
        py::object steering;
        py::ssize_t first;
        int rows;
        MaybeArray<int32_t> masks;
    };

    static py::handle intern(const char* name) { return PyUnicode_InternFromString(name); }

    void steer(Span& span, const py::object& steering) {
        static const py::handle kMasks = intern("masks"), kExcluded = intern("excluded"),
                                kDiscarded = intern("discarded"), kState = intern("state"),
                                kGuided = intern("guided");
        const auto masks = steering.attr(kMasks).cast<MaybeArray<int32_t>>();
        require(!masks || (masks->ndim() == 2 && masks->shape(0) == span.outputs),
                "there must be a mask for each output");
        span.steering = {masks ? reinterpret_cast<const uint32_t*>(masks->data()) : nullptr,
                         masks ? size_t(masks->shape(1)) : 0,
                         steering.attr(kExcluded).cast<std::vector<int32_t>>(),
                         steering.attr(kDiscarded).cast<int64_t>(),
                         steering.attr(kState).cast<std::optional<double>>(),
                         steering.attr(kGuided).cast<bool>()};
        require(std::isfinite(span.steering.state.value_or(0)), "Mirostat's state must be finite");
        steered_.push_back({steering, outputs, span.outputs, masks});
    }

    static py::object outcome(const Choice& choice) {
        static py::handle type;  // a guarded initialiser could deadlock, since importing lets go of the GIL
        if (!type) type = py::object(py::module_::import("treadle.backends.batch").attr("Outcome")).release();
        py::list top, branches;
        for (Candidate each : choice.top) top.append(py::make_tuple(each.token, each.score));
        for (Branch each : choice.branches)
            branches.append(py::make_tuple(each.token, each.score, each.logprob));
        if (choice.trace.empty()) return type(choice.state, top, branches);
        py::list trace;
        for (Fate each : choice.trace)
            trace.append(py::make_tuple(each.token, each.logprob, each.probability, each.removed_by));
        return type(choice.state, top, branches, trace);
    }

    std::deque<Int32View> views_;
    std::vector<Steered> steered_;
};

}  // namespace treadle
