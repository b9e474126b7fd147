// Paged attention, for prefill and decode alike. A block of four warps passes pages through shared memory. In
// a wide task each warp has 16 queries. In a narrow one they share 16, and each takes a quarter of a page's
// keys and then a quarter of its values' elements.
//
// A query's history is cut into splits of a fixed size. Each is summed from zero, and `Merge` adds them in
// order. So the bits are the same whether one block takes all the splits, or several leave a record of each
// and the last to finish merges them.
#include "page.h"
#include "softmax.h"

namespace treadle::gpu {
namespace {

constexpr int kWarps = 4, kThreads = kWarps * kLanes;
constexpr int kSteps = kPageTokens / 16;
static_assert(queries_of(kWide) == kWarps * queries_of(kNarrow) && kSteps == kWarps);

// With `Grouped` the arithmetic is Hopper's, which needs a wide task and 16 bits.
template <int Width, int KeyBits, int ValueBits, Breadth TaskBreadth, bool Grouped = false>
class Attention {
    using Keys = Page<Width, KeyBits, kThreads>;
    using Values = Page<Width, ValueBits, kThreads>;
    static constexpr bool kPacked = KeyBits < 16, kShares = TaskBreadth == kNarrow;
    static constexpr int kParts = kShares ? kWarps : 1, kOwnSteps = kSteps / kParts,
                         kOwnBands = Width / kBand / kParts;
    static constexpr int kRecordFloats = Width + 4, kRecordBytes = kRecordFloats * sizeof(float);
    static constexpr int kScalesAt = Keys::kBytes + Values::kBytes;
    static constexpr int kPageBytes = kScalesAt + kPacked * 2 * kPageTokens * sizeof(float);
    static constexpr int kBuffers = kPageBytes < (40 << 10) ? 2 : 1, kPagesBytes = kBuffers * kPageBytes;
    // Records pass through the memory that held the pages.
    static constexpr int kExtraAt = std::max(kPagesBytes, kShares ? queries_of(kNarrow) * kRecordBytes : 0);

    // For each 16 tokens, the weights of a lane's two queries, and their totals.
    template <int Steps>
    struct Weights {
        uint4 pairs[Steps];
        float2 totals[Steps];
    };
    struct Exchange {
        uint4 pairs[kSteps][kLanes];
        float2 totals[kSteps][kLanes], peaks[kSteps][8];
    };

public:
    static constexpr bool kGrouped = Grouped;
    static constexpr int kBlocksAtOnce = kShares       ? (Width == 64    ? 5
                                                          : Width == 128 ? 3
                                                                         : 2)
                                         : Width == 64 ? 3
                                                       : 2;
    static constexpr int kSharedBytes = std::max<int>(
        kExtraAt + (kShares ? sizeof(Exchange) : Grouped * queries_of(kWide) * Width * sizeof(Bf16)),
        queries_of(TaskBreadth) * kRecordBytes);

    DEVICE Attention(const Step* step, const Attend& op, const Scratch& scratch, int item)
        : op_(op),
          scratch_(scratch),
          task_(step->at<Task>(step->tasks[TaskBreadth])[item / op.cache.kv_heads]),
          pages_(step->at<int>(task_.pages)),
          kv_head_(item % op.cache.kv_heads),
          sharers_(op.cache.heads / op.cache.kv_heads),
          tokens_(task_.first_position + row_offset(task_.queries) + 1),
          first_page_(max(task_.first_split * kSplitPages, first_seen())),
          end_page_(min(task_.end_split * kSplitPages, divide_up(tokens_, kPageTokens))) {}

