// Matrix products on tensor cores: one kernel for a few rows, and one for many.
//
// Both give the same bits. A matrix's chunks fall into eight fixed splits; each split is summed from zero,
// chunk after chunk, and the splits are added in order.
#include "output.h"
#include "weights.h"

namespace treadle::gpu {
namespace {

constexpr int kSplits = 8;
constexpr int kBand = 8;  // rows that one matrix instruction takes
constexpr int kMostFewRows = 64;

DEVICE void add(float4& total, float4 x) {
    total = {total.x + x.x, total.y + x.y, total.z + x.z, total.w + x.w};
}

template <int N>
DEVICE void share_units(const Product& op, int first_row, int rows, float* shared) {
    float units[N];
    norm_units(op, first_row, rows, units);
    UNROLL for (int n = 0; n < N; ++n)
        if (lane() == 0) shared[n] = units[n];
}

// Memory sets the pace. Each warp takes one split, and keeps several tiles on their way to its registers.
template <int Bits, int Panels, int Bands>
struct FewRows {
    static constexpr int kThreads = kSplits * kLanes, kRows = Bands * kBand, kSums = Panels * Bands;
    static constexpr int kPanels = Panels, kBlocksAtOnce = 2;
    // As many chunks as the registers hold.
    static constexpr int kWeightsAhead =
        Bands == 1 ? (Bits == 4 ? 8 : 4) : (Panels == 1 && Bits < 16 ? 4 : 2);
    static constexpr int kInputsAhead = Bands == 1 ? 4 : 1;
    static constexpr int kSharedBytes = kSplits * kSums * kLanes * sizeof(float4) + kRows * sizeof(float);
    static_assert(kSums <= kSplits, "a warp finishes each sum");

    DEVICE static void run(const Step* step, const Product& op) {
        run(op, blockIdx.x * kRows, step->rows[op.phase]);
    }

    DEVICE static void run(const Product& op, int first_row, int rows) {
        const Matrix& matrix = op.matrix;
        const int first_panel = blockIdx.y * Panels;
        const int each = divide_up(matrix.chunks, kSplits);
        const int first = warp() * each, end = min(first + each, matrix.chunks);

        Weights<Bits> weights[kWeightsAhead][Panels];
        const auto fetch = [&](int slot, int chunk) {
            if (chunk >= end) return;
            UNROLL for (int p = 0; p < Panels; ++p)
                weights[slot][p] = Weights<Bits>::fetch(matrix, first_panel + p, chunk);
        };
        UNROLL for (int slot = 0; slot < kWeightsAhead; ++slot)
            fetch(slot, first + slot);
        await_previous();
        if (first_row >= rows) return;

        float4* splits = reinterpret_cast<float4*>(shared_memory());
        float* units = reinterpret_cast<float*>(splits + kSplits * kSums * kLanes);
        // While the weights are on their way. The last warps have the fewest chunks.
        if (const int row = (kSplits - 1 - warp()) * Bands; first_row + row < rows)
            share_units<Bands>(op, first_row + row, rows, units + row);

        float4 sums[Panels][Bands] = {};
        for (int base = first; base < end; base += kWeightsAhead) {
            Octet inputs[kInputsAhead][Bands][2];
            UNROLL for (int slot = 0; slot < kWeightsAhead; ++slot) {
                const int chunk = base + slot;
                if (chunk >= end) break;
                if (slot % kInputsAhead == 0) {
                    UNROLL for (int i = 0; i < kInputsAhead; ++i)
                        load_inputs(inputs[i], op, first_row, chunk + i < end ? rows : 0, chunk + i);
                }
                UNROLL for (int half = 0; half < 2; ++half) {
                    UNROLL for (int p = 0; p < Panels; ++p) {
                        const Octet upper = weights[slot][p].octet(0, half);
                        const Octet lower = weights[slot][p].octet(1, half);
                        UNROLL for (int band = 0; band < Bands; ++band)
                            multiply(sums[p][band], upper, lower, inputs[slot % kInputsAhead][band][half]);
                    }
                }
                fetch(slot, chunk + kWeightsAhead);
            }
        }

        UNROLL for (int i = 0; i < kSums; ++i)
            splits[(warp() * kSums + i) * kLanes + lane()] = sums[i / Bands][i % Bands];
        __syncthreads();
        if (warp() >= kSums) return;
        float4 total{};
        UNROLL for (int split = 0; split < kSplits; ++split)
            add(total, splits[(split * kSums + warp()) * kLanes + lane()]);
        const int row = warp() % Bands * kBand + 2 * member();
        float2 pairs[] = {{total.x, total.z}, {total.y, total.w}};
        finish(op, first_row + row, rows, first_panel + warp() / Bands, pairs, units + row);
    }

