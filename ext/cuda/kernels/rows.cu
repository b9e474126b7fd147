// Kernels that go along rows: gathering them, and the two ends of a product that cuBLAS does.
#include "output.h"
#include "weights.h"

namespace treadle::gpu {
namespace {

constexpr int kWarps = 8;

// A warp takes a chunk of one row, and each member of a quad one of its panels.
DEVICE int own_chunk() { return blockIdx.y * kWarps + warp(); }

DEVICE float widen(const Gather& op, size_t row, int column) {
    if (column >= op.width) return 0;
    const size_t at = row * op.table_stride + column;
    if (op.dtype == Dtype::float32) return static_cast<const float*>(op.table)[at];
    const uint16_t bits = static_cast<const uint16_t*>(op.table)[at];
    return op.dtype == Dtype::bfloat16 ? first_of(bits) : from_half(bits);
}

__global__ void gather(const Step* step, const Gather op) {
    const int row = blockIdx.x, rows = step->rows[op.phase];
    await_previous();
    if (row >= rows || own_chunk() >= op.output.stride / kChunk) return;
    // No job passes the table's end, but a step that is only being timed may.
    const int source = op.positions ? min(step->at<int>(step->positions)[row], op.positions - 1)
                                    : step->at<int>(step->sources[op.phase])[row];
    const int panel = own_chunk() * 4 + member(), column = panel * kPanel + 2 * quad();
    float2 pairs[] = {{widen(op, source, column) * op.scale, widen(op, source, column + 1) * op.scale}};
    if (op.accumulate) add_rows(pairs, op.output.values + column, op.output.stride, row, rows);
    emit(op.output, row, rows, panel, pairs);
}

constexpr int kChunksFinished = 8;  // by each warp, so that the norm is worked out less often

__global__ void finish_sums(const Step* step, const Product op, const Bf16* sums) {
    const int row = blockIdx.x, rows = step->rows[op.phase], panels = op.matrix.panels;
    await_previous();
    if (row >= rows) return;
    float unit[1];
    norm_units(op, row, rows, unit);
    const int first = own_chunk() * kChunksFinished * 4 + member();
    uint32_t pairs[kChunksFinished];
    UNROLL for (int i = 0; i < kChunksFinished; ++i) {
        const int panel = min(first + 4 * i, panels - 1);
        pairs[i] = as<uint32_t>(sums + (size_t(row) * panels + panel) * kPanel + 2 * quad());
    }
    UNROLL for (int i = 0; i < kChunksFinished; ++i) {
        float2 pair[] = {{first_of(pairs[i]), second_of(pairs[i])}};
        if (first + 4 * i < panels) finish(op, row, rows, first + 4 * i, pair, unit);
    }
}

template <int Bits>
__global__ void unpack(const Step*, const Matrix matrix, Bf16* rows) {
    const int panel = blockIdx.x, chunk = own_chunk();
    await_previous();
    if (chunk >= matrix.chunks) return;
    const auto weights = Weights<Bits>::fetch(matrix, panel, chunk);
    UNROLL for (int i = 0; i < 4; ++i) {
        const size_t output = panel * kPanel + 2 * quad() + i / 2;
        as<Octet>(rows + (output * matrix.chunks + chunk) * kChunk + i % 2 * 32 + member() * 8) =
            weights.octet(i / 2, i % 2);
    }
}

}  // namespace

int compiled_architecture() {
    cudaFuncAttributes attributes{};
    check(cudaFuncGetAttributes(&attributes, gather));
    return attributes.ptxVersion;
}

void launch(const Gather& op, const Launch& launch) {
    const dim3 grid(launch.rows[op.phase], divide_up(op.output.stride / kChunk, kWarps));
    start(gather, grid, kWarps * kLanes, 0, launch, op);
}

void launch_finish(const Product& op, const Bf16* sums, const Launch& launch) {
    if (op.update) launch_adapters(op, launch);
    const dim3 grid(launch.rows[op.phase], divide_up(op.matrix.panels / 4, kWarps * kChunksFinished));
    start(finish_sums, grid, kWarps * kLanes, 0, launch, op, sums);
}

void launch_unpack(const Matrix& matrix, Bf16* rows, const Launch& launch) {
    const dim3 grid(matrix.panels, divide_up(matrix.chunks, kWarps));
    with_bits(matrix.bits, [&](auto bits) {
        start(unpack<decltype(bits)::value>, grid, kWarps * kLanes, 0, launch, matrix, rows);
    });
}

}  // namespace treadle::gpu
