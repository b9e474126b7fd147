// Which blocks a matrix product is cut into. The choice changes no bit of the result.
#include "product.h"

namespace treadle::gpu {
namespace {

__device__ bool compiled_with_groups = kHasGroups;

template <class Block>
__global__ void __launch_bounds__(Block::kThreads, Block::kBlocksAtOnce)
    product(const Step* step, const __grid_constant__ Product op, const __grid_constant__ Plan plan, const Bands experts) {
    if constexpr (kHasGroups || !Block::kGrouped) {
        Band band{0, int(blockIdx.x) * Block::kRows, step->rows[op.phase]};
        if (experts.bands) await_previous(false), band = experts.bands[blockIdx.x];
        if (band.first < band.end) Block(op, plan, experts.bands ? experts.matrices[band.expert] : op.matrix.data, band.first, band.end).run();
    }
}

// Enough splits that one row keeps a large GPU busy. They fix the order of the sums, so only the shape counts.
int split_chunks(const Matrix& matrix) {
    const int wanted = knob("WANT", 400), least = knob("LEAST", 8);
    int splits = 1;
    while (splits < knob("MOST", 8) && 2 * splits * matrix.tiles <= wanted && matrix.chunks >= 2 * splits * least) splits *= 2;
    return divide_up(matrix.chunks, splits * kDeepestStage) * kDeepestStage;
}

// The start of what each block of a product will read, so many bytes in all.
Ahead starts_of(const Matrix& matrix, size_t bytes) {
    if (!matrix.data || !bytes) return {};
    bytes = std::min(bytes, matrix.bytes());
    if (knob("PATTERN", 0) == 0 || bytes == matrix.bytes()) return {matrix.data, unsigned(bytes / 2048), 1, 2048, 0, 2048};
    const unsigned lines = matrix.tiles * (matrix.bits == 16 ? kChunk : 1), each = split_chunks(matrix), splits = divide_up(matrix.chunks, each);
    const unsigned chunk_bytes = matrix.bytes() / lines / matrix.chunks;
    const unsigned chunks = std::min<unsigned>(bytes / lines / splits / chunk_bytes, matrix.chunks - (splits - 1) * each);
    return {matrix.data, chunks ? lines * splits : 0, splits, matrix.chunks * chunk_bytes, each * chunk_bytes, chunks * chunk_bytes};
}

// Blocks that read the same weights are neighbours, so that they meet them in the L2 cache.
template <class Block>
bool start_blocks(const Product& op, const Bands& experts, Launch launch) {
    const int bands = experts.bands ? experts.count : divide_up(launch.rows[op.phase], Block::kRows);
    const Matrix& matrix = op.matrix;
    Plan plan{split_chunks(matrix), false, launch.scratch, {}, {}, knob("FLAGS", 0)};
    const int across = divide_up(matrix.tiles, Block::kTiles), blocks = bands * across;
    const int splits = divide_up(matrix.chunks, plan.split_chunks);
    const bool fits = size_t(blocks) * splits * Block::kSumsFloats <= launch.scratch.floats && blocks <= launch.scratch.counts;
    const dim3 grid(bands, across, (fits || launch.has_clusters) && knob("SPLIT", Block::kRows <= 64 || 2 * blocks <= launch.multiprocessors) ? splits : 1);
    if (launch.has_clusters) launch.cluster = grid.z, plan.clustered = grid.z > 1;
    if (bands == 1 && matrix.data) {
        launch.streamed = matrix.data, launch.streamed_bytes = matrix.bytes();
        plan.after = starts_of(op.next, size_t(knob("TAIL", 0)) << 20);
        if (op.follows_attention) plan.before = starts_of(matrix.bytes() < 12e6 ? op.next : matrix, size_t(knob("AHEAD", 16)) << 20);
    }
    start(product<Block>, grid, Block::kThreads, Block::kSharedBytes, launch, op, plan, experts);
    return true;
}

// In tiles that a multiprocessor takes in turn.
int longest_queue(const Matrix& matrix, int rows, int tiles_each, const Launch& launch) {
    return divide_up(divide_up(rows, kHighestBand) * divide_up(matrix.tiles, tiles_each), launch.multiprocessors) * tiles_each;
}

template <int Bits>
bool launch_product(const Product& op, int rows, const Bands& experts, const Launch& launch) {
    constexpr int D = Bits == 16 ? 2 : 4;
#ifdef VARIANTS
#include "variants.inc"
#endif
    if (rows <= 8) return start_blocks<ProductBlock<Bits, 1, 8, 1, 1, D, Bits == 16 ? 4 : 3, Bits == 16 ? 3 : 5, false>>(op, experts, launch);
    if (!launch.has_groups) {
        if (rows <= 64) return start_blocks<ProductBlock<Bits, 1, 32, 1, 1, 2, 3, 3, false>>(op, experts, launch);
        return start_blocks<ProductBlock<Bits, 2, 128, 1, 2, 1, 3, 1, false>>(op, experts, launch);
    }
    if (rows <= 32) return start_blocks<ProductBlock<Bits, 1, 32, 1, 1, 2, Bits == 16 ? 3 : 4, Bits == 16 ? 3 : 4, true>>(op, experts, launch);
    if (rows <= 64) return start_blocks<ProductBlock<Bits, 1, 64, 1, 1, D / 2, Bits == 16 ? 4 : 3, 3, true>>(op, experts, launch);
    if (Bits == 16 && 9 * longest_queue(op.matrix, rows, 3, launch) < 10 * longest_queue(op.matrix, rows, 2, launch))
        return start_blocks<ProductBlock<16, 3, 128, 3, 1, 1, 5, 1, true>>(op, experts, launch);
    return start_blocks<ProductBlock<Bits, 2, 128, 2, 1, D / 2, Bits == 16 ? 6 : 4, 1, true>>(op, experts, launch);
}

}  // namespace

void launch(const Product& op, const Launch& launch) {
    if (op.update) launch_adapters(op, launch);
    launch_bands(op, {}, launch.rows[op.phase], launch);
}

void launch_bands(const Product& op, const Bands& experts, int height, const Launch& launch) {
    with_bits(op.matrix.bits, [&](auto bits) { launch_product<decltype(bits)::value>(op, height, experts, launch); });
}

bool runs_groups() {
    bool runs = false;
    check(cudaMemcpyFromSymbol(&runs, compiled_with_groups, sizeof runs));
    return runs;
}

}  // namespace treadle::gpu