    DEVICE static void load_inputs(Octet (&inputs)[Bands][2], const Product& op, int first_row, int rows,
                                   int chunk) {
        UNROLL for (int i = 0; i < 2 * Bands; ++i) {
            const int row = first_row + i / 2 * kBand + quad(), octet = i % 2 * 4 + member();
            inputs[i / 2][i % 2] =
                row < rows ? *octet_in_rows(op.operand, op.matrix.chunks, row, chunk, octet) : Octet{};
        }
    }
};

// Arithmetic sets the pace. Chunks pass through shared memory, and a warp takes two panels of half the rows.
template <int Bits, int Side>
struct ManyRows {
    static constexpr int kRows = Side, kPanels = Side / kPanel, kBands = Side / 2 / kBand;
    static constexpr int kThreads = kPanels * kLanes, kBlocksAtOnce = Side == 128 ? 1 : 3;
    static constexpr int kStages = 3, kLineBytes = kChunk * sizeof(Bf16);
    static constexpr int kStageBytes = kRows * kLineBytes + kPanels * kWeightBytes<Bits>;
    static constexpr int kSharedBytes = kStages * kStageBytes + kRows * sizeof(float);

    // Odd lines swap their halves, so that neighbouring quads read different banks.
    DEVICE static int place(int line, int octet) { return line * kLineBytes + (octet ^ line % 2 * 4) * 16; }

    // A thread's pieces of each chunk in turn. Past the last row or panel it repeats that one, whose results
    // are then dropped.
    struct Feed {
        static constexpr int kLinesAtOnce = kThreads / 8, kInputs = kRows / kLinesAtOnce;
        static constexpr int kPieces = kWeightBytes<Bits> / 16;
        const uint4* inputs[kInputs];
        const uint4* weights;

        DEVICE Feed(const Product& op, int first_row, int rows, int first_panel) {
            const Matrix& matrix = op.matrix;
            UNROLL for (int i = 0; i < kInputs; ++i) {
                const int row = min(first_row + i * kLinesAtOnce + int(threadIdx.x) / 8, rows - 1);
                inputs[i] = octet_in_rows(op.operand, matrix.chunks, row, 0, lane() % 8);
            }
            const int panel = min(first_panel + warp(), matrix.panels - 1);
            if (Bits < 16) weights = &as<uint4>(packed_tile<Bits>(matrix, panel, 0)) + lane();
            else
                weights =
                    octet_in_rows(matrix.data, matrix.chunks, panel * kPanel + lane() / 8 * 2, 0, lane() % 8);
        }

