#include "step.h"

#include <algorithm>
#include <stdexcept>

namespace treadle {
namespace {

// Output rows of one span that are sampled in turn, because each needs the state that the last one left.
struct Task {
    const Span* span;
    int first_row;  // of the span, among the step's outputs
    int first, end;
};

void require(bool holds, const char* message) {
    if (!holds) throw std::invalid_argument(message);
}

struct Step {
    explicit Step(const std::vector<Span>& spans) {
        int rows = 0;
        for (size_t s = 0; s < spans.size(); ++s) {
            const Span& span = spans[s];
            if (span.outputs == 0) continue;
            require(span.sampler, "a span with outputs needs a sampler");
            require(!span.steering.masks || span.steering.mask_words * 32 >= size_t(span.sampler->vocabulary),
                    "a mask is shorter than the vocabulary");
            const int each = span.sampler->mirostat_tau > 0 ? span.outputs : 1;
            for (int first = 0; first < span.outputs; first += each)
                tasks.push_back({&span, rows, first, first + each});
            rows += span.outputs;
            if (!span.steering.guided) continue;
            require(++s < spans.size() && spans[s].outputs == span.outputs,
                    "a guided span must be followed by one with as many outputs");
            rows += span.outputs;
        }
        choices.resize(rows);
    }

    // False if a row could not be decided.
    template <class Predict>
    bool run(const Kernels& kernels, Task task, Predict predict) {
        const Span& span = *task.span;
        const Steering& steering = span.steering;
        std::optional<double> state = steering.state;
        for (int output = task.first; output < task.end; ++output) {
            const int row = task.first_row + output;
            const size_t before = span.start + span.rows() - span.outputs + output + 1;
            const Tokens known = span.known.first(std::min(before, span.known.size()));
            Context context{known, Tokens(span.draft).first(before - known.size()), steering.discarded};
            if (before < span.known.size()) context.next = span.known[before];
            if (before == span.known.size()) context.next = span.next;
            if (steering.masks) context.mask = steering.masks + output * steering.mask_words;
            if (output == 0 || before == span.known.size()) context.excluded = steering.excluded;
            if (steering.guided) context.negative = predict(row + span.outputs);
            context.state = state;

            std::optional<Choice> choice = choose(kernels, *span.sampler, predict(row), context);
            if (!choice) return false;
            state = choice->state;
            if (steering.guided) choices[row + span.outputs] = *choice;
            choices[row] = std::move(*choice);
        }
        return true;
    }

    std::vector<Task> tasks;
    std::vector<Choice> choices;
};

std::span<float> row_of(WholeRows rows, int row) {
    return {rows.logits.data + row * rows.logits.stride, size_t(rows.width)};
}

}  // namespace

std::vector<Choice> sample_rows(const Kernels& kernels, Pool& pool, const std::vector<Span>& spans,
                                WholeRows rows) {
    Step step(spans);
    pool.run(int(step.tasks.size()), [&](int task, int) {
        step.run(kernels, step.tasks[task], [&](int row) { return Prediction{row_of(rows, row)}; });
    });
    return std::move(step.choices);
}

std::vector<Choice> sample_best(const Kernels& kernels, const std::vector<Span>& spans, BestOfRows best,
                                const std::function<WholeRows(const std::vector<int>&)>& fetch) {
    Step step(spans);
    const auto from_best = [&](int row) {
        const size_t width = best.width;
        return Prediction{{const_cast<float*>(best.logits) + row * width, width},  // a list is only read
                          {best.tokens + row * width, width},
                          best.log_totals[row]};
    };
    std::vector<Task> left;
    std::vector<int> wanted;
    for (Task task : step.tasks) {
        if (step.run(kernels, task, from_best)) continue;
        left.push_back(task);
        for (int output = task.first; output < task.end; ++output) {
            wanted.push_back(task.first_row + output);
            if (task.span->steering.guided) wanted.push_back(task.first_row + task.span->outputs + output);
        }
    }
    if (left.empty()) return std::move(step.choices);

    std::ranges::sort(wanted);
    const WholeRows rows = fetch(wanted);
    for (Task task : left) {
        step.run(kernels, task, [&](int row) {
            const int place = int(std::ranges::lower_bound(wanted, row) - wanted.begin());
            return Prediction{row_of(rows, place), {}, best.log_totals[row]};
        });
    }
    return std::move(step.choices);
}

}  // namespace treadle
