// What the kernels take, and how each is launched.
//
// Every kernel computes a row from that row alone, in an order that no batch or tile shape changes. Counts
// and positions are read from the `Step` on the device, so one captured graph serves a whole bucket.
#pragma once

#include <cuda_runtime.h>

#include <cstddef>
#include <cstdint>

namespace treadle::gpu {

using Bf16 = uint16_t;

constexpr int kLanes = 32;
constexpr int kChunk = 64;              // a tile of weights is a chunk of outputs by a chunk of inputs
constexpr int kPanel = 16;              // the outputs of a tile that one warp takes
constexpr float kPackedUnit = 0x1p32f;  // see kernels/weights.h
constexpr int kPageTokens = 64;
constexpr int kSplitPages = 2;  // attention sums this many pages, then merges the sums in order
constexpr int kMaxHeadWidth = 256;
constexpr int kMaxRank = 2048;  // of an adapter, summed over the weights of one product
constexpr int kCandidates = 64;
constexpr int kLowBand = 8, kHighBand = 32, kHighestBand = 128;  // rows that one block of a product can take
constexpr int kLeastSlotRows =
    kLowBand * kLowBand;  // in a step of few rows, each choice may get a slot for each

__host__ __device__ constexpr int divide_up(int a, int b) { return (a + b - 1) / b; }

// Ops before `KeepOutputs` work on all rows, and those after it on the kept ones.
enum Phase { kAll, kKept };

// A task of attention is narrow in decoding, and wide in a prompt.
enum Breadth { kNarrow, kWide };
__host__ __device__ constexpr int queries_of(Breadth breadth) { return breadth == kWide ? 64 : 16; }

// A block's work for each KV head: some queries whose rows lie in one page, over some splits of their
// history.
struct Task {
    int first_row, first_position;
    int first_query, queries;  // counted over the rows from `first_row`, then the heads that share a KV head
    int pages;                 // where the page table is in the step
    int first_split, end_split;
    int parts;         // how many tasks have these queries
    int first_record;  // where tasks that share their queries leave their sums; -1 if there is one task
};

// The head of a step's description. Its arrays follow it, and are named by their offsets in bytes.
struct Step {
    int rows[2];      // in each phase
    int sources[2];   // int: each row's token; each kept row's index among all
    int adapters[2];  // const LowRank*: each row's table, or null
    int positions, slots;
    int tasks[2], task_counts[2];  // of each breadth
    int vocabulary;                // how many logits the candidates come from

    template <class T>
    __device__ const T* at(int offset) const {
        return reinterpret_cast<const T*>(reinterpret_cast<const char*>(this) + offset);
    }
};

// Where a kernel leaves its rows. Any part may be null.
//
// A product's input is prepared by the kernel that makes it, so a norm costs no launch: `operand` is the
// values times the norm's weight, and the product divides its results by the root of the `squares`.
struct Output {
    int stride;  // the width, padded to whole chunks
    float* values;
    Bf16* operand;
    const float* gain;
    float* squares;  // [row][chunk]
};

struct Bytes {
    const uint8_t* data;
    size_t count;
};

// Below 16 bits, each `group` inputs of an output have a bfloat16 scale and shift.
__host__ __device__ constexpr int tile_bytes(int bits, int group) {
    return kChunk * (kChunk * bits / 8 + (bits < 16) * kChunk / group * 4);
}

// At 16 bits, plain rows of bfloat16, which cuBLAS can read too. Below that, [tile][chunk] of packed tiles;
// see kernels/weights.h. The matrices of a layer's experts follow one another, and so do their orders.
struct Matrix {
    const uint8_t* data;
    int bits, group = kChunk;
    int tiles, chunks;  // of outputs and of inputs
    const int* order;   // which of the operand's columns each input is, or -1 for none; null if in order

    __host__ __device__ size_t bytes() const { return size_t(tiles) * chunks * tile_bytes(bits, group); }
};

enum class Dtype { float32, float16, bfloat16 };

// Copies the table's rows that the phase's `sources` name: `Embed`, and `KeepOutputs`.
struct Gather {
    Phase phase;
    const void* table;
    Dtype dtype;
    int width, table_stride;
    Output output;
    float scale;
    int positions;  // if there are any, the table has a row for each, and is read by position
    bool accumulate;
};

struct Activation {
    enum Kind { none, silu, gelu, gelu_tanh, relu, soft_cap, clip };  // none is silu for a gate