        DEVICE void fetch_next(uint8_t* stage, int chunks) {
            uint8_t* lines = stage + place(threadIdx.x / 8, lane() % 8);
            UNROLL for (int i = 0; i < kInputs; ++i) {
                copy_async(lines + i * kLinesAtOnce * kLineBytes, inputs[i]);
                inputs[i] += 8;
            }
            uint8_t* tile = stage + kRows * kLineBytes + warp() * kWeightBytes<Bits>;
            UNROLL for (int i = 0; i < divide_up(kPieces, kLanes); ++i) {
                // Four lines of plain rows at a time: outputs 0, 2, 4 and 6, those from 8, then the odd ones.
                if (Bits == 16)
                    copy_async(tile + place(lane() / 8, lane() % 8) + i * 4 * kLineBytes,
                               weights + (i % 2 * 8 + i / 2) * chunks * 8);
                else if (i * kLanes + lane() < kPieces)
                    copy_async(tile + (i * kLanes + lane()) * 16, weights + i * kLanes);
            }
            weights += Bits == 16 ? 8 : kPieces;
        }
    };

    DEVICE static Weights<Bits> read(const uint8_t* tile) {
        Weights<Bits> weights{};
        if constexpr (Bits == 16) {
            UNROLL for (int i = 0; i < 4; ++i)
                weights.codes.pieces[i] = as<Octet>(tile + place(i / 2 * 8 + quad(), i % 2 * 4 + member()));
        } else {
            weights = {Tile<Bits>::load(tile), Weights<Bits>::factors_of(tile)};
        }
        return weights;
    }

