// Paged attention, for prefill and decode alike. A warp takes 16 queries, and reads the cache straight into
// its registers.
//
// A query's history is cut into splits of a fixed size. Each is summed from zero, and `Merge` adds them in
// order. So the bits are the same whether one warp takes all the splits, or each split has a warp and the
// last to finish merges them.
#include "head.h"

namespace treadle::gpu {
namespace {

constexpr int kWarps = 4, kBlocksAtOnce = 2;
constexpr int kBands = kPageTokens / 8;  // of a page's scores

// A softmax so far: the peak score, in powers of two, and the total weight relative to it. The peak starts
// finite, so that a page wholly outside a query's window leaves it as skipping that page would.
struct Softmax {
    float peak = -1e30f, total = 0;
};

struct Merge {
    float old_share, new_share;

    DEVICE Merge(Softmax& into, Softmax split) {
        const float peak = fmaxf(into.peak, split.peak);
        old_share = quick_exp2(into.peak - peak), new_share = quick_exp2(split.peak - peak);
        into = {peak, (*this)(into.total, split.total)};
    }
    DEVICE float operator()(float old_sum, float new_sum) const {
        return fmaf(new_sum, new_share, old_sum * old_share);
    }
};

// A Plain kernel has no window, soft cap or slopes.
template <int Width, int KeyBits, int ValueBits, bool Plain = false>
struct Attention {
    static constexpr int kChunks = Width / kChunk, kRecordFloats = Width + 4;
    static constexpr int kSharedBytes = kWarps * kTaskQueries * kRecordFloats * sizeof(float);
    static constexpr bool kPacked = KeyBits < 16;

    const Attend& op;
    const Task task;
    const int* pages;
    const int kv_head, sharers;

    // A lane has two queries: number q of the task, and number q + 8.
    Octet queries[2][kChunks][2];
    int positions[2];
    Softmax softmax[2];
    float4 sums[Width / 8];

    DEVICE Attention(const Step* step, const Attend& op, Task task, int kv_head)
        : op(op),
          task(task),
          pages(step->at<int>(task.pages)),
          kv_head(kv_head),
          sharers(op.cache.heads / op.cache.kv_heads) {}

    // Queries past the task's last repeat it.
    DEVICE int row_offset(int query) const {
        return (task.first_query + min(query, task.queries - 1)) / sharers;
    }
    DEVICE int head(int query) const {
        return kv_head * sharers + (task.first_query + min(query, task.queries - 1)) % sharers;
    }
    DEVICE int page_count() const { return task.first_position / kPageTokens + 1; }
    // The pages before this are outside every query's window.
    DEVICE int first_page() const {
        const int beyond = task.first_position + 1 - op.scoring.window;
        return !Plain && op.scoring.window && beyond > 0 ? beyond / kPageTokens : 0;
    }
    DEVICE int first_page(int split) const { return max(split * kSplitPages, first_page()); }
    DEVICE float* record(int split, int query) const {
        const size_t index = task.first_record + split * task.queries + query;
        return op.records + (index * op.cache.kv_heads + kv_head) * kRecordFloats;
    }

    DEVICE void prefetch_split(int split) const {
        for (int page = first_page(split); page < min((split + 1) * kSplitPages, page_count()); ++page) {
            const uint8_t* block = op.cache.block(pages[page], kv_head);
            for (int at = lane() * 128; at < op.cache.block_bytes(); at += kLanes * 128) prefetch(block + at);
        }
    }

