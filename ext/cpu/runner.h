// Runs a Program's ops over a batch. It owns scratch memory only; weights and cache are the caller's.
#pragma once

#include <algorithm>
#include <array>

#include "batch.h"
#include "bundles.h"
#include "ops.h"

namespace treadle {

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

inline Upcoming panel_of(const Matrix& matrix, int panel) {
    return {matrix.panels + panel * matrix.panel_bytes, matrix.panel_bytes};
}

// Whether it is a checkpoint's own codes, which meet 8-bit rows that no rotation has evened out.
inline bool takes_remainders(const Matrix& matrix) { return !matrix.in_shorts() && !matrix.rotated; }

// Which rows go to which experts.
struct Routing {
    struct Busy {
        int expert, first, count;  // its slots
        Activations activations = {};
        std::vector<int> early = {};  // the places among its slots that hold an early row

        // The remainders of early rows follow the rows themselves.
        int rows(const Matrix& matrix) const { return count + takes_remainders(matrix) * int(early.size()); }
    };

    std::vector<ChosenExpert> choices;  // [row][chosen]
    std::vector<Busy> busy;             // the experts that have any
};

class Runner {
public:
    Runner(const Kernels&, Pool&, const std::vector<int>& widths, CacheShape, std::span<uint8_t> cache);

    // Layers that rotate alike get the same number, and share their cosines and sines.
    int add_rotation(const Rotation&);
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
    // Less than this is done sooner than it can be handed to another thread.
    static constexpr int kFloatsWorthATask = 2048;

    struct Turns {
        Rotation rotation;
        std::vector<float> values = {};  // each row's cosines, then its sines
    };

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

    // Rows of the op in hand that are multiplied a second time, for what their codes left out.
    struct Remainders {
        std::vector<int> rows;  // ascending
        Scratch codes, scales;
        Activations activations;
    };

    void execute(const Embed&, const Batch&);
    void execute(const Linear&, const Batch&);
    void execute(const RotateAndStore&, const Batch&);
    void execute(const Attend&, const Batch&);
    void execute(const KeepOutputs&, const Batch&);
    void execute(const Normalise&, const Batch&);
    void execute(const Experts&, const Batch&);

    // Calls body(row, thread) for rows of so many floats.
    template <class Body>
    void share_rows(int rows, int floats, const Body& body) {
        const int each = kFloatsWorthATask / floats + 1;
        pool_.run(divide_up(rows, each), [&](int task, int thread) {
            for (int row = task * each; row < std::min(rows, (task + 1) * each); ++row) body(row, thread);
        });
    }

    void check(const Linear&) const;
    static size_t room_for_row(const Matrix&);
    size_t stride_of(int buffer) const;
    Rows reserve(int buffer);
    Activations quantise(const Linear&);
    void mark_early_rows(const Batch&);
    void quantise_remainders(const Linear&, const Activations&);
    void add_remainders(const Linear&, Bundle, int first_row, int end_row, Outputs sums,
                        float* scratch) const;
    // Each is [row][kPanelColumns]. The terms go to the listed rows.
    static void add_terms(const float* __restrict terms, std::span<const int> rows, float* __restrict sums);
    int row_blocks() const;
    void group_by_adapter(const std::vector<Span>&);
    Rows reduce(const Linear&);  // each adapted row times its `down`; no data if no adapter has this op
    void multiply_in_steps(const Linear&, const Activations&, Rows reduced, Bundle, int first_row,
                           int end_row, float* sums, Upcoming) const;
    void route(const Experts&);
    Rows multiply_experts(const std::vector<Linear>&, Rows source, bool by_slot, Scratch& memory);
    void multiply_expert(const Linear&, const Routing::Busy&, Bundle, Rows target, float* sums,
                         Upcoming) const;
    void store_row(const RotateAndStore&, const CacheLayer&, int kv_head, Rows source, int row, const Batch&);
    Bundles share_of(const Matrix&, int thread) const;
    Upcoming next_weights(int thread) const;
    CacheLayer cache_layer(int layer) const;
    void compute_turns(const Batch&);

    const Kernels& kernels_;
    Pool& pool_;
    CacheShape shape_;
    std::span<uint8_t> cache_;
    std::vector<Op> ops_;
    int vocabulary_ = 0;

    std::vector<Buffer> buffers_;
    Scratch codes_, scales_, per_thread_, reduced_, expert_inner_, expert_results_;
    std::vector<AdaptedRows> adapted_;
    std::vector<Turns> turns_;
    Routing routing_;
    std::vector<char> early_;  // whether each row is near the start of a mixture's sequence
    Remainders remainders_;
    size_t op_index_ = 0;
    int rows_ = 0;
    BundleTasks tasks_;
};

}  // namespace treadle
