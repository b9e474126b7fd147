#include "runner.h"

#include <algorithm>
#include <bit>
#include <chrono>
#include <cmath>
#include <cstring>
#include <stdexcept>

namespace treadle {
namespace {

// Less than this is done sooner than it can be handed to another thread.
constexpr int kFloatsWorthATask = 2048;

void require(bool holds, const char* message) {
    if (!holds) throw std::invalid_argument(message);
}

// With this many rows each, threads do better to keep to rows of their own and all read every weight, than to
// divide the weights and pass activations between their caches.
constexpr int kRowsWorthABlock = 48;

int divide_up(int a, int b) { return (a + b - 1) / b; }

float widen(const void* table, Dtype dtype, size_t index) {
    if (dtype == Dtype::float32) return static_cast<const float*>(table)[index];
    const uint32_t bits = static_cast<const uint16_t*>(table)[index];
    if (dtype == Dtype::bfloat16) return std::bit_cast<float>(bits << 16);
    if ((bits & 0x7c00) == 0x7c00) return NAN;
    return std::bit_cast<float>((bits & 0x8000) << 16 | (bits & 0x7fff) << 13) * 0x1p112f;
}

Upcoming panel_of(const Matrix& matrix, int panel) {
    return {matrix.panels + panel * matrix.panel_bytes, matrix.panel_bytes};
}

template <class... Cases>
struct Overloaded : Cases... {
    using Cases::operator()...;
};
template <class... Cases>
Overloaded(Cases...) -> Overloaded<Cases...>;

}  // namespace

Matrix describe_matrix(int outputs, int inputs, int bits, int group, bool has_offsets, bool rotated) {
    require(bits == 4 || bits == 8 || (bits == 16 && !has_offsets),
            "codes have 4 or 8 bits, or 16 with no offset");
    require(group > 0 && group % kPieceInputs == 0, "a group is a multiple of 16 inputs");
    require(!rotated || group % kBlockInputs == 0, "a rotated group is a multiple of 64 inputs");
    require(outputs > 0 && inputs > 0 && inputs % group == 0, "a matrix has whole groups");
    const size_t column_bytes = inputs * bits / 8 + inputs / group * (bits == 16 ? 4 : 2) * (1 + has_offsets);
    return {nullptr,
            column_bytes * kPanelColumns,
            divide_up(outputs, kPanelColumns),
            inputs,
            bits,
            group,
            has_offsets,
            rotated};
}

Runner::Runner(const Kernels& kernels, Pool& pool, const std::vector<int>& widths, CacheShape shape,
               std::vector<float> frequencies, std::span<uint8_t> cache)
    : kernels_(kernels), pool_(pool), shape_(shape), frequencies_(std::move(frequencies)), cache_(cache) {
    const std::pair bits{shape.key_bits, shape.value_bits};
    require(bits == std::pair{16, 16} || bits == std::pair{8, 8} || bits == std::pair{8, 4} ||
                bits == std::pair{4, 4},
            "unsupported cache format");
    require(shape.layers > 0 && shape.kv_heads > 0 && shape.heads % shape.kv_heads == 0,
            "heads must share KV heads evenly");
    require(shape.head_width <= kMaxHeadWidth, "a head may be at most 256 wide");
    require(int(frequencies_.size()) * 2 == shape.head_width,
            "there must be a frequency for each pair of a head");
    for (int width : widths) buffers_.push_back({width, {}, {}, false});
}

void Runner::add(Op op) {
    const auto require_heads = [&](int source, int layer) {
        require(width(source) == (shape_.heads + 2 * shape_.kv_heads) * shape_.head_width,
                "the source is not all heads");
        require(layer >= 0 && layer < shape_.layers, "the layer has no cache");
    };
    std::visit(Overloaded{
                   [&](const Embed& embed) { vocabulary_ = embed.vocabulary; },
                   [&](const Linear& linear) {
                       const int per_panel = linear.epilogue.gated ? kPanelColumns / 2 : kPanelColumns;
                       require(linear.prologue.width == width(linear.source) &&
                                   width(linear.source) <= linear.matrix.inputs,
                               "a matrix does not fit its source");
                       require(divide_up(width(linear.target), per_panel) == linear.matrix.panel_count,
                               "a matrix does not fit its target");
                   },
                   [&](const RotateAndStore& store) { require_heads(store.source, store.layer); },
                   [&](const Attend& attend) {
                       const auto* store = ops_.empty() ? nullptr : std::get_if<RotateAndStore>(&ops_.back());
                       require(store && store->source == attend.source && store->layer == attend.layer,
                               "attention must follow the store of its heads");
                       require(width(attend.target) == shape_.heads * shape_.head_width,
                               "attention does not fit its target");
                   },
                   [&](const KeepOutputs& keep) {
                       std::for_each(keep.buffers.begin(), keep.buffers.end(), [&](int b) { width(b); });
                   },
               },
               op);
    ops_.push_back(std::move(op));
}

Rows Runner::run(const std::vector<Span>& spans) {
    const Batch batch(spans, vocabulary_, int(cache_.size() / shape_.page_bytes()), shape_.kv_heads,
                      pool_.size());
    rows_ = int(batch.tokens.size());
    compute_turns(batch);
    group_by_adapter(spans);
    auto before = std::chrono::steady_clock::now();
    for (op_index_ = 0; op_index_ < ops_.size() && rows_ > 0; ++op_index_) {
        std::visit([&](const auto& op) { execute(op, batch); }, ops_[op_index_]);
        const auto now = std::chrono::steady_clock::now();
        seconds[ops_[op_index_].index()] += std::chrono::duration<double>(now - before).count();
        before = now;
    }
    return buffers_[std::get<Linear>(ops_.back()).target].rows;
}

Rows Runner::reserve(int index) {
    Buffer& buffer = buffers_[index];
    // Room for whole panels, and a line more so that rows do not compete for the same cache sets.
    const size_t stride = divide_up(buffer.width, kPanelColumns) * kPanelColumns + 16;
    return buffer.rows = {buffer.memory.reserve<float>(rows_ * stride), stride};
}

void Runner::execute(const Embed& op, const Batch& batch) {
    const Rows target = reserve(op.target);
    const size_t count = width(op.target);
    for (int row = 0; row < rows_; ++row)
        for (size_t i = 0; i < count; ++i)
            target.data[row * target.stride + i] = widen(op.table, op.dtype, batch.tokens[row] * count + i);
}

Activations Runner::quantise(const Linear& op) {
    const Matrix& matrix = op.matrix;
    const Rows source = buffers_[op.source].rows;
    const size_t rows = rows_ | 1;  // an odd pitch spreads a row's lines over the cache sets
    const size_t room = divide_up(matrix.inputs, kBlockInputs) * kBlockInputs + kBlockInputs;
    const Activations activations{codes_.reserve<uint8_t>(rows * room * (matrix.bits == 16 ? 2 : 1)),
                                  scales_.reserve<GroupScale>(rows * (matrix.inputs / matrix.group)), rows};
    float* scratch = per_thread_.reserve<float>(pool_.size() * room);
    // Where threads divide the weights, each quantises the columns that it has just made, if they can be
    // split.
    const int groups = matrix.inputs / matrix.group;
    const bool by_columns = row_blocks() == 1 && buffers_[op.source].made_by_columns &&
                            !op.prologue.norm_weight && rows_ * matrix.inputs > kFloatsWorthATask;
    const int parts = by_columns ? std::min(pool_.size(), groups) : 1;
    const int each = divide_up(kFloatsWorthATask * parts, matrix.inputs), tasks = divide_up(rows_, each);
    pool_.run(parts * tasks, [&](int index, int thread) {
        const int part = index / tasks, first_row = index % tasks * each;
        const int first = groups * part / parts * matrix.group,
                  end = groups * (part + 1) / parts * matrix.group;
        for (int row = first_row; row < std::min(rows_, first_row + each); ++row)
            kernels_.quantise_row(source.data + row * source.stride, op.prologue, matrix, activations, row,
                                  first, end, scratch + thread * room);
    });
    return activations;
}

int Runner::row_blocks() const { return std::clamp(rows_ / kRowsWorthABlock, 1, pool_.size()); }

// The panel that a thread will begin the next product with.
Upcoming Runner::next_weights(int thread) const {
    for (size_t index = op_index_ + 1;; ++index) {
        if (const auto* linear = std::get_if<Linear>(&ops_[index % ops_.size()])) {
            const int panels = linear->matrix.panel_count;
            return panel_of(linear->matrix, pool_.first_task(panels * row_blocks(), thread) % panels);
        }
    }
}

void Runner::execute(const Linear& op, const Batch&) {
    const Matrix& matrix = op.matrix;
    const Activations activations = quantise(op);
    const Rows target = reserve(op.target);
    buffers_[op.target].made_by_columns = true;
    const int rows = rows_, blocks = row_blocks(), panels = matrix.panel_count;
    const Rows reduced = adapted_.empty() ? Rows{} : reduce(op);
    float* sums =
        reduced.data ? per_thread_.reserve<float>(size_t(pool_.size()) * rows * kPanelColumns) : nullptr;
    pool_.run(blocks * panels, [&, rows, blocks, panels, sums](int task, int thread) {
        const int block = task / panels, panel = task % panels;
        const bool runs_on = task >= pool_.first_task(blocks * panels, thread) &&
                             task + 1 < pool_.first_task(blocks * panels, thread + 1);
        Upcoming weights = runs_on ? panel_of(matrix, (panel + 1) % panels) : next_weights(thread);
        weights.bytes = std::min(weights.bytes, matrix.panel_bytes);
        const int first = rows * block / blocks, end = rows * (block + 1) / blocks;
        if (!sums)
            return kernels_.multiply_panel(matrix, panel, activations, first, end, op.epilogue, target,
                                           weights);
        multiply_adapted(op, activations, reduced, panel, first, end, sums + thread * rows * kPanelColumns,
                         weights);
    });
}

CacheLayer Runner::cache_layer(int layer) const {
    return {cache_.data() + layer * shape_.kv_heads * shape_.block_bytes(),
            shape_.page_bytes(),
            shape_.block_bytes(),
            shape_.heads,
            shape_.kv_heads,
            shape_.head_width,
            shape_.padded_width(),
            shape_.key_bits,
            shape_.value_bits};
}

void Runner::compute_turns(const Batch& batch) {
    const size_t half = frequencies_.size();
    turns_.resize(rows_ * 2 * half);
    for (int row = 0; row < rows_; ++row) {
        for (size_t i = 0; i < half; ++i) {
            const float angle = float(batch.positions[row].index) * frequencies_[i];
            turns_[row * 2 * half + i] = std::cos(angle);
            turns_[row * 2 * half + half + i] = std::sin(angle);
        }
    }
}

void Runner::store_row(const CacheLayer& cache, int kv_head, Rows source, int row, const Batch& batch) {
    kernels_.rotate_and_store(cache, kv_head, source.data + row * source.stride,
                              &turns_[size_t(row) * shape_.head_width], batch.positions[row]);
}

// Short spans are left to the attention that follows, which saves a barrier and keeps their data on one core.
void Runner::execute(const RotateAndStore& op, const Batch& batch) {
    const CacheLayer cache = cache_layer(op.layer);
    const Rows source = buffers_[op.source].rows;
    pool_.run(int(batch.store_tasks.size()), [&](int index, int) {
        const RowTask task = batch.store_tasks[index];
        for (int row = task.first; row < task.first + task.count; ++row)
            store_row(cache, task.kv_head, source, row, batch);
    });
}

void Runner::execute(const Attend& op, const Batch& batch) {
    const CacheLayer cache = cache_layer(op.layer);
    const Rows source = buffers_[op.source].rows, target = reserve(op.target);
    const size_t each = Batch::kRowsPerAttentionTask * (shape_.heads / shape_.kv_heads);
    Query* queries = per_thread_.reserve<Query>(pool_.size() * each);
    const auto first_task = [&](int thread) { return batch.first_attention_tasks[thread]; };
    pool_.run_from(first_task, [&](int index, int thread) {
        Upcoming upcoming = next_weights(thread);
        if (index >= first_task(thread) && index + 1 < first_task(thread + 1)) {
            const RowTask next = batch.attention_tasks[index + 1];
            const int row = batch.attention_rows[next.first];
            upcoming = {cache.block(batch.positions[row].pages[0], next.kv_head), cache.block_bytes};
            kernels_.fetch_row(cache, next.kv_head, source.data + row * source.stride,
                               target.data + row * target.stride, batch.positions[row]);
        }
        const RowTask task = batch.attention_tasks[index];
        const int* rows = &batch.attention_rows[task.first];
        for (int i = 0; task.stores && i < task.count; ++i)
            store_row(cache, task.kv_head, source, rows[i], batch);
        kernels_.attend(cache, task.kv_head, rows, task.count, batch.positions.data(), source, target,
                        queries + thread * each, upcoming);
    });
}

void Runner::execute(const KeepOutputs& op, const Batch& batch) {
    rows_ = int(batch.outputs.size());
    for (AdaptedRows& group : adapted_) group.rows = group.outputs;
    for (int buffer : op.buffers) {
        const Rows rows = buffers_[buffer].rows;
        for (int row = 0; row < rows_; ++row)
            std::memmove(rows.data + row * rows.stride, rows.data + batch.outputs[row] * rows.stride,
                         width(buffer) * sizeof(float));
    }
}

}  // namespace treadle
