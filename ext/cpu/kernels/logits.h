// The sampler's passes over a whole vocabulary.
#pragma once

#include "vector.h"

namespace treadle {
namespace {

// Calls visit(logits, offset). Lanes past the end hold the filler.
template <class Visit>
INLINE void each_vector_of_chunk(const float* chunk, int count, float filler, Visit visit) {
    if (count >= kChunkLogits) {
        UNROLL for (int i = 0; i < kChunkLogits; i += kLanes)
            visit(load(chunk + i), i);
    } else {
        for (int i = 0; i < count; i += kLanes) visit(load_some(chunk + i, count - i, filler), i);
    }
}

// Distances keep their order as integers, so one unsigned comparison tests both bounds.
class RingTest {
public:
    explicit RingTest(Ring ring)
        : ring_(ring), first_(ring.inner < 0 ? 0 : bits(ring.inner) + 1), width_(bits(ring.outer) - first_) {}

    INLINE bool misses(float peak) const { return ring_.centre - peak > ring_.outer; }
    INLINE Ints holds(Floats x) const { return Words(abs(x - ring_.centre)) - first_ <= width_; }

private:
    static uint32_t bits(float x) { return __builtin_bit_cast(uint32_t, x) & 0x7fffffff; }

    Ring ring_;
    uint32_t first_, width_;
};

bool chunk_peaks(Chunks row) {
    Floats poison{};
    for (int start = 0; start < row.count; start += kChunkLogits) {
        Floats peak = splat(-kInfinity), sum{};
        each_vector_of_chunk(row.logits + start, row.count - start, row.logits[start], [&](Floats x, int) {
            peak = max(peak, x);
            sum += x;
        });
        poison += sum * 0.0f;
        *row.peaks++ = max_lanes(peak)[0];
    }
    return sum_lanes(poison)[0] == 0;
}

void chunk_masses(Chunks row, float peak, float sharpness, float* masses) {
    for (int start = 0; start < row.count; start += kChunkLogits, ++masses) {
        *masses = 0;
        if (*row.peaks++ == -kInfinity) continue;
        Floats mass{};
        each_vector_of_chunk(row.logits + start, row.count - start, -kInfinity,
                             [&](Floats x, int) { mass += exp2((x - peak) * (sharpness * kLog2E)); });
        *masses = sum_lanes(mass)[0];
    }
}

int count_ring(Chunks row, Ring ring) {
    const RingTest test(ring);
    Ints counts{};
    for (int start = 0; start < row.count; start += kChunkLogits) {
        if (test.misses(*row.peaks++)) continue;
        Ints count{};
        each_vector_of_chunk(row.logits + start, row.count - start, -kInfinity,
                             [&](Floats x, int) { count -= test.holds(x); });
        counts += count;
    }
    return sum_lanes(counts)[0];
}

Tally tally(Chunks row, Ring ring, float peak, float sharpness) {
    if (sharpness == 0) {
        const int count = count_ring(row, ring);
        return {float(count), 0, count};
    }
    const RingTest test(ring);
    Floats masses{}, moments{};
    Ints counts{};
    for (int start = 0; start < row.count; start += kChunkLogits) {
        if (test.misses(*row.peaks++)) continue;
        Floats mass{}, moment{};  // summed apart, so that small terms are not lost beside a large total
        each_vector_of_chunk(row.logits + start, row.count - start, -kInfinity, [&](Floats x, int) {
            const Ints inside = test.holds(x);
            const Floats depth = inside ? x - peak : Floats{};
            const Floats each = inside ? exp2(depth * (sharpness * kLog2E)) : Floats{};
            mass += each;
            moment = fma(each, max(depth, splat(-1e12f)), moment);  // exp2 stops short of 0
            counts -= inside;
        });
        masses += mass, moments += moment;
    }
    return {sum_lanes(masses)[0], sum_lanes(moments)[0], sum_lanes(counts)[0]};
}

int collect(Chunks row, Ring ring, int32_t* indices) {
    const RingTest test(ring);
    int count = 0;
    for (int start = 0; start < row.count; start += kChunkLogits) {
        if (test.misses(*row.peaks++)) continue;
        uint64_t words[kChunkLogits / 64] = {};
        each_vector_of_chunk(row.logits + start, row.count - start, -kInfinity, [&](Floats x, int i) {
            words[i / 64] |= uint64_t(lane_bits(test.holds(x))) << i % 64;
        });
        for (int w = 0; w < kChunkLogits / 64; ++w)
            for (uint64_t word = words[w]; word; word &= word - 1)
                indices[count++] = start + w * 64 + __builtin_ctzll(word);
    }
    return count;
}

int keep_ring(Chunks row, Ring ring) {
    const RingTest test(ring);
    Ints counts{};
    for (int start = 0; start < row.count; start += kChunkLogits, ++row.peaks) {
        if (test.misses(*row.peaks)) {
            *row.peaks = -kInfinity;
            continue;
        }
        Floats peak = splat(-kInfinity);
        each_vector_of_chunk(row.logits + start, row.count - start, -kInfinity, [&](Floats x, int i) {
            const Ints inside = test.holds(x);
            x = inside ? x : splat(-kInfinity);
            store_some(row.logits + start + i, row.count - start - i, x);
            peak = max(peak, x);
            counts -= inside;
        });
        *row.peaks = max_lanes(peak)[0];
    }
    return sum_lanes(counts)[0];
}

void mask_logits(float* logits, int count, const uint32_t* mask) {
    const Ints lanes = 1 << kLaneNumbers;
    for (int i = 0; i < count; i += kLanes) {
        const Ints allowed = (splat(int32_t(mask[i / 32] >> i % 32)) & lanes) != 0;
        store_some(logits + i, count - i, allowed ? load_some(logits + i, count - i, 0) : splat(-kInfinity));
    }
}

}  // namespace
}  // namespace treadle
