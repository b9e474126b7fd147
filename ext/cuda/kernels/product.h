// One block of a matrix product on tensor cores. Tiles of weights and chunks of rows pass through a ring of
// stages in shared memory.
//
// A matrix's shape cuts its inputs into splits. Each is summed from zero, in order, and the splits are added
// in order. So the bits are the same whether one block takes them all, or each has a block and the last to
// finish adds them.
#pragma once

#include "feeds.h"
#include "output.h"
#include "weights.h"

namespace treadle::gpu {

constexpr int kGroupThreads = kTilePanels * kLanes;
constexpr int kDeepestStage = 4;  // splits are multiples of so many chunks

struct Plan {
    size_t expert_bytes;
    int split_chunks;
    bool clustered;       // the blocks of a tile's splits are a cluster
    Scratch scratch;      // where they meet otherwise
    Bytes before, after;  // what to fetch while memory would be idle, at this kernel's start and at its end
    bool releases_early;  // the next kernel may start at once, and not only near the end
};

// The block's groups of four warps are so many across its tiles, and so many down its rows. A stage is
// `Depth` chunks. With `Grouped` the arithmetic is Hopper's.
template <class Form, int Tiles, int Rows, int Across, int Down, int Depth, int Stages, int AtOnce,
          bool Grouped>
class ProductBlock {
    static constexpr int kBits = Form::kBits;
    static constexpr int kOwnTiles = Tiles / Across, kBands = Rows / Down / kBand;
    static constexpr int kTileBytes = Form::kTileBytes, kInputBytes = Depth * Rows * kLineBytes;
    static constexpr int kAlignment = Grouped ? 1024 : 128;
    static constexpr int kStageBytes =
        divide_up(kInputBytes + Depth * Tiles * kTileBytes, kAlignment) * kAlignment;
    // Large products go on with one stage while they wait for the next.
    static constexpr int kLag = Grouped && kBits == 16 && Stages > 4 && Rows >= 64,
                         kAhead = Stages - 1 - kLag;
    static constexpr int kSumsStride = Tiles * kChunk + 4;  // the padding spreads rows over the banks
    static constexpr int kRingBytes = std::max<int>(Stages * kStageBytes, Rows * kSumsStride * sizeof(float));
    static_assert(kDeepestStage % Depth == 0);

public:
    static constexpr int kTiles = Tiles, kRows = Rows, kThreads = Across * Down * kGroupThreads;
    static constexpr int kBlocksAtOnce = AtOnce, kSumsFloats = Rows * kSumsStride;
    static constexpr int kSharedBytes = kRingBytes + (Rows + 1) * sizeof(float);
    static constexpr bool kGrouped = Grouped;

    // The operand's rows from `first_input` give the results' from `first_row`.
    DEVICE ProductBlock(const Product& op, const Plan& plan, const uint8_t* weights, int first_input,
                        int first_row, int end_row)
        : op_(op),
          plan_(plan),
          first_row_(first_row),
          rows_(min(end_row - first_row, Rows)),
          first_tile_(blockIdx.y * Tiles),
          first_(blockIdx.z * plan.split_chunks),
          end_(gridDim.z > 1 ? min(first_ + plan.split_chunks, op.matrix.chunks) : op.matrix.chunks),
          inputs_(op.operand, op.matrix.chunks, first_input, first_input + rows_, first_),
          weights_(weights, op.matrix.chunks, first_tile_ * kChunk, op.matrix.tiles * kChunk, first_) {}

    DEVICE void run() {
        UNROLL for (int slot = 0; slot < kAhead; ++slot)
            if (first_ + slot * Depth < end_) copy_weights(slot, first_ + slot * Depth);
        prefetch_share(plan_.before);
        await_previous(plan_.releases_early);
        UNROLL for (int slot = 0; slot < kAhead; ++slot) {
            if (first_ + slot * Depth < end_) copy_inputs(slot, first_ + slot * Depth);
            commit_copies();
        }
        // With few rows, waiting for these loads at the end would be felt.
        const Ending<kRowsTogether> early = ending(0, kRowsTogether == 1 ? rows_ : 0);
        share_units();

        Sums totals = {};
        _Pragma("unroll 1") for (int first = first_; first < end_; first += plan_.split_chunks) {
            Sums sums = {};
            add_chunks(sums, first, min(first + plan_.split_chunks, end_));
            UNROLL for (int i = 0; i < kOwnTiles * kBands; ++i)
                totals[i / kBands][i % kBands] =
                    totals[i / kBands][i % kBands] + sums[i / kBands][i % kBands];
        }
        await_copies<0>();

        float* sums = reinterpret_cast<float*>(shared_memory());
        if (gridDim.z == 1 || plan_.clustered) {
            __syncthreads();
            write(totals, sums);
            if (plan_.clustered) meet_cluster<true>();
            else __syncthreads();
        } else {
            const size_t block = blockIdx.y * gridDim.x + blockIdx.x;
            sums = plan_.scratch.sums + block * gridDim.z * kSumsFloats;
            write(totals, sums + blockIdx.z * kSumsFloats);
            if (!arrives_last(plan_.scratch.arrivals + block, gridDim.z, units() + Rows)) return;
        }
        if constexpr (kRowsTogether == 1) {
            finish(early, sums);
        } else {
            _Pragma("unroll 1") for (int first = 0; first < rows_; first += kRowsTogether * row_step())
                finish(ending(first, rows_), sums);
        }
        if (plan_.clustered) meet_cluster<false>();  // the others may still be reading this block's sums
    }

private:
    using Sums = float4[kOwnTiles][kBands];
    // How the threads share the rows when they finish them.
    static constexpr int kRowLanes = Tiles * kChunkLanes, kRowStep = kThreads / kRowLanes;
    static constexpr int kRowsTogether = Rows == kRowStep ? 1 : Rows <= 32 ? 2 : 4;

