// What the kernels take, and the table that each instruction set fills in.
//
// Every kernel computes a row from that row alone, in a fixed order, which is what makes a job replay
// exactly whatever shares its batch. A function here must always be inlined: of copies compiled for
// different instruction sets, the linker would pick any.
#pragma once

#include <cstddef>
#include <cstdint>

namespace treadle {

constexpr int kPanelColumns = 32;
constexpr int kHalfPanel = kPanelColumns / 2;
constexpr int kBlockInputs = 64;  // rotations cover whole blocks, as do all groups but those of 16 and 32
constexpr int kBundlePanels = 4;
constexpr int kPlanes = 3;
constexpr int kLineBytes = 64;
constexpr int kPageTokens = 64;
constexpr int kMaxHeadWidth = 256;
constexpr int kChunkLogits = 128;
constexpr int kRanksAtOnce = 4;

// Of floats.
inline __attribute__((always_inline)) size_t padded_to_lines(size_t count) { return (count + 15) / 16 * 16; }

// weight = scale * (code - middle - offset), with a scale and an optional offset for each group of inputs.
// Codes of 4 and 8 bits are unsigned around a middle of 8 and 128; those of 16 are signed, and a group of
// them must have a Euclidean length under sqrt(2 ** 31).
//
// A panel holds 32 outputs, group after group: codes, 32 scales, 32 offsets. Codes come in steps of one
// 32-bit word an output, so that each lane owns an output and nothing is summed across lanes. At 4 bits
// outputs c and c + 16 share a word, in the low and high nibbles. Scales and offsets are float32 beside
// codes of 12 and 16 bits, and float16 otherwise.
//
// 12-bit codes are signed shorts too, with four times the Euclidean length. Of a block's quarters a, b, c and
// d, the last is not stored: it is a << 12 ^ b << 8 ^ c << 4, and the others' low nibbles are chosen for its
// sake. The matrix is a plane for each stored quarter, [half panel][word][16 outputs], and then the scales,
// [half panel][group][16 outputs]. So a panel is read in several streams, and its bytes are not together.
struct Matrix {
    const uint8_t* panels;
    size_t panel_bytes;
    int panel_count;
    int inputs;  // padded to whole groups
    int bits;
    int group;
    bool has_offsets;
    bool rotated;  // each block of inputs went through a Hadamard transform

    // Whether its codes are int16, as are those of the rows that meet it. Otherwise both are bytes.
    __attribute__((always_inline)) bool in_shorts() const { return bits > 8; }
};

struct GroupScale {
    float scale;
    float sum;      // of the codes
    int32_t start;  // cancels the middle of the weights' codes
};

// Rows quantised to meet one matrix: 16-bit codes for weights of 12 or 16 bits, otherwise 8-bit. Rows are
// interleaved a cache line at a time, so that a tile reaches all of its rows from one pointer.
struct Activations {
    uint8_t* codes;      // [line][row][kLineBytes]
    GroupScale* scales;  // [group][row]
    size_t rows;         // that there is room for
};

// Memory that will be needed soon.
struct Upcoming {
    const uint8_t* start;
    size_t bytes;
};

struct Prologue {
    int width;
    const float* norm_weight;  // or null; in the order of the stored inputs
    float norm_epsilon;
    const int32_t* permutation;      // or null; stored input i is input permutation[i]
    int repeats = 0;                 // how many entries it has beyond `width`
    const float* balance = nullptr;  // what each input is multiplied by, where there is no norm

    __attribute__((always_inline)) bool operator==(const Prologue&) const = default;
};

struct Epilogue {
    const float* bias;  // or null; in panel order
    bool gated;         // a panel is 16 gates, then the 16 values that they gate
    bool accumulate;
};

struct Activation {
    enum Kind { none, silu, gelu, gelu_tanh, relu, soft_cap, clip };  // none is silu for a gate

    Kind kind = none;
    float limit = 0;
};

struct Norm {
    int width;
    const float* weight;
    const float* bias;  // or null
    float epsilon;
    bool centred;  // LayerNorm
};

struct Scoring {
    float scale;
    int window = 0;  // this and the next are off at 0
    float soft_cap = 0;
    const float* slopes = nullptr;  // of each query head
};

struct Rows {
    float* data;
    size_t stride;
};

// Evenly spaced panels that are multiplied together. A core reads memory much faster in several streams than
// in one, which pays while rows are so few that memory is the limit. Beyond that, and always with 12-bit
// codes, its panels are multiplied one after another, and there may be any number.
struct Bundle {
    int first, spacing, count;

    __attribute__((always_inline)) int operator[](int index) const { return first + index * spacing; }
};

constexpr __attribute__((always_inline)) int most_rows_for_bundles(int bits) {
    return bits == 16   ? 16
           : bits == 12 ? 0
           : bits == 8  ? 3
                        : 1;  // a panel of 12 bits is three streams already
}

// One of the experts that a row goes to.
struct ChosenExpert {
    int expert, busy, slot;  // `busy` is the expert's place among those that have any rows
    float share;
};

// Where each panel of a bundle goes.
struct Outputs {
    Rows first;
    size_t pitch;

