// What a norm makes of some values.
#pragma once

#include "warp.h"

namespace treadle::gpu {

struct Moments {
    float mean, unit;

    DEVICE float normalised(float x, float weight, float bias) const {
        return fmaf((x - mean) * unit, weight, bias);
    }
};

// Each thread takes every `threads`th value, and `sum` adds over the threads.
template <class Sum>
DEVICE Moments moments_of(const Norm& norm, const float* values, int thread, int threads, Sum sum) {
    const auto mean_of = [&](float otherwise, auto add) {
        float total = 0;
        _Pragma("unroll 1") for (int first = thread; first < norm.width; first += 8 * threads) {
            float x[8];  // loaded together
            UNROLL for (int i = 0; i < 8; ++i)
                x[i] = first + i * threads < norm.width ? values[first + i * threads] : otherwise;
            UNROLL for (int i = 0; i < 8; ++i)
                total = add(x[i], total);
        }
        return sum(total) / norm.width;
    };
    const float mean = norm.centred ? mean_of(0, [](float x, float total) { return x + total; }) : 0;
    const float variance =
        mean_of(mean, [&](float x, float total) { return fmaf(x - mean, x - mean, total); });
    return {mean, rsqrtf(variance + norm.epsilon)};
}

}  // namespace treadle::gpu
