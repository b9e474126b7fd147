#include "runner.h"

#include <algorithm>
#include <bit>
#include <chrono>
#include <cmath>
#include <cstring>

#include "unpack.h"

namespace treadle {
namespace {

// With this many rows each, threads do better to keep to rows of their own and all read every weight, than to
// divide the weights and pass activations between their caches.
constexpr int kRowsWorthABlock = 48;

float widen(const void* table, Dtype dtype, size_t index) {
    if (dtype == Dtype::float32) return static_cast<const float*>(table)[index];
    const uint32_t bits = static_cast<const uint16_t*>(table)[index];
    if (dtype == Dtype::bfloat16) return std::bit_cast<float>(bits << 16);
    if ((bits & 0x7c00) == 0x7c00) return NAN;
    return std::bit_cast<float>((bits & 0x8000) << 16 | (bits & 0x7fff) << 13) * 0x1p112f;
}

}  // namespace

Rows Runner::run(const std::vector<Span>& spans) {
    const Batch batch(spans, vocabulary_, int(cache_.size() / shape_.page_bytes()), shape_.kv_heads,
                      pool_.size());
    rows_ = int(batch.tokens.size());
    compute_turns(batch);
    group_by_adapter(spans);
    mark_early_rows(batch);
    auto before = std::chrono::steady_clock::now();
    for (op_index_ = 0; op_index_ < ops_.size() && rows_ > 0; ++op_index_) {
        std::visit([&](const auto& op) { execute(op, batch); }, ops_[op_index_]);
        const auto now = std::chrono::steady_clock::now();
        seconds[ops_[op_index_].index()] += std::chrono::duration<double>(now - before).count();
        before = now;
    }
    return buffers_[std::get<Linear>(ops_.back()).target].rows;
}

// Room for whole panels, and a line more so that rows do not compete for the same cache sets.
size_t Runner::stride_of(int buffer) const {
    return divide_up(width(buffer), kPanelColumns) * kPanelColumns + 16;
}

size_t Runner::room_for_row(const Matrix& matrix) {
    return divide_up(matrix.inputs, kBlockInputs) * kBlockInputs + kBlockInputs;
}

Rows Runner::reserve(int index) {
    Buffer& buffer = buffers_[index];
    const size_t stride = stride_of(index);
    return buffer.rows = {buffer.memory.reserve<float>(rows_ * stride), stride};
}

void Runner::execute(const Embed& op, const Batch& batch) {
    const Rows target = reserve(op.target);
    const size_t count = width(op.target);
    float* unpacked = per_thread_.reserve<float>(op.packed.inputs);
    for (int row = 0; row < rows_; ++row) {
        // No job passes the table's end, but a step that is only being timed may.
        const int entry =
            op.by_position ? std::min(batch.positions[row].index, op.rows - 1) : batch.tokens[row];
        float* to = target.data + row * target.stride;
        const auto read = [&](const void* from, size_t i) { return widen(from, op.dtype, i); };
        if (!op.table) unpack_output(op.packed, entry, read, unpacked);
        if (op.packed.rotated) kernels_.rotate(unpacked, op.packed.inputs);
        for (size_t i = 0; i < count; ++i)
            to[i] = (op.table ? read(op.table, entry * count + i) : unpacked[i]) * op.scale +
                    (op.accumulate ? to[i] : 0);
    }
}

void Runner::execute(const Normalise& op, const Batch&) {
    const Rows source = buffers_[op.source].rows, target = reserve(op.target);
    buffers_[op.target].made_by_columns = false;
    share_rows(rows_, op.norm.width, [&](int row, int) {
        kernels_.normalise(source.data + row * source.stride, op.norm, op.accumulate,
                           target.data + row * target.stride);
    });
}

Activations Runner::quantise(const Linear& op) {
    const Matrix& matrix = op.matrix;
    const Rows source = buffers_[op.source].rows;
    const size_t rows = rows_ | 1;  // an odd pitch spreads a row's lines over the cache sets
    const size_t room = room_for_row(matrix);
    const Activations activations{codes_.reserve<uint8_t>(rows * room * (matrix.in_shorts() ? 2 : 1)),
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

// The panels that a thread begins with. Each block of rows numbers the matrix's panels anew.
Bundles Runner::share_of(const Matrix& matrix, int thread) const {
    const int count = matrix.panel_count * row_blocks();
    return {matrix, rows_, pool_.first_task(count, thread), pool_.first_task(count, thread + 1)};
}

// The panel that a thread will begin the next product with.
Upcoming Runner::next_weights(int thread) const {
    for (size_t index = op_index_ + 1;; ++index) {
        if (const auto* linear = std::get_if<Linear>(&ops_[index % ops_.size()]))
            return panel_of(linear->matrix,
                            share_of(linear->matrix, thread).first % linear->matrix.panel_count);
    }
}

void Runner::execute(const Linear& op, const Batch&) {
    const Matrix& matrix = op.matrix;
    const Activations activations = quantise(op);
    const Rows target = reserve(op.target);
    buffers_[op.target].made_by_columns = true;
    const int rows = rows_, blocks = row_blocks(), panels = matrix.panel_count;
    const Rows reduced = adapted_.empty() ? Rows{} : reduce(op);
    quantise_remainders(op, activations);
    const bool in_steps = reduced.data || !remainders_.rows.empty() || op.activation.kind != Activation::none;
    const size_t each = (rows + remainders_.rows.size()) * kPanelColumns * kBundlePanels;
    float* sums = in_steps ? per_thread_.reserve<float>(pool_.size() * each) : nullptr;
    tasks_.clear();
    for (int thread = 0; thread < pool_.size(); ++thread) tasks_.add(share_of(matrix, thread));
    pool_.run_from(
        [&](int thread) { return tasks_.first(thread); },
        [&, rows, blocks, panels](int task, int thread) {
            Bundle bundle = tasks_.find(task).bundle;
            const int block = bundle.first / panels;
            bundle.first %= panels;
            const bool runs_on = task >= tasks_.first(thread) && task + 1 < tasks_.first(thread + 1);
            Upcoming weights = runs_on ? panel_of(matrix, (bundle.first + 1) % panels) : next_weights(thread);
            weights.bytes = std::min(weights.bytes, matrix.panel_bytes);
            const int first = rows * block / blocks, end = rows * (block + 1) / blocks;
            if (sums)
                return multiply_in_steps(op, activations, reduced, bundle, first, end, sums + thread * each,
                                         weights);
            kernels_.multiply_panels(matrix, bundle, activations, first, end, op.epilogue,
                                     outputs_of(bundle, op.epilogue, target), weights);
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
    for (auto& [rotation, values] : turns_) {
        const size_t pairs = rotation.frequencies.size();
        values.resize(rows_ * 2 * pairs);
        for (int row = 0; row < rows_; ++row) {
            for (size_t i = 0; i < pairs; ++i) {
                const float angle = float(batch.positions[row].index) * rotation.frequencies[i];
                values[row * 2 * pairs + i] = std::cos(angle) * rotation.magnitude;
                values[row * 2 * pairs + pairs + i] = std::sin(angle) * rotation.magnitude;
            }
        }
    }
}

void Runner::store_row(const RotateAndStore& op, const CacheLayer& cache, int kv_head, Rows source, int row,
                       const Batch& batch) {
    float* heads = source.data + row * source.stride;
    if (!op.head_norms.empty()) {
        const int sharers = cache.heads / cache.kv_heads;
        for (int h = 0; h <= sharers; ++h) {
            const int head = h < sharers ? kv_head * sharers + h : cache.heads + kv_head;
            float* values = heads + head * cache.head_width;
            kernels_.normalise(values, op.head_norms[head], false, values);
        }
    }
    const Turns& turns = turns_[op.rotation];
    const size_t pairs = turns.rotation.frequencies.size();
    const float* centre = op.key_centres ? op.key_centres + kv_head * cache.head_width : nullptr;
    kernels_.rotate_and_store(cache, kv_head, heads, turns.values.data() + row * 2 * pairs, int(pairs),
                              centre, batch.positions[row]);
}

// Short spans are left to the attention that follows, which saves a barrier and keeps their data on one core.
void Runner::execute(const RotateAndStore& op, const Batch& batch) {
    const CacheLayer cache = cache_layer(op.layer);
    const Rows source = buffers_[op.source].rows;
    pool_.run(int(batch.store_tasks.size()), [&](int index, int) {
        const RowTask task = batch.store_tasks[index];
        for (int row = task.first; row < task.first + task.count; ++row)
            store_row(op, cache, task.kv_head, source, row, batch);
    });
}

void Runner::execute(const Attend& op, const Batch& batch) {
    const CacheLayer cache = cache_layer(op.layer);
    const Rows source = buffers_[op.source].rows, target = reserve(op.target);
    const RotateAndStore& store = std::get<RotateAndStore>(ops_[op_index_ - 1]);
    const size_t each = Batch::kRowsPerAttentionTask * (shape_.heads / shape_.kv_heads);
    Query* queries = per_thread_.reserve<Query>(pool_.size() * each);
    const auto first_task = [&](int thread) { return batch.first_attention_tasks[thread]; };
    pool_.run_from(first_task, [&](int index, int thread) {
        Upcoming upcoming = next_weights(thread);
        if (index >= first_task(thread) && index + 1 < first_task(thread + 1)) {
            const RowTask next = batch.attention_tasks[index + 1];
            const int row = batch.attention_rows[next.first];
            const int window = op.scoring.window;
            const int first_page =
                window ? std::max(batch.positions[row].index + 1 - window, 0) / kPageTokens : 0;
            upcoming = {cache.block(batch.positions[row].pages[first_page], next.kv_head), cache.block_bytes};
            kernels_.fetch_row(cache, next.kv_head, source.data + row * source.stride,
                               target.data + row * target.stride, batch.positions[row]);
        }
        const RowTask task = batch.attention_tasks[index];
        const int* rows = &batch.attention_rows[task.first];
        for (int i = 0; task.stores && i < task.count; ++i)
            store_row(store, cache, task.kv_head, source, rows[i], batch);
        kernels_.attend(cache, op.scoring, task.kv_head, rows, task.count, batch.positions.data(), source,
                        target, queries + thread * each, upcoming);
    });
}

void Runner::execute(const KeepOutputs& op, const Batch& batch) {
    rows_ = int(batch.outputs.size());
    for (AdaptedRows& group : adapted_) group.rows = group.outputs;
    for (int row = 0; row < rows_; ++row) early_[row] = early_[batch.outputs[row]];
    for (int buffer : op.buffers) {
        const Rows rows = buffers_[buffer].rows;
        for (int row = 0; row < rows_; ++row)
            std::memmove(rows.data + row * rows.stride, rows.data + batch.outputs[row] * rows.stride,
                         width(buffer) * sizeof(float));
    }
}

}  // namespace treadle
