// Norms, activations and sums that are no part of a product's tiles, which stay as small as Llama needs them.
#pragma once

#include "linear.h"

namespace treadle {
namespace {

// In all of these a NaN stays one, and reaches the logits.
INLINE Floats sigmoid(Floats x) { return 1.0f / (1.0f + exp2(min(splat(100.0f), x * -kLog2E))); }

INLINE Floats soft_cap(Floats x, float limit) { return (sigmoid(x * (2 / limit)) - 0.5f) * (2 * limit); }

// The normal distribution's tail is within 1e-7, by formula 7.1.26 of Abramowitz and Stegun.
INLINE Floats gelu(Floats x) {
    constexpr float kTerms[] = {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f};
    const Floats t = 1.0f / fma(abs(x), splat(0.3275911f * 0.70710678f), splat(1.0f));
    Floats series = splat(1.061405429f);
    for (float term : kTerms) series = fma(series, t, splat(term));
    const Floats tail = series * t * exp2(x * x * (-0.5f * kLog2E)) * 0.5f;
    return x * (x < 0 ? tail : 1.0f - tail);
}

INLINE Floats activate(Floats x, Activation activation) {
    const float limit = activation.limit;
    switch (activation.kind) {
        case Activation::gelu:
            return gelu(x);
        case Activation::gelu_tanh:
            return x * sigmoid(x * fma(x * x, splat(0.0713548163f), splat(1.59576912f)));
        case Activation::relu:
            return x < 0 ? Floats{} : x;
        case Activation::soft_cap:
            return soft_cap(x, limit);
        case Activation::clip:
            return x > limit ? splat(limit) : x < -limit ? splat(-limit) : x;
        default:
            return silu(x);
    }
}

void finish_panel(const float* sums, int panel, int first_row, int end_row, const Epilogue& epilogue,
                  Activation activation, Rows target) {
    const auto function = [&](Floats x) { return activate(x, activation); };
    const auto ungated = [&](Floats x) { return activation.kind == Activation::none ? x : function(x); };
    for (int row = first_row; row < end_row; ++row) {
        for (int column = 0; column < kHalfPanel; column += kLanes) {
            const float* from = sums + row * kPanelColumns + column;
            Floats totals[1][2] = {{load(from), load(from + kHalfPanel)}};
            write_strip(epilogue, target, panel, row, column, totals, function, ungated);
        }
    }
}

void normalise(const float* source, const Norm& norm, bool accumulate, float* target) {
    const int width = norm.width;
    const auto mean_of = [&](auto term) {
        Floats even{}, odd{};
        int i = 0;
        for (; i + 2 * kLanes <= width; i += 2 * kLanes)
            even += term(load(source + i)), odd += term(load(source + i + kLanes));
        for (; i < width; i += kLanes)
            even += kLaneNumbers < width - i ? term(load_some(source + i, width - i, 0)) : Floats{};
        return sum_lanes(even + odd)[0] / width;
    };
    const float mean = norm.centred ? mean_of([](Floats x) { return x; }) : 0;
    const float variance = mean_of([&](Floats x) { return (x - mean) * (x - mean); });
    const float unit = 1 / __builtin_sqrtf(variance + norm.epsilon);
    const float *weight = norm.weight, *bias = norm.bias;
    const auto write = [&](int i, int count) __attribute__((always_inline)) {
        const auto at = [&](const float* values) { return load_some(values + i, count, 0); };
        Floats x = (at(source) - mean) * unit * at(weight);
        if (bias) x += at(bias);
        store_some(target + i, count, accumulate ? at(target) + x : x);
    };
    int i = 0;
    for (; i + kLanes <= width; i += kLanes) write(i, kLanes);
    if (i < width) write(i, width - i);
}

void add_choices(Rows results, const ChosenExpert* choices, int count, int width, float* target) {
    for (int column = 0; column < width; column += kPanelColumns) {
        Floats sums[kPanelColumns / kLanes];
        __builtin_memcpy(sums, target + column, sizeof sums);
        for (int i = 0; i < count; ++i) {
            const float* result = results.data + choices[i].slot * results.stride + column;
            UNROLL for (int v = 0; v < kPanelColumns / kLanes; ++v)
                sums[v] = fma(load(result + v * kLanes), splat(choices[i].share), sums[v]);
        }
        __builtin_memcpy(target + column, sums, sizeof sums);
    }
}

}  // namespace
}  // namespace treadle