    DEVICE void run(bool is_first) {
        const uint8_t* firsts[kBuffers];
        UNROLL for (int i = 0; i < kBuffers; ++i)
            firsts[i] = block(first_page_ + i);
        const Bf16* vectors[2];
        UNROLL for (int i = 0; i < 2; ++i)
            positions_[i] = task_.first_position + row_offset(own_query(i)),
            vectors[i] = vector_of(own_query(i));
        if (is_first) {
            if (const uint8_t* early = block(first_page_ + threadIdx.x); early && kShares && threadIdx.x < 8)
                prefetch(early, kPageBytes);
            await_previous();
        }
        load_queries(vectors);
        UNROLL for (int i = 0; i < kBuffers; ++i)
            copy_keys(first_page_ + i, firsts[i]), copy_values(first_page_ + i, firsts[i]);

        const bool alone = !kShares || task_.first_record < 0;
        Softmax whole[2];
        float4 merged[kOwnBands] = {};
        _Pragma("unroll 1") for (int page = first_page_; page < end_page_;) {
            const int split = page / kSplitPages;
            sum_split(page);
            if (!alone) {
                write_records(record(split), op_.cache.kv_heads * kRecordFloats, sums_, softmax_);
                continue;
            }
            const Merge upper(whole[0], softmax_[0]), lower(whole[1], softmax_[1]);
            UNROLL for (int band = 0; band < kOwnBands; ++band) {
                const float4 before = merged[band], x = sums_[band];
                merged[band] = {upper(before.x, x.x), upper(before.y, x.y), lower(before.z, x.z),
                                lower(before.w, x.w)};
            }
        }
        __syncthreads();
        if (alone) finish_alone(merged, whole);
        else if (arrives_last(scratch_.arrivals + size_t(task_.first_record) * op_.cache.kv_heads + kv_head_,
                              task_.parts, shared_memory() + kExtraAt))
            finish_records();
        __syncthreads();
    }

private:
    DEVICE static int part() { return kShares ? warp() : 0; }
    // A lane has two queries: number q of its warp's, and number q + 8.
    DEVICE static int own_query(int i) { return (kShares ? 0 : warp() * 16) + quad() + 8 * i; }
    DEVICE static uint8_t* buffer(unsigned page) { return shared_memory() + page % kBuffers * kPageBytes; }
    DEVICE static Exchange& exchange() { return as<Exchange>(shared_memory() + kExtraAt); }
    DEVICE static float2 half_of(float4 x, int i) { return i ? float2{x.z, x.w} : float2{x.x, x.y}; }

    // Queries past the task's last repeat it.
    DEVICE unsigned number(int query) const { return task_.first_query + min(query, task_.queries - 1); }
    DEVICE int row_offset(int query) const { return number(query) / sharers_; }
    DEVICE int head(int query) const { return kv_head_ * sharers_ + number(query) % sharers_; }
    DEVICE const Bf16* vector_of(int query) const {
        return op_.queries +
               (size_t(task_.first_row + row_offset(query)) * op_.cache.heads + head(query)) * Width;
    }
    // The pages before this are outside every query's window.
    DEVICE int first_seen() const {
        const int beyond = task_.first_position + 1 - op_.scoring.window;
        return op_.scoring.window && beyond > 0 ? beyond / kPageTokens : 0;
    }
    DEVICE const uint8_t* block(int page) const {
        return page < end_page_
                   ? op_.cache.blocks + pages_[page] * op_.cache.page_bytes + kv_head_ * kPageBytes
                   : nullptr;
    }
    DEVICE float* record(int split) const {
        const size_t index = task_.first_record + split * task_.queries;
        return scratch_.sums + (index * op_.cache.kv_heads + kv_head_) * kRecordFloats;
    }

    DEVICE void load_queries(const Bf16* const (&vectors)[2]) {
        if constexpr (Grouped) {
            // Not in registers, which nvcc 13.0 overwrites if a loop gives them to this instruction
            // unchanged.
            UNROLL for (int i = 0; i < Width / 16; ++i) {
                const int piece = i / 2 * 4 + member();
                copy_async(
                    shared_memory() + kExtraAt + place(queries_of(kWide), Width / 8, own_query(i % 2), piece),
                    vectors[i % 2] + piece * 8, true);
            }
        } else {
            UNROLL for (int step = 0; step < Width / 16; ++step) {
                const auto pair = [&](int i, int band) {
                    return as<uint32_t>(vectors[i] + Keys::element(2 * step + band));
                };
                queries_[step] = {pair(0, 0), pair(1, 0), pair(0, 1), pair(1, 1)};
            }
        }
    }

    // Each makes a group of copies, even with no page. All the scales come with the keys.
    DEVICE void copy_keys(int page, const uint8_t* source) const {
        if (source) Keys::copy(buffer(page), source, tokens_ - page * kPageTokens);
        if (const int at = kScalesAt + threadIdx.x * kPiece; kPacked && source && at < kPageBytes)
            copy_async(buffer(page) + at, source + at, true);
        commit_copies();
    }

