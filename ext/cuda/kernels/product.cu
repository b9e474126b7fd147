// Which blocks a matrix product is cut into. The sizes were chosen on an H100.
#include <bit>

#include "product.h"

namespace treadle::gpu {
namespace {

constexpr int kWantedBlocks = 400, kMostSplits = 8, kLeastSplitChunks = 2;
// Memory would be idle at a product's end, and while attention runs. So much is fetched for later meanwhile.
constexpr size_t kBytesAtEnd = 4 << 20, kBytesInAttention = 10 << 20;

__device__ bool compiled_with_groups = kHasGroups;

template <class Block>
__global__ void __launch_bounds__(Block::kThreads, Block::kBlocksAtOnce)
    product(const Step* step, const __grid_constant__ Product op, const __grid_constant__ Plan plan,
            const Bands experts) {
    if constexpr (kHasGroups || !Block::kGrouped) {
        Band band{0, int(blockIdx.x) * Block::kRows, step->rows[op.phase]};
        if (experts.bands) {
            // Releasing the next kernel only after this wait is what lets it know the bands early.
            if (!experts.known_early) await_previous(false);
            band = read_afresh(experts.bands + blockIdx.x);
        }
        if (band.first >= band.end) return;
        const uint8_t* weights = op.matrix.data + band.expert * plan.expert_bytes;
        Block(op, plan, weights, experts.take_all_rows ? 0 : band.first, band.first, band.end).run();
    }
}

// Enough splits that one row keeps a large GPU busy. They fix the order of the sums, so only the shape
// counts.
int split_chunks(const Matrix& matrix, const Bands& experts) {
    const int tiles = matrix.tiles * (experts.bands ? experts.chosen : 1);
    const int most = std::min({kMostSplits, kWantedBlocks / tiles, matrix.chunks / kLeastSplitChunks});
    const int splits = std::bit_floor(unsigned(std::max(most, 1)));
    return divide_up(matrix.chunks, splits * kDeepestStage) * kDeepestStage;
}

Bytes start_of(const Matrix& matrix, size_t bytes) { return {matrix.data, std::min(bytes, matrix.bytes())}; }

// Blocks that read the same weights are neighbours, so that they meet them in the L2 cache.
template <class Block>
void start_blocks(const Product& op, const Bands& experts, Launch launch) {
    const Matrix& matrix = op.matrix;
    const int bands = experts.bands ? experts.count : divide_up(launch.rows[op.phase], Block::kRows);
    dim3 grid(bands, divide_up(matrix.tiles, Block::kTiles));
    Plan plan{matrix.bytes(), split_chunks(matrix, experts), false, launch.scratch};
    // After the heads' product come several kernels, whose early starts would slow it.
    plan.releases_early = op.follows_attention || op.gated || op.accumulate;

    // Adding the sums of several blocks costs more the larger they are.
    const int blocks = grid.x * grid.y, splits = divide_up(matrix.chunks, plan.split_chunks);
    const bool pays =
        Block::kBlocksAtOnce > 1 ? blocks <= kWantedBlocks : 3 * blocks <= launch.multiprocessors;
    const bool fits = size_t(blocks) * splits * Block::kSumsFloats <= launch.scratch.floats &&
                      blocks <= launch.scratch.counts;
    if (pays && (launch.has_clusters || fits)) grid.z = splits;
    if (launch.has_clusters) launch.cluster = grid.z, plan.clustered = grid.z > 1;

    if (bands == 1 && !experts.bands) {
        launch.read_once = start_of(matrix, launch.most_read_once);
        plan.after = start_of(op.next, std::min(kBytesAtEnd, matrix.bytes()));
        // Most of a small matrix is in the ring already.
        if (op.follows_attention)
            plan.before = start_of(matrix.bytes() < 12e6 ? op.next : matrix, kBytesInAttention);
    }
    start(product<Block>, grid, Block::kThreads, Block::kSharedBytes, launch, op, plan, experts);
}

template <class Form>
void launch_product(const Product& op, int rows, const Bands& experts, const Launch& launch) {
    constexpr bool kPlain = Form::kBits == 16;
    constexpr int kDepth = kPlain ? 1 : 2;
    // Tiles and rows; groups across and down; a stage's chunks; stages; blocks at once; Hopper's arithmetic.
    using Few = ProductBlock<Form, 1, 8, 1, 1, 4, kPlain ? 2 : 3, kPlain ? 3 : 5, false>;
    using Some = ProductBlock<Form, 1, 32, 1, 1, 2, 3, 3, false>;
    using Many = ProductBlock<Form, 2, 128, 1, 2, 1, 3, 1, false>;
    using Grouped32 = ProductBlock<Form, 1, 32, 1, 1, 2, kPlain ? 3 : 4, kPlain ? 3 : 4, true>;
    using Grouped64 = ProductBlock<Form, 1, 64, 1, 1, kDepth, kPlain ? 4 : 3, 3, true>;
    using Deep64 = ProductBlock<Form, 1, 64, 1, 1, 2 * kDepth, kPlain ? 6 : 4, 1, true>;
    using Wide64 = ProductBlock<Form, 2, 64, 2, 1, kPlain ? 1 : 4, kPlain ? 8 : 3, 1, true>;
    using Wide128 = ProductBlock<Form, 2, 128, 2, 1, kDepth, kPlain ? 6 : 4, 1, true>;
    using Widest128 = ProductBlock<Weights<16, kChunk>, 3, 128, 3, 1, 1, 5, 1, true>;

    const auto waves = [&](int tiles, int height) {
        return divide_up(divide_up(op.matrix.tiles, tiles) * divide_up(rows, height), launch.multiprocessors);
    };
    if (rows <= kLowBand) start_blocks<Few>(op, experts, launch);
    else if (!launch.has_groups && rows <= 64) start_blocks<Some>(op, experts, launch);
    else if (!launch.has_groups) start_blocks<Many>(op, experts, launch);
    else if (rows <= kHighBand) start_blocks<Grouped32>(op, experts, launch);
    else if (rows <= 64) start_blocks<Grouped64>(op, experts, launch);
    else if (!experts.bands && waves(1, 64) == 1) start_blocks<Deep64>(op, experts, launch);
    else if (!experts.bands && waves(2, 64) == 1) start_blocks<Wide64>(op, experts, launch);
    // Half as much again to do in a wave, and a tenth faster at it.
    else if (kPlain && 27 * waves(3, 128) < 20 * waves(2, 128)) start_blocks<Widest128>(op, experts, launch);
    else start_blocks<Wide128>(op, experts, launch);
}

}  // namespace

void launch(const Product& op, const Launch& launch) {
    if (op.update) launch_adapters(op, launch);
    Product ordered = op;
    if (op.matrix.order) launch_arrange(op, nullptr, false, launch), ordered.operand = op.arranged;
    launch_bands(ordered, {}, launch.rows[op.phase], launch);
}

void launch_bands(const Product& op, const Bands& experts, int height, const Launch& launch) {
    with_form(op.matrix, [&](auto form) { launch_product<decltype(form)>(op, height, experts, launch); });
}

bool runs_groups() {
    bool runs = false;
    check(cudaMemcpyFromSymbol(&runs, compiled_with_groups, sizeof runs));
    return runs;
}

}  // namespace treadle::gpu
