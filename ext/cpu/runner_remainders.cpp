// A token that attention uses as its sink has a few residual values a thousand times the rest, and 8-bit
// codes lose the others of their groups. A checkpoint's own codes have no rotation to prevent that, so such a
// row is multiplied again with what its codes left out.
#include <algorithm>

#include "runner.h"

namespace treadle {
namespace {

// Of a row's largest scale to its median.
constexpr float kOutlierRatio = 32;

bool has_outliers(const Activations& activations, int row, int groups) {
    const auto scale = [&](int group) { return activations.scales[group * activations.rows + row].scale; };
    float largest = 0;
    int small = 0;
    for (int group = 0; group < groups; ++group) largest = std::max(largest, scale(group));
    for (int group = 0; group < groups; ++group) small += scale(group) * kOutlierRatio < largest;
    return 2 * small > groups;
}

}  // namespace

void Runner::quantise_remainders(const Linear& op, const Activations& first_codes) {
    auto& [rows, codes, scales, activations] = remainders_;
    const Matrix& matrix = op.matrix;
    rows.clear();
    if (matrix.in_shorts() || matrix.rotated || !op.prologue.norm_weight) return;
    const int groups = matrix.inputs / matrix.group;
    for (int row = 0; row < rows_; ++row)
        if (has_outliers(first_codes, row, groups)) rows.push_back(row);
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
    for (int panel = 0; panel < bundle.count; ++panel) {
        for (int index = first; index < end; ++index) {
            float* to = sums[panel].data + rows[index] * kPanelColumns;
            const float* from = terms[panel].data + index * kPanelColumns;
            for (int column = 0; column < kPanelColumns; ++column) to[column] += from[column];
        }
    }
}

}  // namespace treadle