    Kind kind;
    float limit;
};

// An entry of an adapter's table. The rank is 0 where it leaves the product alone.
struct LowRank {
    const float* down;  // [rank][inputs]
    const float* up;    // [rank][outputs]
    int64_t rank;
};

struct Product {
    Phase phase;
    Matrix matrix;
    const Bf16* operand;
    int operand_chunks;
    Bf16* arranged;        // a copy of the operand, for when its rows or columns are wanted in another order
    const float* squares;  // null without a norm
    int norm_width;
    float norm_epsilon;
    const float* bias;  // or null
    bool gated;         // outputs alternate: a gate, then the value that it gates
    bool accumulate;
    Output output;
    int adapter_entry;
    float* lowered;  // [row][kMaxRank]
    float* update;   // [row][output]; null where no row of the step has an adapter for this product
    Activation activation;
    Matrix next;  // of the next product, if there is one
    bool follows_attention;
};

struct Norm {
    int width;
    const float* weight;
    const float* bias;  // or null
    float epsilon;
    bool centred;  // LayerNorm
};

struct Normalise {
    Phase phase;
    const float* source;  // with the output's stride
    Norm norm;
    bool accumulate;
    Output output;
};

struct Choice {
    int expert, slot;
    float share;
};

// A block takes as many slots from `first` as it can, if they come before `end`.
struct Band {
    int expert, first, end;
};

struct Bands {
    const Band* bands;
    int count;
    int chosen;          // the fewest that are not empty
    bool take_all_rows;  // each reads the step's rows, and not slots
    bool known_early;    // before the previous kernel began
};

struct Experts {
    Phase phase;
    const float* routes;
    int routes_stride, count, chosen;
    bool renormalises;
    Product up, down;  // whose results are slots
    int most_slots;
    Choice* choices;  // [row][chosen]
    Band* bands;      // room for one a slot
    Output output;
};

// One layer's cache. A block is one KV head of one page: a line for each key, a line for each value (see
// kernels/lines.h), and below 16 bits a float scale for each key and each value.
struct Cache {
    uint8_t* blocks;
    size_t page_bytes;
    int heads, kv_heads, head_width;
    int key_bits, value_bits;

    __host__ __device__ int padded_width() const {
        return head_width <= 64 ? 64 : head_width <= 128 ? 128 : 256;
    }
    __host__ __device__ int key_bytes() const { return kPageTokens * padded_width() * key_bits / 8; }
    __host__ __device__ int code_bytes() const {
        return kPageTokens * padded_width() * (key_bits + value_bits) / 8;
    }
    __host__ __device__ int block_bytes() const { return code_bytes() + (key_bits < 16) * kPageTokens * 8; }
    // One query's sum over one split, then its peak score, its total weight, and padding.
    __host__ __device__ int record_floats() const { return padded_width() + 4; }
    __device__ uint8_t* block(int page, int kv_head) const {
        return blocks + page * page_bytes + size_t(kv_head) * block_bytes();
    }
};

// The cosine and sine of each row's angles, which the layers that rotate alike share.
struct Turns {
    const float* frequencies;
    int count;
    float magnitude;
    float2* turns;  // [row][count]
};

struct Store {
    Cache cache;
    const float* heads;
    int stride;
    const float2* turns;
    int pairs;
    Norm norm;             // with weights for each query and key head in turn, or with none
    const float* centres;  // [KV head][width], which turned keys are stored less; or null
    Bf16* queries;         // [row][head][padded width]
};

struct Scoring {
    float scale;
    int window;  // this and the next are off at 0
    float soft_cap;
    const float* slopes;  // of each query head, or null

    __host__ __device__ bool is_plain() const { return !window && !soft_cap && !slopes; }
};

struct Attend {
    Cache cache;
    const Bf16* queries;
    Output output;
    Scoring scoring;
};

// Best first, with ties to the lower token.
struct Candidates {
    int32_t tokens[kCandidates];
    float logits[kCandidates];
    float log_sum_exp;  // NaN if any logit is not finite
};

struct Select {
    const float* logits;
    int stride;
    Candidates* candidates;
};

// Where blocks that share a sum leave their parts, and count themselves.
struct Scratch {
    float* sums;
    size_t floats;
    int* arrivals;  // zero between launches
    int counts;
};

struct Launch {
    cudaStream_t stream;
    const Step* step;
    int rows[2];       // the bucket: at least the step's rows in each phase
    bool breadths[2];  // whether the step has tasks of each
    Scratch scratch;

    int multiprocessors, most_read_once;
    bool has_clusters, has_groups;  // see ptx_groups.h
    bool overlaps;                  // a kernel may start while the one before it runs; see `await_previous`

    // Of one kernel.
    int cluster;      // blocks along z
    Bytes read_once;  // which should not push other things out of the L2 cache
};

void launch(const Gather&, const Launch&);
void launch(const Product&, const Launch&);
void launch(const Turns&, const Launch&);
void launch(const Store&, const Launch&);
void launch(const Attend&, const Launch&);
void launch(const Select&, const Launch&);
void launch(const Normalise&, const Launch&);
void launch(const Experts&, const Launch&);
// The product of bands of one of the three heights, each with its expert's matrix.
void launch_bands(const Product&, const Bands&, int height, const Launch&);
// Fills the product's `arranged`. With experts, a slot gets the row that chose it, or with `from_slots` its
// own.
void launch_arrange(const Product&, const Experts*, bool from_slots, const Launch&);
// Fills the product's `update`.
void launch_adapters(const Product&, const Launch&);

// For libraries to do an op's arithmetic: its matrix as plain rows; the rest of a product whose sums are
// known; and a sequence's keys and values, each [token][KV head][padded width].
void launch_unpack(const Matrix&, Bf16* rows, const Launch&);
void launch_finish(const Product&, const Bf16* sums, const Launch&);
void launch_read_cache(const Cache&, int pages, int tokens, Bf16* keys, Bf16* values, const Launch&);

// Of the kernels that the current device would run, such as 90. Throws if it can run none.
int compiled_architecture();
bool runs_groups();

}  // namespace treadle::gpu