    DEVICE static void run(const Step* step, const Product& op) {
        const int chunks = op.matrix.chunks, each = divide_up(chunks, kSplits);
        const int rows = step->rows[op.phase];
        const int first_row = blockIdx.x * kRows, first_panel = blockIdx.y * kPanels;
        await_previous();
        if (first_row >= rows) return;

        uint8_t* stages = shared_memory();
        Feed feed(op, first_row, rows, first_panel);
        const auto advance = [&](int chunk) {
            if (chunk < chunks) feed.fetch_next(stages + unsigned(chunk) % kStages * kStageBytes, chunks);
            commit_copies();
        };
        UNROLL for (int chunk = 0; chunk < kStages - 1; ++chunk)
            advance(chunk);
        float* units = reinterpret_cast<float*>(stages + kStages * kStageBytes);
        share_units<kRows / kPanels>(op, first_row + warp() * (kRows / kPanels), rows,
                                     units + warp() * (kRows / kPanels));

        const int own_row = warp() % 2 * (kRows / 2), own_panel = warp() / 2 * 2;
        float4 totals[2][kBands] = {};
        for (int first = 0; first < chunks; first += each) {
            float4 sums[2][kBands] = {};
            _Pragma("unroll 1") for (int chunk = first; chunk < min(first + each, chunks); ++chunk) {
                await_copies<kStages - 2>();
                __syncthreads();
                const uint8_t* stage = stages + unsigned(chunk) % kStages * kStageBytes;
                const uint8_t* tiles = stage + kRows * kLineBytes + own_panel * kWeightBytes<Bits>;
                const Weights<Bits> weights[] = {read(tiles), read(tiles + kWeightBytes<Bits>)};
                UNROLL for (int half = 0; half < 2; ++half) {
                    const Octet upper[] = {weights[0].octet(0, half), weights[1].octet(0, half)};
                    const Octet lower[] = {weights[0].octet(1, half), weights[1].octet(1, half)};
                    UNROLL for (int band = 0; band < kBands; ++band) {
                        const Octet inputs =
                            as<Octet>(stage + place(own_row + band * kBand + quad(), half * 4 + member()));
                        UNROLL for (int p = 0; p < 2; ++p)
                            multiply(sums[p][band], upper[p], lower[p], inputs);
                    }
                    // Here the tensor cores have work to go on with.
                    if (half == 0) advance(chunk + kStages - 1);
                }
            }
            UNROLL for (int i = 0; i < 2 * kBands; ++i)
                add(totals[i % 2][i / 2], sums[i % 2][i / 2]);
        }

        const int row = own_row + 2 * member();
        UNROLL for (int p = 0; p < 2; ++p) {
            float2 pairs[2 * kBands];
            UNROLL for (int band = 0; band < kBands; ++band) {
                const float4 total = totals[p][band];
                pairs[2 * band] = {total.x, total.z}, pairs[2 * band + 1] = {total.y, total.w};
            }
            const int panel = first_panel + own_panel + p;
            if (panel < op.matrix.panels) finish(op, first_row + row, rows, panel, pairs, units + row);
        }
    }
};

template <class Kernel>
__global__ void __launch_bounds__(Kernel::kThreads, Kernel::kBlocksAtOnce)
    product(const Step* step, const Product op) {
    Kernel::run(step, op);
}

template <class Kernel>
__global__ void __launch_bounds__(Kernel::kThreads, Kernel::kBlocksAtOnce)
    product_of_bands(const Step*, const Product op, const Bands all) {
    await_previous();
    const Band band = all.bands[blockIdx.x];
    if (band.first == band.end) return;
    Product own = op;
    own.matrix.data = all.matrices[band.expert];
    Kernel::run(own, band.first, band.end);
}

template <class Kernel>
void start_bands(const Product& op, const Bands& bands, int count, const Launch& launch) {
    const dim3 grid(count, op.matrix.panels / Kernel::kPanels);
    start(product_of_bands<Kernel>, grid, Kernel::kThreads, Kernel::kSharedBytes, launch, op, bands);
}

// Blocks that read the same weights are neighbours, so that they meet them in the L2 cache.
template <class Kernel>
dim3 grid_of(const Product& op, const Launch& launch) {
    return dim3(divide_up(launch.rows[op.phase], Kernel::kRows),
                divide_up(op.matrix.panels, Kernel::kPanels));
}

template <class Kernel>
void start_product(const Product& op, const Launch& launch) {
    start(product<Kernel>, grid_of<Kernel>(op, launch), Kernel::kThreads, Kernel::kSharedBytes, launch, op);
}

// Larger blocks read less, but there must be enough of them to fill the GPU.
template <class Large, class Small>
void start_larger(const Product& op, const Launch& launch) {
    const dim3 grid = grid_of<Large>(op, launch);
    if (int(grid.x * grid.y) * 8 >= launch.multiprocessors * 7) start_product<Large>(op, launch);
    else start_product<Small>(op, launch);
}

template <int Bits>
void launch_product(const Product& op, const Launch& launch) {
    const int rows = launch.rows[op.phase];
    constexpr int kWide = Bits == 16 ? 1 : 2;  // two panels of 16 bits would not fit in the registers
    if (rows <= kBand) start_product<FewRows<Bits, 1, 1>>(op, launch);
    else if (rows <= kMostFewRows) start_larger<FewRows<Bits, kWide, 4>, FewRows<Bits, 1, 4>>(op, launch);
    else start_larger<ManyRows<Bits, 128>, ManyRows<Bits, 64>>(op, launch);
}

template <int Bits>
void prepare() {
    allow_shared_memory(product<ManyRows<Bits, 128>>, ManyRows<Bits, 128>::kSharedBytes);
    allow_shared_memory(product<ManyRows<Bits, 64>>, ManyRows<Bits, 64>::kSharedBytes);
}

}  // namespace

void launch(const Product& op, const Launch& launch) {
    if (op.update) launch_adapters(op, launch);
    with_bits(op.matrix.bits, [&](auto bits) { launch_product<decltype(bits)::value>(op, launch); });
}

void launch_bands(const Product& op, const Bands& bands, int height, int count, const Launch& launch) {
    with_bits(op.matrix.bits, [&](auto bits) {
        constexpr int kBits = decltype(bits)::value;
        if (height == kLowBand) start_bands<FewRows<kBits, 1, kLowBand / kBand>>(op, bands, count, launch);
        else start_bands<FewRows<kBits, 1, kHighBand / kBand>>(op, bands, count, launch);
    });
}

void prepare_products() { prepare<16>(), prepare<8>(), prepare<4>(); }

}  // namespace treadle::gpu
