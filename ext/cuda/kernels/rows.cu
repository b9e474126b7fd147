// Kernels that go along rows: gathering and arranging them, and the two ends of a product that cuBLAS does.
#include "output.h"
#include "weights.h"

namespace treadle::gpu {
namespace {

constexpr int kThreads = 256, kBlockColumns = kThreads * kLaneColumns;

DEVICE int own_column() { return blockIdx.y * kBlockColumns + threadIdx.x * kLaneColumns; }

DEVICE float widen(const Gather& op, size_t row, int column) {
    if (column >= op.width) return 0;
    const size_t at = row * op.table_stride + column;
    if (op.dtype == Dtype::float32) return static_cast<const float*>(op.table)[at];
    const uint16_t bits = static_cast<const uint16_t*>(op.table)[at];
    return op.dtype == Dtype::bfloat16 ? first_of(bits) : from_half(bits);
}

__global__ void gather(const Step* step, const Gather op) {
    const int row = blockIdx.x, column = own_column();
    if (row >= step->rows[op.phase]) return;
    // No job passes the table's end, but a step that is only being timed may.
    const int source = op.positions ? min(step->at<int>(step->positions)[row], op.positions - 1)
                                    : step->at<int>(step->sources[op.phase])[row];
    const Columns columns(op.output, column);
    await_previous();
    const bool real = column < op.output.stride;
    const auto at = [&](int i) { return widen(op, source, column + i); };
    columns.emit(
        row, real,
        scaled_onto({at(0), at(1), at(2), at(3)}, op.scale, columns.held(row, real && op.accumulate)));
}

constexpr int kArrangeThreads = 512, kArrangedColumns = 8 * kArrangeThreads;

// A row passes through shared memory, where its columns can be read in any order.
__global__ void arrange(const Step* step, const Product op, const Choice* choices, int chosen,
                        bool from_slots) {
    const int index = blockIdx.x, first = blockIdx.y * kArrangedColumns + 8 * threadIdx.x;
    const size_t inputs = op.matrix.chunks * kChunk, width = op.operand_chunks * kChunk;
    if (index >= step->rows[op.phase] * chosen) return;
    Choice choice{0, index, 0};
    if (choices) await_previous(), choice = choices[index];
    const Bf16* row = op.operand + (from_slots ? choice.slot : index / chosen) * width;
    Bf16* target = op.arranged + choice.slot * inputs + first;
    const bool real = first < int(inputs);
    if (!op.matrix.order) {  // only for experts, so it has waited
        if (real) as<Octet>(target) = as<Octet>(row + first);
        return;
    }
    const Run<int, 8> order =
        real ? as<Run<int, 8>>(op.matrix.order + choice.expert * inputs + first) : Run<int, 8>{};
    await_previous();
    Bf16* held = reinterpret_cast<Bf16*>(shared_memory());
    for (size_t i = 8 * threadIdx.x; i < width; i += kArrangedColumns) copy_async(held + i, row + i, true);
    commit_copies(), await_copies<0>();
    __syncthreads();
    const auto at = [&](int i) -> uint32_t { return order.at[i] < 0 ? 0 : held[order.at[i]]; };
    const auto pair = [&](int i) { return at(2 * i) | at(2 * i + 1) << 16; };
    if (real) as<Octet>(target) = {pair(0), pair(1), pair(2), pair(3)};
}

constexpr int kRowsFinished = 4;  // by each block

__global__ void finish_sums(const Step* step, const Product op, const Bf16* sums) {
    static_assert(kRowsFinished * kNormLanes == kLanes);
    const int first_row = blockIdx.x * kRowsFinished, rows = step->rows[op.phase], column = own_column();
    const size_t outputs = op.matrix.tiles * kChunk;
    await_previous();
    if (first_row >= rows) return;
    const Ending<kRowsFinished> ending(op, first_row, 1, rows, column);
    float4 x[kRowsFinished];
    UNROLL for (int n = 0; n < kRowsFinished; ++n) {
        const uint2 pairs = ending.real(n) ? as<uint2>(sums + (first_row + n) * outputs + column) : uint2{};
        x[n] = {first_of(pairs.x), second_of(pairs.x), first_of(pairs.y), second_of(pairs.y)};
    }
    float unit[1];
    norm_units(op, first_row + lane() / kNormLanes, 0, rows, unit);
    ending.finish(x, [&](int n) { return __shfl_sync(kWholeWarp, unit[0], n * kNormLanes); });
}

template <class Form>
__global__ void unpack(const Step*, const Matrix matrix, Bf16* rows) {
    const size_t tile = blockIdx.y, chunk = blockIdx.x, inputs = matrix.chunks * kChunk;
    await_previous();
    Form weights;
    weights.read(matrix.data + (tile * matrix.chunks + chunk) * Form::kTileBytes);
    Bf16* own = rows + (tile * kChunk + warp() * kPanel + quad()) * inputs + chunk * kChunk + 2 * member();
    UNROLL for (int i = 0; i < 4 * kSteps; ++i)
        as<uint32_t>(own + i % 2 * 8 * inputs + i / 2 * 8) =
            scale_and_shift(word_of(weights.steps[i / 4], i % 4), to_pair(kPackedUnit, 0));
}

}  // namespace

int compiled_architecture() {
    cudaFuncAttributes attributes{};
    check(cudaFuncGetAttributes(&attributes, gather));
    return attributes.ptxVersion;
}

void launch(const Gather& op, const Launch& launch) {
    start(gather, dim3(launch.rows[op.phase], divide_up(op.output.stride, kBlockColumns)), kThreads, 0,
          launch, op);
}

void launch_arrange(const Product& op, const Experts* experts, bool from_slots, const Launch& launch) {
    const int chosen = experts ? experts->chosen : 1;
    const dim3 grid(launch.rows[op.phase] * chosen, divide_up(op.matrix.chunks * kChunk, kArrangedColumns));
    start(arrange, grid, kArrangeThreads, op.matrix.order ? op.operand_chunks * kLineBytes : 0, launch, op,
          experts ? experts->choices : nullptr, chosen, from_slots);
}

void launch_finish(const Product& op, const Bf16* sums, const Launch& launch) {
    if (op.update) launch_adapters(op, launch);
    const dim3 grid(divide_up(launch.rows[op.phase], kRowsFinished),
                    divide_up(op.matrix.tiles * kChunk, kBlockColumns));
    start(finish_sums, grid, kThreads, 0, launch, op, sums);
}

void launch_unpack(const Matrix& matrix, Bf16* rows, const Launch& launch) {
    require(matrix.bits < 16 && !matrix.order, "only packed weights that are in order are unpacked");
    with_form(matrix, [&](auto form) {
        start(unpack<decltype(form)>, dim3(matrix.chunks, matrix.tiles), kTilePanels * kLanes, 0, launch,
              matrix, rows);
    });
}

}  // namespace treadle::gpu
