// A token that attention uses as its sink has a few residual values a thousand times the rest, and 8-bit
// codes lose the others of their groups. A checkpoint's own codes have no rotation to prevent that, so such a
// row is multiplied again with what its codes left out.
//
// So are the first tokens of a mixture. There rounding sends a row to other experts, and all later rows lean
// on these few.
#include <algorithm>

#include "runner.h"

namespace treadle {
namespace {

// Of a row's largest scale to its median.
constexpr float kOutlierRatio = 32;
constexpr int kEarlyTokens = 64;

bool has_outliers(const Activations& activations, int row, int groups) {
    const auto scale = [&](int group) { return activations.scales[group * activations.rows + row].scale; };
    float largest = 0;
    int small = 0;
    for (int group = 0; group < groups; ++group) largest = std::max(largest, scale(group));
    for (int group = 0; group < groups; ++group) small += scale(group) * kOutlierRatio < largest;
    return 2 * small > groups;
}

}  // namespace

void Runner::add_terms(const float* __restrict terms, std::span<const int> rows, float* __restrict sums) {
    for (int row : rows)
        for (int column = 0; column < kPanelColumns; ++column) sums[row * kPanelColumns + column] += *terms++;
}

void Runner::mark_early_rows(const Batch& batch) {
    const bool mixture = std::ranges::any_of(ops_, [](const Op& op) { return std::get_if<Experts>(&op); });
    early_.clear();
    for (Position position : batch.positions) early_.push_back(mixture && position.index < kEarlyTokens);
}

void Runner::quantise_remainders(const Linear& op, const Activations& first_codes) {
    auto& [rows, codes, scales, activations] = remainders_;
    const Matrix& matrix = op.matrix;
    rows.clear();
    if (!takes_remainders(matrix)) return;
    const bool is_head = op_index_ + 1 == ops_.size();
    const int groups = matrix.inputs / matrix.group;
    for (int row = 0; row < rows_; ++row)
        if ((early_[row] && !is_head) || (op.prologue.norm_weight && has_outliers(first_codes, row, groups)))
            rows.push_back(row);
    if (rows.empty()) return;

    const size_t pitch = rows.size() | 1, room = room_for_row(matrix);
    activations = {codes.reserve<uint8_t>(pitch * room), scales.reserve<GroupScale>(pitch * groups), pitch};
    const Rows source = buffers_[op.source].rows;
    float* scratch = per_thread_.reserve<float>(pool_.size() * room);
    share_rows(int(rows.size()), int(room), [&](int index, int thread) {
        kernels_.quantise_remainder(source.data + remainders_.rows[index] * source.stride, op.prologue,
                                    matrix, remainders_.activations, index, scratch + thread * room);
    });
}

void Runner::add_remainders(const Linear& op, Bundle bundle, int first_row, int end_row, Outputs sums,
                            float* scratch) const {
    const std::vector<int>& rows = remainders_.rows;
    const int first = int(std::ranges::lower_bound(rows, first_row) - rows.begin()),
              end = int(std::ranges::lower_bound(rows, end_row) - rows.begin());
    if (first == end) return;
    const Outputs terms{{scratch, kPanelColumns}, size_t(end) * kPanelColumns};
    kernels_.multiply_panels(op.matrix, bundle, remainders_.activations, first, end, {}, terms,
                             panel_of(op.matrix, bundle.first));
    for (int panel = 0; panel < bundle.count; ++panel)
        add_terms(terms[panel].data + first * kPanelColumns, {&rows[first], size_t(end - first)},
                  sums[panel].data);
}

}  // namespace treadle
