// A mixture of experts. Each choice of a row has a slot, and an expert's slots meet its weights together.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <tuple>

#include "runner.h"

namespace treadle {
namespace {

// Enough to even out the threads. Each task starts with cache misses, since weights have flushed the rest.
constexpr int kTasksPerThread = 24;

// Writes the best experts, best first, with their shares. A score that is not finite spoils every share.
void choose(const Experts& op, const float* scores, ChosenExpert* choices) {
    const int count = int(op.ups.size());
    int kept = 0;
    for (int expert = 0; expert < count; ++expert) {
        int place = kept;
        for (; place > 0 && scores[expert] > scores[choices[place - 1].expert]; --place)
            if (place < op.chosen) choices[place] = choices[place - 1];
        if (place < op.chosen) choices[place].expert = expert;
        kept = std::min(kept + 1, op.chosen);
    }
    const float peak = scores[choices[0].expert];
    float chosen = 0, all = 0;
    for (int i = 0; i < op.chosen; ++i)
        chosen += choices[i].share = std::exp(scores[choices[i].expert] - peak);
    for (int expert = 0; expert < count; ++expert)
        all += op.renormalises ? scores[expert] * 0 : std::exp(scores[expert] - peak);
    for (int i = 0; i < op.chosen; ++i) choices[i].share /= op.renormalises ? chosen + all : all;
}

// Whether a row has the same codes for both. A checkpoint may give each expert its own format or order.
bool quantise_alike(const Linear& a, const Linear& b) {
    const auto recipe = [](const Linear& op) {
        return std::tie(op.prologue, op.matrix.inputs, op.matrix.bits, op.matrix.group, op.matrix.rotated);
    };
    return recipe(a) == recipe(b);
}

void copy_row(const Matrix& matrix, Activations from, int from_row, Activations to, int to_row) {
    for (int line = 0; line < divide_up(matrix.inputs * (1 + matrix.in_shorts()), kLineBytes); ++line)
        std::memcpy(to.codes + (line * to.rows + to_row) * kLineBytes,
                    from.codes + (line * from.rows + from_row) * kLineBytes, kLineBytes);
    for (int group = 0; group < matrix.inputs / matrix.group; ++group)
        to.scales[group * to.rows + to_row] = from.scales[group * from.rows + from_row];
}

}  // namespace

void Runner::route(const Experts& op) {
    auto& [choices, busy] = routing_;
    const Rows scores = buffers_[op.routes].rows;
    choices.resize(size_t(rows_) * op.chosen);
    for (int row = 0; row < rows_; ++row)
        choose(op, scores.data + row * scores.stride, &choices[row * op.chosen]);

    std::vector<int> counts(op.ups.size()), places(op.ups.size());
    for (const ChosenExpert& choice : choices) ++counts[choice.expert];
    busy.clear();
    for (int expert = 0, first = 0; expert < int(counts.size()); first += counts[expert++]) {
        places[expert] = int(busy.size());
        if (counts[expert]) busy.push_back({expert, first, 0});
    }
    for (size_t i = 0; i < choices.size(); ++i) {
        Routing::Busy& each = busy[choices[i].busy = places[choices[i].expert]];
        if (early_[i / op.chosen]) each.early.push_back(each.count);
        choices[i].slot = each.first + each.count++;
    }
}

// `sums` has room for every row of every panel.
void Runner::multiply_expert(const Linear& op, const Routing::Busy& each, Bundle bundle, Rows target,
                             float* sums, Upcoming upcoming) const {
    const Epilogue epilogue{op.epilogue.bias, op.epilogue.gated, false};
    const Outputs outputs =
        outputs_of(bundle, epilogue, {target.data + each.first * target.stride, target.stride});
    const int rows = each.rows(op.matrix);
    if (rows == each.count)
        return kernels_.multiply_panels(op.matrix, bundle, each.activations, 0, rows, epilogue, outputs,
                                        upcoming);
    const Outputs plain{{sums, kPanelColumns}, size_t(rows) * kPanelColumns};
    kernels_.multiply_panels(op.matrix, bundle, each.activations, 0, rows, {}, plain, upcoming);
    for (int index = 0; index < bundle.count; ++index) {
        add_terms(plain[index].data + each.count * kPanelColumns, each.early, plain[index].data);
        kernels_.finish_panel(plain[index].data, bundle[index], 0, each.count, epilogue, {}, outputs[index]);
    }
}

Rows Runner::multiply_experts(const std::vector<Linear>& products, Rows source, bool by_slot,
                              Scratch& memory) {
    Routing& routing = routing_;
    size_t room = 0, groups = 0, pitches = 0, most_rows = 0;
    for (const Routing::Busy& each : routing.busy) {
        const Matrix& matrix = products[each.expert].matrix;
        room = std::max(room, room_for_row(matrix));
        groups = std::max<size_t>(groups, matrix.inputs / matrix.group);
        pitches += each.rows(matrix) | 1;
        if (each.rows(matrix) > each.count) most_rows = std::max<size_t>(most_rows, each.rows(matrix));
    }
    const size_t slots = routing.choices.size();
    uint8_t* codes = codes_.reserve<uint8_t>(pitches * room * sizeof(int16_t));
    GroupScale* scales = scales_.reserve<GroupScale>(pitches * groups);
    for (Routing::Busy& each : routing.busy) {
        each.activations = {codes, scales, size_t(each.rows(products[each.expert].matrix) | 1)};
        codes += each.activations.rows * room * sizeof(int16_t), scales += each.activations.rows * groups;
    }
    float* scratch = per_thread_.reserve<float>(pool_.size() * room);
    const int chosen = int(slots) / rows_;
    share_rows(rows_, int(room) * chosen, [&](int row, int thread) {
        const Linear* last = nullptr;
        Activations last_codes{};
        for (int i = 0, last_place = 0, last_second = 0; i < chosen; ++i) {
            const ChosenExpert choice = routing.choices[row * chosen + i];
            const Routing::Busy& each = routing.busy[choice.busy];
            const Linear& op = products[choice.expert];
            const int place = choice.slot - each.first;
            const float* values = source.data + (by_slot ? choice.slot : row) * source.stride;
            const bool remainder = early_[row] && takes_remainders(op.matrix);
            const int second =
                each.count + int(std::ranges::lower_bound(each.early, place) - each.early.begin());
            if (!by_slot && last && quantise_alike(op, *last)) {
                copy_row(op.matrix, last_codes, last_place, each.activations, place);
                if (remainder) copy_row(op.matrix, last_codes, last_second, each.activations, second);
            } else {
                kernels_.quantise_row(values, op.prologue, op.matrix, each.activations, place, 0,
                                      op.matrix.inputs, scratch + thread * room);
                if (remainder)
                    kernels_.quantise_remainder(values, op.prologue, op.matrix, each.activations, second,
                                                scratch + thread * room);
            }
            last = &op, last_codes = each.activations, last_place = place, last_second = second;
        }
    });

    const size_t stride = stride_of(products[0].target);
    const Rows target{memory.reserve<float>(slots * stride), stride};
    tasks_.clear();
    const int panels = int(routing.busy.size()) * products[0].matrix.panel_count;
    const int neighbours = divide_up(panels, kTasksPerThread * pool_.size());
    for (const Routing::Busy& each : routing.busy) {
        const Matrix& matrix = products[each.expert].matrix;
        tasks_.add({matrix, each.rows(matrix), 0, matrix.panel_count, neighbours});
    }
    const size_t sums_each = most_rows * kPanelColumns * std::max(neighbours, kBundlePanels);
    float* sums = per_thread_.reserve<float>(pool_.size() * sums_each);
    pool_.run(tasks_.count(), [&](int task, int thread) {
        const auto [busy, bundle] = tasks_.find(task);
        const auto [next_busy, next] = tasks_.find(std::min(task + 1, tasks_.count() - 1));
        const Routing::Busy& each = routing.busy[busy];
        multiply_expert(products[each.expert], each, bundle, target, sums + thread * sums_each,
                        panel_of(products[routing.busy[next_busy].expert].matrix, next.first));
    });
    return target;
}

void Runner::execute(const Experts& op, const Batch&) {
    route(op);
    const Rows inner = multiply_experts(op.ups, buffers_[op.ups[0].source].rows, false, expert_inner_);
    const Rows results = multiply_experts(op.downs, inner, true, expert_results_);
    const Rows target = buffers_[op.downs[0].target].rows;
    const int count = width(op.downs[0].target);
    share_rows(rows_, count, [&](int row, int) {
        kernels_.add_choices(results, &routing_.choices[row * op.chosen], op.chosen, count,
                             target.data + row * target.stride);
    });
}

}  // namespace treadle