    DEVICE void run() {
        UNROLL for (int i = 0; i < 2; ++i) {
            const int query = quad() + 8 * i;
            positions[i] = task.first_position + row_offset(query);
            const size_t vector = size_t(task.first_row + row_offset(query)) * op.cache.heads + head(query);
            UNROLL for (int octet = 0; octet < 2 * kChunks; ++octet)
                queries[i][octet / 2][octet % 2] =
                    unbundled(as<Octet>(op.queries + vector * Width + octet * 32 + member() * 8));
        }
        float* merged = reinterpret_cast<float*>(shared_memory()) + warp() * kTaskQueries * kRecordFloats;
        Softmax whole[2];
        const int first_seen = first_page() / kSplitPages;
        for (int split = max(task.first_split, first_seen); split < task.end_split; ++split) {
            sum_split(split);
            UNROLL for (int i = 0; i < 2; ++i) {
                const int query = quad() + 8 * i;
                if (query >= task.queries) continue;
                if (task.first_record >= 0) write_record(record(split, query), i);
                else merge_record(merged + query * kRecordFloats, i, whole[i], split == first_seen);
            }
        }
        if (task.first_record < 0) {
            __syncwarp();
            finish(merged, kRecordFloats, 1);
            __syncwarp();
        } else if (const int splits = divide_up(page_count(), kSplitPages); arrives_last(splits)) {
            finish(record(first_seen, 0), op.cache.kv_heads * kRecordFloats, splits - first_seen);
        }
    }

    DEVICE void sum_split(int split) {
        softmax[0] = softmax[1] = {};
        UNROLL for (int i = 0; i < Width / 8; ++i)
            sums[i] = {};
        _Pragma("unroll 1") for (int page = first_page(split);
                                 page < min((split + 1) * kSplitPages, page_count()); ++page)
            add_page(op.cache.block(pages[page], kv_head), page * kPageTokens + 2 * member());
        UNROLL for (int i = 0; i < 2; ++i)
            softmax[i].total = sum_lanes<1, 4>(softmax[i].total);
    }

    // The lane has the scores of positions `first` and `first + 1`, and of each eight further on. Slots past
    // a query's position may hold anything, so what comes from them is replaced and never multiplied by zero.
    DEVICE void add_page(const uint8_t* block, int first) {
        constexpr int kKeyBytes = kPageTokens * Width * KeyBits / 8,
                      kValueBytes = kPageTokens * Width * ValueBits / 8;
        float4 scores[kBands] = {};
        UNROLL for (int tile = 0; tile < kPageTokens / kPanel * kChunks; ++tile) {
            const auto keys = Tile<KeyBits>::load(block + tile * kTileBytes<KeyBits>);
            const int chunk = tile % kChunks;
            UNROLL for (int i = 0; i < 4; ++i)
                multiply(scores[tile / kChunks * 2 + i % 2], queries[0][chunk][i / 2],
                         queries[1][chunk][i / 2], keys.levels(i % 2, i / 2));
        }

        const float2* scales = reinterpret_cast<const float2*>(block + kKeyBytes + kValueBytes) + member();
        uint32_t weights[2][kBands];
        float shares[2];
        UNROLL for (int i = 0; i < 2; ++i) {
            float2 own[kBands];
            UNROLL for (int band = 0; band < kBands; ++band)
                own[band] =
                    i ? float2{scores[band].z, scores[band].w} : float2{scores[band].x, scores[band].y};
            shares[i] = weigh(own, scales, positions[i] - first, quad() + 8 * i, softmax[i], weights[i]);
        }
        UNROLL for (int i = 0; i < Width / 8; ++i)
            sums[i] = {sums[i].x * shares[0], sums[i].y * shares[0], sums[i].z * shares[1],
                       sums[i].w * shares[1]};

        const int last = task.first_position + row_offset(kTaskQueries) - first;
        const auto written = [&](int band) { return last > 8 * band ? ~0u : last == 8 * band ? 0xffffu : 0; };
        UNROLL for (int tile = 0; tile < Width / kPanel; ++tile) {
            const auto values = Tile<ValueBits>::load(block + kKeyBytes + tile * kTileBytes<ValueBits>);
            UNROLL for (int i = 0; i < 4; ++i) {
                const int band = i / 2 * 4;
                Octet x = values.levels(i % 2, i / 2);
                if (!kPacked)  // narrow codes are always finite
                    x = {x.x & written(band), x.y & written(band + 1), x.z & written(band + 2),
                         x.w & written(band + 3)};
                const uint32_t *upper = weights[0] + band, *lower = weights[1] + band;
                multiply(sums[2 * tile + i % 2], {upper[0], upper[1], upper[2], upper[3]},
                         {lower[0], lower[1], lower[2], lower[3]}, x);
            }
        }
    }