    DEVICE static uint8_t* stage(int slot) { return shared_memory() + slot * kStageBytes; }
    DEVICE static float* units() { return reinterpret_cast<float*>(shared_memory() + kRingBytes); }
    DEVICE static int own_tile() { return Across == 1 ? 0 : warp() / kTilePanels / Down * kOwnTiles; }
    DEVICE static int own_row() { return warp() / kTilePanels % Down * kBands * kBand; }
    DEVICE static int tile_at(int tile, int depth) {
        return kInputBytes + (kBits == 16 ? depth * Tiles + tile : tile * Depth + depth) * kTileBytes;
    }

    DEVICE void copy_inputs(int slot, int chunk) { inputs_.copy(stage(slot), end_ - chunk); }
    DEVICE void copy_weights(int slot, int chunk) { weights_.copy(stage(slot) + kInputBytes, end_ - chunk); }

    // A warp asks for its lanes' runs one after another, so they are dealt to the blocks and warps first.
    DEVICE static void prefetch_share(Bytes bytes) {
        constexpr unsigned kRun = 4096;
        const unsigned blocks = gridDim.y * gridDim.z, block = blockIdx.z * gridDim.y + blockIdx.y;
        const unsigned own = (lane() * (kThreads / kLanes) + warp()) * blocks + block;
        _Pragma("unroll 1") for (unsigned run = own; run < bytes.count / kRun; run += kThreads * blocks)
            prefetch(bytes.data + run * kRun, kRun);
    }

    DEVICE void share_units() const {
        constexpr int kAtOnce = kThreads / kNormLanes, kPasses = divide_up(Rows, kAtOnce);
        const int row = threadIdx.x / kNormLanes;
        float own[kPasses];
        norm_units(op_, first_row_ + row, kAtOnce, first_row_ + rows_, own);
        UNROLL for (int pass = 0; pass < kPasses; ++pass)
            if (lane() % kNormLanes == 0 && row + pass * kAtOnce < Rows)
                units()[row + pass * kAtOnce] = own[pass];
    }

    DEVICE void add_chunks(Sums& sums, int first, int end) {
        if constexpr (Grouped) pin(sums);
        _Pragma("unroll 1") for (int chunk = first; chunk < end; chunk += Depth) {
            await_copies<kAhead - 1>();
            if constexpr (Grouped) publish_copies();
            __syncthreads();
            if constexpr (Grouped) multiply_in_groups(sums, stage(slot_));
            if (const int next = chunk + kAhead * Depth; next < end_) {
                const int free = slot_ + kAhead - (slot_ + kAhead >= Stages ? Stages : 0);
                copy_weights(free, next), copy_inputs(free, next);
            } else if (!released_) {
                // The next kernel's weights follow the last of this one's.
                release_next(), prefetch_share(plan_.after), released_ = true;
            }
            commit_copies();
            if constexpr (Grouped) await_group_products<kLag>();
            else multiply_in_warps(sums, stage(slot_));
            slot_ = slot_ + 1 == Stages ? 0 : slot_ + 1;
        }
        if constexpr (Grouped) await_group_products<0>(), pin(sums);
    }