    DEVICE void copy_values(int page, const uint8_t* source) const {
        if (source)
            Values::copy(buffer(page) + Keys::kBytes, source + Keys::kBytes, tokens_ - page * kPageTokens);
        commit_copies();
    }

    // Once a page's keys or values are here, every warp is done with what came before them.
    DEVICE static void await_oldest() {
        await_copies<2 * kBuffers - 2>();
        if constexpr (Grouped) publish_copies();
        __syncthreads();
    }

    DEVICE void sum_split(int& page) {
        softmax_[0] = softmax_[1] = {};
        UNROLL for (int band = 0; band < kOwnBands; ++band)
            sums_[band] = {};
        _Pragma("unroll 1") do add_page(page);
        while (++page < end_page_ && page % kSplitPages);
        UNROLL for (int i = 0; i < 2; ++i)
            softmax_[i].total = sum_lanes<1, 4>(softmax_[i].total);
    }

    DEVICE void add_page(int page) {
        const uint8_t* previous = coming_;
        coming_ = block(page + kBuffers);
        await_oldest();
        if (page > first_page_) copy_values(page - 1 + kBuffers, previous);
        float4 scores[2 * kOwnSteps] = {};
        if constexpr (Grouped) {
            const InShared queries(shared_memory() + kExtraAt), keys(buffer(page));
            pin(scores), begin_group_products();
            UNROLL for (int step = 0; step < Width / 16; ++step) {
                const int at = place(kPageTokens, Keys::kPieces, 0, 2 * step);
                group_mma<2 * kSteps>(scores, queries + at, keys + at);
            }
            commit_group_products(), await_group_products<0>(), pin(scores);
        } else {
            Keys::score(scores, queries_, buffer(page), part() * 16);
        }

        Weights<kSteps> weights;
        const float2 shares = weigh(scores, page, weights);
        await_oldest();
        copy_keys(page + kBuffers, coming_);
        softmax_[0].total *= shares.x, softmax_[1].total *= shares.y;
        UNROLL for (int step = 0; step < kSteps; ++step) {
            if (kShares)
                weights.pairs[step] = exchange().pairs[step][lane()],
                weights.totals[step] = exchange().totals[step][lane()];
            softmax_[0].total += weights.totals[step].x, softmax_[1].total += weights.totals[step].y;
        }
        UNROLL for (int i = 0; i < kOwnBands; ++i)
            sums_[i] = {sums_[i].x * shares.x, sums_[i].y * shares.x, sums_[i].z * shares.y,
                        sums_[i].w * shares.y};

        const uint8_t* values = buffer(page) + Keys::kBytes;
        if constexpr (Grouped) {
            pin(sums_), pin(weights.pairs), begin_group_products();
            UNROLL for (int i = 0; i < kSteps * Width / kChunk; ++i) {
                const int step = i % kSteps, band = i / kSteps * 8;
                group_mma<8, true>(sums_ + band, weights.pairs[step],
                                   InShared(values) + place(kPageTokens, Values::kPieces, 16 * step, band));
            }
            commit_group_products(), await_group_products<0>(), pin(sums_);
        } else {
            Values::add(sums_, weights.pairs, values, part());
        }
    }

