// The norms that no product takes in: of a whole row, and of each query and key head.
#include "output.h"

namespace treadle::gpu {
namespace {

constexpr int kWarps = 8, kThreads = kWarps * kLanes;

struct Moments {
    float mean, unit;
};

// Each thread takes every `threads`th value, and `sum` adds over the threads.
template <class Sum>
DEVICE Moments moments_of(const Norm& norm, const float* values, int thread, int threads, Sum sum) {
    float total = 0, squares = 0;
    for (int i = thread; norm.centred && i < norm.width; i += threads) total += values[i];
    const float mean = norm.centred ? sum(total) / norm.width : 0;
    for (int i = thread; i < norm.width; i += threads)
        squares = fmaf(values[i] - mean, values[i] - mean, squares);
    return {mean, rsqrtf(sum(squares) / norm.width + norm.epsilon)};
}

DEVICE float normalised(const Norm& norm, Moments moments, float x, int index) {
    return fmaf((x - moments.mean) * moments.unit, norm.weight[index], norm.bias ? norm.bias[index] : 0);
}

DEVICE float sum_block(float x) {
    float* sums = reinterpret_cast<float*>(shared_memory());
    x = sum_lanes<1, kLanes>(x);
    if (lane() == 0) sums[warp()] = x;
    __syncthreads();
    float total = 0;
    UNROLL for (int i = 0; i < kWarps; ++i)
        total += sums[i];
    __syncthreads();
    return total;
}

// One block has the whole row, so that it can write where it read.
__global__ void normalise_rows(const Step* step, const Normalise op) {
    const int row = blockIdx.x, rows = step->rows[op.phase];
    await_previous();
    if (row >= rows) return;
    const size_t first = size_t(row) * op.output.stride;
    const float* source = op.source + first;
    const Moments moments =
        moments_of(op.norm, source, threadIdx.x, kThreads, [](float x) { return sum_block(x); });
    for (int start = 0; start < op.output.stride; start += kThreads * kLaneColumns) {
        const int column = start + threadIdx.x * kLaneColumns;
        const bool real = column < op.output.stride;
        const auto at = [&](int i) {
            return column + i < op.norm.width ? normalised(op.norm, moments, source[column + i], column + i)
                                              : 0;
        };
        const Columns columns(op.output, column);
        columns.emit(row, real,
                     float4{at(0), at(1), at(2), at(3)} + columns.held(row, real && op.accumulate));
    }
}

__global__ void normalise_heads(const Step* step, const NormaliseHeads op) {
    const int row = blockIdx.x, head = blockIdx.y * kWarps + warp(), width = op.norm.width;
    await_previous();
    if (row >= step->rows[kAll] || head >= op.count) return;
    float* values = op.heads + size_t(row) * op.stride + head * width;
    const Moments moments =
        moments_of(op.norm, values, lane(), kLanes, [](float x) { return sum_lanes<1, kLanes>(x); });
    for (int i = lane(); i < width; i += kLanes)
        values[i] = normalised(op.norm, moments, values[i], head * width + i);
}

}  // namespace

void launch(const Normalise& op, const Launch& launch) {
    start(normalise_rows, dim3(launch.rows[op.phase]), kThreads, kWarps * sizeof(float), launch, op);
}

void launch(const NormaliseHeads& op, const Launch& launch) {
    start(normalise_heads, dim3(launch.rows[kAll], divide_up(op.count, kWarps)), kThreads, 0, launch, op);
}

}  // namespace treadle::gpu
