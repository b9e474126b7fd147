// A mixture of experts, routed on the GPU so that one graph serves every routing.
//
// Each choice of a row gets a slot, and an expert's slots are neighbours. Which slot it is varies from run to
// run, and changes no bit of the result. If the step's rows fit in the lowest band, any expert that is chosen
// takes them all, which costs it nothing and saves copying them to their slots.
#include <algorithm>

#include "output.h"

namespace treadle::gpu {
namespace {

constexpr int kWarps = 16, kThreads = kWarps * kLanes;

// Whole numbers in the order of the scores, all above zero, so that one instruction finds a warp's best.
DEVICE unsigned rank_of(float score) {
    const unsigned bits = __float_as_uint(score + 0.0f);
    return max(bits >> 31 ? ~bits : bits | 1u << 31, 1u);
}

// A warp's work. A score that is not finite spoils every share.
DEVICE void choose(const Experts& op, int row, unsigned* ranks) {
    const float* scores = op.routes + size_t(row) * op.routes_stride;
    float peak = -INFINITY;
    const auto each_expert = [&](auto visit) {
        _Pragma("unroll 4") for (int expert = lane(); expert < op.count; expert += kLanes) { visit(expert); }
    };
    each_expert(
        [&](int expert) { ranks[expert] = rank_of(scores[expert]), peak = fmaxf(peak, scores[expert]); });
    // A lane reads only the ranks that it wrote, and clears those that are chosen.
    Choice* choices = op.choices + size_t(row) * op.chosen;
    for (int i = 0; i < op.chosen; ++i) {
        unsigned best = 0, own = 0;
        each_expert([&](int expert) {
            if (ranks[expert] > best) best = ranks[expert], own = expert;
        });
        const bool leads = best == __reduce_max_sync(kWholeWarp, best);
        if (__reduce_min_sync(kWholeWarp, leads ? own : ~0u) == own && leads)
            ranks[own] = 0, choices[i].expert = own;
    }
    peak = max_lanes<1, kLanes>(peak);
    float total = 0;
    each_expert([&](int expert) {
        total += op.renormalises && ranks[expert] ? scores[expert] * 0 : expf(scores[expert] - peak);
    });
    total = sum_lanes<1, kLanes>(total);
    __syncwarp();
    for (int i = lane(); i < op.chosen; i += kLanes)
        choices[i].share = expf(scores[choices[i].expert] - peak) / total;
}

// A block's work: gives out the slots, and cuts each expert's into bands. Those that are left over are empty.
DEVICE void assign(const Experts& op, int rows, int height, const Bands& bands, int* counts) {
    int &slots_taken = counts[op.count], &bands_taken = counts[op.count + 1];
    const int choices = rows * op.chosen;
    for (int i = threadIdx.x; i < choices; i += kThreads) atomicAdd(counts + op.choices[i].expert, 1);
    __syncthreads();
    for (int expert = threadIdx.x; expert < op.count; expert += kThreads) {
        if (!counts[expert]) continue;
        const int count = bands.take_all_rows ? rows : counts[expert];
        const int first = counts[expert] = atomicAdd(&slots_taken, count);
        Band* band = op.bands + atomicAdd(&bands_taken, divide_up(count, height));
        for (int slot = 0; slot < count; slot += height) *band++ = {expert, first + slot, first + count};
    }
    __syncthreads();
    for (int band = bands_taken + threadIdx.x; band < bands.count; band += kThreads) op.bands[band] = {};
    for (int i = threadIdx.x; i < choices; i += kThreads) {
        int* next = counts + op.choices[i].expert;
        op.choices[i].slot = bands.take_all_rows ? *next + i / op.chosen : atomicAdd(next, 1);
    }
}

// Shared memory has a spare word, the counts of `assign`, and each warp's ranks.
constexpr int words_before_ranks(int experts) { return 1 + experts + 2; }

__global__ void route(const Step* step, const Experts op, int height, const Bands bands, int* arrivals,
                      int first_rank) {
    const int row = blockIdx.x * kWarps + warp(), rows = step->rows[op.phase];
    int* words = reinterpret_cast<int*>(shared_memory());
    for (int i = threadIdx.x; i < first_rank; i += kThreads) words[i] = 0;
    await_previous();
    if (row < rows) choose(op, row, reinterpret_cast<unsigned*>(words) + first_rank + warp() * op.count);
    if (gridDim.x == 1) __syncthreads();
    else if (!arrives_last(arrivals, gridDim.x, words)) return;
    assign(op, rows, height, bands, words + 1);
}

constexpr int kCombineThreads = 128, kChoicesTogether = 8;

// A row's results are added in the order of their scores.
__global__ void combine(const Step* step, const Experts op) {
    const int row = blockIdx.x, column = (blockIdx.y * kCombineThreads + threadIdx.x) * kLaneColumns;
    const size_t stride = op.output.stride;
    const bool real = column < op.output.stride;
    if (row >= step->rows[op.phase]) return;
    const Columns columns(op.output, column);
    await_previous();
    float4 sums = columns.held(row, real);
    _Pragma("unroll 1") for (int first = 0; real && first < op.chosen; first += kChoicesTogether) {
        Choice choices[kChoicesTogether];
        float4 results[kChoicesTogether];
        UNROLL for (int i = 0; i < kChoicesTogether; ++i)
            choices[i] = op.choices[size_t(row) * op.chosen + min(first + i, op.chosen - 1)];
        UNROLL for (int i = 0; i < kChoicesTogether; ++i)
            results[i] = as<float4>(op.down.output.values + choices[i].slot * stride + column);
        UNROLL for (int i = 0; i < kChoicesTogether; ++i)
            if (first + i < op.chosen) sums = scaled_onto(results[i], choices[i].share, sums);
    }
    columns.emit(row, real, sums);
}

}  // namespace

void launch(const Experts& op, const Launch& launch) {
    const int rows = launch.rows[op.phase], slots = std::min(rows * op.chosen, op.most_slots);
    const int height = rows <= kLowBand || 2 * slots <= kLowBand * op.count ? kLowBand
                       : 2 * slots <= kHighestBand * op.count               ? kHighBand
                                                                            : kHighestBand;
    const bool take_all_rows = rows <= kLowBand && !op.up.matrix.order;
    const int most_bands = std::min(slots, op.count + (rows > kLowBand) * slots / height);
    Bands bands{op.bands, most_bands, op.chosen, take_all_rows, false};
    const int first_rank = words_before_ranks(op.count);
    start(route, dim3(divide_up(rows, kWarps)), kThreads, (first_rank + kWarps * op.count) * sizeof(int),
          launch, op, height, bands, launch.scratch.arrivals, first_rank);

    Product up = op.up, down = op.down;
    if (!take_all_rows) launch_arrange(up, &op, false, launch), up.operand = up.arranged;
    launch_bands(up, bands, height, launch);
    if (down.matrix.order) launch_arrange(down, &op, true, launch), down.operand = down.arranged;
    bands.take_all_rows = false, bands.known_early = true;
    launch_bands(down, bands, height, launch);
    start(combine, dim3(rows, divide_up(op.output.stride, kCombineThreads * kLaneColumns)), kCombineThreads,
          0, launch, op);
}

}  // namespace treadle::gpu