    __attribute__((always_inline)) Rows operator[](int index) const {
        return {first.data + index * pitch, first.stride};
    }
};

// One layer's cache. A block holds one KV head of one page: keys, values, then three floats a token.
struct CacheLayer {
    uint8_t* blocks;
    size_t page_bytes;
    size_t block_bytes;
    int heads, kv_heads;
    int head_width;
    int padded_width;  // to whole panels
    int key_bits, value_bits;

    __attribute__((always_inline)) uint8_t* block(int page, int kv_head) const {
        return blocks + page * page_bytes + kv_head * block_bytes;
    }
};

struct Position {
    const int32_t* pages;
    int32_t index;
};

// The running state of one query head as it folds pages.
struct alignas(64) Query {
    float total[16];
    float peak;
    float scale;
    Position position;
    int32_t first_seen;  // the earliest position within the window
    float slope;
    alignas(64) int16_t codes[kMaxHeadWidth];
    float sum[kMaxHeadWidth];
    char padding[kLineBytes];  // to an odd number of lines, which spreads queries over the cache sets
};

// Logits, with the largest of each kChunkLogits. A chunk whose peak is minus infinity is out, whatever it
// holds.
struct Chunks {
    float* logits;
    float* peaks;
    int count;
};

// The logits further than `inner` from the centre, but no further than `outer`, which is finite.
struct Ring {
    float centre, inner, outer;
};

struct Tally {
    float mass;
    float moment;  // the sum of mass * (logit - peak)
    int count;
};

struct Kernels {
    const char* name;

    // Whole blocks, in place. It is its own inverse.
    void (*rotate)(float* values, int count);
    // `values` is one output's weights, and is overwritten.
    void (*quantise_weights)(float* values, const Matrix& format, void* codes, float* scales, float* offsets);

    // Inputs from `first` up to `end`, which are whole groups. `scratch` has room for `matrix.inputs` floats
    // and a block more.
    void (*quantise_row)(const float* source, const Prologue&, const Matrix&, const Activations&, int row,
                         int first, int end, float* scratch);
    // What the 8-bit codes of `quantise_row` leave out, as another row of them.
    void (*quantise_remainder)(const float* source, const Prologue&, const Matrix&, const Activations&,
                               int row, float* scratch);
    // `Upcoming` is the first panel of the next call. With several panels, the first row is 0.
    void (*multiply_panels)(const Matrix&, Bundle, const Activations&, int first_row, int end_row,
                            const Epilogue&, Outputs, Upcoming);

    // The listed rows times some ranks of a LowRank's `down`.
    void (*reduce_rows)(const float* down, int first_rank, int end_rank, const Prologue&, const int* rows,
                        int count, Rows source, Rows reduced);
    // Adds the listed rows times `up` to half a panel of `sums`, which is [row][kPanelColumns].
    void (*expand_rows)(const float* up, int ranks, const int* rows, int count, Rows reduced, float* sums);
    // The epilogue alone, which here may have any activation. The target begins at the panel.
    void (*finish_panel)(const float* sums, int panel, int first_row, int end_row, const Epilogue&,
                         Activation, Rows target);
    // The target may be the source.
    void (*normalise)(const float* source, const Norm&, bool accumulate, float* target);
    // Adds a row's results from its experts, in order. Rows have room for whole panels.
    void (*add_choices)(Rows results, const ChosenExpert*, int count, int width, float* target);

    // `turn` is the row's cosines, then its sines, for so many pairs. `centre` is null, or is taken from the
    // turned key.
    void (*rotate_and_store)(const CacheLayer&, int kv_head, float* row, const float* turn, int pairs,
                             const float* centre, Position);
    // `queries` has room for the query heads of `count` rows.
    void (*attend)(const CacheLayer&, const Scoring&, int kv_head, const int* rows, int count,
                   const Position* positions, Rows source, Rows target, Query* queries, Upcoming);
    // Asks for the scattered memory that the two kernels above will touch for one row.
    void (*fetch_row)(const CacheLayer&, int kv_head, const float* source, const float* target, Position);

    // Sets the peaks. False if a logit is not finite.
    bool (*chunk_peaks)(Chunks);
    // The mass of each chunk, where a logit's is exp((logit - peak) * sharpness).
    void (*chunk_masses)(Chunks, float peak, float sharpness, float* masses);
    // A sharpness of 0 only counts.
    Tally (*tally)(Chunks, Ring, float peak, float sharpness);
    // Writes the indices of the logits in the ring, in order, and counts them.
    int (*collect)(Chunks, Ring, int32_t* indices);
    // Takes out the logits outside the ring, and counts the rest.
    int (*keep_ring)(Chunks, Ring);
    // Logit i becomes minus infinity unless bit i % 32 of word i / 32 is set.
    void (*mask_logits)(float* logits, int count, const uint32_t* mask);
};

// Those that this processor runs, best first, ending in null.
const Kernels* const* available_kernels();

}  // namespace treadle
