// Runs a Program's ops over a batch. It owns scratch memory only; weights and cache are the caller's.
#pragma once

#include <array>
#include <variant>

#include "batch.h"

namespace treadle {

enum class Dtype { float32, float16, bfloat16 };

struct Embed {
    int target;
    const void* table;
    Dtype dtype;
    int vocabulary;
};

struct Linear {
    int source, target;
    Matrix matrix;
    Prologue prologue;
    Epilogue epilogue;
};

struct RotateAndStore {
    int source, layer;
};

struct Attend {
    int source, target, layer;
};

struct KeepOutputs {
    std::vector<int> buffers;
};

using Op = std::variant<Embed, Linear, RotateAndStore, Attend, KeepOutputs>;

struct CacheShape {
    int layers, heads, kv_heads, head_width, key_bits, value_bits;

    int padded_width() const { return (head_width + kPanelColumns - 1) / kPanelColumns * kPanelColumns; }
    size_t block_bytes() const {
        return kPageTokens * (padded_width() * (key_bits + value_bits) / 8 + 3 * sizeof(float));
    }
    size_t page_bytes() const { return block_bytes() * kv_heads * layers; }
};

// Throws unless the kernels can run this format. The panels are left for the caller to point at.
Matrix describe_matrix(int outputs, int inputs, int bits, int group, bool has_offsets, bool rotated);

class Runner {
public:
    Runner(const Kernels&, Pool&, const std::vector<int>& widths, CacheShape, std::vector<float> frequencies,
           std::span<uint8_t> cache);

    // Throws if the op does not fit the buffers or the cache.
    void add(Op op);
    // Gives the adapter a term for a product. Throws if it does not fit.
    void adapt(Adapter&, size_t op, std::span<const float> down, std::span<const float> up, int ranks) const;
    // Returns the last op's target: a row for each output of the spans.
    Rows run(const std::vector<Span>& spans);

    int width(int buffer) const { return buffers_.at(buffer).width; }
    int output_width() const { return width(std::get<Linear>(ops_.back()).target); }

    std::array<double, std::variant_size_v<Op>> seconds{};  // spent in each kind of op so far

private:
    struct Buffer {
        int width;
        Scratch memory;
        Rows rows;
        bool made_by_columns;  // by a product, not by attention
    };

    struct AdaptedRows {
        const Adapter* adapter;
        std::vector<int> rows = {}, outputs = {};  // ascending; the outputs are the rows after KeepOutputs
        const LowRank* term = nullptr;             // for the op in hand
    };

    void execute(const Embed&, const Batch&);
    void execute(const Linear&, const Batch&);
    void execute(const RotateAndStore&, const Batch&);
    void execute(const Attend&, const Batch&);
    void execute(const KeepOutputs&, const Batch&);

    Rows reserve(int buffer);
    Activations quantise(const Linear&);
    int row_blocks() const;
    void group_by_adapter(const std::vector<Span>&);
    Rows reduce(const Linear&);  // each adapted row times its `down`; no data if no adapter has this op
    void multiply_adapted(const Linear&, const Activations&, Rows reduced, int panel, int first_row,
                          int end_row, float* sums, Upcoming) const;
    void store_row(const CacheLayer&, int kv_head, Rows source, int row, const Batch&);
    Upcoming next_weights(int thread) const;
    CacheLayer cache_layer(int layer) const;
    void compute_turns(const Batch&);

    const Kernels& kernels_;
    Pool& pool_;
    CacheShape shape_;
    std::vector<float> frequencies_;
    std::span<uint8_t> cache_;
    std::vector<Op> ops_;
    int vocabulary_ = 0;

    std::vector<Buffer> buffers_;
    Scratch codes_, scales_, per_thread_, reduced_;
    std::vector<AdaptedRows> adapted_;
    std::vector<float> turns_;
    size_t op_index_ = 0;
    int rows_ = 0;
};

}  // namespace treadle