    // Turns products with a page's keys into weights for its values. The lane has tokens 2m and 2m + 1 of
    // each band. Returns the share of the earlier pages' sums that remains, for each of its queries.
    DEVICE float2 weigh(const float4 (&products)[2 * kOwnSteps], int page, Weights<kSteps>& weights) {
        const int token = part() * 16 + 2 * member();
        const float2* scales = &as<float2>(buffer(page) + kScalesAt + token * sizeof(float));
        const int lasts[] = {positions_[0] - page * kPageTokens - token,
                             positions_[1] - page * kPageTokens - token};
        float2 scores[2][2 * kOwnSteps];
        float peaks[2];
        UNROLL for (int i = 0; i < 2; ++i)
            peaks[i] = max_lanes<1, 4>(score(scores[i], products, scales, lasts[i], i));
        if (kShares) {
            if (member() == 0) exchange().peaks[warp()][quad()] = {peaks[0], peaks[1]};
            __syncthreads();
            UNROLL for (int step = 0; step < kSteps; ++step) {
                const float2 other = exchange().peaks[step][quad()];
                peaks[0] = fmaxf(peaks[0], other.x), peaks[1] = fmaxf(peaks[1], other.y);
            }
        }
        UNROLL for (int step = 0; step < kOwnSteps; ++step) {
            uint32_t pairs[4];
            float totals[4];
            UNROLL for (int n = 0; n < 4; ++n) {
                const int i = n % 2, band = 2 * step + n / 2;
                float2 weight{quick_exp2(scores[i][band].x - peaks[i]),
                              quick_exp2(scores[i][band].y - peaks[i])};
                totals[n] = weight.x + weight.y;
                if (kPacked) {  // the scales of later tokens may be NaN
                    const float2 scale = scales[kPageTokens / 2 + 4 * band];
                    weight = {8 * band <= lasts[i] ? weight.x * scale.x : 0,
                              8 * band < lasts[i] ? weight.y * scale.y : 0};
                }
                pairs[n] = to_pair(weight.x, weight.y);
            }
            (kShares ? exchange().pairs[warp()][lane()] : weights.pairs[step]) = {pairs[0], pairs[1],
                                                                                  pairs[2], pairs[3]};
            (kShares ? exchange().totals[warp()][lane()] : weights.totals[step]) = {totals[0] + totals[2],
                                                                                    totals[1] + totals[3]};
        }
        const float2 shares{quick_exp2(softmax_[0].peak - peaks[0]), quick_exp2(softmax_[1].peak - peaks[1])};
        softmax_[0].peak = peaks[0], softmax_[1].peak = peaks[1];
        return shares;
    }

    // One query's scores in powers of two, as far as offset `last` from the lane's first token. Returns the
    // peak.
    DEVICE float score(float2 (&scores)[2 * kOwnSteps], const float4 (&products)[2 * kOwnSteps],
                       const float2* scales, int last, int i) const {
        const Scoring& scoring = op_.scoring;
        const float sharpness = scoring.scale * float(M_LOG2E);
        UNROLL for (int band = 0; band < 2 * kOwnSteps; ++band) {
            const float2 scale = kPacked ? scales[4 * band] : float2{1, 1},
                         product = half_of(products[band], i);
            scores[band] = {product.x * (scale.x * sharpness), product.y * (scale.y * sharpness)};
        }
        if (__builtin_expect(!scoring.is_plain(), false)) {
            const float slope = scoring.slopes ? scoring.slopes[head(own_query(i))] * -float(M_LOG2E) : 0;
            const auto adjusted = [&](float score, int distance) {
                if (scoring.soft_cap) score = soft_cap(score, scoring.soft_cap * float(M_LOG2E));
                return scoring.window && distance >= scoring.window ? -INFINITY
                                                                    : fmaf(slope, float(distance), score);
            };
            UNROLL for (int band = 0; band < 2 * kOwnSteps; ++band)
                scores[band] = {adjusted(scores[band].x, last - 8 * band),
                                adjusted(scores[band].y, last - 8 * band - 1)};
        }
        if (last <= kPageTokens - kBand) {
            UNROLL for (int band = 0; band < 2 * kOwnSteps; ++band)
                scores[band] = {8 * band <= last ? scores[band].x : -INFINITY,
                                8 * band < last ? scores[band].y : -INFINITY};
        }
        float peak = softmax_[i].peak;
        UNROLL for (int band = 0; band < 2 * kOwnSteps; ++band)
            peak = fmaxf(peak, fmaxf(scores[band].x, scores[band].y));
        return peak;
    }

    DEVICE void write_records(float* records, int stride, const float4 (&sums)[kOwnBands],
                              const Softmax (&softmax)[2]) const {
        UNROLL for (int i = 0; i < 2; ++i) {
            if (own_query(i) >= task_.queries) continue;
            float* record = records + own_query(i) * stride;
            UNROLL for (int band = 0; band < kOwnBands; ++band)
                as<float2>(record + Values::element(part() * kOwnBands + band)) = half_of(sums[band], i);
            if (member() == 0 && part() == 0) as<Softmax>(record + Width) = softmax[i];
        }
    }

    DEVICE void finish_alone(const float4 (&sums)[kOwnBands], const Softmax (&softmax)[2]) const {
        float* records = reinterpret_cast<float*>(shared_memory());
        write_records(records, kRecordFloats, sums, softmax);
        __syncthreads();
        _Pragma("unroll 1") for (int first = warp() * kHeadsPerWarp; first < task_.queries;
                                 first += kWarps * kHeadsPerWarp) {
            Merged<Width> merged;
            merged.add(records + min(first + head_of_lane(), task_.queries - 1) * kRecordFloats);
            write(merged, first + head_of_lane());
        }
    }

