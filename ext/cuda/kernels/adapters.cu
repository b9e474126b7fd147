// The low-rank term of a product, with each row's own adapter.
#include "warp.h"

namespace treadle::gpu {
namespace {

constexpr int kWarps = 8, kThreads = kWarps * kLanes;
constexpr int kBlocksPerRow = 8;

DEVICE LowRank own_update(const Step* step, const Product& op) {
    const LowRank* table = step->at<const LowRank*>(step->adapters[op.phase])[blockIdx.x];
    return table ? table[op.adapter_entry] : LowRank{};
}

// A warp for each of a row's low-rank values.
__global__ void lower(const Step* step, const Product op) {
    await_previous();
    if (int(blockIdx.x) >= step->rows[op.phase]) return;
    const LowRank update = own_update(step, op);
    const size_t row = blockIdx.x, inputs = op.operand_chunks * kChunk;
    for (int rank = blockIdx.y * kWarps + warp(); rank < update.rank; rank += kBlocksPerRow * kWarps) {
        float sum = 0;
        _Pragma("unroll 8") for (size_t i = 4 * lane(); i < inputs; i += 4 * kLanes) {
            const uint2 x = as<uint2>(op.operand + row * inputs + i);
            const float4 down = as<float4>(update.down + rank * inputs + i);
            sum = fmaf(first_of(x.x), down.x, fmaf(second_of(x.x), down.y, sum));
            sum = fmaf(first_of(x.y), down.z, fmaf(second_of(x.y), down.w, sum));
        }
        sum = sum_lanes<1, kLanes>(sum);
        if (lane() == 0) op.lowered[row * kMaxRank + rank] = sum;
    }
}

// A thread for each two outputs. A row with no adapter gets zeros, which change none of its bits.
__global__ void raise(const Step* step, const Product op) {
    const size_t row = blockIdx.x, outputs = op.matrix.tiles * kChunk;
    const size_t output = 2 * (blockIdx.y * kThreads + threadIdx.x);
    await_previous();
    if (int(row) >= step->rows[op.phase] || output >= outputs) return;
    const LowRank update = own_update(step, op);
    float2 sum{0, 0};
    _Pragma("unroll 8") for (int rank = 0; rank < update.rank; ++rank) {
        const float low = op.lowered[row * kMaxRank + rank];
        const float2 up = as<float2>(update.up + rank * outputs + output);
        sum = {fmaf(low, up.x, sum.x), fmaf(low, up.y, sum.y)};
    }
    as<float2>(op.update + row * outputs + output) = sum;
}

}  // namespace

void launch_adapters(const Product& op, const Launch& launch) {
    const int rows = launch.rows[op.phase];
    start(lower, dim3(rows, kBlocksPerRow), kThreads, 0, launch, op);
    start(raise, dim3(rows, divide_up(op.matrix.tiles * kChunk / 2, kThreads)), kThreads, 0, launch, op);
}

}  // namespace treadle::gpu
