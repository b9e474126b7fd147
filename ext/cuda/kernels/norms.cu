// The norm of a whole row, where no product takes it in.
#include "moments.h"
#include "output.h"

namespace treadle::gpu {
namespace {

constexpr int kWarps = 16, kThreads = kWarps * kLanes;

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
    const Norm& norm = op.norm;
    prefetch_floats(norm.weight, norm.width), prefetch_floats(norm.bias, norm.width);
    prefetch_floats(op.output.gain, norm.width);
    await_previous();
    if (row >= rows) return;
    const size_t first = size_t(row) * op.output.stride;
    const float* source = op.source + first;
    const Moments moments =
        moments_of(norm, source, threadIdx.x, kThreads, [](float x) { return sum_block(x); });
    for (int start = 0; start < op.output.stride; start += kThreads * kLaneColumns) {
        const int column = start + threadIdx.x * kLaneColumns;
        const bool real = column < op.output.stride;
        const auto at = [&](int i) {
            const int own = column + i;
            return own < norm.width
                       ? moments.normalised(source[own], norm.weight[own], norm.bias ? norm.bias[own] : 0)
                       : 0;
        };
        const Columns columns(op.output, column);
        columns.emit(row, real,
                     float4{at(0), at(1), at(2), at(3)} + columns.held(row, real && op.accumulate));
    }
}

}  // namespace

void launch(const Normalise& op, const Launch& launch) {
    start(normalise_rows, dim3(launch.rows[op.phase]), kThreads, kWarps * sizeof(float), launch, op);
}

}  // namespace treadle::gpu