    DEVICE static void multiply_in_warps(Sums& sums, const uint8_t* stage) {
        UNROLL for (int depth = 0; depth < Depth; ++depth) {
            Form weights[kOwnTiles];
            UNROLL for (int tile = 0; tile < kOwnTiles; ++tile)
                weights[tile].read(stage + tile_at(own_tile() + tile, depth));
            UNROLL for (int i = 0; i < 2 * kBands; ++i) {
                const int half = i / kBands, band = i % kBands;
                const uint4 x = load_matrices(stage + (depth * Rows + own_row() + band * kBand) * kLineBytes +
                                              place(Rows, 8, lane() % 8, 4 * half + lane() / 8));
                UNROLL for (int tile = 0; tile < kOwnTiles; ++tile) {
                    mma(sums[tile][band], weights[tile].steps[2 * half], {x.x, x.y});
                    mma(sums[tile][band], weights[tile].steps[2 * half + 1], {x.z, x.w});
                }
            }
        }
    }

    DEVICE static void multiply_in_groups(Sums& sums, const uint8_t* stage) {
        if (kBits == 16) begin_group_products();
        UNROLL for (int i = 0; i < Depth * kOwnTiles; ++i) {
            const int depth = i / kOwnTiles, tile = i % kOwnTiles;
            const uint8_t* inputs = stage + (depth * Rows + own_row()) * kLineBytes;
            const uint8_t* codes = stage + tile_at(own_tile() + tile, depth);
            Form weights;
            if (kBits < 16) weights.read(codes), pin(weights.steps), begin_group_products();
            UNROLL for (int step = 0; step < kSteps; ++step) {
                const int at = 2 * step * kPiece;
                if constexpr (kBits == 16)
                    group_mma<kBands>(sums[tile], InShared(codes) + at, InShared(inputs) + at);
                else group_mma<kBands>(sums[tile], weights.steps[step], InShared(inputs) + at);
            }
        }
        commit_group_products();
    }

    // As [row][output].
    DEVICE void write(const Sums& sums, float* target) const {
        const int row = own_row() + 2 * member();
        target += row * kSumsStride + own_tile() * kChunk + warp() % kTilePanels * kPanel + quad();
        UNROLL for (int i = 0; i < kOwnTiles * kBands; ++i) {
            const int tile = i / kBands, band = i % kBands;
            float* at = target + band * kBand * kSumsStride + tile * kChunk;
            const float4 x = kBits == 16 ? sums[tile][band] : scaled_onto(sums[tile][band], kPackedUnit, {});
            if (row + band * kBand < rows_)
                at[0] = x.x, at[8] = x.z, at[kSumsStride] = x.y, at[kSumsStride + 8] = x.w;
        }
    }

    // The blocks of a cluster take the rows in turn.
    DEVICE int finishers() const { return plan_.clustered ? gridDim.z : 1; }
    DEVICE int row_step() const { return kRowStep * finishers(); }
    DEVICE static int own_column() { return threadIdx.x % kRowLanes * kLaneColumns; }

    DEVICE Ending<kRowsTogether> ending(int first, int rows) const {
        const int row = first + threadIdx.x / kRowLanes * finishers() + (plan_.clustered ? blockIdx.z : 0);
        return {op_, first_row_ + row, row_step(), first_row_ + rows, first_tile_ * kChunk + own_column()};
    }

    DEVICE void finish(const Ending<kRowsTogether>& ending, const float* sums) const {
        constexpr int N = kRowsTogether, kTogether = N == 1 ? 8 : 4;
        const auto row = [&](int n) { return ending.row(n) - first_row_; };
        const auto at = [&](int n) { return row(n) * kSumsStride + own_column(); };
        float4 x[N] = {};
        if (gridDim.z == 1) {
            UNROLL for (int n = 0; n < N; ++n)
                if (ending.real(n)) x[n] = as<float4>(shared_memory() + at(n) * sizeof(float));
        } else {
            _Pragma("unroll 1") for (int first = 0; first < int(gridDim.z); first += kTogether) {
                float4 parts[kTogether * N];
                UNROLL for (int i = 0; i < kTogether * N; ++i) {
                    const int split = first + i / N;
                    const float* part = plan_.clustered ? in_block(sums, split) : sums + split * kSumsFloats;
                    parts[i] = ending.real(i % N) && split < int(gridDim.z) ? as<float4>(part + at(i % N))
                                                                            : float4{};
                }
                UNROLL for (int i = 0; i < kTogether * N; ++i)
                    x[i % N] = x[i % N] + parts[i];
            }
        }
        ending.finish(x, [&](int n) { return ending.real(n) ? units()[row(n)] : 0; });
    }

    const Product& op_;
    const Plan& plan_;
    const int first_row_, rows_, first_tile_, first_, end_;
    PlainFeed<Rows, Depth, kThreads> inputs_;
    std::conditional_t<kBits == 16, PlainFeed<Tiles * kChunk, Depth, kThreads>,
                       PackedFeed<Tiles, kTileBytes, Depth, kThreads>>
        weights_;
    int slot_ = 0;
    bool released_ = false;
};

}  // namespace treadle::gpu
