// The sampler's passes over a whole vocabulary.
#pragma once

#include "vector.h"

namespace treadle {
namespace {

template <class Visit>
INLINE void each_vector_of_chunk(const float* chunk, int count, float filler, Visit visit) {
    if (count >= kChunkLogits) {
        UNROLL for (int i = 0; i < kChunkLogits; i += kLanes)
            visit(load(chunk + i));
    } else {
        for (int i = 0; i < count; i += kLanes) visit(load_some(chunk + i, count - i, filler));
    }
}

bool chunk_peaks(const float* logits, int count, float* peaks) {
    Floats poison{};
    for (int start = 0; start < count; start += kChunkLogits) {
        Floats peak = splat(-kInfinity), sum{};
        each_vector_of_chunk(logits + start, count - start, logits[start], [&](Floats x) {
            peak = max(peak, x);
            sum += x;
        });
        poison += sum * 0.0f;
        *peaks++ = max_lanes(peak)[0];
    }
    return sum_lanes(poison)[0] == 0;
}

void chunk_masses(const float* logits, int count, float peak, float sharpness, float* masses) {
    for (int start = 0; start < count; start += kChunkLogits) {
        Floats mass{};
        each_vector_of_chunk(logits + start, count - start, -kInfinity,
                             [&](Floats x) { mass += exp2((x - peak) * (sharpness * kLog2E)); });
        *masses++ = sum_lanes(mass)[0];
    }
}

}  // namespace
}  // namespace treadle
