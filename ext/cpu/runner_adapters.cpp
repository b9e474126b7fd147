// The runner's products when some rows have an adapter. Other rows get the same bits as they would alone.
#include <algorithm>
#include <stdexcept>

#include "runner.h"

namespace treadle {
namespace {

constexpr int kRanksPerTask = 2 * kRanksAtOnce, kRowsPerTask = 24;

}  // namespace

void Runner::adapt(Adapter& adapter, size_t op, std::span<const float> down, std::span<const float> up,
                   int ranks) const {
    const Linear* linear = op < ops_.size() ? std::get_if<Linear>(&ops_[op]) : nullptr;
    if (adapter.runner != this || !linear || ranks <= 0 ||
        down.size() != size_t(ranks) * width(linear->source) ||
        up.size() != size_t(ranks) * linear->matrix.panel_count * kPanelColumns)
        throw std::invalid_argument("a low-rank term does not fit its op");
    adapter.terms.insert_or_assign(op, LowRank(down, up, ranks));
}

void Runner::group_by_adapter(const std::vector<Span>& spans) {
    adapted_.clear();
    int first = 0, first_output = 0;
    for (const Span& span : spans) {
        if (span.adapter) {
            if (span.adapter->runner != this) throw std::invalid_argument("an adapter is another model's");
            auto group = std::ranges::find(adapted_, span.adapter, &AdaptedRows::adapter);
            if (group == adapted_.end()) group = adapted_.insert(group, {span.adapter});
            for (int row = 0; row < span.rows(); ++row) group->rows.push_back(first + row);
            for (int row = 0; row < span.outputs; ++row) group->outputs.push_back(first_output + row);
        }
        first += span.rows(), first_output += span.outputs;
    }
}

Rows Runner::reduce(const Linear& op) {
    struct Task {
        const AdaptedRows* group;
        int first_row, first_rank;
    };
    std::vector<Task> tasks;
    size_t most_ranks = 0;
    for (AdaptedRows& group : adapted_) {
        const auto found = group.adapter->terms.find(op_index_);
        group.term = found == group.adapter->terms.end() ? nullptr : &found->second;
        if (!group.term) continue;
        most_ranks = std::max<size_t>(most_ranks, group.term->ranks);
        for (int row = 0; row < int(group.rows.size()); row += kRowsPerTask)
            for (int rank = 0; rank < group.term->ranks; rank += kRanksPerTask)
                tasks.push_back({&group, row, rank});
    }
    if (tasks.empty()) return {};

    const Rows reduced{reduced_.reserve<float>(rows_ * most_ranks), most_ranks};
    pool_.run(int(tasks.size()), [&](int index, int) {
        const auto [group, row, rank] = tasks[index];
        kernels_.reduce_rows(group->term->down, rank, std::min(rank + kRanksPerTask, group->term->ranks),
                             op.prologue, &group->rows[row],
                             std::min(int(group->rows.size()) - row, kRowsPerTask), buffers_[op.source].rows,
                             reduced);
    });
    return reduced;
}

// The plain product goes to `sums`, since any term must be added before the bias and the activation.
void Runner::multiply_in_steps(const Linear& op, const Activations& activations, Rows reduced, Bundle bundle,
                               int first_row, int end_row, float* sums, Upcoming upcoming) const {
    for (const AdaptedRows& group : adapted_) {
        for (int index = 0; group.term && index < bundle.count; ++index) {
            const LowRank::Half* halves = &group.term->halves[2 * bundle[index]];
            for (int rank = 0; rank < halves[0].ranks + halves[1].ranks; ++rank)
                __builtin_prefetch(halves[0].up + rank * kHalfPanel);
        }
    }
    const Outputs plain{{sums, kPanelColumns}, size_t(end_row) * kPanelColumns};
    kernels_.multiply_panels(op.matrix, bundle, activations, first_row, end_row, {}, plain, upcoming);
    add_remainders(op, bundle, first_row, end_row, plain, plain[kBundlePanels].data);
    const Outputs outputs = outputs_of(bundle, op.epilogue, buffers_[op.target].rows);
    for (int index = 0; index < bundle.count; ++index) {
        for (const AdaptedRows& group : adapted_) {
            const auto first = std::ranges::lower_bound(group.rows, first_row);
            const int count = int(std::ranges::lower_bound(group.rows, end_row) - first);
            for (int h = 0; group.term && count > 0 && h < 2; ++h) {
                const LowRank::Half half = group.term->halves[2 * bundle[index] + h];
                kernels_.expand_rows(half.up, half.ranks, &*first, count,
                                     {reduced.data + half.first_rank, reduced.stride},
                                     plain[index].data + h * kHalfPanel);
            }
        }
        kernels_.finish_panel(plain[index].data, bundle[index], first_row, end_row, op.epilogue,
                              op.activation, outputs[index]);
    }
}

}  // namespace treadle