    // Turns one query's products with a page's keys into weights for its values, as far as offset `last` from
    // the lane's first position. Returns the share of the earlier pages' sums that remains.
    DEVICE float weigh(float2 (&scores)[kBands], const float2* scales, int last, int query, Softmax& state,
                       uint32_t (&weights)[kBands]) const {
        const Scoring& scoring = op.scoring;
        const float sharpness = scoring.scale * float(M_LOG2E);
        UNROLL for (int band = 0; band < kBands; ++band) {
            const float2 scale = kPacked ? scales[4 * band] : float2{1, 1};
            scores[band] = {scores[band].x * (scale.x * sharpness), scores[band].y * (scale.y * sharpness)};
        }
        if (!Plain && !scoring.is_plain()) adjust(scores, last, query);
        float peak = state.peak;
        UNROLL for (int band = 0; band < kBands; ++band) {
            float2& score = scores[band];
            score = {8 * band <= last ? score.x : -INFINITY, 8 * band < last ? score.y : -INFINITY};
            peak = fmaxf(peak, fmaxf(score.x, score.y));
        }
        peak = max_lanes<1, 4>(peak);
        const float share = quick_exp2(state.peak - peak);
        float total = state.total * share;
        UNROLL for (int band = 0; band < kBands; ++band) {
            float2 weight{quick_exp2(scores[band].x - peak), quick_exp2(scores[band].y - peak)};
            total += weight.x + weight.y;
            if (kPacked) {
                const float2 scale = scales[kPageTokens / 2 + 4 * band];
                weight = {8 * band <= last ? weight.x * scale.x : 0,
                          8 * band < last ? weight.y * scale.y : 0};
            }
            weights[band] = to_pair(weight.x, weight.y);
        }
        state = {peak, total};
        return share;
    }

    DEVICE void adjust(float2 (&scores)[kBands], int last, int query) const {
        const Scoring& scoring = op.scoring;
        const float slope = scoring.slopes ? scoring.slopes[head(query)] * -float(M_LOG2E) : 0;
        const auto adjusted = [&](float score, int distance) {
            if (scoring.soft_cap) score = soft_cap(score, scoring.soft_cap * float(M_LOG2E));
            return scoring.window && distance >= scoring.window ? -INFINITY
                                                                : fmaf(slope, float(distance), score);
        };
        UNROLL for (int band = 0; band < kBands; ++band)
            scores[band] = {adjusted(scores[band].x, last - 8 * band),
                            adjusted(scores[band].y, last - 8 * band - 1)};
    }

    DEVICE float2 sum_of(int i, int band) const {
        return i ? float2{sums[band].z, sums[band].w} : float2{sums[band].x, sums[band].y};
    }

    DEVICE void write_record(float* record, int i) const {
        UNROLL for (int band = 0; band < Width / 8; ++band)
            as<float2>(record + 8 * band + 2 * member()) = sum_of(i, band);
        if (member() == 0) as<float2>(record + Width) = {softmax[i].peak, softmax[i].total};
    }

    DEVICE void merge_record(float* record, int i, Softmax& whole, bool is_first) const {
        const Merge merge(whole, softmax[i]);
        UNROLL for (int band = 0; band < Width / 8; ++band) {
            float2& sum = as<float2>(record + 8 * band + 2 * member());
            const float2 before = is_first ? float2{0, 0} : sum, split = sum_of(i, band);
            sum = {merge(before.x, split.x), merge(before.y, split.y)};
        }
        if (member() == 0) as<float2>(record + Width) = {whole.peak, whole.total};
    }

    DEVICE bool arrives_last(int splits) const {
        int* arrivals = op.arrivals + size_t(task.first_record) * op.cache.kv_heads + kv_head;
        __threadfence();
        __syncwarp();
        int earlier = 0;
        if (lane() == 0) earlier = atomicAdd(arrivals, 1), __threadfence();
        __syncwarp();
        if (__shfl_sync(kWholeWarp, earlier, 0) < splits - 1) return false;
        if (lane() == 0) *arrivals = 0;
        return true;
    }

