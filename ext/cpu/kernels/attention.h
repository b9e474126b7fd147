// Paged attention, for prefill and decode alike.
//
// Each query folds its pages in order into a running softmax. Queries that are on the same page, whether
// heads of one row, rows of one prompt or jobs with a common prefix, meet it as one small matrix product.
#pragma once

#include "cache.h"
#include "elementwise.h"

namespace treadle {
namespace {

template <int Bits>
constexpr int kPrefetchesPerFourInputs = Bits == 16 && kTilesAcross == 1 ? 2 : 1;

// Runs over `inputs` rounded up to a multiple of four.
template <int Bits, int R>
INLINE void dot_panel(Ints (&sums)[R][2], const uint8_t* panel, const int16_t* codes, size_t stride,
                      int inputs, Prefetcher& prefetcher) {
    const int16_t* end = codes + inputs;
    do {
        UNROLL for (int step = 0; step < 2; ++step) {
            if (step < kPrefetchesPerFourInputs<Bits>) prefetcher.step();
            const Ints low = read_half<Bits>(panel, 2 * step), high = read_half<Bits>(panel, 2 * step + 1);
            UNROLL for (int r = 0; r < R; ++r) {
                const Ints x = splat(load<int32_t>(codes + r * stride + 2 * step));
                dot_shorts(sums[r][0], low, x);
                dot_shorts(sums[r][1], high, x);
            }
        }
        panel += panel_bytes<Bits>(4);
    } while ((codes += 4) < end);
}

template <int Bits, int R>
INLINE void score_page(const Block& block, int width, int tokens, const Query* queries,
                       float (&scores)[R][kPageTokens], Prefetcher& prefetcher) {
    for (int first = 0; first < tokens; first += kPanelColumns) {
        const uint8_t* panel = block.keys + first / kPanelColumns * panel_bytes<Bits>(width);
        for (int column = 0; column < kHalfPanel; column += kLanes) {
            Ints sums[R][2] = {};
            dot_panel<Bits>(sums, panel + column * 4, queries->codes, sizeof(Query) / 2, width, prefetcher);
            UNROLL for (int h = 0; h < 2; ++h) {
                const int token = first + h * kHalfPanel + column;
                const Floats scales = load(block.scales->key + token),
                             shifts = load(block.scales->log2_value + token);
                UNROLL for (int r = 0; r < R; ++r)
                    store(scores[r] + token, fma(to_floats(sums[r][h]), scales * queries[r].scale, shifts));
            }
        }
    }
}

// The soft cap, the slope and the window. The query sees at least one slot of the page.
__attribute__((noinline)) void adjust_scores(const Scoring& scoring, const TokenScales& scales,
                                             const Query& query, int first_position, float* scores) {
    const int first_seen = query.first_seen - first_position, own = query.position.index - first_position;
    if (!scoring.soft_cap && !scoring.slopes && first_seen <= 0) return;
    for (int slot = 0; slot < lesser(own + 1, kPageTokens); slot += kLanes) {
        Floats x = load(scores + slot);
        if (scoring.soft_cap) {
            const Floats shifts = load(scales.log2_value + slot);
            x = soft_cap(x - shifts, scoring.soft_cap * kLog2E) + shifts;
        }
        x = fma(to_floats(kLaneNumbers + (slot - own)), splat(query.slope), x);
        store(scores + slot, kLaneNumbers < first_seen - slot ? splat(-kInfinity) : x);
    }
}

// What the sums so far and this page's sums are worth, against the higher of their peaks.
struct Blend {
    float earlier, page;
};

// Slots from `visible` on hold anything at all, so they are replaced and never multiplied. Each stage is a
// long chain of dependent instructions, so it is done for all rows before the next.
template <bool Partial, int R>
INLINE void weigh_page(const TokenScales& scales, const float (&scores)[R][kPageTokens],
                       const int (&visible)[R], Query* queries, int16_t (&weights)[R][kPageTokens],
                       Blend (&blends)[R]) {
    constexpr int kVectors = kPageTokens / kLanes;
    const auto seen = [&](const float* from, int r, int v, float otherwise) {
        const Floats x = load(from + v * kLanes);
        return !Partial ? x : kLaneNumbers < visible[r] - v * kLanes ? x : splat(otherwise);
    };
    Floats peaks[R], totals[R] = {};
    UNROLL for (int r = 0; r < R; ++r)
        peaks[r] = seen(scores[r], r, 0, -kInfinity);
    UNROLL for (int v = 1; v < kVectors; ++v) UNROLL
        for (int r = 0; r < R; ++r) peaks[r] = max(peaks[r], seen(scores[r], r, v, -kInfinity));
    UNROLL for (int r = 0; r < R; ++r)
        peaks[r] = max_lanes(peaks[r]);
    UNROLL for (int v = 0; v < kVectors; ++v) {
        UNROLL for (int r = 0; r < R; ++r) {
            const Floats base = peaks[r] - __builtin_log2f(kLargestWeight - 1);
            const Floats weight = exp2<true>(seen(scores[r], r, v, -kInfinity) - base);
            store_shorts(weights[r] + v * kLanes, round_to_ints(weight));
            totals[r] = fma(weight, seen(scales.inverse_value, r, v, 0), totals[r]);
        }
    }
    UNROLL for (int r = 0; r < R; ++r) {
        Query& query = queries[r];
        const Floats lower = exp2<true>(-abs(peaks[r] - query.peak));
        const Ints higher = peaks[r] > query.peak;
        const Floats earlier = higher ? lower : splat(1.0f), page = higher ? splat(1.0f) : lower;
        query.peak = max(peaks[r], splat(query.peak))[0];
        store(query.total, fma(totals[r], page, load(query.total) * earlier));
        blends[r] = {earlier[0], page[0]};
    }
}

template <int KeyBits, int ValueBits, int R>
__attribute__((noinline)) void fold_page(const Block& block, int width, int first_position, Query* queries,
                                         const Scoring* adjustments, Prefetcher& shared_prefetcher) {
    Prefetcher prefetcher = shared_prefetcher;
    int visible[R], tokens = 0, fewest = kPageTokens;
    UNROLL for (int r = 0; r < R; ++r) {
        visible[r] = lesser(queries[r].position.index + 1 - first_position, kPageTokens);
        tokens = greater(tokens, visible[r]);
        fewest = lesser(fewest, visible[r]);
        // Many queries' sums and two pages overflow the first cache.
        fetch(queries[r].total, kLineBytes);
        fetch(queries[r].sum, width * sizeof(float));
    }
    alignas(64) float scores[R][kPageTokens];
    score_page<KeyBits>(block, width, tokens, queries, scores, prefetcher);
    if (adjustments) [[unlikely]] {
        for (int r = 0; r < R; ++r)
            adjust_scores(*adjustments, *block.scales, queries[r], first_position, scores[r]);
    }

    alignas(64) int16_t weights[R][kPageTokens];
    Blend blends[R];
    if (fewest == kPageTokens) weigh_page<false>(*block.scales, scores, visible, queries, weights, blends);
    else weigh_page<true>(*block.scales, scores, visible, queries, weights, blends);

    for (int first = 0; first < width; first += kPanelColumns) {
        const uint8_t* panel = block.values + first / kPanelColumns * panel_bytes<ValueBits>(kPageTokens);
        for (int column = 0; column < kHalfPanel; column += kLanes) {
            Ints sums[R][2] = {};
            dot_panel<ValueBits>(sums, panel + column * 4, &weights[0][0], kPageTokens, tokens, prefetcher);
            UNROLL for (int r = 0; r < R; ++r) {
                UNROLL for (int h = 0; h < 2; ++h) {
                    float* sum = queries[r].sum + first + h * kHalfPanel + column;
                    store(sum,
                          fma(to_floats(sums[r][h]), splat(blends[r].page), load(sum) * blends[r].earlier));
                }
            }
        }
    }
    shared_prefetcher = prefetcher;
}

INLINE void begin_query(const CacheLayer& cache, const Scoring& scoring, const float* source,
                        Position position, Query& query) {
    const int padded = cache.padded_width;
    copy_head(source, cache.head_width, cache.key_bits, query.sum, padded);
    query.scale = quantise_shorts(query.sum, padded, query.codes) * (kLog2E * scoring.scale);
    query.peak = -kInfinity;
    query.position = position;
    query.first_seen = scoring.window ? greater(position.index + 1 - scoring.window, 0) : 0;
    store(query.total, Floats{});
    for (int i = 0; i < padded; i += kLanes) store(query.sum + i, Floats{});
}

INLINE void finish_query(const CacheLayer& cache, Query& query, float* target) {
    copy_head(query.sum, cache.padded_width, cache.value_bits, query.sum, cache.padded_width);
    const float inverse = 1 / sum_lanes(load(query.total))[0];
    const int width = cache.head_width;
    int i = 0;
    for (; i + kLanes <= width; i += kLanes) store(target + i, load(query.sum + i) * inverse);
    for (; i < width; ++i) target[i] = query.sum[i] * inverse;
}

// Negative if the page is out of the query's reach.
INLINE int page_at(const Query& query, int index) {
    const int first = index * kPageTokens;
    return first <= query.position.index && first + kPageTokens > query.first_seen
               ? query.position.pages[index]
               : -1;
}

void attend(const CacheLayer& cache, const Scoring& scoring, int kv_head, const int* rows, int row_count,
            const Position* positions, Rows source, Rows target, Query* queries, Upcoming upcoming) {
    const int sharers = cache.heads / cache.kv_heads, count = row_count * sharers, width = cache.padded_width;
    const auto each_query = [&](Rows buffer, auto visit) {
        for (int r = 0; r < row_count; ++r)
            for (int h = 0; h < sharers; ++h)
                visit(buffer.data + rows[r] * buffer.stride + (kv_head * sharers + h) * cache.head_width,
                      positions[rows[r]], queries[r * sharers + h]);
    };
    each_query(source, [&](float* head, Position, Query&) { fetch(head, cache.head_width * sizeof(float)); });
    int first_page = INT32_MAX, pages = 0;
    each_query(source, [&](float* head, Position position, Query& query) {
        begin_query(cache, scoring, head, position, query);
        first_page = lesser(first_page, query.first_seen / kPageTokens);
        pages = greater(pages, position.index / kPageTokens + 1);
    });
    const Scoring* adjustments = scoring.window || scoring.soft_cap || scoring.slopes ? &scoring : nullptr;
    for (int q = 0; adjustments && q < count; ++q)
        queries[q].slope = scoring.slopes ? scoring.slopes[kv_head * sharers + q % sharers] * kLog2E : 0;

    for (int index = first_page; index < pages; ++index) {
        for (int first = 0, last; first < count; first = last) {
            const int page = page_at(queries[first], index);
            for (last = first + sharers; last < count && page_at(queries[last], index) == page;)
                last += sharers;
            if (page < 0) continue;

            const Block block(cache, page, kv_head);
            const int next = page_at(queries[last - 1], index + 1);
            int tiles = (last - first + kTileRows - 1) / kTileRows;
            const int tokens = lesser(queries[first].position.index + 1 - index * kPageTokens, kPageTokens);
            const int inputs = width * (1 + (tokens > kPanelColumns)) + tokens * (width / kPanelColumns);
            const int per_four = cache.key_bits == 16 ? kPrefetchesPerFourInputs<16> : 1;
            Prefetcher prefetcher(
                next < 0 ? upcoming : Upcoming{cache.block(next, kv_head), cache.block_bytes},
                tiles * kTilesAcross * per_four * inputs / 4);
            for (int q = first; q < last; --tiles) {
                const int height = (last - q + tiles - 1) / tiles;
                with_cache_bits(cache, [&]<int KeyBits, int ValueBits>() {
                    with_tile_rows(height, [&]<int R>() {
                        fold_page<KeyBits, ValueBits, R>(block, width, index * kPageTokens, queries + q,
                                                         adjustments, prefetcher);
                    });
                });
                q += height;
            }
        }
    }
    each_query(target, [&](float* head, Position, Query& query) { finish_query(cache, query, head); });
}

void fetch_row(const CacheLayer& cache, int kv_head, const float* source, const float* target,
               Position position) {
    const int width = cache.head_width, sharers = cache.heads / cache.kv_heads, bytes = width * sizeof(float);
    fetch(source + kv_head * sharers * width, sharers * bytes);
    fetch(source + (cache.heads + kv_head) * width, bytes);
    fetch(source + (cache.heads + cache.kv_heads + kv_head) * width, bytes);
    fetch(target + kv_head * sharers * width, sharers * bytes);
    fetch_slot(cache, Block(cache, position.pages[position.index / kPageTokens], kv_head),
               position.index % kPageTokens);
}

}  // namespace
}  // namespace treadle
