// A mixture of experts, routed on the GPU so that one graph serves every routing.
//
// Each choice of a row gets a slot, and an expert's slots are neighbours. Which slot it is varies from run to
// run, and changes no bit of the result.
#include <algorithm>

#include "output.h"

namespace treadle::gpu {
namespace {

constexpr int kWarps = 8, kThreads = kWarps * kLanes;

// A warp for each row. A score that is not finite spoils every share.
__global__ void choose(const Step* step, const Experts op) {
    const int row = blockIdx.x * kWarps + warp();
    await_previous();
    if (row >= step->rows[op.phase]) return;
    const float* scores = op.routes + size_t(row) * op.routes_stride;
    Choice* choices = op.choices + size_t(row) * op.chosen;
    float peak = 0, chosen = 0, last_score = INFINITY;
    for (int i = 0, last = -1; i < op.chosen; ++i) {
        float best = -INFINITY;
        int own = op.count - 1;
        for (int expert = lane(); expert < op.count; expert += kLanes) {
            const float score = scores[expert];
            if ((score < last_score || (score == last_score && expert > last)) && score > best)
                best = score, own = expert;
        }
        last_score = max_lanes<1, kLanes>(best);
        last = -int(max_lanes<1, kLanes>(best == last_score ? float(-own) : -INFINITY));
        if (i == 0) peak = last_score;
        const float share = expf(last_score - peak);
        chosen += share;
        if (lane() == 0) choices[i] = {last, 0, share};
    }
    float all = 0;
    for (int expert = lane(); expert < op.count; expert += kLanes)
        all += op.renormalises ? scores[expert] * 0 : expf(scores[expert] - peak);
    all = sum_lanes<1, kLanes>(all) + (op.renormalises ? chosen : 0);
    for (int i = 0; lane() == 0 && i < op.chosen; ++i) choices[i].share /= all;
}

// One block gives out the slots, and cuts each expert's into bands. The bands that are left over are empty.
__global__ void assign(const Step* step, const Experts op, int height, int bands) {
    const int choices = step->rows[op.phase] * op.chosen;
    int* counts = reinterpret_cast<int*>(shared_memory());
    int* firsts = counts + op.count;
    await_previous();
    for (int expert = threadIdx.x; expert < op.count; expert += kThreads) counts[expert] = 0;
    for (int band = threadIdx.x; band < bands; band += kThreads) op.bands[band] = {};
    __syncthreads();
    for (int i = threadIdx.x; i < choices; i += kThreads)
        op.choices[i].slot = atomicAdd(counts + op.choices[i].expert, 1);
    __syncthreads();
    for (int expert = threadIdx.x; expert < op.count; expert += kThreads) {
        int first = 0, band = 0;
        for (int other = 0; other < expert; ++other)
            first += counts[other], band += divide_up(counts[other], height);
        firsts[expert] = first;
        for (int slot = 0; slot < counts[expert]; slot += height)
            op.bands[band++] = {expert, first + slot, first + counts[expert]};
    }
    __syncthreads();
    for (int i = threadIdx.x; i < choices; i += kThreads) op.choices[i].slot += firsts[op.choices[i].expert];
}

__global__ void scatter(const Step* step, const Experts op) {
    const size_t index = blockIdx.x, inputs = op.up.matrix.chunks * kChunk;
    await_previous();
    if (int(index) >= step->rows[op.phase] * op.chosen) return;
    const size_t row = index / op.chosen, slot = op.choices[index].slot;
    for (size_t i = 8 * threadIdx.x; i < inputs; i += 8 * kThreads)
        as<uint4>(op.slots + slot * inputs + i) = as<uint4>(op.operand + row * inputs + i);
}

// A row's results are added in the order of their scores.
__global__ void combine(const Step* step, const Experts op) {
    const int row = blockIdx.x, column = (blockIdx.y * kThreads + threadIdx.x) * kLaneColumns;
    const size_t stride = op.output.stride;
    const bool real = column < op.output.stride;
    await_previous();
    if (row >= step->rows[op.phase]) return;
    const Columns columns(op.output, column);
    float4 sums = columns.held(row, real);
    for (int i = 0; real && i < op.chosen; ++i) {
        const Choice choice = op.choices[size_t(row) * op.chosen + i];
        sums = scaled_onto(as<float4>(op.down.output.values + choice.slot * stride + column), choice.share,
                           sums);
    }
    columns.emit(row, real, sums);
}

}  // namespace

void launch(const Experts& op, const Launch& launch) {
    const int rows = launch.rows[op.phase], slots = std::min(rows * op.chosen, op.most_slots);
    const int height = rows <= kLowBand || 2 * slots <= kLowBand * op.count ? kLowBand
                       : 2 * slots <= kHighestBand * op.count               ? kHighBand
                                                                            : kHighestBand;
    const int bands = std::min(slots, slots / height + op.count);
    start(choose, dim3(divide_up(rows, kWarps)), kThreads, 0, launch, op);
    start(assign, dim3(1), kThreads, 2 * op.count * sizeof(int), launch, op, height, bands);
    start(scatter, dim3(slots), kThreads, 0, launch, op);
    launch_bands(op.up, {op.bands, bands, op.matrices}, height, launch);
    launch_bands(op.down, {op.bands, bands, op.matrices + op.count}, height, launch);
    start(combine, dim3(rows, divide_up(op.output.stride, kThreads * kLaneColumns)), kThreads, 0, launch, op);
}

}  // namespace treadle::gpu