    // Merging a single record changes none of its bits.
    DEVICE void finish(const float* records, size_t stride, int splits) const {
        for (int first = 0; first < task.queries; first += kHeadsPerWarp) {
            const int query = first + head_of_lane();
            Softmax whole;
            float x[kChunks][8] = {};
            _Pragma("unroll 4") for (int split = 0; split < splits; ++split) {
                const float* record =
                    records + (split * task.queries + min(query, task.queries - 1)) * stride;
                const float2 state = as<float2>(record + Width);
                const Merge merge(whole, {state.x, state.y});
                UNROLL for (int i = 0; i < 2 * kChunks; ++i) {
                    const float4 sum = as<float4>(record + first_element(i / 2) + i % 2 * 4);
                    float* into = x[i / 2] + i % 2 * 4;
                    into[0] = merge(into[0], sum.x), into[1] = merge(into[1], sum.y);
                    into[2] = merge(into[2], sum.z), into[3] = merge(into[3], sum.w);
                }
            }
            const float inverse = 1 / whole.total;
            UNROLL for (int chunk = 0; chunk < kChunks; ++chunk) {
                UNROLL for (int i = 0; i < 8; ++i)
                    x[chunk][i] *= inverse;
                if (kPacked) rotate(x[chunk]);
                if (query < task.queries) write(query, first_element(chunk), x[chunk]);
            }
        }
    }

    DEVICE void write(int query, int element, const float (&x)[8]) const {
        const Output& output = op.output;
        const int width = op.cache.head_width;
        const size_t at =
            size_t(task.first_row + row_offset(query)) * output.stride + head(query) * width + element;
        if (width % 8 == 0 && !output.values) {
            if (element < width) as<Octet>(output.operand + at) = to_octet(x);
            return;
        }
        UNROLL for (int i = 0; i < 8; ++i) {
            if (element + i < width && output.values) output.values[at + i] = x[i];
            if (element + i < width && output.operand) output.operand[at + i] = to_bf16(x[i]);
        }
    }
};

// The warps of a block take neighbouring tasks for one KV head, which in a prompt read the same pages.
template <class Kernel>
__global__ void __launch_bounds__(kWarps* kLanes, kBlocksAtOnce) attend(const Step* step, const Attend op) {
    const int kv_heads = op.cache.kv_heads;
    for (int item = blockIdx.x;; item += gridDim.x) {
        const int index = item / kv_heads * kWarps + warp();
        if (index >= step->task_count) break;
        Kernel kernel(step, op, step->at<Task>(step->tasks)[index], item % kv_heads);
        if (item == int(blockIdx.x)) {
            kernel.prefetch_split(kernel.task.first_split);
            await_previous();
        }
        kernel.run();
    }
    await_previous();  // even with no task, or the next kernel could overtake the one before
}

template <class Body>
void with_kernel(const Cache& cache, bool plain, Body body) {
    // This common one has no registers to spare for options that it does not use.
    if (plain && cache.padded_width() == 128 && cache.key_bits == 16)
        return body(std::type_identity<Attention<128, 16, 16, true>>());
    with_width(cache, [&](auto width) {
        constexpr int kWidth = decltype(width)::value;
        if (cache.key_bits == 16) body(std::type_identity<Attention<kWidth, 16, 16>>());
        else if (cache.value_bits == 8) body(std::type_identity<Attention<kWidth, 8, 8>>());
        else if (cache.key_bits == 8) body(std::type_identity<Attention<kWidth, 8, 4>>());
        else body(std::type_identity<Attention<kWidth, 4, 4>>());
    });
}

}  // namespace

void launch(const Attend& op, const Launch& launch) {
    with_kernel(op.cache, op.scoring.is_plain(), [&](auto chosen) {
        using Kernel = typename decltype(chosen)::type;
        // More blocks than run at once, so that those with short tasks make room for others.
        const int blocks = launch.multiprocessors * kBlocksAtOnce * (launch.rows[kAll] > 8 ? 4 : 1);
        start(attend<Kernel>, dim3(blocks), kWarps * kLanes, Kernel::kSharedBytes, launch, op);
    });
}

void prepare_attention(const Cache& cache) {
    for (bool plain : {false, true}) {
        with_kernel(cache, plain, [&](auto chosen) {
            using Kernel = typename decltype(chosen)::type;
            allow_shared_memory(attend<Kernel>, Kernel::kSharedBytes);
        });
    }
}

}  // namespace treadle::gpu