    // As many records as shared memory holds come in one trip.
    DEVICE void finish_records() const {
        constexpr int kPieces = kRecordBytes / kPiece;
        const int query = warp() * kHeadsPerWarp + head_of_lane(), queries = task_.queries;
        const int end = divide_up(tokens_, kSplitPages * kPageTokens),
                  most = kExtraAt / kRecordBytes / queries;
        const float* own =
            reinterpret_cast<float*>(shared_memory()) + min(query, queries - 1) * kRecordFloats;
        Merged<Width> merged;
        _Pragma("unroll 1") for (int first = first_seen() / kSplitPages; first < end; first += most) {
            const int splits = min(most, end - first);
            const float* records = record(first);
            for (int i = threadIdx.x; i < splits * queries * kPieces; i += kThreads)
                copy_async(shared_memory() + i * kPiece,
                           records + (i / kPieces * op_.cache.kv_heads * kPieces + i % kPieces) * 4, true);
            commit_copies(), await_copies<0>(), __syncthreads();
            if (warp() * kHeadsPerWarp < queries) {
                _Pragma("unroll 4") for (int split = 0; split < splits; ++split)
                    merged.add(own + split * queries * kRecordFloats);
            }
            __syncthreads();
        }
        write(merged, query);
    }

    DEVICE void write(Merged<Width>& merged, int query) const {
        const int width = op_.cache.head_width;
        const size_t at =
            size_t(task_.first_row + row_offset(query)) * op_.output.stride + head(query) * width;
        merged.write(op_.output, at, width, kPacked, query < task_.queries);
    }

    const Attend& op_;
    const Scratch& scratch_;
    const Task task_;
    const int* pages_;
    const int kv_head_;
    const unsigned sharers_;
    const int tokens_, first_page_, end_page_;

    const uint8_t* coming_ = nullptr;  // the page whose keys were asked for last
    uint4 queries_[Width / 16];
    int positions_[2];
    Softmax softmax_[2];
    float4 sums_[kOwnBands];
};

template <class Kernel>
__global__ void __launch_bounds__(kThreads, Kernel::kBlocksAtOnce)
    attend(const Step* step, const __grid_constant__ Attend op, const __grid_constant__ Scratch scratch,
           Breadth breadth) {
    if constexpr (kHasGroups || !Kernel::kGrouped) {
        const int items = step->task_counts[breadth] * op.cache.kv_heads;
        for (int item = blockIdx.x; item < items; item += gridDim.x)
            Kernel(step, op, scratch, item).run(item == int(blockIdx.x));
    }
}

// Tasks differ in length, so it is best that each has a block, which starts when there is room.
template <class Kernel>
void start_tasks(const Attend& op, Breadth breadth, const Launch& launch) {
    const int rows = launch.rows[kAll];
    const int blocks = breadth == kWide
                           ? divide_up(rows * op.cache.heads, queries_of(kWide)) + launch.multiprocessors
                           : launch.multiprocessors * (rows <= kLowBand ? 3 : 32);
    start(attend<Kernel>, dim3(blocks), kThreads, Kernel::kSharedBytes, launch, op, launch.scratch, breadth);
}

template <int Width, Breadth B>
void launch_tasks(const Attend& op, const Launch& launch) {
    const Cache& cache = op.cache;
    if (!launch.breadths[B]) return;
    if (cache.key_bits == 16 && launch.has_groups)
        start_tasks<Attention<Width, 16, 16, B, B == kWide>>(op, B, launch);
    else if (cache.key_bits == 16) start_tasks<Attention<Width, 16, 16, B>>(op, B, launch);
    else if (cache.value_bits == 8) start_tasks<Attention<Width, 8, 8, B>>(op, B, launch);
    else if (cache.key_bits == 8) start_tasks<Attention<Width, 8, 4, B>>(op, B, launch);
    else start_tasks<Attention<Width, 4, 4, B>>(op, B, launch);
}

}  // namespace

void launch(const Attend& op, const Launch& launch) {
    with_width(op.cache, [&](auto width) {
        launch_tasks<decltype(width)::value, kNarrow>(op, launch);
        launch_tasks<decltype(width)::value, kWide>(op, launch);
    });
}

}  // namespace treadle::gpu
